"""Watch one pass of the model as it is written, and calibrate each layer on its input."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from frostline._torch_compat import is_transformed
from frostline.fast.evaluator import outside_model
from frostline.fast.operations import Convolution
from frostline.fast.precision.calibration import Calibration
from frostline.fast.precision.fitting import Fit, fit_convolution, fit_linear, is_wide, sample_rows
from frostline.fast.precision.layer_calls import LAYERS, LINEAR, convolution_call, linear_call

MOST_ERROR = 0.04

FIRST_OR_LAST = "first or last"
NARROW = "too narrow to gain"
OUTLIERS = "outliers"
NO_KERNEL = "no int8 kernel"
NOT_FINITE = "not finite"


@dataclass
class _Siblings:
    """Holds the linear layers that have read one input, one after another."""

    x: Tensor
    rows: Tensor
    precision: str
    is_transposed: bool
    weights: list[Tensor] = field(default_factory=list)


class Observer(TorchFunctionMode):
    """`wanted` has the precision of each weight, by its `id`. `mask` shows a batch's padding."""

    def __init__(self, wanted: Mapping[int, str], mask: Tensor | None) -> None:
        super().__init__()
        self._wanted, self._mask = wanted, mask
        self.fits: dict[int, Fit] = {}
        self.kept: dict[int, str] = {}
        """These weights stay in floating point, each for this reason."""
        self._seen: set[int] = set()
        self._ends: list[int] = []
        self._siblings: _Siblings | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in LAYERS and len(args) > 1 and result.numel() and not is_transformed():
            self._observe(func, args, kwargs)
        return result

    def finish(self) -> None:
        self._fit_siblings()
        for key in self._ends:
            if self._wanted.get(key) == "int8" and key in self.fits:
                self.kept[key] = FIRST_OR_LAST
                del self.fits[key]
        for key, fit in list(self.fits.items()):
            if not fit.error <= MOST_ERROR:
                self.kept[key] = OUTLIERS
                del self.fits[key]

    def _observe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        linear = linear_call(func, args, kwargs) if func in LINEAR else None
        images = convolution_call(args, kwargs) if func is F.conv2d else None
        if func in LINEAR and linear is None:
            return
        x, weight = linear[:2] if linear else args[:2]
        is_adapter = linear and linear.bias is None and weight.requires_grad and not is_wide(weight)
        if not is_adapter:
            self._ends[1:] = [id(weight)] * (1 if self._ends else 2)
        precision = self._wanted.get(key := id(weight))
        is_plain = type(x) in (Tensor, nn.Parameter) and not (x.is_nested or x.is_sparse)
        if precision is None or key in self._seen or not is_plain:
            return
        self._seen.add(key)
        with outside_model(x.device):
            if reason := _why_not(precision, x, weight, bool(linear), images and images[1]):
                self.kept[key] = reason
            elif linear:
                self._add_sibling(x, weight, precision, linear.is_transposed)
            elif images:
                self.fits[key] = fit_convolution(precision, *images)
            else:
                self.fits[key] = Fit(Calibration(precision), 0)

    def _add_sibling(self, x: Tensor, weight: Tensor, precision: str, is_transposed: bool) -> None:
        known = self._siblings
        is_alike = known and (known.precision, known.is_transposed) == (precision, is_transposed)
        if known is None or known.x is not x or not is_alike:
            self._fit_siblings()
            known = _Siblings(x, sample_rows(x, self._mask), precision, is_transposed)
        known.weights.append(weight)
        self._siblings = known

    def _fit_siblings(self) -> None:
        if known := self._siblings:
            with outside_model(known.rows.device):
                fits = fit_linear(known.precision, known.rows, known.weights, known.is_transposed)
            self.fits.update(zip(map(id, known.weights), fits, strict=True))
        self._siblings = None


def _why_not(
    precision: str, x: Tensor, weight: Tensor, is_linear: bool, conv: Convolution | None
) -> str:
    is_depthwise = not is_linear and weight.shape[1] == 1
    if is_depthwise or (precision == "int8" and not is_wide(weight)):
        return NARROW
    if precision == "int8" and not (is_linear or (conv and conv.groups == 1 and x.is_cpu)):
        return NO_KERNEL
    return "" if x.isfinite().all() and weight.isfinite().all() else NOT_FINITE
