"""Record the calls that treat each row by itself, such as arithmetic, norms and transposes.

What a call gives is found by a trial on a few rows, once for each combination of shapes.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline.fast import axes
from frostline.fast.autocast import autocast_type
from frostline.fast.operations import TorchCall
from frostline.fast.rows.lazy import RowTensor
from frostline.fast.rows.meta import RowMeta, dense_strides
from frostline.fast.rows.node import RowNode
from frostline.fast.rows.operations import Call
from frostline.fast.rows.recorder import Recorder, meta_like, require

_MOST_REMEMBERED = 8192
_remembered: dict[Hashable, Any] = {}


class _Trial(NamedTuple):
    """Holds what is known of a call before its values are."""

    operands: list[RowMeta | None]
    """This has the meta that each tensor is broadcast to, or None if all rows share it."""
    results: list[tuple[RowMeta, Call]]
    is_sequence: bool = False


def once(func: Any, args: Any, kwargs: dict[str, Any], find: Callable[[], Any]) -> Any:
    """Return what `find` gives for calls of this kind, and the call's distinct tensors."""
    tensors: list[Tensor] = []
    signature = _signature((*args, *kwargs.values()), tensors)
    key = func, signature, autocast_type(tensors[0].device), *kwargs
    if (found := _remembered.get(key)) is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        found = _remembered[key] = find()
    return found, tensors


def record_call(
    rule: axes.Rule, is_view: bool, recorder: Recorder, func: Any, args: Any, kwargs: Any
) -> Any:
    """Record a call if its rule keeps both the samples and the tokens apart."""
    trial, tensors = once(func, args, kwargs, lambda: _try(rule, is_view, func, args, kwargs))
    samples, inputs = 0, []
    for tensor in tensors:
        if type(tensor) is RowTensor:
            samples = max(samples, tensor.row_node.samples)
    for tensor, meta in zip(tensors, trial.operands, strict=True):
        # A batch of one that is broadcast belongs to each sample of the result.
        own = meta.shape[0] if meta and meta.token_axis and samples else samples
        inputs.append(recorder.rows_of(tensor, meta, own) if meta else tensor)
    nodes = [
        recorder.add(meta, operation, list(inputs), operation.call if is_view else None)
        for meta, operation in trial.results
    ]
    return tuple(nodes) if trial.is_sequence else nodes[0]


