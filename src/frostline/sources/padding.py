"""Make a tokenizer pad in a way that its model does not notice.

A tokenizer is often saved with the padding of its last use: another token than the model's config
names, the left side, or no attention mask. The model then reads a text at a padding position.
"""

import copy
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import torch

from frostline.errors import FormatError, warn
from frostline.sources.user_code import keywords_of

_TRIAL_LENGTHS, _PADDED_LENGTH, _TOLERANCE = (3, 8), 12, 1e-3
_ROUNDING = 1e-4  # An untrained model that mixes padding in may stay within the tolerance.


def vocabulary_size(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


def choose_pad_token(tokenizer: Any, config: Any) -> None:
    """Give both a pad token that the embedding has a row for, before the model is built.

    The config's comes first, since some models count positions from its id. It must be a special
    token that never ends a text, as the unknown token can.
    """
    size = vocabulary_size(config) or len(tokenizer)
    named = getattr(config.get_text_config(), "pad_token_id", None)
    is_special = named in _special_ids(tokenizer) - {tokenizer.unk_token_id}
    own = tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id
    choices = chain([named] if is_special else [], own, tokenizer.all_special_ids)
    chosen = next((number for number in choices if number in range(size)), None)
    if chosen is None:
        raise FormatError(
            f"its tokenizer has no pad token, nor any special token, among the {size} tokens that "
            "the model has embeddings for. Add a pad token, call resize_token_embeddings(), and "
            "save the model and the tokenizer again."
        )
    if chosen != tokenizer.pad_token_id:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(chosen)
    if named not in range(size):
        _set_pad_id(config, chosen)


def hide_padding(tokenizer: Any, model: Any) -> bool:
    """Find settings under which a text scores alike alone and padded, or warn that none do.
    Return whether the trials ran, and showed no more than rounding."""
    if "attention_mask" in keywords_of(model.forward):
        names = list(dict.fromkeys([*tokenizer.model_input_names, "attention_mask"]))
        _set(tokenizer, "model_input_names", names)
    named = getattr(model.config.get_text_config(), "pad_token_id", None)
    for side in ("right", "left"):
        for pad_id in dict.fromkeys([named, tokenizer.pad_token_id]):
            _set(tokenizer, "padding_side", side)
            _set_pad_id(model.config, pad_id)
            gaps = [_gap_from_padding(tokenizer, model, n) for n in _TRIAL_LENGTHS]
            if all(gap is None or gap <= _TOLERANCE for gap in gaps):
                return all(gap is not None and gap <= _ROUNDING for gap in gaps)
    _set(tokenizer, "padding_side", "right")
    warn(
        f"A {model.config.model_type} model's scores depend on how much padding follows a text. "
        "frostline pads every text to data.tokens. Do the same wherever you use this model."
    )
    return False


def _set(tokenizer: Any, key: str, value: Any) -> None:
    """Set it also among the arguments that `save_pretrained` writes."""
    setattr(tokenizer, key, value)
    tokenizer.init_kwargs[key] = value


def _set_pad_id(config: Any, number: int | None) -> None:
    config.pad_token_id = config.get_text_config().pad_token_id = number


@torch.no_grad()
def _gap_from_padding(tokenizer: Any, model: Any, most: int) -> float | None:
    """Return how far padding moves a text's scores, as a share of their scale. This tries a twin
    with the same weights, since a short text makes some models change themselves."""
    twin = copy.deepcopy(model, {id(p): p for p in model.parameters()}).eval()
    text = tokenizer.decode(list(islice(_ordinary_ids(tokenizer), most)))
    tokens = tokenizer([text], truncation=True, max_length=most)
    alone, padded = (
        tokenizer.pad(dict(tokens), padding="max_length", max_length=length, return_tensors="pt")
        for length in (len(tokens["input_ids"][0]), _PADDED_LENGTH)
    )
    try:
        with torch.random.fork_rng(devices=[]):
            wanted, got = twin(**alone).logits, twin(**padded).logits
    except (ValueError, IndexError, RuntimeError, TypeError):
        return None  # It takes no such text. The trial on the real data reports any real fault.
    return float((got - wanted).abs().max() / wanted.abs().max().clamp(min=1e-30))


def _special_ids(tokenizer: Any) -> set[int]:
    """These include a pad token that has since lost that role to another."""
    added = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added | set(tokenizer.all_special_ids)


def _ordinary_ids(tokenizer: Any) -> Iterator[int]:
    special = _special_ids(tokenizer)
    return (number for number in range(tokenizer.vocab_size) if number not in special)
