"""Record embeddings, linear layers, dropout, attention, pooling and losses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline.fast import axes
from frostline.fast.autocast import autocast_type, product_type
from frostline.fast.operations import TorchCall
from frostline.fast.precision.layer_calls import linear_call
from frostline.fast.rows.attention import Attention
from frostline.fast.rows.calls import once, overwrite, record_call
from frostline.fast.rows.host_values import HostValues
from frostline.fast.rows.lazy import RowTensor, computed, name_of
from frostline.fast.rows.linear import Linear
from frostline.fast.rows.loss import CrossEntropy
from frostline.fast.rows.meta import RowMeta, dense_strides
from frostline.fast.rows.node import RowNode
from frostline.fast.rows.operations import Call, Dropout, Input, Reshape, Whole, broadcast_rows
from frostline.fast.rows.recorder import NotCheckpointable, Recorder, meta_like, require
from frostline.fast.rows.shapes import RESHAPE

_LINEAR = {is_transposed: Linear(is_transposed) for is_transposed in (False, True)}


def record_linear(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> RowNode:
    call = linear_call(func, args, kwargs)
    if call is None or call.x.ndim < 2:
        raise axes.NotPerSampleError
    node = tokens_of(recorder, call.x, 1)
    meta = node.meta
    require(meta.token_axis < len(meta.shape) - 1)
    shape = *meta.shape[:-1], call.weight.shape[call.is_transposed]
    result = meta_like(_of_product(meta), shape, meta.token_axis)
    return recorder.add(result, _LINEAR[call.is_transposed], [node, *call.constants])


def _of_product(meta: RowMeta) -> RowMeta:
    """Return the meta with the type that autocast gives such a factor, if it is on."""
    dtype = product_type(meta.dtype, meta.device)
    return meta if dtype == meta.dtype else replace(meta, dtype=dtype)


def tokens_of(recorder: Recorder, tensor: Tensor, token_axis: int) -> RowNode:
    """Return the node of a lazy tensor, or one for an ordinary tensor with this token axis."""
    if type(tensor) is RowTensor:
        return recorder.node_of(tensor)
    return recorder.rows_of(tensor, meta_like(tensor, tensor.shape, token_axis), len(tensor))


def record_embedding(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> RowNode:
    ids, weight = args
    require(
        kwargs["max_norm"] is None and not kwargs["scale_grad_by_freq"] and not kwargs["sparse"]
    )
    require(weight.ndim == 2 and ids.device == weight.device and not ids.is_floating_point())
    node, call = tokens_of(recorder, ids, 1), Call(TorchCall.capture(func, args, kwargs, []))
    meta = meta_like(weight, (*ids.shape, weight.shape[1]), node.meta.token_axis)
    return recorder.add(meta, call, [node, weight])


def record_dropout(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    node, rate = recorder.node_of(args[0]), kwargs["p"]
    require(type(rate) in (int, float) and 0 <= rate < 1 and node.meta.shape)
    if not (kwargs["training"] and rate):
        return args[0]
    require(not kwargs["inplace"] or node.held_aliases == [node])
    require(not kwargs["inplace"] or node.requires_grad <= torch.is_grad_enabled())
    meta = node.meta
    meta = meta_like(meta, meta.shape, meta.token_axis, dense_strides(meta.shape, meta.strides))
    if recorder.keeps_draws:
        result = recorder.add(meta, Dropout(rate), [node, _draw(recorder, meta, rate)])
    else:
        result = recorder.add(meta, Dropout(rate, recorder.next_seed()), [node])
    return overwrite(recorder, args[0], result) if kwargs["inplace"] else result


def _draw(recorder: Recorder, meta: RowMeta, rate: float) -> Tensor:
    """Return the factors that PyTorch's dropout would have drawn for such a tensor."""
    if recorder.segment is not None:
        raise NotCheckpointable  # They would be kept, which is what the checkpoint is to avoid.
    require(meta.device.type == "cpu")
    return meta.empty(meta.device).bernoulli_(1 - rate).div_(1 - rate)


