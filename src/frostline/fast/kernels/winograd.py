"""Convolve by Winograd's method: 3 x 3 kernels, stride 1 and padding 1, in float32 on a CPU.

A tile of m x m outputs takes (m + 2)^2 multiplications for each pair of channels, in place of
9 m^2. The transforms cost the same for any number of filters, so it pays only on wide layers. Work
goes band by band, each small enough to stay in cache from the first transform to the last.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline.fast.kernels import tiles
from frostline.fast.kernels.matmul import onednn_products
from frostline.fast.kernels.products import differentiable_gradients
from frostline.fast.kernels.tiles import Band, Sparse
from frostline.fast.operations import Convolution

_LEAST_CHANNELS = 32
_LEAST_FLOPS = 5e7
_MOST_WEIGHT_BYTES = 140 * 2**20
_BAND_BYTES = 5 * 2**20
_LEAST_TILES_IN_BAND = 192
_CHUNK_BYTES = 14 * 2**20

# These costs are counted in multiplications of a large matrix product.
# One term of a transform costs this for each channel. AVX-512 doubles the speed of products alone.
_TERM_COST = 9.0 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 4.5
_WEIGHT_COST = 18, 35  # Reading frozen weights, and transforming trainable ones, in tiles.
_DIRECT_SHARE = 0.8  # Winograd must cost less than this share of a direct convolution.


def tile_for(
    conv: Convolution, x: Tensor, trainable: bool = False, images: int | None = None
) -> int:
    """Return the side of the tile that costs least, or 0 if a direct convolution does. With
    `images` it is chosen for a batch of that size."""
    fits = conv.weight.shape[2:] == (3, 3) and conv.geometry == ((1, 1), (1, 1), (1, 1), 1)
    # The transforms would magnify the error of reduced-precision products.
    onednn: Any = torch.backends.mkldnn
    if not fits or {onednn.matmul.fp32_precision, onednn.conv.fp32_precision} - {"none", "ieee"}:
        return 0
    return _cheapest(torch.Size((images or len(x), *x.shape[1:])), len(conv.weight), trainable)


@lru_cache(maxsize=1024)
def _cheapest(shape: torch.Size, filters: int, trainable: bool) -> int:
    count, channels, rows, columns = shape
    pairs, weight_cost = channels * filters, _WEIGHT_COST[trainable]
    if min(channels, filters) < _LEAST_CHANNELS or 18 * shape.numel() * filters < _LEAST_FLOPS:
        return 0
    costs = {0: 9 * pairs * (count * rows * columns + 2 * weight_cost) * _DIRECT_SHARE}
    for side in tiles.POINTS:
        data, _, result = map(np.count_nonzero, tiles.algorithm(side))
        number, points = count * -(-rows // side) * -(-columns // side), (side + 2) ** 2
        terms = (data * channels + result * filters) * (2 * side + 2)
        if 4 * points * pairs <= _MOST_WEIGHT_BYTES:
            costs[side] = points * pairs * (number + weight_cost) + _TERM_COST * terms * number
    return min(costs, key=costs.__getitem__)


def transform(weight: Tensor, side: int, out: Tensor | None = None) -> Tensor:
    """Transform weights from `[filter, channel, 3, 3]` to `[point, filter, channel]`."""
    kernel, (filters, channels) = _kernel(side), weight.shape[:2]
    out = weight.new_empty(len(kernel), filters, channels) if out is None else out
    flat = weight.detach().reshape(filters, channels, 9)
    for part in _filter_chunks(out.shape):
        by_tap = tiles.transposed(flat[part])
        out[:, part] = (_weight_transform(side, len(by_tap)) @ by_tap).view(
            len(kernel), -1, channels
        )
    return out


def convolve(
    x: Tensor,
    transformed: Tensor,
    bias: Tensor | None,
    finish: Callable[[Tensor, Any, Tensor], object] | None = None,
) -> Tensor:
    """Return the convolution, channels-last. If `finish(values, place, out)` is given, it writes
    each band to `out`, and may apply further operations on the way."""
    (points, filters, channels), side = transformed.shape, _side_of(transformed)
    images, bands = x.permute(0, 2, 3, 1).contiguous(), list(_bands(x.shape, filters, side))
    y = tiles.empty_images(len(x), filters, *x.shape[2:])
    for chosen, band in bands:
        inputs = band.data.spread(images[chosen]).view(points, -1, channels)
        with onednn_products():
            products = torch.bmm(inputs, transformed.mT)
        if bias is not None:
            products[side + 3] += bias  # The point (1, 1) enters each output with factor 1.
        values = band.result.gather(products)
        if len(bands) == 1 and not finish:
            return _as_images(values, x)
        place = chosen, band.result.rows
        out = y.permute(0, 2, 3, 1)[place]
        if finish:
            finish(values.view(out.shape), place, out)
        else:
            out.copy_(values.view(out.shape))
    return y


class WinogradConvolution(torch.autograd.Function):
    """Computes both gradients as the transpose of the forward steps. So they share the transformed
    weights with the forward pass, and the transformed gradient with each other."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transformed: Tensor,
        channels_last: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.transformed = transformed
        y = convolve(x, transformed, bias)
        return y if channels_last else y.contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():
            return *differentiable_gradients(grad, x, weight, (1, 1), wanted), None, None
        with torch.autocast("cpu", enabled=False), onednn_products():
            grad_x, grad_weight = _gradients(grad, x, ctx.transformed, *wanted[:2])
            return grad_x, grad_weight, grad.sum((0, 2, 3)) if wanted[2] else None, None, None


