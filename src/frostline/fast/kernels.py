"""Frozen convolutions with batch norm folded in, and the sum and rectifier that follow them."""

from collections.abc import Container
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.fast.operations import Convolution, Normalisation, Rectifier

CHANNELS_LAST = torch.channels_last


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
        self._packed: Tensor | None = None

    @cached_property
    def is_finite(self) -> bool:
        parts = (self._conv.weight, self._scale, self._bias)
        return all(bool(part.sum().isfinite()) for part in parts if part is not None)

    def __call__(
        self, x: Tensor, addend: Tensor | None, rectifier: Rectifier | None, finite: bool
    ) -> Tensor:
        """oneDNN's rectifier turns NaN into 0, so it is used only while all is `finite`."""
        if not has_onednn(x):
            y = F.conv2d(x, self._weight, self._bias, *self._conv.geometry)
            y = y if addend is None else y.add_(addend)
            return y if rectifier is None else rectifier(y, inplace=True)
        stride, padding, dilation, groups = self._conv.geometry
        geometry = padding, stride, dilation, groups
        ops = torch.ops.mkldnn
        if self._packed is None:
            self._packed = ops._reorder_convolution_weight(self._fold(), *geometry, x.shape)
        x = x.contiguous(memory_format=CHANNELS_LAST)
        name, slopes = None, []
        if rectifier is not None and finite and not (rectifier.slope and addend is not None):
            name, slopes = ("leaky_relu", [rectifier.slope]) if rectifier.slope else ("relu", [])
            rectifier = None
        if addend is None:
            after = name or "none", slopes, ""
            y = ops._convolution_pointwise(x, self._packed, self._bias, *geometry, *after)
        else:
            addend = addend.contiguous(memory_format=CHANNELS_LAST)
            y = ops._convolution_pointwise.binary(
                x, addend, self._packed, self._bias, *geometry, "add", None, name, slopes, None
            )
        return y if rectifier is None else rectifier(y, inplace=True)

    @cached_property
    def _weight(self) -> Tensor:
        return self._fold()

    def _fold(self) -> Tensor:
        weight = self._conv.weight.detach()
        if self._scale is not None:
            weight = weight * self._scale[:, None, None, None]
        return weight.contiguous(memory_format=CHANNELS_LAST)


class Folds:
    """Folded weights, kept for as long as the tensors that they were made from stay as they are."""

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], FoldedConvolution] = {}

    def get(self, conv: Convolution, norm: Normalisation | None) -> FoldedConvolution:
        sources = [conv.weight, conv.bias]
        if norm is not None:
            sources += [norm.mean, norm.variance, norm.scale, norm.shift]
        identities = tuple(None if tensor is None else id(tensor) for tensor in sources)
        key = identities, conv.geometry, norm and norm.eps
        if key not in self._made:
            self._made[key] = FoldedConvolution(conv, norm)
        return self._made[key]

    def keep_only(self, unchanged: Container[int]) -> None:
        """Forget what was made from any tensor whose `id` is not listed."""
        self._made = {
            key: fold
            for key, fold in self._made.items()
            if all(identity is None or identity in unchanged for identity in key[0])
        }
