"""Calibrate a layer on the input that it was given, and measure its error with the real kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.fast.kernels.checks import has_bfloat16
from frostline.fast.kernels.folded import FoldedConvolution, Fusion
from frostline.fast.kernels.int8_convolution import Int8Convolution
from frostline.fast.kernels.int8_linear import Int8Linear
from frostline.fast.kernels.linear import PackedLinear
from frostline.fast.operations import Convolution
from frostline.fast.precision.calibration import Calibration

_MOST_ROWS, _LEAST_ROWS, _MOST_IMAGES = 256, 16, 2
_ERROR_WORTH_ROTATING, _GAIN_WORTH_ROTATING = 0.012, 0.8
# Rounding a layer's input and scaling its output cost as much as about so many products a value.
_LEAST_PRODUCTS_PER_VALUE = 24

_PRODUCTS_TO_BEAT_BFLOAT16 = 128


class Fit(NamedTuple):
    calibration: Calibration
    error: float
    """The size of the output's error, as a share of the output's."""


def is_wide(weight: Tensor) -> bool:
    """Return whether a layer does enough products for each value that it reads and writes."""
    return weight.numel() >= _LEAST_PRODUCTS_PER_VALUE * sum(weight.shape[:2])


def sample_rows(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return evenly spaced rows of a linear layer's input, without those that a mask hides."""
    is_masked = mask is not None and x.ndim == 3 and mask.shape == x.shape[:2] and mask.any()
    rows = (
        x[mask.to(x.device) != 0] if mask is not None and is_masked else x.reshape(-1, x.shape[-1])
    )
    return _spaced(rows, _MOST_ROWS).float()


def fit_linear(
    precision: str, rows: Tensor, weights: Sequence[Tensor], is_transposed: bool
) -> list[Fit]:
    """Return the fits of layers that read these rows. All have the same calibration."""
    matrices = [(weight.t() if is_transposed else weight).detach() for weight in weights]
    whole, widths = torch.cat(matrices).float(), list(map(len, matrices))
    exact = F.linear(rows, whole).split(widths, 1)

    def fits(calibration: Calibration) -> list[Fit]:
        layer = (
            Int8Linear([whole], [None], torch.float32, calibration)
            if precision == "int8"
            else PackedLinear([whole], [None], torch.bfloat16, torch.float32)
        )
        errors = map(_error_by_row, layer(rows).split(widths, 1), exact)
        return [Fit(calibration, error) for error in errors]

    calibration = Calibration(precision, is_transposed)
    if precision != "int8":
        return fits(calibration)
    mean, spread = _robust_statistics(rows)
    calibration = replace(calibration, mean=mean.cpu(), smoothing=_smoothing(whole, spread).cpu())
    if _worst(plain := fits(calibration)) <= _ERROR_WORTH_ROTATING:
        return plain
    rotated = fits(replace(calibration, rotates=True))
    return rotated if _worst(rotated) < _GAIN_WORTH_ROTATING * _worst(plain) else plain


def fit_convolution(precision: str, x: Tensor, conv: Convolution) -> Fit:
    """In bfloat16 the sum and the rectifier run inside the kernel, and nothing is rounded apart
    from it. So a processor that has that type uses it for all but the widest layers."""
    is_middling = conv.weight.numel() < _PRODUCTS_TO_BEAT_BFLOAT16 * sum(conv.weight.shape[:2])
    precision = "bfloat16" if is_middling and has_bfloat16() else precision
    conv = replace(conv, weight=conv.weight.detach().float(), bias=None)
    calibration = Calibration(precision)
    if precision == "int8":
        highs, lows = x.amax((2, 3)).float().clamp_min(0), x.amin((2, 3)).float().clamp_max(0)
        smoothing = _smoothing(conv.weight, (highs - lows).mean(0))
        above, below = (float((side * smoothing).amax(1).mean()) for side in (highs, -lows))
        zero_point = min(254, max(1, round(255 * below / (above + below)))) if below else 0
        mean = x.mean((0, 2, 3), dtype=torch.float32)
        calibration = replace(
            calibration,
            zero_point=zero_point,
            least_step=(above + below) / 255 / 2,
            smoothing=smoothing,
            mean=mean,
        )
        layer: FoldedConvolution = Int8Convolution(conv, None, calibration)
    else:
        layer = FoldedConvolution(conv, None, torch.bfloat16)
    exact = conv(images := _spaced(x, _MOST_IMAGES).float())
    gap = layer(images, None, Fusion()).float() - exact
    # A norm after the layer would take out the mean, so an error counts against the rest.
    spread = (exact - exact.mean((0, 2, 3), keepdim=True)).norm()
    size = torch.maximum(spread, exact.norm() / 4)
    return Fit(calibration, float(gap.norm() / size.clamp_min(1e-30)))


def _spaced(values: Tensor, most: int) -> Tensor:
    places = torch.linspace(0, len(values) - 1, min(most, len(values)), device="cpu")
    return values[places.round().long().clamp_max(len(values) - 1).to(values.device)]


def _robust_statistics(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and deviation. A few tokens of a language model are a thousand
    times the size of the others, so long rows are shortened first."""
    if len(rows) < _LEAST_ROWS:
        return torch.zeros_like(rows[0]), torch.ones_like(rows[0])
    lengths = rows.norm(dim=1, keepdim=True).clamp_min(1e-30)
    deviation, mean = torch.std_mean(rows * (2 * lengths.median() / lengths).clamp_max(1), 0)
    return mean, deviation


def _smoothing(weight: Tensor, ranges: Tensor) -> Tensor:
    """Return the factors that share each channel's range evenly between input and weights.

    The floors keep a channel that was quiet in the first batch from swamping the others later.
    """
    rows = weight.reshape(*weight.shape[:2], -1)
    rows = rows / rows.abs().amax((1, 2), keepdim=True).clamp_min(1e-30)
    sizes = rows.square().mean((0, 2)).sqrt()
    return (_relative(sizes, floor=1 / 16) / _relative(ranges, floor=1 / 4)).sqrt()


def _relative(values: Tensor, floor: float) -> Tensor:
    usual = values[values > 0].median() if values.any() else 1
    return (values / usual).clamp_min(floor)


def _error_by_row(found: Tensor, exact: Tensor) -> float:
    sizes = exact.norm(dim=1)
    sizes = sizes.clamp_min(sizes.median() / 4 + 1e-30)
    return float(((found - exact).norm(dim=1) / sizes).square().mean().sqrt())


def _worst(fits: list[Fit]) -> float:
    return max(fit.error for fit in fits)
