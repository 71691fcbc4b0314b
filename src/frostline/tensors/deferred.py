"""Stand in for a tensor whose values stay in a file, so that a model takes no memory until it is
sharded. Each operation reads the values anew, and what is written goes to a temporary file.

A write through a view would be lost. Only the matrices inside a model's blocks are deferred, which
loaders and adapters replace whole or leave alone.
"""

import tempfile
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import IO, Any

import torch
from torch import Tensor, nn

from frostline._torch_compat import disable_subclass_function, tree_map_only

_PROPERTIES_WITH_VALUES = frozenset(("T", "mT", "H", "mH", "real", "imag"))
_WITHOUT_VALUES = frozenset(
    (
        *("dim", "size", "numel", "nelement", "element_size", "stride", "storage_offset"),
        *("is_floating_point", "is_complex", "is_inference", "requires_grad_", "get_device"),
        *("untyped_storage", "data_ptr", "__len__", "__hash__", "__set__"),
    )
)
_CONVERSIONS = frozenset(("to", "float", "half", "bfloat16"))
_ASSIGNMENTS = frozenset(("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"))


@dataclass
class _Source:
    """A tensor shares its source with its `data`, so that a write to either reaches both."""

    read: Callable[[], Tensor]


class DeferredTensor(Tensor):
    source: _Source

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with disable_subclass_function():
            first = args[0] if args else kwargs.get("tensor")  # `nn.init` passes it by name.
            if isinstance(first, cls):
                result = _without_reading(first, func, name, args, kwargs)
                if result is not NotImplemented:
                    return result
            values: dict[int, Tensor] = {}

            def read(tensor: DeferredTensor) -> Tensor:
                if id(tensor) not in values:
                    values[id(tensor)] = tensor.source.read()
                return values[id(tensor)]

            is_write = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
            if is_write := is_write and isinstance(first, cls):
                values[id(first)] = first.source.read().clone()
            args, kwargs = tree_map_only(cls, read, (args, kwargs))
            result = func(*args, **kwargs)
            if is_write:
                first.source.read = _spill(values[id(first)])
            return first if is_write else result


def deferred(shape: Iterable[int], dtype: torch.dtype, read: Callable[[], Tensor]) -> Tensor:
    return _with_source(torch.zeros((), dtype=dtype).expand(*shape), _Source(read))


def has_deferred(module: nn.Module) -> bool:
    return any(isinstance(tensor, DeferredTensor) for tensor in module.parameters())


def materialize(tensors: Iterable[Tensor]) -> None:
    """Turn those that are deferred into ordinary tensors, in place."""
    for tensor in tensors:
        if isinstance(tensor, DeferredTensor):
            tensor.data = tensor.source.read().clone()


def _with_source(placeholder: Tensor, source: _Source) -> DeferredTensor:
    result: Any = placeholder.as_subclass(DeferredTensor)
    result.source = source
    return result


def _without_reading(tensor: Any, func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Return the result of a call that needs no values, or else NotImplemented."""
    attribute = getattr(getattr(func, "__self__", None), "__name__", "")
    if (name, attribute) == ("__set__", "data"):
        return _set_data(tensor, args[1])
    is_all = name == "__getitem__" and args[1] is ...
    if name == "detach" or is_all or (name, attribute) == ("__get__", "data"):
        return _with_source(Tensor.detach(tensor), tensor.source)
    if name in _WITHOUT_VALUES or (name == "__get__" and attribute not in _PROPERTIES_WITH_VALUES):
        return func(*args, **kwargs)
    if name == "copy_" and isinstance(args[1], DeferredTensor) and args[1].shape == tensor.shape:
        tensor.source.read = _converted(args[1].source.read, tensor.dtype)
        return tensor
    if name in _CONVERSIONS:
        like = func(torch.empty(0, dtype=tensor.dtype), *args[1:], **kwargs)
        if like.is_cpu and like.dtype != tensor.dtype:
            return deferred(tensor.shape, like.dtype, _converted(tensor.source.read, like.dtype))
        if like.is_cpu and not kwargs.get("copy"):
            return tensor
    return NotImplemented


def _converted(read: Callable[[], Tensor], dtype: torch.dtype) -> Callable[[], Tensor]:
    return lambda: read().to(dtype)


def _set_data(tensor: Any, other: Tensor) -> None:
    tensor.data = other
    if isinstance(other, DeferredTensor):
        tensor.source = other.source
    else:
        kind = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
        del tensor.source
        tensor.__class__ = kind


def _spill(values: Tensor) -> Callable[[], Tensor]:
    """Write the values to a file without a name, and return what reads them."""
    file, shape, dtype = _spill_file(), values.shape, values.dtype
    start = file.seek(0, 2)
    file.write(values.detach().contiguous().view(-1).view(torch.uint8).numpy().data)

    def read() -> Tensor:
        result = torch.empty(shape, dtype=dtype)
        file.seek(start)
        file.readinto(result.view(-1).view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        return result.clone()  # After `numpy()`, the memory could never be resized.

    return read


@cache
def _spill_file() -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(_spill_file, file.close)
    return file
