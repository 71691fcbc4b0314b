"""Tell from a torch call which tensors it is about to write to."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.tensors.parts import tensors_in

# A tensor can answer these calls without its values.
QUERIES = frozenset(
    (
        *(Tensor.dim, Tensor.size, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
        torch.is_floating_point,
        *(
            getattr(Tensor, name).__get__
            for name in ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad_fn")
        ),
        *(Tensor.is_cuda.__get__, Tensor.is_cpu.__get__, Tensor.is_nested.__get__),  # type: ignore[attr-defined]
    )
)

_WRITING_METHODS = frozenset(
    ("__setitem__", "__set__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__")
)
# These hand out the memory itself, after which a write cannot be seen.
_EXPOSING_METHODS = frozenset(("numpy", "__array__"))
_WRITING_BY_OPTION = frozenset((F.embedding, F.embedding_bag, F.batch_norm, F.instance_norm))

_SWAPPING = frozenset((Tensor.data.__set__, Tensor.set_))  # type: ignore[attr-defined]
# These look like writes, and change no value.
_HARMLESS = frozenset((Tensor.requires_grad.__set__, Tensor.grad.__set__, Tensor.requires_grad_))  # type: ignore[attr-defined,union-attr]


def swaps_memory(func: Any) -> bool:
    """Return whether the call points its first argument at other memory."""
    return func in _SWAPPING


def changes_gradient_flag(func: Any) -> bool:
    return func in _HARMLESS


def exposes(func: Any) -> bool:
    return getattr(func, "__name__", "") in _EXPOSING_METHODS


def only_reads(func: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the call is sure to write to nothing, whatever its positional arguments."""
    if kwargs and ("out" in kwargs or kwargs.get("inplace")):
        return False
    return func not in _WRITING_BY_OPTION and not _writes_first_argument(
        getattr(func, "__name__", "")
    )


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if func in _HARMLESS:
        return []
    targets: list[Any] = [kwargs.get("out")]
    if _writes_first_argument(getattr(func, "__name__", "")) or kwargs.get("inplace"):
        targets.append(args[0] if args else next(iter(kwargs.values()), None))
    elif func in (F.embedding, F.embedding_bag) and kwargs["max_norm"] is not None:
        targets.append(args[1])
    elif func is F.batch_norm and kwargs["training"]:
        targets += args[1:3]
    elif func is F.instance_norm and kwargs["use_input_stats"]:
        targets += [kwargs["running_mean"], kwargs["running_var"]]
    return list(tensors_in(targets))


@lru_cache(maxsize=4096)
def _writes_first_argument(name: str) -> bool:
    name = name.partition(".")[0]  # An operator's overload, as in `add_.Tensor`.
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name in _WRITING_METHODS or name in _EXPOSING_METHODS
