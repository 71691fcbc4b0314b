"""Run a frozen convolution with its batch norm folded in, and the sum and rectifier after it."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline._torch_compat import (
    convolution_pointwise,
    convolution_pointwise_,
    reorder_convolution_weight,
)
from frostline.fast.kernels import winograd
from frostline.fast.kernels.checks import has_onednn_in
from frostline.fast.operations import BatchNorm, Convolution, Rectifier

# oneDNN packs weights for one input shape, and is up to 15 times slower when given another.
KEPT_PACKINGS = 4
_KEPT_TILES = 2
_USUAL_IMAGES = 4


class Fusion(NamedTuple):
    """Says what follows a convolution, and what is known of its operands."""

    rectifier: Rectifier | None = None
    is_finite: bool = False
    """oneDNN's rectifier would turn a NaN into 0, and Winograd's tiles would spread it."""
    overwrites_addend: bool = False
    reads_rectified: bool = False
    """Whether the input is known to have no negative value."""
    ignores_batch_size: bool = False
    """If so, the method is chosen without regard to the number of images. A layer in a lower
    precision would magnify the difference in rounding."""


class FoldedConvolution:
    """Runs a convolution and the stored-statistics batch norm after it as one, in `dtype`."""

    def __init__(self, conv: Convolution, norm: BatchNorm | None, dtype: torch.dtype) -> None:
        self._conv, self._dtype = conv, dtype
        self._scale, self._bias = None, None if conv.bias is None else conv.bias.to(dtype)
        if norm is not None:
            scale, bias = _scale_and_shift(conv.bias, norm)
            self._scale = scale.to(torch.promote_types(dtype, torch.float32)).to(conv.weight.device)
            self._bias = bias.to(dtype).to(conv.weight.device)
        self._norm = norm  # Its tensors are known by their `id`, so they must stay alive.
        self._packed: dict[torch.Size, Tensor] = {}
        self._transformed: dict[int, Tensor] = {}

    @cached_property
    def is_finite(self) -> bool:
        parts = (self._conv.weight, self._scale, self._bias)
        return all(bool(part.sum().isfinite()) for part in parts if part is not None)

    def __call__(self, x: Tensor, addend: Tensor | None, fusion: Fusion) -> Tensor:
        """Return `rectifier(convolution(x) + addend)`."""
        x = x.to(self._dtype).contiguous(memory_format=torch.channels_last)
        rectifier = fusion.rectifier
        may_tile = fusion.is_finite and x.dtype == torch.float32
        images = _USUAL_IMAGES if fusion.ignores_batch_size else None
        if not has_onednn_in(x.dtype, x.device):
            y = F.conv2d(x, self._weight, self._bias, *self._conv.geometry)
        elif may_tile and (side := winograd.tile_for(self._conv, x, images=images)):
            return self._winograd(x, side, addend, rectifier)
        elif rectifier and fusion.is_finite and (addend is None or not rectifier.slope):
            return self._onednn(x, addend, rectifier, fusion.overwrites_addend)
        else:
            y, addend = self._onednn(x, addend, None, fusion.overwrites_addend), None
        y = y if addend is None else y.add_(addend)
        return y if rectifier is None else rectifier(y, inplace=True)

    def _onednn(
        self, x: Tensor, addend: Tensor | None, rectifier: Rectifier | None, overwrite: bool
    ) -> Tensor:
        stride, padding, dilation, groups = self._conv.geometry
        geometry = padding, stride, dilation, groups
        if x.shape not in self._packed:
            if len(self._packed) == KEPT_PACKINGS:
                del self._packed[next(iter(self._packed))]
            self._packed[x.shape] = reorder_convolution_weight(self._fold(), *geometry, x.shape)
        conv = self._packed[x.shape], self._bias, *geometry
        name: str | None = None
        slopes: list[float] = []
        if rectifier:
            name, slopes = ("leaky_relu", [rectifier.slope]) if rectifier.slope else ("relu", [])
        if addend is None:
            return convolution_pointwise(x, *conv, name or "none", slopes, "")
        addend = addend.to(x.dtype).contiguous(memory_format=torch.channels_last)
        after = "add", None, name, slopes, None
        if overwrite:  # Fresh memory would cost as much in page faults as the product does.
            return convolution_pointwise_.binary(addend, x, *conv, *after)
        return convolution_pointwise.binary(x, addend, *conv, *after)

    @cached_property
    def _weight(self) -> Tensor:
        return self._fold()

    def _winograd(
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
            # The filters come last in memory, which is how the product reads them.
            self._transformed[side] = winograd.transform(self._fold().transpose(0, 1), side).mT
        return winograd.convolve(x, self._transformed[side], self._bias, finish)

    def _fold(self) -> Tensor:
        weight = self._conv.weight.detach()
        if self._scale is not None:
            weight = weight * self._scale[:, None, None, None]
        return weight.to(self._dtype).contiguous(memory_format=torch.channels_last)


def _scale_and_shift(bias: Tensor | None, norm: BatchNorm) -> tuple[Tensor, Tensor]:
    """Return them in float64, and so on the host, since some devices lack that type."""
    scale, shift = (norm.variance.cpu().double() + norm.eps).rsqrt(), -norm.mean.cpu().double()
    if norm.scale is not None:
        scale = scale * norm.scale.cpu()
    shift = (shift if bias is None else shift + bias.cpu()) * scale
    return scale, shift if norm.shift is None else shift + norm.shift.cpu()
