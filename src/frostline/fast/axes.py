"""The rules that follow the batch axis through a torch call.

A rule gets one operand whose batch axis is known, and then the call's own arguments. It returns the
batch axis of each operand that has one, and of the result. Other tensors are the same for all
samples. Where samples would be mixed, or a rule cannot tell, it raises `NotPerSampleError`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline.tensors.parts import tensors_in


class NotPerSampleError(Exception):
    """A call may mix samples, or cannot be recorded for another reason."""


class Batched(NamedTuple):
    """Holds an operand whose batch axis is known."""

    tensor: Tensor
    axis: int
    samples: int
    """The number of samples, each of which has an equal part of the axis."""


class Axes(NamedTuple):
    """Says where the batch axis lies in the operands and the result of a call."""

    operands: Sequence[tuple[Tensor, int]]
    result: int
    """It counts from the last axis if it is negative."""
    shape: tuple[int, ...] | None = None
    """The result's shape with -1 at the batch axis, if the arguments hold the batch size."""


Rule = Callable[..., Axes]


def _require(condition: object) -> None:
    if not condition:
        raise NotPerSampleError


def _only(batch: Batched, tensor: Tensor, axis: int | None = None) -> Axes:
    _require(tensor is batch.tensor)
    return Axes([(tensor, batch.axis)], batch.axis if axis is None else axis)


def _dims(tensor: Tensor, dims: Any) -> list[int]:
    listed = [dims] if isinstance(dims, int) else list(dims or ())
    _require(listed and all(isinstance(dim, int) for dim in listed))
    return [dim % tensor.ndim for dim in listed]


def _broadcast(batch: Batched, tensors: Sequence[Tensor], inner: int = 0) -> Axes:
    """Follow operands that broadcast against each other, where the last `inner` axes are mixed."""
    axis, length = batch.axis - batch.tensor.ndim, batch.tensor.shape[batch.axis]
    reaching = [tensor for tensor in tensors if tensor.ndim >= -axis]
    _require(axis < -inner and all(tensor.shape[axis] in (1, length) for tensor in reaching))
    return Axes([(t, t.ndim + axis) for t in reaching if t.shape[axis] == length], axis)


def pointwise(batch: Batched, *args: Any, **kwargs: Any) -> Axes:
    return _broadcast(batch, list(tensors_in((*args, *kwargs.values()))))


def unary(batch: Batched, input: Tensor, *args: Any, **kwargs: Any) -> Axes:
    return _only(batch, input)


def dropout(batch: Batched, input: Tensor, p: float = 0.5, training: bool = True, **_: Any) -> Axes:
    _require(not training or p == 0)
    return _only(batch, input)


def linear(batch: Batched, input: Tensor, weight: Tensor, bias: Any = None) -> Axes:
    _require(batch.axis < input.ndim - 1)
    return _only(batch, input)


def addmm(batch: Batched, input: Tensor, mat1: Tensor, mat2: Tensor) -> Axes:
    _require(input.ndim == 1)
    return linear(batch, mat1, mat2)


def embedding(batch: Batched, input: Tensor, weight: Tensor, **kwargs: Any) -> Axes:
    _require(kwargs.get("max_norm") is None)
    return _only(batch, input)


def layer_norm(batch: Batched, input: Tensor, normalized_shape: Any, *_: Any, **__: Any) -> Axes:
    _require(batch.axis < input.ndim - len(normalized_shape))
    return _only(batch, input)


def batch_first(least: int) -> Rule:
    """Return the rule of a layer that takes an input of under `least` dimensions for one sample."""

    def rule(batch: Batched, input: Tensor, *args: Any, **kwargs: Any) -> Axes:
        _require(batch.axis == 0 and input.ndim >= least and not kwargs.get("return_indices"))
        return _only(batch, input)

    return rule


def batch_norm(batch: Batched, input: Tensor, mean: Any, variance: Any, **kwargs: Any) -> Axes:
    _require(batch.axis != 1 and not kwargs["training"])
    return _only(batch, input)


