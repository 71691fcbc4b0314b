"""3 x 3 convolution by Winograd's F(4x4, 3x3), as three matrix products.

A 4 x 4 tile of output takes 36 multiplications for each pair of channels, in place of 144. The
transforms cost the same for any number of filters, so it pays only on wide layers. The error is
about 5e-5 of the output's scale.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.fast.operations import Convolution

_LEAST_CHANNELS = 128
_LEAST_TILES = 32  # With fewer, reading the transformed weights takes longer than using them.
_FILTERS_AT_ONCE = 128
_MOST_BYTES = 30 * 2**20  # Larger blocks come fresh from the system each time, page by page.
_MOST_WASTE = 1.5  # Tiles overhang a map whose sides are not multiples of 4.

# Interpolation at 0, 1, -1, 2, -2 and infinity.
_DATA = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_RESULT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
_POINT_ONE = 7  # The point (1, 1) enters every output of a tile with factor 1, as a bias does.


def _along_both_axes(rows: tuple[tuple[float, ...], ...]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64, device="cpu")
    return torch.kron(matrix, matrix).float()


_DATA_2D, _KERNEL_2D, _RESULT_2D = map(_along_both_axes, (_DATA, _KERNEL, _RESULT))


def pays(conv: Convolution, x: Tensor, trainable: bool = False) -> bool:
    """For float32 on a CPU. A trainable layer has more to transform, and cannot be sliced."""
    count, _, rows, columns = x.shape
    tiles = -(-rows // 4) * -(-columns // 4)
    return (
        conv.weight.shape[2:] == (3, 3)
        and conv.geometry == ((1, 1), (1, 1), (1, 1), 1)
        and min(conv.weight.shape[:2]) >= _LEAST_CHANNELS * (1 + trainable)
        and count * tiles >= _LEAST_TILES * (1 + trainable)
        and count * tiles * max(conv.weight.shape[:2]) * 36 * 4 <= _MOST_BYTES
        and 16 * tiles <= _MOST_WASTE * rows * columns
        # The transforms would magnify the error of reduced-precision products.
        and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    )


def transform(weight: Tensor, flipped: bool = False, out: Tensor | None = None) -> Tensor:
    """`[filter, channel, 3, 3]` to `[36, filter, channel]`."""
    kernel = _KERNEL_2D.flip(1) if flipped else _KERNEL_2D
    return torch.mm(kernel, weight.reshape(-1, 9).T, out=out).view(36, *weight.shape[:2])


def convolve(x: Tensor, transformed: Tensor, bias: Tensor | None) -> Tensor:
    """With stride 1 and padding 1. The result is channels-last."""
    products = torch.bmm(_from_image(x), transformed.mT)
    return _to_image(products, bias, x, channels_last=True)


class Trainable(torch.autograd.Function):
    """The same with both gradients. Weights are transformed a few filters at a time and not kept:
    whole, they are four times the layer's size, and fresh memory is slower than the transform."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, last: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        tiles = _from_image(x)
        products = tiles.new_empty(36, tiles.shape[1], len(weight))
        for part, scratch in _parts(weight):
            products[:, :, part] = torch.bmm(tiles, transform(weight[part], out=scratch).mT)
        return _to_image(products, bias, x, last)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():  # A gradient of this gradient is to follow.
            geometry = (1, 1), (1, 1), (1, 1), False, (0, 0), 1
            backward = torch.ops.aten.convolution_backward
            return *backward(grad, x, weight, weight.shape[:1], *geometry, wanted), None
        with torch.autocast("cpu", enabled=False):
            return (
                _input_gradient(grad, x, weight) if wanted[0] else None,
                _weight_gradient(grad, x, weight) if wanted[1] else None,
                grad.sum((0, 2, 3)) if wanted[2] else None,
                None,
            )


def _input_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    tiles = _from_image(grad)
    products = tiles.new_zeros(36, tiles.shape[1], weight.shape[1])
    for part, scratch in _parts(weight):
        products.baddbmm_(tiles[:, :, part], transform(weight[part], flipped=True, out=scratch))
    return _to_image(products, None, x, channels_last=not x.is_contiguous())


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    inputs = _from_image(x)
    outputs = _from_image(grad, _RESULT_2D.T, margin=0)
    result = weight.new_empty(weight.shape)
    for part, scratch in _parts(weight):
        torch.bmm(outputs[:, :, part].mT, inputs, out=scratch.view(36, -1, weight.shape[1]))
        # Five times as quick as the product that would give the result's layout directly.
        result[part].view(-1, 9).copy_((_KERNEL_2D.T @ scratch).T)
    return result


def _parts(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """A few filters at a time, with room for their transform, which the next few reuse."""
    room = weight.new_empty(36 * _FILTERS_AT_ONCE * weight.shape[1])
    for start in range(0, len(weight), _FILTERS_AT_ONCE):
        count = min(_FILTERS_AT_ONCE, len(weight) - start)
        yield slice(start, start + count), room[: 36 * count * weight.shape[1]].view(36, -1)


def _from_image(image: Tensor, matrix: Tensor = _DATA_2D, margin: int = 1) -> Tensor:
    """`[36, tile, channel]`. In memory each tile stays together, so it is transformed in cache."""
    _, channels, rows, columns = image.shape
    around = 0, 0, margin, margin + -columns % 4, margin, margin + -rows % 4
    side = 4 + 2 * margin
    padded = F.pad(image.permute(0, 2, 3, 1).contiguous(), around)
    tiles = padded.unfold(1, side, 4).unfold(2, side, 4).permute(0, 1, 2, 4, 5, 3)
    tiles = tiles.reshape(-1, side * side, channels)
    return torch.bmm(matrix.expand(len(tiles), -1, -1), tiles).transpose(0, 1)


def _to_image(products: Tensor, bias: Tensor | None, like: Tensor, channels_last: bool) -> Tensor:
    (count, _, rows, columns), (_, tiles, channels) = like.shape, products.shape
    down, across = -(-rows // 4), -(-columns // 4)
    if bias is not None:
        products[_POINT_ONE] += bias
    y = torch.bmm(_RESULT_2D.expand(tiles, -1, -1), products.transpose(0, 1))
    y = y.view(count, down, across, 4, 4, channels).transpose(2, 3)
    shape = count, channels, 4 * down, 4 * across
    image = torch.empty(shape, dtype=y.dtype, device=y.device, memory_format=torch.channels_last)
    image.permute(0, 2, 3, 1).view(y.shape).copy_(y)
    if channels_last and image.shape[2:] == (rows, columns):
        return image
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return image[:, :, :rows, :columns].clone(memory_format=layout)
