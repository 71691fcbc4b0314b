"""Frozen convolutions with batch norm folded in, and the sum and rectifier that follow them."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.fast import winograd
from frostline.fast.operations import Convolution, Normalisation, Rectifier

CHANNELS_LAST = torch.channels_last

# oneDNN packs weights for one input shape, and is up to 15 times slower when given another.
_KEPT_PACKINGS = 4
_KEPT_TILES = 2


def has_channels_last(tensor: Tensor) -> bool:
    """As PyTorch's kernels judge it: by the order of the strides, also of a view or one channel."""
    if not tensor.stride(1):
        return False
    least = tensor.stride(1)
    for axis in (1, 3, 2, 0):
        if tensor.stride(axis) < least or (axis == 0 and least == tensor.stride(1)):
            return False
        least = tensor.stride(axis) * tensor.shape[axis]
    return True


def has_onednn(tensor: Tensor) -> bool:
    mkldnn: Any = torch.backends.mkldnn
    usable = mkldnn.is_available() and mkldnn.enabled
    return usable and tensor.is_cpu and tensor.dtype == torch.float32


class FoldedConvolution:
    """A convolution and the stored-statistics batch norm after it, as one convolution."""

    def __init__(self, conv: Convolution, norm: Normalisation | None) -> None:
        self._conv, self._norm = conv, norm
        self._scale, self._bias = None, conv.bias
        if norm is not None:
            scale = (norm.variance.double() + norm.eps).rsqrt()
            if norm.scale is not None:
                scale = scale * norm.scale
            bias = (-norm.mean if conv.bias is None else conv.bias.double() - norm.mean) * scale
            if norm.shift is not None:
                bias = bias + norm.shift
            self._scale, self._bias = scale.to(conv.weight.dtype), bias.to(conv.weight.dtype)
        self._packed: dict[torch.Size, Tensor] = {}
        self._transformed: dict[int, Tensor] = {}

    @cached_property
    def is_finite(self) -> bool:
        parts = (self._conv.weight, self._scale, self._bias)
        return all(bool(part.sum().isfinite()) for part in parts if part is not None)

    def __call__(
        self,
        x: Tensor,
        addend: Tensor | None,
        rectifier: Rectifier | None,
        *,
        finite: bool,
        reuse: bool,
    ) -> Tensor:
        """`finite` promises that there is no NaN or infinity. oneDNN's rectifier would turn a NaN
        into 0, and Winograd's tiles would spread it. `reuse` allows overwriting the addend."""
        x = x.contiguous(memory_format=CHANNELS_LAST)
        if not has_onednn(x):
            y = F.conv2d(x, self._weight, self._bias, *self._conv.geometry)
        elif finite and (side := winograd.tile_for(self._conv, x)):
            return self._by_tiles(x, side, addend, rectifier)
        elif rectifier and finite and (addend is None or not rectifier.slope):
            return self._onednn(x, addend, rectifier, reuse)
        else:
            y, addend = self._onednn(x, addend, None, reuse), None
        y = y if addend is None else y.add_(addend)
        return y if rectifier is None else rectifier(y, inplace=True)

    def _onednn(
        self, x: Tensor, addend: Tensor | None, rectifier: Rectifier | None, reuse: bool
    ) -> Tensor:
        stride, padding, dilation, groups = self._conv.geometry
        geometry, ops = (padding, stride, dilation, groups), torch.ops.mkldnn
        if x.shape not in self._packed:
            if len(self._packed) == _KEPT_PACKINGS:
                del self._packed[next(iter(self._packed))]
            self._packed[x.shape] = ops._reorder_convolution_weight(
                self._fold(), *geometry, x.shape
            )
        conv = self._packed[x.shape], self._bias, *geometry
        name: str | None = None
        slopes: list[float] = []
        if rectifier:
            name, slopes = ("leaky_relu", [rectifier.slope]) if rectifier.slope else ("relu", [])
        if addend is None:
            return ops._convolution_pointwise(x, *conv, name or "none", slopes, "")
        addend = addend.contiguous(memory_format=CHANNELS_LAST)
        after = "add", None, name, slopes, None
        if reuse:  # Fresh memory of this size would cost as much in page faults as the product.
            return ops._convolution_pointwise_.binary(addend, x, *conv, *after)
        return ops._convolution_pointwise.binary(x, addend, *conv, *after)

    @cached_property
    def _weight(self) -> Tensor:
        return self._fold()

    def _by_tiles(
        self, x: Tensor, side: int, addend: Tensor | None, rectifier: Rectifier | None
    ) -> Tensor:
        def finish(values: Tensor, place: Any, out: Tensor) -> None:
            if addend is not None:
                values += addend.permute(0, 2, 3, 1)[place]
            if rectifier is None:
                out.copy_(values)
            elif rectifier.slope:
                torch.ops.aten.leaky_relu.out(values, rectifier.slope, out=out)
            else:
                torch.clamp_min(values, 0, out=out)

        if side not in self._transformed:
            if len(self._transformed) == _KEPT_TILES:
                del self._transformed[next(iter(self._transformed))]
            # With filters last in memory, as the product reads them.
            self._transformed[side] = winograd.transform(self._fold().transpose(0, 1), side).mT
        return winograd.convolve(x, self._transformed[side], self._bias, finish)

    def _fold(self) -> Tensor:
        weight = self._conv.weight.detach()
        if self._scale is not None:
            weight = weight * self._scale[:, None, None, None]
        return weight.contiguous(memory_format=CHANNELS_LAST)
