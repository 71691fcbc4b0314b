"""Linear layers in int8, through oneDNN on a CPU and torchao on a GPU.

Each row of the input gets a scale of its own, so nothing is clipped and no row affects another.
Outliers would use up that scale. So channels are centred, and balanced against the weights as in
SmoothQuant (Xiao et al. 2023), and blocks of them may be rotated as in QuaRot (Ashkboos et al.
2024). All three leave the exact product as it is.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline._torch_compat import qlinear_pointwise, qlinear_prepack
from frostline.fast.kernels.linear import USUAL_ROWS, Matrix, PackedLinear, Product
from frostline.fast.kernels.quantization import LEAST_STEP, ROUNDER, lowest_bytes, quantize_weights
from frostline.fast.precision.calibration import Calibration

_LARGEST_BLOCK = 32
_LARGEST_VALUE = 127
_SLICE_VALUES = 2**20
_ZERO_POINT = 128  # oneDNN's kernel for signed inputs is a thousand times slower.
_LEAST_ROWS_ON_GPU, _MULTIPLE_ON_GPU = 32, 8


class Int8Linear(PackedLinear):
    """Holds frozen layers that share an input and a calibration. It gives results of `dtype`."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        dtype: torch.dtype,
        calibration: Calibration,
    ) -> None:
        super().__init__(weights, biases, torch.float32, dtype)
        self._calibration = calibration

    @cached_property
    def forward(self) -> Product:
        weight, dtype, calibration = self.weight().float(), self.result_type, self._calibration
        assert calibration.smoothing is not None and calibration.mean is not None
        smoothing, mean = calibration.smoothing.to(weight), calibration.mean.to(weight)
        matrix, shift = self._quantized(weight / smoothing, calibration.rotates), -mean * smoothing
        bias = (weight * mean).sum(1)
        bias = bias if self.bias is None else bias + self.bias

        def multiply(rows: Tensor, out: Tensor | None) -> Tensor:
            return matrix(torch.addcmul(shift, rows.float(), smoothing), bias, dtype, out)

        return lambda x: _in_slices(multiply, x, len(weight), dtype)

    @cached_property
    def backward(self) -> Product:
        """Gradients have heavy tails and no calibration, so they are always rotated."""
        matrix = self._quantized(self.weight().t().float(), rotates=True)
        width, dtype = self.sources[0].shape[1], self.result_type

        def multiply(rows: Tensor, out: Tensor | None) -> Tensor:
            return matrix(rows.float(), None, dtype, out)

        return lambda grad: _in_slices(multiply, grad, width, dtype)

    def _quantized(self, weight: Tensor, rotates: bool) -> "_Int8Matrix":
        self.nbytes += weight.numel()
        return (_OneDnnMatrix if weight.is_cpu else TorchaoMatrix)(weight, rotates)


class _Int8Matrix:
    """Multiplies float32 rows, which it overwrites unless it `rotates` them."""

    def __init__(self, weight: Tensor, rotates: bool) -> None:
        self._rotates = rotates
        self._values, self._steps = quantize_weights(_rotated(weight) if rotates else weight)

    def __call__(
        self, rows: Tensor, bias: Tensor | None, dtype: torch.dtype, out: Tensor | None
    ) -> Tensor:
        rows = _rotated(rows) if self._rotates else rows
        peaks = torch.maximum(rows.amax(1, keepdim=True), rows.amin(1, keepdim=True).neg_())
        steps = peaks.div_(_LARGEST_VALUE).clamp_min_(LEAST_STEP)
        y = self._multiply(rows.div_(steps))
        into = out if out is not None and dtype == y.dtype else y
        y = (
            torch.mul(y, steps, out=into)
            if bias is None
            else torch.addcmul(bias, y, steps, out=into)
        )
        return y.to(dtype) if out is None or into is out else out.copy_(y)

    def _multiply(self, scaled: Tensor) -> Tensor:
        """Round rows that lie within 127 of zero, and return their product with the weights."""
        raise NotImplementedError


class _OneDnnMatrix(_Int8Matrix):
    def __init__(self, weight: Tensor, rotates: bool) -> None:
        super().__init__(weight, rotates)
        packed = qlinear_prepack(self._values, [USUAL_ROWS, weight.shape[1]])
        self._values, self._zeros = packed, torch.zeros_like(self._steps, dtype=torch.int64)

    def _multiply(self, scaled: Tensor) -> Tensor:
        x = lowest_bytes(scaled.add_(ROUNDER + _ZERO_POINT)), 1.0, _ZERO_POINT
        weight = self._values, self._steps, self._zeros
        return qlinear_pointwise(*x, *weight, None, 1.0, 0, scaled.dtype, "none", [], "")


class TorchaoMatrix(_Int8Matrix):
    """Pads to the sizes that cuBLAS takes. With others, torchao would multiply on the host."""

    def __init__(self, weight: Tensor, rotates: bool) -> None:
        super().__init__(weight, rotates)
        outputs, self._missing = (-size % _MULTIPLE_ON_GPU for size in weight.shape)
        self._values = F.pad(self._values, (0, self._missing, 0, outputs)).t().contiguous()

    def _multiply(self, scaled: Tensor) -> Tensor:
        from torchao.kernel.intmm import int_matmul

        x, rows = scaled.round_().to(torch.int8), len(scaled)
        if self._missing or rows < _LEAST_ROWS_ON_GPU:
            x = F.pad(x, (0, self._missing, 0, max(0, _LEAST_ROWS_ON_GPU - rows)))
        return int_matmul(x, self._values)[:rows, : len(self._steps)] * self._steps


def _in_slices(
    multiply: Callable[[Tensor, Tensor | None], Tensor], x: Tensor, width: int, dtype: torch.dtype
) -> Tensor:
    """Take the rows through in slices that stay in a processor's cache from first pass to last."""
    rows = x.reshape(-1, x.shape[-1])
    count = max(USUAL_ROWS, _SLICE_VALUES // (rows.shape[1] + width) // 64 * 64)
    if len(rows) < 2 * count or not x.is_cpu:
        return multiply(rows, None).view(*x.shape[:-1], width).data
    y = torch.empty(*x.shape[:-1], width, dtype=dtype, device=x.device)
    for part, out in zip(rows.split(count), y.view(-1, width).split(count), strict=True):
        multiply(part, out)
    return y


def _rotated(rows: Tensor) -> Tensor:
    """Return a copy in which each block of channels is multiplied by a Hadamard matrix."""
    block = math.gcd(rows.shape[1], _LARGEST_BLOCK)
    return _hadamard(block, rows.device)(rows.reshape(-1, block)).view(rows.shape).float()


@cache
def _hadamard(size: int, device: torch.device) -> Matrix:
    matrix, pair = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while len(matrix) < size:
        matrix = torch.kron(pair, matrix)
    return Matrix((matrix / math.sqrt(size)).to(device, torch.float32))
