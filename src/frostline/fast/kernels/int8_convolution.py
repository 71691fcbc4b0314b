"""Frozen convolutions in int8, through oneDNN.

Each image gets a scale of its own, so nothing is clipped and no image affects another. Channels are
first balanced against the weights. Weights are rounded before batch norm is folded in, so a layer
rounds the same whether it is folded or not.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input

from frostline._torch_compat import qconv_pointwise, qconv_prepack
from frostline.fast.kernels.checks import has_bfloat16
from frostline.fast.kernels.folded import KEPT_PACKINGS, FoldedConvolution, Fusion
from frostline.fast.kernels.quantization import LEAST_STEP, ROUNDER, lowest_bytes, quantize_weights
from frostline.fast.operations import BatchNorm, Convolution
from frostline.fast.precision.calibration import Calibration

_LARGEST_BYTE, _MIDDLE_BYTE = 255, 128
_MOST_WASTE = 1.5


class Int8Convolution(FoldedConvolution):
    """Gives its results in float32."""

    def __init__(self, conv: Convolution, norm: BatchNorm | None, calibration: Calibration) -> None:
        super().__init__(conv, norm, torch.float32)
        assert calibration.smoothing is not None and calibration.mean is not None
        self._smoothing, self._zero_point = calibration.smoothing, calibration.zero_point
        smoothed = conv.weight.detach().float() / self._smoothing[:, None, None]
        self._values, steps = quantize_weights(smoothed)
        # Rounding the weights shifts each output's mean, and the bias takes that back.
        lost = smoothed.sum((2, 3)) - self._values.sum((2, 3)) * steps[:, None]
        shift = (lost * (calibration.mean * self._smoothing)).sum(1)
        scale = 1 if self._scale is None else self._scale
        self._steps, self._zeros = steps * scale, torch.zeros_like(steps, dtype=torch.int64)
        self._shift, self._least_step = shift * scale, max(LEAST_STEP, calibration.least_step)
        self.geometry = conv.geometry
        self._packings: dict[object, Tensor] = {}

    def __call__(self, x: Tensor, addend: Tensor | None, fusion: Fusion) -> Tensor:
        cells = x.permute(0, 2, 3, 1).to(torch.float32).contiguous()
        high = (_over_cells(Tensor.amax, cells) * self._smoothing).amax(1)
        if fusion.reads_rectified and not self._zero_point:
            y = self._convolve(cells, high / _LARGEST_BYTE, 0)
        else:
            low = (_over_cells(Tensor.amin, cells) * self._smoothing).amin(1)
            y = self._with_sign(cells, high, -low)
        y = y if addend is None else y.add_(addend)
        return y if fusion.rectifier is None else fusion.rectifier(y, inplace=True)

    def with_gradient(self, x: Tensor) -> Tensor:
        return _WithGradient.apply(x, self)

    @cached_property
    def backward_weight(self) -> Tensor:
        """The gradient stays in floating point, since one scale would lose most of a map."""
        return self._fold().to(torch.bfloat16 if has_bfloat16() else torch.float32)

    def _with_sign(self, cells: Tensor, above: Tensor, below: Tensor) -> Tensor:
        """Convolve images whose values reach so far above and below zero. One that lies far
        otherwise than those of the first batch gets its zero in the middle."""
        zero = self._zero_point
        usual, centred = _steps(above, below, zero), _steps(above, below, _MIDDLE_BYTE)
        if not (is_odd := usual > _MOST_WASTE * centred).any():
            return self._convolve(cells, usual, zero)
        if is_odd.all():
            return self._convolve(cells, centred, _MIDDLE_BYTE)
        parts = (tensor.split(1) for tensor in (cells, above, below))
        return torch.cat(list(map(self._with_sign, *parts)))

    def _convolve(self, cells: Tensor, steps: Tensor, zero: int) -> Tensor:
        count, rows, columns, _ = cells.shape
        steps = steps.clamp_min_(LEAST_STEP)[:, None, None]
        factors = (self._smoothing / steps).repeat(1, 1, columns)
        offsets = torch.full_like(factors, ROUNDER + zero)
        rounded = torch.addcmul(offsets, cells.view(count, rows, -1), factors)
        x = lowest_bytes(rounded).view(cells.shape).permute(0, 3, 1, 2)
        weight, geometry = (self._pack(x, zero), self._steps, self._zeros), self._conv.geometry
        y = qconv_pointwise(
            x, 1.0, zero, *weight, None, *geometry, 1.0, 0, steps.dtype, "none", [], ""
        )
        y = y.contiguous(memory_format=torch.channels_last)
        lines = y.permute(0, 2, 3, 1).view(count, y.shape[2], -1)
        shifts = self._shift * (steps / self._least_step).clamp_max_(1)
        shifts = shifts if self._bias is None else shifts.add_(self._bias.detach())
        torch.addcmul(shifts.repeat(1, 1, y.shape[3]), lines, steps, out=lines)
        return y

    def _pack(self, x: Tensor, zero: int) -> Tensor:
        if (key := (x.shape, zero)) not in self._packings:
            if len(self._packings) == KEPT_PACKINGS:
                del self._packings[next(iter(self._packings))]
            layer = self._values, self._steps, 1.0, zero, *self._conv.geometry
            self._packings[key] = qconv_prepack(*layer, list(x.shape))
        return self._packings[key]


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Int8Convolution) -> Tensor:
        # The layer may have thawed and changed by the time of the backward pass.
        ctx.weight = layer.backward_weight if ctx.needs_input_grad[0] else None
        ctx.geometry, ctx.shape = layer.geometry, x.shape
        return layer(x, None, Fusion())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return conv2d_input(ctx.shape, ctx.weight, grad.to(ctx.weight), *ctx.geometry), None


def _steps(above: Tensor, below: Tensor, zero: int) -> Tensor:
    """Return the least steps with which no value is clipped. With no room below, it is infinite."""
    return torch.maximum(above / (_LARGEST_BYTE - zero), torch.where(below > 0, below / zero, 0))


def _over_cells(reduce: Any, cells: Tensor) -> Tensor:
    """Reduce each channel of each image. Whole lines go first, since long vectors are quicker."""
    return reduce(reduce(cells, 1), 1)
