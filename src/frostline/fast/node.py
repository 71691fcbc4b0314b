"""The values that a trace records, and the tensors that stand for them in the model's code."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor

from frostline._torch_compat import disabled_torch_function, tree_map_only, use_count
from frostline.fast.cache.keys import Fingerprint

_OWN_ATTRIBUTES = ("trace_node", "trace_finish")


@dataclass(eq=False, slots=True)
class Node:
    """Holds one value of a trace: an input, or the result of an `Operation` on other nodes."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    channels_last: bool
    """The layout that PyTorch would have given it. Callers may rely on that, as `view` does."""
    samples: int
    """The number of samples along the batch `axis`, or 0 for an input that all samples share."""
    operation: Any = None
    operands: tuple["Node", ...] = ()
    axis: int = 0
    value: Tensor | None = None
    """The tensor of an input."""
    strides: tuple[int, ...] | None = None
    """The strides that it would have with two samples, unless `channels_last` says enough."""
    base: "Node | None" = None
    """The node that it is a view of."""
    has_views: bool = False
    from_trainable: bool = False
    """Whether it depends on something that trains, although it needs no gradient."""
    is_coarse: bool = False
    """Whether it is computed in a lower precision, by autocast or by rule."""
    flops: int = 0
    """The FLOPs of its own products, for one sample."""
    lazy_tensor: weakref.ref[Any] | None = None
    """The tensor that stands for it in the model's code, until it is computed."""
    slice_size: int = 0
    """The number of samples to compute at a time, or 0 for all."""
    fingerprint: Fingerprint | None = None

    @property
    def is_held(self) -> bool:
        """Return whether the model's code can still ask for its value."""
        return self.lazy_tensor is not None and self.lazy_tensor() is not None

    @property
    def is_rewritable(self) -> bool:
        """Return whether passes may change it: it is no input, and no cache key describes it."""
        return self.fingerprint is None and bool(self.operands)

    @property
    def shares_memory(self) -> bool:
        return self.base is not None or self.has_views


class LazyTensor(Tensor):
    """Has a shape and no values. The prefix keeps its attributes apart from any of the model's."""

    trace_node: Node
    trace_finish: Callable[[], None]
    """Computes this tensor, with all the others of its trace."""
    trace_value: Tensor | None = None
    """The computed value, where this object could not be turned into it."""

    __torch_function__ = disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Serve code that the interceptor cannot watch, such as TorchScript or another thread."""
        args, kwargs = tree_map_only(LazyTensor, _computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    # These read memory without going through PyTorch's dispatcher.

    def numpy(self, *args: Any, **kwargs: Any) -> Any:
        return _computed(self).numpy(*args, **kwargs)

    def tolist(self) -> Any:
        return _computed(self).tolist()

    def data_ptr(self) -> int:
        return _computed(self).data_ptr()


def is_pending(tensor: Tensor) -> TypeGuard[LazyTensor]:
    return isinstance(tensor, LazyTensor) and tensor.trace_value is None


def value_of(tensor: Tensor) -> Tensor:
    """Return the ordinary tensor for one that has been computed."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    assert tensor.trace_value is not None
    return tensor.trace_value


def materialize(node: Node, value: Tensor) -> Tensor:
    """Turn the node's lazy tensor into the value, in place. Return the tensor that now has it."""
    lazy = node.lazy_tensor() if node.lazy_tensor else None
    node.lazy_tensor = None
    if lazy is None:
        return value
    # While autograd, C++ or a weak reference holds the lazy tensor, it forwards to the value.
    is_held = lazy.requires_grad or use_count(lazy) != 1 or weakref.getweakrefs(lazy)
    if is_held or not turn_into(lazy, value, _OWN_ATTRIBUTES):
        lazy.trace_value = value
        return value
    return lazy


def turn_into(lazy: Tensor, value: Tensor, dropped: tuple[str, ...]) -> bool:
    """Make `lazy` the value, in place, and return whether that was possible. It keeps its
    attributes, apart from those `dropped`."""
    before = [(tensor, type(tensor), dict(vars(tensor))) for tensor in (lazy, value)]
    vars(lazy).clear()
    try:
        torch.utils.swap_tensors(lazy, value)
    except RuntimeError:
        # A weak reference in C++, such as the profiler's, shows only once the classes are swapped.
        for tensor, kind, attributes in before:
            tensor.__class__, tensor.__dict__ = kind, attributes
        return False
    vars(lazy).update({key: kept for key, kept in before[0][2].items() if key not in dropped})
    return True


def _computed(tensor: Tensor) -> Tensor:
    if (finish := getattr(tensor, "trace_finish", None)) is None:
        return tensor
    finish()
    return value_of(tensor)
