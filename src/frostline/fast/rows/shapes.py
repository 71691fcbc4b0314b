"""Record the calls that only change a tensor's shape, type or layout, or pick some of its rows."""

import math
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline._torch_compat import is_view
from frostline.fast import axes
from frostline.fast.operations import TorchCall
from frostline.fast.rows.calls import once, overwrite, record_call
from frostline.fast.rows.lazy import RowTensor, lazy_tensor
from frostline.fast.rows.meta import RowMeta, dense_strides
from frostline.fast.rows.node import RowNode
from frostline.fast.rows.operations import Reshape, Whole
from frostline.fast.rows.recorder import Recorder, meta_like, require

_ALL = slice(None)
RESHAPE, _EXPAND = Reshape(), Reshape(expands=True)


def record_reshape(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> RowNode:
    node = recorder.node_of(args[0])

    def find() -> tuple[RowMeta, Any]:
        require(not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())))
        # The strides that PyTorch's kernels would give are not always known, so `view` may copy.
        shape = func(torch.empty(node.meta.shape, device="meta"), *args[1:], **kwargs).shape
        given = node.meta.empty().reshape(shape)
        meta = meta_like(node.meta, shape, _token_axis(node.meta, shape), given.stride())
        return meta, methodcaller("reshape", shape) if is_view(given) else None

    meta, as_view = once(func, args, kwargs, find)[0]
    return recorder.add(meta, RESHAPE, [node], as_view)