def _gradients(
    grad: Tensor, x: Tensor, transformed: Tensor, for_x: bool, for_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    (points, filters, channels), side = transformed.shape, _side_of(transformed)
    images, grads = (t.permute(0, 2, 3, 1).contiguous() for t in (x, grad))
    bands = list(_bands(x.shape, filters, side))
    overlaps = bands[0][1].result.rows.stop < x.shape[2]
    grad_x = tiles.empty_images(*x.shape) if for_x else None
    if grad_x is not None and overlaps:
        grad_x.zero_()
    grad_weight = x.new_empty(filters, channels, 3, 3) if for_weight else None
    chunks = list(_filter_chunks(transformed.shape))
    sums: list[Tensor] = []
    for number, (chosen, band) in enumerate(bands, 1):
        outputs = band.result.spread(grads[chosen]).view(points, -1, filters)
        if grad_x is not None:
            place = grad_x.permute(0, 2, 3, 1)[chosen, band.data.rows]
            values = band.data.gather(torch.bmm(outputs, transformed)).view(place.shape)
            if len(bands) == 1:
                grad_x = _as_images(values, x)
            else:
                (place.add_ if overlaps else place.copy_)(values)
        if grad_weight is None:
            continue
        inputs = band.data.spread(images[chosen]).view(points, -1, channels)
        for at, part in enumerate(chunks):
            factors = outputs[:, :, part].mT, inputs
            total = torch.bmm(*factors) if number == 1 else sums[at].baddbmm_(*factors)
            if number == len(bands):
                by_tap = _weight_transform(side, total.shape[1]).transposed @ total
                grad_weight[part].view(-1, channels, 9).copy_(
                    tiles.transposed(by_tap.view(-1, 9, channels))
                )
            elif number == 1:
                sums.append(total)
    return grad_x.contiguous() if grad_x is not None and x.is_contiguous() else grad_x, grad_weight


def _bands(shape: torch.Size, filters: int, side: int) -> Iterator[tuple[slice, Band]]:
    """Yield bands of nearly equal size, each with its images. A band must have enough tiles to be
    worth reading the weights for."""
    count, channels, rows, columns = shape
    down, across = -(-rows // side), -(-columns // side)
    most = max(_LEAST_TILES_IN_BAND, _BAND_BYTES // (4 * (side + 2) ** 2 * (channels + filters)))
    images = -(-count // -(-count // max(1, most // (down * across))))
    height = -(-down // -(-down * across // most)) if down * across > 1.5 * most else down
    for start in range(0, count, images):
        stop = min(count, start + images)
        for top in range(0, down, height):
            chosen = range(top, min(down, top + height))
            yield slice(start, stop), tiles.band(side, stop - start, (rows, columns), chosen)


def _filter_chunks(shape: torch.Size) -> Iterator[slice]:
    """Yield a few filters at a time, so that their transforms stay in cache."""
    points, filters, channels = shape
    count = 2 ** max(4, (_CHUNK_BYTES // (4 * points * channels)).bit_length() - 1)
    return (slice(start, start + count) for start in range(0, filters, count))


@cache
def _kernel(side: int) -> tiles.Matrix:
    along = tiles.algorithm(side).kernel
    return np.kron(along, along).astype(np.float64)


@lru_cache(maxsize=64)
def _weight_transform(side: int, filters: int) -> Sparse:
    """Return the matrix that maps `[filter, tap]` to `[point, filter]`."""
    kernel = _kernel(side)
    order = np.arange(len(kernel) * filters).reshape(len(kernel), filters).T.ravel()
    return Sparse.repeating(kernel, filters, order)


def _side_of(transformed: Tensor) -> int:
    return math.isqrt(len(transformed)) - 2


def _as_images(values: Tensor, like: Tensor) -> Tensor:
    """Return the values as images, with no copy, and not as a view that autograd would track."""
    return values.view(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2).data
