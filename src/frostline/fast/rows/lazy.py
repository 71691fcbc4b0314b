"""The tensors that stand for recorded values in the model's code."""

import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeGuard

from torch import Tensor

from frostline._torch_compat import (
    disable_subclass_function,
    make_wrapper_subclass,
    tree_leaves,
    tree_map_only,
    use_count,
)
from frostline.fast.node import turn_into
from frostline.fast.rows.node import RowNode

_OWN_ATTRIBUTES = ("row_node", "row_compute")


class UnseenUseError(RuntimeError):
    """Code that frostline cannot watch has used a lazy tensor, and would lose its gradient."""


class RowTensor(Tensor):
    """Has a shape and no values. The prefix keeps its attributes apart from any of the model's."""

    row_node: RowNode
    row_compute: Callable[[list["RowTensor"], str], None]
    row_value: Tensor | None = None
    """The computed value, where this object could not be turned into it."""

    # A model asks for these all the time, and here they cost no call of the interceptor.
    shape = property(attrgetter("row_node.meta.shape"))
    dtype = property(attrgetter("row_node.meta.dtype"))
    device = property(attrgetter("row_node.meta.device"))
    ndim = property(lambda self: len(self.shape))
    requires_grad = property(
        attrgetter("row_node.requires_grad"), lambda self, value: self.requires_grad_(value)
    )

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        return computed(self, "grad_fn").grad_fn if self.requires_grad else None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Serve a use that the interceptor did not see, as in another thread."""
        args, kwargs = computed((args, kwargs or {}), name_of(func))
        with disable_subclass_function():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Refuse a use by compiled code. It comes below autograd, too late to add a history."""
        given = args, kwargs or {}
        lazy = (leaf for leaf in tree_leaves(given) if type(leaf) is RowTensor)
        if any(is_pending(tensor) or tensor.requires_grad for tensor in lazy):
            raise UnseenUseError(f"code outside Python calls {func} on a hidden state")
        args, kwargs = computed(given, str(func))
        return func(*args, **kwargs)


def name_of(func: Any) -> str:
    """Return the name of a torch function, or of the property that it reads."""
    name = getattr(func, "__name__", "a call")
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def lazy_tensor(node: RowNode, compute: Callable[[list[RowTensor], str], None]) -> RowTensor:
    meta = node.meta
    tensor = make_wrapper_subclass(
        RowTensor, meta.shape, meta.strides, dtype=meta.dtype, device=meta.device
    )
    tensor.row_node, tensor.row_compute, node.tensor = node, compute, weakref.ref(tensor)
    return tensor


def computed(values: Any, cause: str) -> Any:
    """Return the values with an ordinary tensor for each lazy one. `cause` is what reads them."""
    for tensor in (lazy := [leaf for leaf in tree_leaves(values) if type(leaf) is RowTensor]):
        if is_pending(tensor):
            tensor.row_compute([t for t in lazy if is_pending(t)], cause)
    if any(type(tensor) is RowTensor for tensor in lazy):
        return tree_map_only(RowTensor, attrgetter("row_value"), values)
    return values


def is_pending(tensor: Any) -> TypeGuard[RowTensor]:
    return type(tensor) is RowTensor and tensor.row_value is None


def materialize(node: RowNode, value: Tensor) -> Tensor:
    """Turn the node's lazy tensor into the value, in place. Return the tensor that now has it."""
    lazy = node.tensor() if node.tensor else None
    node.tensor = None
    if lazy is None:
        return value
    # While autograd or a weak reference holds either, the lazy tensor forwards to the value.
    is_held = use_count(lazy) != 1 or use_count(value) != 1 or weakref.getweakrefs(lazy)
    if is_held or not turn_into(lazy, value, _OWN_ATTRIBUTES):
        lazy.row_value = value
        return value
    return lazy