def record_pointwise(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    node = record_call(axes.pointwise, False, recorder, func, args, kwargs)
    return overwrite(recorder, args[0], node) if kwargs.get("inplace") else node


def record_in_place(pure: Any, recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Tensor:
    recorder.node_of(args[0])
    return overwrite(recorder, args[0], record_pointwise(recorder, pure, args, kwargs))


def overwrite(recorder: Recorder, tensor: Any, node: RowNode) -> Tensor:
    """Let the tensor stand for another node, if no other tensor would have to change with it."""
    old = recorder.node_of(tensor)
    require(old.held_aliases == [old] and old.requires_grad <= node.requires_grad)
    before, after = old.meta, node.meta
    require(before.grid == after.grid and all(before.strides))
    require((before.shape, before.dtype) == (after.shape, after.dtype))
    node.meta, node.tensor, old.tensor = before, weakref.ref(tensor), None
    tensor.row_node = node
    return tensor


def _signature(values: Iterable[Any], tensors: list[Tensor]) -> Hashable:
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is RowTensor or isinstance(value, Tensor):
            number = next((n for n, known in enumerate(tensors) if known is value), None)
            if number is not None:
                parts.append(number)
                continue
            tensors.append(value)
            if kind is RowTensor:
                parts.append(value.row_node.meta)
            else:
                parts.append((kind, value.shape, value.stride(), value.dtype, value.device))
        elif isinstance(value, list | tuple):
            parts.append((_signature(value, tensors),))
        else:
            parts.append((kind, repr(value) if kind in (slice, float) else value))
    return tuple(parts)


def _try(rule: axes.Rule, is_view: bool, func: Any, args: Any, kwargs: Any) -> _Trial:
    tensors: list[Tensor] = []
    call = TorchCall.capture(func, args, kwargs, tensors)
    if rule is axes.pointwise:
        operands, token_axis = _broadcast(tensors)
    else:
        operands, token_axis = _follow(rule, tensors, args, kwargs)
    like = next(meta for meta in operands if meta)
    with torch.no_grad():
        if is_view:
            given = call(like.empty())
        else:
            given = call(*[_few_rows(t, meta) for t, meta in zip(tensors, operands, strict=True)])
    if isinstance(given, Tensor):
        return _Trial(operands, [(_result(given, like, token_axis, is_view), Call(call))])
    require(is_view)
    metas = [_result(part, like, token_axis, is_view) for part in given]
    results = [(meta, Call(replace(call, output=number))) for number, meta in enumerate(metas)]
    return _Trial(operands, results, is_sequence=True)


def _broadcast(tensors: list[Tensor]) -> tuple[list[RowMeta | None], int]:
    """Return the operands' metas and the token axis, for tensors that broadcast together."""
    shape = torch.broadcast_shapes(*[tensor.shape for tensor in tensors])
    lazy = [tensor.row_node.meta for tensor in tensors if type(tensor) is RowTensor]
    token_axis = max(meta.token_axis for meta in lazy)
    for meta in lazy:
        require(len(meta.shape) == len(shape))
        require(
            meta.token_axis == token_axis or (not meta.token_axis and meta.shape[token_axis] == 1)
        )
    row_axes = {0, token_axis} if shape else set()
    operands: list[RowMeta | None] = []
    for tensor in tensors:
        own = (1,) * (len(shape) - tensor.ndim) + tuple(tensor.shape)
        has_rows = type(tensor) is RowTensor or any(own[axis] > 1 for axis in row_axes)
        full = [shape[axis] if axis in row_axes else size for axis, size in enumerate(own)]
        operands.append(meta_like(tensor, full, token_axis) if has_rows else None)
    return operands, token_axis


def _follow(
    rule: axes.Rule, tensors: list[Tensor], args: Any, kwargs: Any
) -> tuple[list[RowMeta | None], int]:
    """Return the operands' metas and the result's token axis, by following each axis of rows."""
    first = next(tensor for tensor in tensors if type(tensor) is RowTensor)
    meta = first.row_node.meta
    found = [rule(axes.Batched(first, a, meta.shape[a]), *args, **kwargs) for a in meta.row_axes]
    require(found[0].result == 0)
    with_rows = {id(tensor) for tensor, _ in found[0].operands}
    operands: list[RowMeta | None] = []
    for tensor in tensors:
        if type(tensor) is RowTensor:
            operands.append(own := tensor.row_node.meta)
            require(id(tensor) in with_rows and own.token_axis == meta.token_axis)
        elif id(tensor) in with_rows:
            operands.append(own := meta_like(tensor, tensor.shape, meta.token_axis))
        else:
            operands.append(None)
            continue
        require(own.grid == meta.grid)
    return operands, found[-1].result


def _few_rows(tensor: Tensor, meta: RowMeta | None) -> Tensor:
    """Return ones in the tensor's layout, with at most two samples and two tokens."""
    if meta is None:
        return tensor
    missing = len(meta.shape) - tensor.ndim
    strides = tensor.row_node.meta.strides if type(tensor) is RowTensor else tensor.stride()
    sizes = enumerate(tensor.shape, missing)
    shape = [min(size, 2) if axis in meta.row_axes else size for axis, size in sizes]
    layout = shape, dense_strides(shape, strides)
    return torch.empty_strided(*layout, dtype=meta.dtype, device=meta.device).fill_(1)


def _result(given: Tensor, like: RowMeta, token_axis: int, is_view: bool) -> RowMeta:
    if is_view:
        return meta_like(like, given.shape, token_axis, given.stride())
    shape = list(given.shape)
    for axis, size in zip((0, token_axis), like.grid, strict=False):
        shape[axis] = size
    return meta_like(given, shape, token_axis, dense_strides(shape, given.stride()))