def record_attention(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> RowNode:
    names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
    given = dict(zip(names, args, strict=False)) | kwargs
    require(all(given[name].ndim == 4 for name in names[:3]))
    q, k, v = (tokens_of(recorder, given[name], 2) for name in names[:3])
    mask, rate, is_causal = computed([given.get(name) for name in names[3:]], name_of(func))
    require(given.get("enable_gqa") or q.meta.shape[1] == k.meta.shape[1])
    if mask is not None:
        types = torch.bool, _of_product(q.meta).dtype
        require(not is_causal and product_type(mask.dtype, mask.device) in types)
    meta, operation, inputs = attention_of(recorder, q, k, v, mask, bool(is_causal))
    operation.scale = given.get("scale")
    if rate and recorder.keeps_draws:
        pairs = meta_like(meta, (*meta.shape[:3], k.meta.shape[2]), 2)
        inputs.append(_draw(recorder, pairs, rate))
        operation.has_factors = True
    elif rate:
        require(rate < 1)
        operation.dropout, operation.seed = rate, recorder.next_seed()
    return recorder.add(meta, operation, inputs)


def attention_of(
    recorder: Recorder,
    q: RowNode,
    k: RowNode,
    v: RowNode,
    mask: Tensor | None,
    is_causal: bool,
    terms: Sequence[Tensor] = (),
) -> tuple[RowMeta, Attention, list[Any]]:
    """Return the meta, the operation and the inputs of attention without scale or dropout."""
    (samples, heads, queries, width), keys = q.meta.shape, k.meta.shape[2]
    like = _of_product(q.meta)
    require(
        all((n.meta.token_axis, _of_product(n.meta).dtype) == (2, like.dtype) for n in (q, k, v))
    )
    require(k.meta.shape[:3] == v.meta.shape[:3] and k.meta.shape[::3] == (samples, width))
    require(heads % k.meta.shape[1] == 0)
    if mask is not None:
        pairs = samples, heads, queries, keys
        require(torch.broadcast_shapes(mask.shape, pairs) == pairs)
    visibility = recorder.visibility(mask, terms, is_causal, samples, queries, keys)
    single_k, single_v = _unrepeated(k), _unrepeated(v)
    if single_k.meta.shape[1] == single_v.meta.shape[1]:
        k, v = single_k, single_v
    shape = samples, heads, queries, v.meta.shape[3]
    meta = meta_like(like, shape, 2, dense_strides(shape, q.meta.strides))
    has_mask = not visibility.is_whole_mask
    return meta, Attention(visibility, has_mask), [q, k, v, *[mask] * has_mask]


def _unrepeated(node: RowNode) -> RowNode:
    """Return the heads that a node repeats for grouped queries, or else the node itself."""
    chain = [node]
    while len(chain) < 4 and chain[-1].operands and chain[-1].has_grad_mode == node.has_grad_mode:
        chain.append(chain[-1].operands[0])
    if len(chain) < 4 or type(node.operation) is not Reshape or chain[2].as_view is None:
        return node
    _, expanded, widened, source = chain
    if not (type(expanded.operation) is Reshape and expanded.operation.expands):
        return node
    shape = source.meta.shape
    is_alike = source.meta.token_axis == 2 and source.requires_grad == node.requires_grad
    is_alike = is_alike and shape[2:] == node.meta.shape[2:] == expanded.meta.shape[3:]
    is_repeat = (
        widened.meta.shape == (*shape[:2], 1, *shape[2:]) and widened.meta.grid == node.meta.grid
    )
    is_repeat = is_repeat and expanded.meta.shape[:2] == shape[:2]
    is_plain = (
        type(widened.operation) is Reshape
        or getattr(widened.operation, "name", "") == "__getitem__"
    )
    return source if is_alike and is_repeat and is_plain else node


def record_matmul(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> RowNode:
    """Record a linear layer, or one of the two products of attention that is written out."""
    require(not kwargs)
    if args[1].ndim == 2:
        return record_linear(recorder, func, args, kwargs)
    left, right = nodes = [recorder.node_of(tensor) for tensor in args]
    first, second = _of_product(left.meta), _of_product(right.meta)
    require(
        len(first.shape) == len(second.shape) == 4 and first.token_axis == 2 <= second.token_axis
    )
    require(first.shape[:2] == second.shape[:2] and first.shape[3] == second.shape[2])
    require(first.dtype == second.dtype and left is not right)
    call = Whole(TorchCall.capture(torch.matmul, args, {}, []), f"matmul in {recorder.locate()}")
    return recorder.add(meta_like(first, (*first.shape[:3], second.shape[3]), 2), call, nodes)


def record_reduction(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> RowNode:
    """Record a reduction within rows or across them. Pooling reads only what its mask leaves."""
    try:
        return record_call(axes.reduce, False, recorder, func, args, kwargs)
    except axes.NotPerSampleError:
        node = record_whole(recorder, func, args, kwargs)
    assert type(node.operation) is Whole
    if masked := _masked(node.inputs[0], recorder.host):
        factor, is_kept, filler = masked
        others = [axis for axis in range(is_kept.ndim) if axis not in factor.meta.row_axes]
        kept = (is_kept.any(others) if others else is_kept).cpu().numpy()
        if len(rows := np.flatnonzero(kept.ravel()[broadcast_rows(kept.shape, factor.meta.grid)])):
            node.operation.unmasked, node.operation.filler, node.operation.reason = rows, filler, ""
    return node


def _masked(node: RowNode, host: HostValues) -> tuple[RowNode, Tensor, float] | None:
    """If the node applies a mask, return the mask's node, what it keeps, and what it fills in."""
    operation = node.operation
    masks = [o for o in node.operands if type(o.operation) is Input and not o.requires_grad]
    if type(operation) is not Call or not masks:
        return None
    if operation.name == "mul":
        return masks[0], host.best(masks[0].inputs[0]) != 0, 0
    if operation.name == "masked_fill" and node.inputs[1:] == masks[-1:]:
        filler = operation.call.args[-1]
        if type(filler) in (int, float):
            return masks[-1], ~host.best(masks[-1].inputs[0]), filler
    return None


def record_whole(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> RowNode:
    """Record a call that is known to change nothing and to give new memory, such as a loss."""
    tensors: list[Any] = []
    call = TorchCall.capture(func, args, kwargs, tensors)
    inputs = [recorder.node_of(t) if type(t) is RowTensor else t for t in tensors]
    like = next(value.meta for value in inputs if type(value) is RowNode)

    def find() -> RowMeta:
        # Autocast passes over tensors without values.
        device = like.device if autocast_type(like.device) else "meta"
        zeros = [torch.zeros((), dtype=t.dtype, device=device).expand(t.shape) for t in tensors]
        given = call(*zeros)
        require(isinstance(given, Tensor))
        return meta_like(torch.empty(0, dtype=given.dtype, device=like.device), given.shape, 0)

    reason = f"{name_of(func)} in {recorder.locate()}" if like.token_axis else ""
    node = recorder.add(once((Whole, func), args, kwargs, find)[0], Whole(call, reason), inputs)
    node.samples = 0
    return node


def record_cross_entropy(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> RowNode:
    node, labels, weights = recorder.node_of(args[0]), args[1], kwargs["weight"]
    meta, reduction = node.meta, kwargs["reduction"]
    is_by_row = (len(meta.shape), meta.token_axis) in ((2, 0), (3, 2)) and labels.shape == meta.grid
    is_plain = kwargs["size_average"] is kwargs["reduce"] is None and labels.dtype == torch.int64
    if not (is_by_row and is_plain and reduction in ("mean", "sum", "none")):
        return record_whole(recorder, func, args, kwargs)
    values = recorder.host.best(recorder.plain(labels)).cpu().numpy().flatten()
    labelled = np.flatnonzero(values != kwargs["ignore_index"])
    if not len(labelled):
        return record_whole(recorder, func, args, kwargs)
    classes = meta.shape[1]
    if meta.token_axis:
        node = recorder.add(meta_like(meta, (meta.rows, classes), 0), RESHAPE, [node])
    options = kwargs["ignore_index"], reduction, kwargs["label_smoothing"]
    inputs = [node] if weights is None else [node, weights]
    is_widened = autocast_type(meta.device) and meta.dtype != torch.float64
    like = replace(meta, dtype=torch.float32) if is_widened else meta
    result = meta_like(like, (meta.rows,) if reduction == "none" else (), 0)
    loss = recorder.add(result, CrossEntropy(values, labelled, classes, *options), inputs)
    if reduction != "none":
        loss.samples = 0
    elif meta.token_axis:
        return recorder.add(meta_like(like, meta.grid, 1), RESHAPE, [loss])
    return loss
