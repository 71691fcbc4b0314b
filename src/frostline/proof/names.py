"""Say what a tensor's name alone shows: its usual spelling, and whether tuning has added it."""

import re
from collections.abc import Iterable

from frostline.proof.prefixes import align

_SPELLINGS = [
    (re.compile(pattern), usual)
    for pattern, usual in (
        (r"^base_model\.model\.", ""),
        (r"\.(token_adapter|base_layer|modules_to_save\.[^.]+)(?=\.)", ""),
        (r"\.gamma$", ".weight"),
        (r"\.beta$", ".bias"),
        (r"\.parametrizations\.(\w+)\.original0$", r".\1_g"),
        (r"\.parametrizations\.(\w+)\.original1$", r".\1_v"),
        (r"\.parametrizations\.(\w+)\.original$", r".\1_orig"),
    )
]
_ADAPTER = re.compile(
    r"(?:^|\.)((?:(?:rand|vb|de|gra)?lora|ia3|hada|lokr|b?oft|vera|fourierft|hra|bone|miss|shira|"
    r"c3a|road|poly|waveft|ln_tuning|adaption|trainable_tokens)_\w+|prompt_(?:encoder|embeddings)|"
    r"ranknum)"
    r"(?:\.|$)"
)
# A language model's head is left out: it is pretrained, and tuning does not draw it anew.
_HEAD = re.compile(
    r"(?:[^.\d][^.]*\.)*(?!lm_head)(?:\w+_)?(?:classifier|heads?|score|fc|qa_outputs)(?:_dist)?"
    r"(?:\.[^.]+){1,3}"
)
# BERT's pooler belongs to its classifier, so a masked language model is published without one.
_POOLER = re.compile(r"(?:\w+\.)*pooler(?:\.dense)?\.(?:weight|bias)")
_DERIVED = (".position_ids", ".inv_freq", "_inv_freq", ".masked_bias", ".num_batches_tracked")

REPLACED = ".original_module."
"""PEFT keeps a module under this name, unused, while a copy of it trains."""


def usual_spelling(name: str) -> str:
    for pattern, usual in _SPELLINGS:
        name = pattern.sub(usual, name)
    return name


def _in_use(name: str) -> str:
    return usual_spelling(name).replace(REPLACED, ".")


def split_adapter(name: str) -> tuple[str, str] | None:
    """Return the layer that an adapter's tensor belongs to, and its part, such as `lora_A`."""
    if not (found := _ADAPTER.search(name)):
        return None
    is_bias = name.endswith(".bias")
    return name[: found.start()], found[1] + ".bias" * is_bias


def is_head(name: str) -> bool:
    return bool(_HEAD.fullmatch(_in_use(name)))


def is_added(name: str) -> bool:
    """Return whether this is a head's or an adapter's, which a published model need not have."""
    is_pooler = bool(_POOLER.fullmatch(_in_use(name)))
    return is_head(name) or is_pooler or split_adapter(name) is not None


def is_derived(name: str) -> bool:
    """Return whether this is a buffer that some versions of a library store, and others compute."""
    return name.endswith(_DERIVED)


def pair_names(a: Iterable[str], b: Iterable[str]) -> dict[str, str]:
    """Return, for names in `b`, the name in `a` that differs only in prefix and spelling."""
    old, new = ({n: _in_use(n) for n in side} for side in (a, b))
    first, second = align(*(list(dict.fromkeys(side.values())) for side in (old, new)))
    # Of a module and the copy that trains, the copy is the one in use.
    by_use = sorted(old, key=lambda name: REPLACED not in name)
    known = {first.names[old[name]]: name for name in by_use}
    common = {name: second.names[usual] for name, usual in new.items()}
    return {n: n if n in old else known[c] for n, c in common.items() if c in known}
