"""Make the batches in which a recipe's model sees the inputs of `predict`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from frostline.data.loader import Collator
from frostline.data.pipeline import Batch, LoadBatch
from frostline.data.requests import Item, Request
from frostline.data.transforms.images import ImagePreprocessor
from frostline.engine.executor import Inputs
from frostline.errors import FormatError, some, warn
from frostline.recipes.datasets import asked_columns
from frostline.recipes.model import PreparedModel
from frostline.recipes.preprocessing import encoder
from frostline.recipes.recipe import Recipe

_TOKENS_FOR_A_TEXT = 128
"""A batch of longer texts is made smaller, so that it needs no more memory."""
_WITHOUT_A_LIMIT = 512


def with_columns(request: Request, recipe: Recipe) -> Request:
    """Unless `--inputs` names others, a table's columns are those that the model was trained on."""
    columns = replace(asked_columns(recipe), are_required=False)
    return request if request.columns.inputs else replace(request, columns=columns)


def image_batches(images: ImagePreprocessor, items: Sequence[Item], size: int) -> list[LoadBatch]:
    def load(part: Sequence[Item]) -> Batch:
        scaled = (images.scaled(item.pixels()) for item in part)
        return Batch(Inputs.of(images.batch([*map(images.centre, scaled)])), None, len(part))

    return [partial(load, items[at : at + size]) for at in range(0, len(items), size)]


def text_batches(
    prepared: PreparedModel, items: Sequence[Item], size: int, tokens: int | None
) -> list[LoadBatch]:
    """Return the texts in order, and warn of those that are cut or empty."""
    model, (length, reason) = prepared.model, _length(prepared, tokens)
    collator = replace(prepared.collator, tokenize=encoder(model, length), tokens=length)
    count = partial(model.tokenizer, truncation=True, max_length=length + 1)
    counts = [len(count([item.text])["input_ids"][0]) for item in items]
    if cut := [item for item, own in zip(items, counts, strict=True) if own > length]:
        warn(f"{_listed(cut)} cut to {length:,} tokens, {reason}")
    if empty := [item for item in items if not all(map(str.strip, item.parts))]:
        warn(f"{_listed(empty)} empty.")
    parts, longest = [list[Item]()], 0
    for item, own in zip(items, counts, strict=True):
        own = min(own, length) if collator.pads_to_longest else length
        longest = max(longest, own, _TOKENS_FOR_A_TEXT)
        if parts[-1] and (len(parts[-1]) + 1) * longest > size * _TOKENS_FOR_A_TEXT:
            parts.append([])
            longest = own
        parts[-1].append(item)
    return [partial(_text_batch, collator, part) for part in parts]


def _length(prepared: PreparedModel, asked: int | None) -> tuple[int, str]:
    """Return how many tokens of a text count, and why. A run that pads to a fixed length keeps
    that length, since its model may depend on it."""
    most, collator = prepared.model.token_limit, prepared.collator
    assert collator.tokens
    if asked and most and asked > most:
        raise FormatError(f"--tokens {asked}: this model takes at most {most:,}. Give fewer.")
    if asked:
        length, reason = asked, "as --tokens asks."
    elif collator.pads_to_longest:
        length = most or max(collator.tokens, _WITHOUT_A_LIMIT)
        reason = "since the model names no limit. To read more, give --tokens."
    else:
        length, reason = collator.tokens, "as in training. To read more, give --tokens."
    return length, "which is the most that the model takes." if length == most else reason


def _text_batch(collator: Collator, items: Sequence[Item]) -> Batch:
    try:
        return Batch(Inputs.of(collator([item.text for item in items])), None, len(items))
    except FormatError as cause:
        for item in items if len(items) > 1 else ():  # Find the text, in order to name it.
            _text_batch(collator, [item])
        raise FormatError(f"{items[0].place}: {cause}") from cause


def _listed(items: Sequence[Item]) -> str:
    count = "1 text" if len(items) == 1 else f"{len(items):,} texts"
    return (
        f"{count} ({some((item.place for item in items), 3)}) {'is' if len(items) == 1 else 'are'}"
    )
