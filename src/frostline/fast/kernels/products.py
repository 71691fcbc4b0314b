"""Run a trainable convolution as a matrix product of channels-last cells, or of their patches."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from frostline.fast.kernels import tiles
from frostline.fast.kernels.matmul import onednn_products
from frostline.fast.operations import Pair

_PATCH_BYTES = 12 * 2**20


class MatmulConvolution(torch.autograd.Function):
    """Convolves with a 1 x 1 kernel without padding, or a 3 x 3 one with a padding of 1. Patches
    are made a few images at a time, and made again for the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        sides = (-(-side // step) for side, step in zip(x.shape[2:], stride, strict=True))
        y, matrix = tiles.empty_images(len(x), len(weight), *sides, dtype=x.dtype), _matrix(weight)
        with onednn_products():
            for chosen, sampling in _parts(x, weight, stride):
                torch.mm(_sampled(x[chosen], sampling, weight), matrix.T, out=_cells(y[chosen]))
        return y if bias is None else y.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():
            return *differentiable_gradients(grad, x, weight, ctx.stride, wanted), None
        grad_x = tiles.empty_images(*x.shape, dtype=x.dtype) if wanted[0] else None
        matrix, total = _matrix(weight) if wanted[0] else weight, None
        with torch.autocast("cpu", enabled=False), onednn_products():
            for chosen, sampling in _parts(x, weight, ctx.stride):
                cells = _cells(grad[chosen])
                if grad_x is not None and sampling:
                    _cells(grad_x[chosen]).copy_(sampling.transposed @ (cells @ matrix))
                elif grad_x is not None:
                    torch.mm(cells, matrix, out=_cells(grad_x[chosen]))
                if wanted[1]:
                    factors = cells.T, _sampled(x[chosen], sampling, weight)
                    total = torch.mm(*factors) if total is None else total.addmm_(*factors)
        if total is not None and weight.shape[2] > 1:
            total = tiles.transposed(total.view(len(weight), 9, -1))
        grad_weight = None if total is None else total.view(weight.shape)
        return grad_x, grad_weight, grad.sum((0, 2, 3)) if wanted[2] else None, None


def differentiable_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, stride: Pair, wanted: Any
) -> tuple[Tensor | None, ...]:
    """Return PyTorch's own gradients, for when a gradient of the gradient is to follow."""
    geometry = stride, (weight.shape[2] // 2,) * 2, (1, 1), False, (0, 0), 1
    return torch.ops.aten.convolution_backward(grad, x, weight, weight.shape[:1], *geometry, wanted)


def _parts(x: Tensor, weight: Tensor, stride: Pair) -> Iterator[tuple[slice, tiles.Sparse | None]]:
    side = weight.shape[2]
    if (side, *stride) == (1, 1, 1):
        yield slice(None), None
        return
    parts = -(-x.nbytes * side**2 // (stride[0] * stride[1] * _PATCH_BYTES))
    count = -(-len(x) // parts)
    for start in range(0, len(x), count):
        images, size = min(count, len(x) - start), (x.shape[2], x.shape[3])
        yield slice(start, start + count), tiles.patches(images, size, side, stride)


def _sampled(x: Tensor, sampling: tiles.Sparse | None, weight: Tensor) -> Tensor:
    return (sampling @ _cells(x) if sampling else _cells(x)).view(-1, weight[0].numel())


def _matrix(weight: Tensor) -> Tensor:
    return (weight if weight.shape[2] == 1 else tiles.transposed(weight.flatten(2))).flatten(1)


def _cells(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).reshape(-1, images.shape[1])