def record_expand(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> RowNode:
    node = recorder.node_of(args[0])
    given = func(node.meta.empty(), *args[1:], **kwargs)
    require(given.ndim == len(node.meta.shape) > 0)
    meta = meta_like(node.meta, given.shape, node.meta.token_axis, given.stride())
    require(meta.grid == node.meta.grid)
    return recorder.add(meta, _EXPAND, [node], methodcaller("expand", given.shape))


def record_contiguous(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    node = recorder.node_of(args[0])
    require(len(args) == 1 and not kwargs)
    return args[0] if node.meta.empty().is_contiguous() else _copy(recorder, node, ())


def record_clone(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> RowNode:
    node = recorder.node_of(args[0])
    require(len(args) == 1 and not kwargs)
    return _copy(recorder, node, node.meta.strides)


def record_cat(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> RowNode:
    """A key-value cache and partial rotary embeddings join a tensor to an empty one."""
    tensors = [tensor for tensor in args[0] if all(tensor.shape) or tensor.requires_grad]
    if len(tensors) == 1 and all(tensor.dtype == tensors[0].dtype for tensor in args[0]):
        return _copy(recorder, recorder.node_of(tensors[0]), ())
    return record_call(axes.cat, False, recorder, func, args, kwargs)


def record_conversion(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    meta = recorder.node_of(args[0]).meta

    def find() -> torch.dtype:
        require(kwargs.keys() <= {"dtype", "device", "non_blocking"} and len(args) < 4)
        given = func(torch.empty(0, dtype=meta.dtype, device=meta.device), *args[1:], **kwargs)
        require(given.device == meta.device)
        return given.dtype

    if (dtype := once(func, args, kwargs, find)[0]) == meta.dtype:
        return args[0]
    return record_call(axes.pointwise, False, recorder, Tensor.to, (args[0], dtype), {})


def record_detach(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> RowNode:
    node = record_call(axes.pointwise, True, recorder, func, args, kwargs)
    node.requires_grad = False
    return node


def record_gradient_flag(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Tensor:
    """Note that a tensor needs a gradient. It gets one only if some code keeps the tensor."""
    node = recorder.node_of(args[0])
    require(all((*args[1:], *kwargs.values())) and node.meta.dtype.is_floating_point)
    if not node.requires_grad:
        leaf = _copy(recorder, node, ())
        overwrite(recorder, args[0], leaf)
        leaf.requires_grad = True
    return args[0]


def record_index(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    """Record indexing in two steps: along the axes of the rows, and then within each row."""
    tensor, key = args
    node, parts = recorder.node_of(tensor), list(key) if type(key) is tuple else [key]
    meta = node.meta
    if type(key) is int and _is_stack(node):
        return _part_of_stack(recorder, tensor, key)
    if any(isinstance(part, Tensor | list) for part in parts):
        return _pick_rows(recorder, node, parts)
    require(all(part is None or part is ... or type(part) in (int, slice) for part in parts))
    if not all(shape := once((None, func), args, kwargs, lambda: meta.empty()[key].shape)[0]):
        return torch.empty(shape, dtype=meta.dtype, device=meta.device)
    at = parts.index(...) if ... in parts else len(parts)
    named = sum(part is not None and part is not ... for part in parts)
    require(0 < len(meta.shape) >= named)
    parts[at : at + 1] = [_ALL] * (len(meta.shape) - named)
    places = [place for place, part in enumerate(parts) if part is not None]
    outer = [_ALL] * len(meta.shape)
    for axis in meta.row_axes:
        part, parts[places[axis]], length = parts[places[axis]], _ALL, meta.shape[axis]
        if type(part) is int or part.indices(length) != (0, length, 1):
            outer[axis] = part
    if outer != [_ALL] * len(outer):
        node = _slice_rows(recorder, node, tuple(outer))
        if len(node.meta.shape) < len(meta.shape):
            del parts[places[meta.token_axis]]
        if parts == [_ALL] * len(parts):
            return node
        tensor = lazy_tensor(node, tensor.row_compute)
    if parts == [_ALL] * len(parts):
        return recorder.add(meta, RESHAPE, [node], itemgetter(...))
    return record_call(axes.index, True, recorder, func, (tensor, tuple(parts)), {})


def record_permute(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> RowNode:
    """Attention often puts the axis that counts queries, keys and values before the samples'."""
    try:
        return record_call(axes.permute, True, recorder, func, args, kwargs)
    except axes.NotPerSampleError:
        node, order = recorder.node_of(args[0]), args[1] if len(args) == 2 else args[1:]
    order = tuple(axis % len(node.meta.shape) for axis in order)
    require(order[1] == 0 and order[0] != node.meta.token_axis)
    call = TorchCall.capture(Tensor.permute, (args[0], order), {}, [])
    given, operation = call(node.meta.empty()), Whole(call, f"permute in {recorder.locate()}")
    meta = meta_like(node.meta, given.shape, 0, given.stride())
    stack = recorder.add(meta, operation, [node], call)
    stack.samples = 0
    return stack


def record_unbind(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    if _is_stack(recorder.node_of(args[0])) and not any((*args[1:], *kwargs.values())):
        return tuple(_part_of_stack(recorder, args[0], n) for n in range(args[0].shape[0]))
    return record_call(axes.unbind, True, recorder, func, args, kwargs)


def stand_in_for(tensor: Any) -> Any:
    """Return a tensor without values for a lazy one of which only the shape or type is read."""
    return tensor.row_node.meta.empty(tensor.device) if type(tensor) is RowTensor else tensor


def _copy(recorder: Recorder, node: RowNode, order: tuple[int, ...]) -> RowNode:
    meta = node.meta
    require(meta.shape)
    strides = dense_strides(meta.shape, order)
    return recorder.add(meta_like(meta, meta.shape, meta.token_axis, strides), RESHAPE, [node])


def _is_stack(node: RowNode) -> bool:
    is_permuted = type(node.operation) is Whole and node.operation.call.function is Tensor.permute
    return is_permuted and node.has_grad_mode == torch.is_grad_enabled()


def _part_of_stack(recorder: Recorder, tensor: Any, number: int) -> RowNode:
    """Take the part before permuting, so that the samples stay on the first axis."""
    stack = tensor.row_node
    source, (first, *others) = stack.inputs[0], stack.operation.call.args[1]
    require(not stack.gradient_hooks)
    key = (*[_ALL] * first, number)
    whole = source.tensor() if source.is_held else lazy_tensor(source, tensor.row_compute)
    part = record_index(recorder, Tensor.__getitem__, (whole, key), {})
    given = lazy_tensor(part, tensor.row_compute), *[axis - (axis > first) for axis in others]
    return record_call(axes.permute, True, recorder, Tensor.permute, given, {})


def _token_axis(meta: RowMeta, shape: torch.Size) -> int:
    """Return the token axis of a reshaped tensor, if its rows are the same ones."""
    require(shape and meta.shape)
    before = math.prod(meta.shape[1 : meta.token_axis])
    if before == 1 and shape[0] == meta.rows:
        return 0
    require(before == 1 or shape[0] == meta.shape[0])
    for axis in range(1, len(shape)):
        if math.prod(shape[1:axis]) == before and shape[0] * shape[axis] == meta.rows:
            return axis
    raise axes.NotPerSampleError


def _slice_rows(recorder: Recorder, node: RowNode, key: tuple[Any, ...]) -> RowNode:
    meta, given = node.meta, node.meta.empty()[key]
    require(type(key[0]) is slice)
    sources = np.arange(meta.rows).reshape(meta.grid)[tuple(key[axis] for axis in meta.row_axes)]
    token_axis = meta.token_axis if given.ndim == len(meta.shape) else 0
    result = meta_like(meta, given.shape, token_axis, given.stride())
    return recorder.gather(node, sources.reshape(-1), result, node.samples, itemgetter(key))


def _pick_rows(recorder: Recorder, node: RowNode, parts: list[Any]) -> RowNode:
    """Record indexing by tensors or lists, as of each text's last token."""
    meta = node.meta
    while parts[-1] is ... or (type(parts[-1]) is slice and parts[-1] == _ALL):
        parts.pop()
    require(meta.token_axis <= 1 and not any(p is None or p is ... for p in parts))
    key = tuple(
        recorder.host.best(recorder.plain(p)).cpu() if isinstance(p, Tensor) else p for p in parts
    )
    sources = torch.arange(meta.rows, device="cpu").view(meta.grid)[key]
    require(sources.ndim in (1, 2) and any(getattr(part, "ndim", 1) for part in key))
    result = meta_like(meta, (*sources.shape, *meta.shape[len(meta.grid) :]), sources.ndim - 1)
    return recorder.gather(node, sources.reshape(-1).numpy(), result, node.samples)
