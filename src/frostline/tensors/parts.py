"""Find the tensors inside nested values, and the plain tensors inside packed weights."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from frostline._torch_compat import tree_leaves
from frostline.tensors.shards import served
from frostline.tensors.storage import storage_of


def tensor_leaves(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among a call's arguments. Unlike `tensor_leaves`, it opens no mapping."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def is_plain_leaf(leaf: Any) -> bool:
    """Return False for an object that may hide tensors or state."""
    return leaf is None or isinstance(leaf, Tensor | int | float | str)


def needs_gradient(value: Any) -> bool:
    return any(tensor.requires_grad for tensor in tensor_leaves(value))


def flatten(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the plain tensors in a `state_dict`. A part's key is its owner's key and its name.

    These keys are stored in ledgers and checkpoints, so they must not change. A sharded
    parameter of an engine stands for its whole, and has no parts.
    """
    return dict(part for key, value in state.items() for part in _parts(key, value))


def _parts(key: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    inside: Mapping[Any, Any] = {}
    if isinstance(value, torch.ScriptObject):
        yield from _parts(key, value.__getstate__())
    elif isinstance(value, tuple | list):
        inside = dict(enumerate(value))
    elif isinstance(value, Tensor) and storage_of(value).has_parts and not served(value):
        inside = storage_of(value).parts(value)
    elif isinstance(value, Tensor):
        yield key, value
    for name, part in inside.items():
        yield from _parts(f"{key}.{name}", part)
