"""The torch functions that are known to treat each sample apart, and where the batch axis goes.

A rule gets the `Lead`, which is a recorded operand, and the call's own arguments. It returns the
batch axis of each operand that has one, and of the result. Other tensors are the same for all
samples. Where samples would meet, or a rule cannot tell, it raises `Mixes`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.nn.operands import tensors_in


class Mixes(Exception):
    pass


class Lead(NamedTuple):
    tensor: Tensor
    axis: int
    samples: int
    """Each has an equal stretch of the axis."""


class Flow(NamedTuple):
    operands: Sequence[tuple[Tensor, int]]
    axis: int
    """Of the result; from its end if negative."""
    shape: tuple[int, ...] | None = None
    """The result's, with -1 at the axis, for a call whose arguments hold the batch's size."""


def _require(condition: object) -> None:
    if not condition:
        raise Mixes


def _only(lead: Lead, tensor: Tensor, axis: int | None = None) -> Flow:
    _require(tensor is lead.tensor)
    return Flow([(tensor, lead.axis)], lead.axis if axis is None else axis)


def _dims(tensor: Tensor, dims: Any) -> list[int]:
    listed = [dims] if isinstance(dims, int) else list(dims or ())
    _require(listed and all(isinstance(dim, int) for dim in listed))
    return [dim % tensor.ndim for dim in listed]


def _broadcast(lead: Lead, tensors: Sequence[Tensor], inner: int = 0) -> Flow:
    """The last `inner` axes are mixed."""
    axis, length = lead.axis - lead.tensor.ndim, lead.tensor.shape[lead.axis]
    reaching = [tensor for tensor in tensors if tensor.ndim >= -axis]
    _require(axis < -inner and all(tensor.shape[axis] in (1, length) for tensor in reaching))
    return Flow([(t, t.ndim + axis) for t in reaching if t.shape[axis] == length], axis)


def _pointwise(lead: Lead, *args: Any, **kwargs: Any) -> Flow:
    return _broadcast(lead, list(tensors_in((*args, *kwargs.values()))))


def _unary(lead: Lead, input: Tensor, *args: Any, **kwargs: Any) -> Flow:
    return _only(lead, input)


def _dropout(lead: Lead, input: Tensor, p: float = 0.5, training: bool = True, **_: Any) -> Flow:
    _require(not training or p == 0)
    return _only(lead, input)


def _linear(lead: Lead, input: Tensor, weight: Tensor, bias: Any = None) -> Flow:
    _require(lead.axis < input.ndim - 1)
    return _only(lead, input)


def _addmm(lead: Lead, input: Tensor, mat1: Tensor, mat2: Tensor) -> Flow:
    _require(input.ndim == 1)
    return _linear(lead, mat1, mat2)


def _embedding(lead: Lead, input: Tensor, weight: Tensor, **kwargs: Any) -> Flow:
    _require(kwargs.get("max_norm") is None)
    return _only(lead, input)


def _layer_norm(lead: Lead, input: Tensor, normalized_shape: Any, *_: Any, **__: Any) -> Flow:
    _require(lead.axis < input.ndim - len(normalized_shape))
    return _only(lead, input)


def _batch_first(least: int) -> Callable[..., Flow]:
    """With fewer dimensions, PyTorch takes the input for one sample."""

    def rule(lead: Lead, input: Tensor, *args: Any, **kwargs: Any) -> Flow:
        _require(lead.axis == 0 and input.ndim >= least and not kwargs.get("return_indices"))
        return _only(lead, input)

    return rule


def _batch_norm(lead: Lead, input: Tensor, mean: Any, variance: Any, **kwargs: Any) -> Flow:
    _require(lead.axis != 1 and not kwargs["training"])
    return _only(lead, input)


def _pad(lead: Lead, input: Tensor, pad: Sequence[int], *_: Any, **__: Any) -> Flow:
    _require(lead.axis < input.ndim - len(pad) // 2)
    return _only(lead, input)


def _along(lead: Lead, input: Tensor, dim: Any = None, *_: Any, **__: Any) -> Flow:
    _require(lead.axis not in _dims(input, dim))
    return _only(lead, input)


def _split(lead: Lead, input: Tensor, sizes: Any, dim: int = 0) -> Flow:
    return _along(lead, input, dim)


def _normalize(lead: Lead, input: Tensor, p: float = 2.0, dim: Any = 1, **_: Any) -> Flow:
    return _along(lead, input, dim)


def _reduce(lead: Lead, input: Tensor, dim: Any = None, keepdim: bool = False) -> Flow:
    dims = _dims(input, dim)
    _require(lead.axis not in dims)
    return _only(lead, input, lead.axis - (not keepdim) * sum(d < lead.axis for d in dims))


def _unbind(lead: Lead, input: Tensor, dim: int = 0) -> Flow:
    return _reduce(lead, input, dim)


def _matmul(lead: Lead, input: Tensor, other: Tensor) -> Flow:
    if other.ndim == 2:
        return _linear(lead, input, other)
    _require(min(input.ndim, other.ndim) >= 2)
    return _broadcast(lead, (input, other), inner=2)


def _attention(
    lead: Lead,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *_: Any,
    **kwargs: Any,
) -> Flow:
    _require(dropout_p == 0)
    return _broadcast(
        lead, list(tensors_in((q, k, v, attn_mask))), 2 + bool(kwargs.get("enable_gqa"))
    )


def _multi_head(lead: Lead, q: Tensor, k: Tensor, v: Tensor, *_: Any, **kwargs: Any) -> Flow:
    mask, padding = kwargs["attn_mask"], kwargs["key_padding_mask"]
    _require(lead.axis == 1 and q.ndim == 3 and (mask is None or mask.ndim == 2))
    _require(not kwargs["training"] and not kwargs["need_weights"])
    _require(kwargs["static_k"] is None and kwargs["static_v"] is None)
    return Flow([(q, 1), (k, 1), (v, 1), *([] if padding is None else [(padding, 0)])], 1)


def _cat(lead: Lead, tensors: Sequence[Tensor], dim: int = 0) -> Flow:
    _require(lead.axis != dim % lead.tensor.ndim)
    _require(all(tensor.ndim == lead.tensor.ndim for tensor in tensors))
    return Flow([(tensor, lead.axis) for tensor in tensors], lead.axis)


def _stack(lead: Lead, tensors: Sequence[Tensor], dim: int = 0) -> Flow:
    _require(all(tensor.shape == lead.tensor.shape for tensor in tensors))
    is_before = dim % (lead.tensor.ndim + 1) <= lead.axis
    return Flow([(tensor, lead.axis) for tensor in tensors], lead.axis + is_before)


def _transpose(lead: Lead, input: Tensor, dim0: int, dim1: int) -> Flow:
    first, second = _dims(input, (dim0, dim1))
    return _only(lead, input, {first: second, second: first}.get(lead.axis, lead.axis))


def _permute(lead: Lead, input: Tensor, *order: Any, dims: Any = None) -> Flow:
    given = dims or (order if len(order) > 1 else order[0])
    return _only(lead, input, _dims(input, given).index(lead.axis))


def _index(lead: Lead, input: Tensor, key: Any) -> Flow:
    parts = list(key) if isinstance(key, tuple) else [key]
    _require(all(p is None or p is ... or type(p) in (int, slice) for p in parts))
    at = next((number for number, part in enumerate(parts) if part is ...), len(parts))
    named = sum(part is not None and part is not ... for part in parts)
    parts[at : at + 1] = [slice(None)] * (input.ndim - named)
    at = [number for number, part in enumerate(parts) if part is not None][lead.axis]
    _require(parts[at] == slice(None))
    return _only(lead, input, sum(not isinstance(part, int) for part in parts[:at]))


def _reshaped(func: Any) -> Callable[..., Flow]:
    """Samples stay apart if some axis of the result has as many elements before it."""

    def rule(lead: Lead, input: Tensor, *args: Any, **kwargs: Any) -> Flow:
        _require(not any(isinstance(a, torch.dtype | Tensor) for a in (*args, *kwargs.values())))
        shape = func(torch.empty(input.shape, device="meta"), *args, **kwargs).shape
        before = math.prod(input.shape[: lead.axis])
        for axis, length in enumerate(shape):
            if math.prod(shape[:axis]) == before and length % lead.samples == 0:
                flow = _only(lead, input, axis)
                return flow._replace(shape=(*shape[:axis], -1, *shape[axis + 1 :]))
        raise Mixes

    return rule


def _named(*names: str) -> list[Any]:
    homes = torch, Tensor, F
    return [getattr(home, name) for name in names for home in homes if hasattr(home, name)]


_POINTWISE = _named(
    *("add", "sub", "mul", "div", "true_divide", "pow", "neg", "where", "masked_fill", "addcmul"),
    *(
        "__rsub__",
        "__rtruediv__",
        "__rdiv__",
        "__pow__",
        "clamp",
        "clamp_min",
        "maximum",
        "minimum",
    ),
    *("abs", "sqrt", "rsqrt", "square", "exp", "log", "erf", "sin", "cos", "tanh", "sigmoid"),
    *("relu", "relu6", "leaky_relu", "hardtanh", "elu", "selu", "gelu", "silu", "mish"),
    *("softplus", "hardswish", "hardsigmoid"),
)
IN_PLACE = {
    func: getattr(Tensor, func.__name__.removesuffix("_"))
    for func in _named(
        "add_", "sub_", "mul_", "div_", "relu_", "sigmoid_", "masked_fill_", "clamp_"
    )
}
STARTS = frozenset((F.linear, F.embedding, F.conv1d, F.conv3d, F.layer_norm))
"""With frozen weights, these begin a record."""
RULES: dict[Any, Callable[..., Flow]] = {
    **dict.fromkeys((*_POINTWISE, *IN_PLACE), _pointwise),
    **dict.fromkeys((Tensor.contiguous, Tensor.clone, Tensor.float, Tensor.to), _unary),
    **dict.fromkeys((F.dropout, F.dropout1d, F.dropout2d, F.dropout3d), _dropout),
    **dict.fromkeys((F.layer_norm, F.rms_norm), _layer_norm),
    **dict.fromkeys((F.group_norm, F.interpolate), _batch_first(2)),
    **dict.fromkeys((F.conv1d, F.max_pool1d, F.avg_pool1d, F.adaptive_avg_pool1d), _batch_first(3)),
    **dict.fromkeys((F.conv2d, F.conv_transpose2d, F.max_pool2d, F.avg_pool2d), _batch_first(4)),
    **dict.fromkeys((F.adaptive_avg_pool2d, F.adaptive_max_pool2d), _batch_first(4)),
    **dict.fromkeys((F.conv3d, F.max_pool3d, F.avg_pool3d, F.adaptive_avg_pool3d), _batch_first(5)),
    **dict.fromkeys(_named("softmax", "log_softmax", "cumsum"), _along),
    **dict.fromkeys(_named("mean", "sum", "amax"), _reduce),
    **dict.fromkeys(_named("matmul", "bmm"), _matmul),
    **dict.fromkeys(_named("chunk", "split"), _split),
    **dict.fromkeys(_named("unbind"), _unbind),
    **dict.fromkeys(_named("cat", "concat"), _cat),
    **dict.fromkeys(_named("transpose"), _transpose),
    **dict.fromkeys(_named("permute"), _permute),
    **{
        f: _reshaped(f)
        for f in _named("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
    },
    torch.stack: _stack,
    F.linear: _linear,
    torch.addmm: _addmm,
    F.embedding: _embedding,
    F.batch_norm: _batch_norm,
    F.pad: _pad,
    F.normalize: _normalize,
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _multi_head,
    Tensor.__getitem__: _index,
}
