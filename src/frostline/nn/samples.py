"""Select samples of a batch and add to them, copying whole runs of memory in either layout."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

_LEAST_FUSED_ELEMENTS = 2**17


@wrap_torch_function(lambda x, rows: (x,))
def take(x: Tensor, rows: Tensor) -> Tensor:
    """Return `x[rows]`."""
    return _Take.apply(x, rows)


@wrap_torch_function(lambda x, rows, values, divisor: (x, values))
def add_to(x: Tensor, rows: Tensor | None, values: Tensor, divisor: float) -> Tensor:
    """Return a copy of `x`, with `values / divisor` added to its `rows`, or to all."""
    if rows is None:
        is_alike = x.shape == values.shape and x.dtype == values.dtype == torch.float32
        if is_alike and divisor != 1 and x.numel() >= _LEAST_FUSED_ELEMENTS:
            return _AddDivided.apply(x, values, divisor)
        return x + (values if divisor == 1 else values / divisor)
    dtype = torch.promote_types(x.dtype, values.dtype)
    sample = torch.broadcast_shapes(x.shape[1:], values.shape[1:])
    if x.shape[1:] != sample or values.shape[1:] != sample:
        x, values = x.expand(len(x), *sample), values.expand(len(values), *sample)
    return _AddTo.apply(x.to(dtype), rows, values.to(dtype), divisor)


def _layout(x: Tensor) -> torch.memory_format:
    is_last = x.ndim == 4 and x.stride(1) == 1 and not x.is_contiguous()
    return torch.channels_last if is_last else torch.contiguous_format


def _flat(x: Tensor, layout: torch.memory_format) -> Tensor:
    """Return a matrix with a row for each sample. It is a view if `x` has that layout."""
    return (x.permute(0, 2, 3, 1) if layout == torch.channels_last else x).reshape(len(x), -1)


def _empty(like: Tensor, count: int) -> Tensor:
    shape = count, *like.shape[1:]
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=_layout(like))


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.count = rows, len(x)
        result, layout = _empty(x, len(rows)), _layout(x)
        torch.index_select(_flat(x, layout), 0, rows, out=_flat(result, layout))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        result, layout = _empty(grad, ctx.count).zero_(), _layout(grad)
        _flat(result, layout).index_copy_(0, ctx.rows, _flat(grad, layout))
        return result, None


class _AddTo(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, values: Tensor, divisor: float) -> Tensor:
        ctx.rows, ctx.divisor = rows, divisor
        result, layout = _empty(x, len(x)).copy_(x), _layout(x)
        _flat(result, layout).index_add_(0, rows, _flat(values, layout), alpha=1 / divisor)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, _Take.apply(grad, ctx.rows).div_(ctx.divisor), None


class _AddDivided(torch.autograd.Function):
    """Gives the bytes of `x + values / divisor`, with one pass over memory less."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, divisor: float) -> Tensor:
        ctx.divisor = divisor
        return torch.addcdiv(x, values, x.new_full((), divisor))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, grad / ctx.divisor, None
