"""Linear layers through oneDNN, with frozen weights packed once in the form that its kernel reads.

PyTorch's own linear layer calls MKL, which packs the weights again in every call, and which
reaches about half of oneDNN's speed on processors that are not Intel's.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline._torch_compat import is_legacy_batched, linear_pointwise, reorder_linear_weight
from frostline.fast.kernels.checks import has_onednn_in

USUAL_ROWS = 256
Product = Callable[[Tensor], Tensor]


class Matrix:
    """Multiplies by fixed weights in their own type. They are packed if oneDNN can take them."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.is_packed = has_onednn_in(weight.dtype, weight.device)
        self._dtype, self._bias = weight.dtype, bias
        self._weight = (
            reorder_linear_weight(weight.contiguous(), USUAL_ROWS) if self.is_packed else weight
        )

    def __call__(self, x: Tensor) -> Tensor:
        if self.is_packed:
            return _product(x.to(self._dtype), self._weight, self._bias)
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.to(self._dtype), self._weight, self._bias)


class PackedLinear:
    """Holds frozen layers that share an input as one layer. It multiplies in `dtype`, and gives
    results of `result_type`. Each form is packed on first use."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        dtype: torch.dtype,
        result_type: torch.dtype,
    ) -> None:
        self.sources, self._biases = weights, biases
        self._dtype, self.result_type = dtype, result_type
        self.nbytes = 0

    @cached_property
    def forward(self) -> Product:
        self.nbytes += sum(map(Tensor.numel, self.sources)) * self._dtype.itemsize
        return Matrix(self._converted(), None if self.bias is None else self.bias.to(self._dtype))

    @cached_property
    def backward(self) -> Product:
        matrix = Matrix((weight := self._converted()).t())
        self.nbytes += weight.nbytes * matrix.is_packed
        return matrix

    @cached_property
    def bias(self) -> Tensor | None:
        if all(bias is None for bias in self._biases):
            return None
        pairs = zip(self.sources, self._biases, strict=True)
        return _joined([w.new_zeros(len(w)) if b is None else b for w, b in pairs])

    def weight(self) -> Tensor:
        return _joined(self.sources)

    def __call__(self, x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return _FrozenLinear.apply(x, self)
        return self.forward(x).to(self.result_type)

    def _converted(self) -> Tensor:
        """Packing makes a copy of its own. Without it, both directions share this one."""
        is_packed = has_onednn_in(self._dtype, self.sources[0].device)
        return self.weight().to(self._dtype) if is_packed else self._shared

    @cached_property
    def _shared(self) -> Tensor:
        return self.weight().to(self._dtype)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        # The layer may have thawed and changed by the time of the backward pass.
        ctx.layer, ctx.transposed = layer, layer.backward
        return layer.forward(x).to(layer.result_type).data  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if _is_differentiated_again(grad):
            return grad @ ctx.layer.weight().to(grad.dtype), None
        return ctx.transposed(grad), None


class UnpackedLinear(torch.autograd.Function):
    """Computes `F.linear` and its three gradients, on the weights as they are."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        wants_x, wants_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None)
        return _product(x, weight, bias).data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        multiply = F.linear if _is_differentiated_again(grad) else _product
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            None if weight is None else multiply(grad, weight.t(), None),
            None if x is None else _weight_gradient(multiply, rows, x.reshape(len(rows), -1)),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def _joined(parts: Sequence[Tensor]) -> Tensor:
    with torch.autocast(parts[0].device.type, enabled=False):  # It refuses the other half type.
        return (torch.cat(list(parts)) if parts[1:] else parts[0]).detach()


def _weight_gradient(multiply: Any, grad: Tensor, x: Tensor) -> Tensor:
    """The kernel copies its first factor to transpose it, so a very wide one goes second."""
    if grad.shape[1] > 8 * x.shape[1]:
        return multiply(x.t(), grad.t(), None).t()
    return multiply(grad.t(), x.t(), None)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear_pointwise(x, weight, bias, "none", [], "")


def _is_differentiated_again(grad: Tensor) -> bool:
    return torch.is_grad_enabled() or is_legacy_batched(grad) or type(grad) is not Tensor