def pad(batch: Batched, input: Tensor, pad: Sequence[int], *_: Any, **__: Any) -> Axes:
    _require(batch.axis < input.ndim - len(pad) // 2)
    return _only(batch, input)


def along(batch: Batched, input: Tensor, dim: Any = None, *_: Any, **__: Any) -> Axes:
    _require(batch.axis not in _dims(input, dim))
    return _only(batch, input)


def split(batch: Batched, input: Tensor, sizes: Any, dim: int = 0) -> Axes:
    return along(batch, input, dim)


def normalize(batch: Batched, input: Tensor, p: float = 2.0, dim: Any = 1, **_: Any) -> Axes:
    return along(batch, input, dim)


def reduce(batch: Batched, input: Tensor, dim: Any = None, keepdim: bool = False) -> Axes:
    dims = _dims(input, dim)
    _require(batch.axis not in dims)
    return _only(batch, input, batch.axis - (not keepdim) * sum(d < batch.axis for d in dims))


def unbind(batch: Batched, input: Tensor, dim: int = 0) -> Axes:
    return reduce(batch, input, dim)


def matmul(batch: Batched, input: Tensor, other: Tensor) -> Axes:
    if other.ndim == 2:
        return linear(batch, input, other)
    _require(min(input.ndim, other.ndim) >= 2)
    return _broadcast(batch, (input, other), inner=2)


def attention(
    batch: Batched,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *_: Any,
    **kwargs: Any,
) -> Axes:
    _require(dropout_p == 0)
    return _broadcast(
        batch, list(tensors_in((q, k, v, attn_mask))), 2 + bool(kwargs.get("enable_gqa"))
    )


def multi_head(batch: Batched, q: Tensor, k: Tensor, v: Tensor, *_: Any, **kwargs: Any) -> Axes:
    mask, padding = kwargs["attn_mask"], kwargs["key_padding_mask"]
    _require(batch.axis == 1 and q.ndim == 3 and (mask is None or mask.ndim == 2))
    _require(not kwargs["training"] and not kwargs["need_weights"])
    _require(kwargs["static_k"] is None and kwargs["static_v"] is None)
    return Axes([(q, 1), (k, 1), (v, 1), *([] if padding is None else [(padding, 0)])], 1)


def cat(batch: Batched, tensors: Sequence[Tensor], dim: int = 0) -> Axes:
    _require(batch.axis != dim % batch.tensor.ndim)
    _require(all(tensor.ndim == batch.tensor.ndim for tensor in tensors))
    return Axes([(tensor, batch.axis) for tensor in tensors], batch.axis)


def stack(batch: Batched, tensors: Sequence[Tensor], dim: int = 0) -> Axes:
    _require(all(tensor.shape == batch.tensor.shape for tensor in tensors))
    is_before = dim % (batch.tensor.ndim + 1) <= batch.axis
    return Axes([(tensor, batch.axis) for tensor in tensors], batch.axis + is_before)


def transpose(batch: Batched, input: Tensor, dim0: int, dim1: int) -> Axes:
    first, second = _dims(input, (dim0, dim1))
    return _only(batch, input, {first: second, second: first}.get(batch.axis, batch.axis))


def permute(batch: Batched, input: Tensor, *order: Any, dims: Any = None) -> Axes:
    given = dims or (order if len(order) > 1 else order[0])
    return _only(batch, input, _dims(input, given).index(batch.axis))


def index(batch: Batched, input: Tensor, key: Any) -> Axes:
    parts = list(key) if isinstance(key, tuple) else [key]
    _require(all(p is None or p is ... or type(p) in (int, slice) for p in parts))
    at = next((number for number, part in enumerate(parts) if part is ...), len(parts))
    named = sum(part is not None and part is not ... for part in parts)
    parts[at : at + 1] = [slice(None)] * (input.ndim - named)
    at = [number for number, part in enumerate(parts) if part is not None][batch.axis]
    _require(parts[at] == slice(None))
    return _only(batch, input, sum(not isinstance(part, int) for part in parts[:at]))


def reshape(func: Any) -> Rule:
    """Return the rule that finds an axis with as many elements before it as the batch axis has."""

    def rule(batch: Batched, input: Tensor, *args: Any, **kwargs: Any) -> Axes:
        _require(not any(isinstance(a, torch.dtype | Tensor) for a in (*args, *kwargs.values())))
        shape = func(torch.empty(input.shape, device="meta"), *args, **kwargs).shape
        before = math.prod(input.shape[: batch.axis])
        for axis, length in enumerate(shape):
            if math.prod(shape[:axis]) == before and length % batch.samples == 0:
                axes = _only(batch, input, axis)
                return axes._replace(shape=(*shape[:axis], -1, *shape[axis + 1 :]))
        raise NotPerSampleError

    return rule
