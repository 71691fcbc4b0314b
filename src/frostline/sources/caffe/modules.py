"""Caffe's layers that hold blobs or have a mode. None of them writes to its input.

Each is given its blobs, which it may share with others. A blob that is shared PERMISSIVE keeps its
owner's shape, so each layer views its blobs in the shape that it needs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frostline._torch_compat import ConvBase, own_parameters
from frostline.engine.modes import is_frozen_by_engine
from frostline.fast.trainable import conv2d
from frostline.plan.roles import Affine
from frostline.sources.caffe.fillers import Shape

_CONVOLUTIONS: dict[bool, Sequence[Callable[..., Tensor]]] = {
    False: (F.conv1d, conv2d, F.conv3d),
    True: (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
}


class Geometry(NamedTuple):
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int


def _view_as(blob: Any, shape: Shape) -> Any:
    return blob if blob is None or blob.shape == shape else blob.view(shape)


class _ConvolutionBase(ConvBase):
    """Convolves over the last one to three axes. All axes before the channels count samples."""

    def __init__(self, inputs: int, outputs: int, geometry: Geometry, transposed: bool) -> None:
        kernel, stride, padding, dilation, groups = geometry
        settings = stride, padding, dilation, transposed, (0,) * len(kernel), groups
        ConvBase.__init__(self, inputs, outputs, kernel, *settings, False, "zeros", "meta")
        self._shape = tuple(self.weight.shape)

    def reset_parameters(self) -> None:
        """Do nothing, since the values come from fillers."""

    def forward(self, x: Tensor, *others: Tensor) -> Any:
        return tuple(map(self._convolve, (x, *others))) if others else self._convolve(x)

    def _convolve(self, x: Tensor) -> Tensor:
        axes = len(self.kernel_size)
        convolve = _CONVOLUTIONS[self.transposed][axes - 1]
        blobs = _view_as(self.weight, self._shape), _view_as(self.bias, (self.out_channels,))
        is_plain = x.ndim == axes + 2
        y = convolve(
            x if is_plain else x.reshape(-1, *x.shape[-axes - 1 :]),
            *blobs,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
        )
        return y if is_plain else y.reshape(*x.shape[: -axes - 1], *y.shape[1:])


class Convolution(_ConvolutionBase, nn.Conv2d):
    pass


class ConvolutionNd(_ConvolutionBase):
    pass


class Deconvolution(_ConvolutionBase):
    pass


class InnerProduct(nn.Linear):
    def __init__(self, inputs: int, outputs: int, axis: int, transposed: bool) -> None:
        super().__init__(inputs, outputs, bias=False, device="meta")
        self.axis, self.transposed = axis, transposed

    def reset_parameters(self) -> None:
        """Do nothing, since the values come from fillers."""

    def forward(self, x: Tensor) -> Tensor:
        shape = self.out_features, self.in_features
        weight = _view_as(self.weight, shape[::-1] if self.transposed else shape)
        bias = _view_as(self.bias, shape[:1])
        return F.linear(x.flatten(self.axis), weight.T if self.transposed else weight, bias)


class PReLU(nn.Module):
    weight: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return F.prelu(x, self.weight.flatten())


class Scale(Affine):
    """Multiplies by its weight, or by a second input if there is one, and adds its bias."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, axis: int, shape: Shape) -> None:
        super().__init__()
        self.axis, self._shape = axis, shape

    def forward(self, x: Tensor, factor: Tensor | None = None) -> Tensor:
        factor = _view_as(self.weight, self._shape) if factor is None else factor
        trailing = (1,) * (x.ndim - self.axis - factor.ndim)
        factor = factor.reshape(factor.shape + trailing)
        if (bias := own_parameters(self).get("bias")) is None:
            return x * factor
        return torch.addcmul(bias.view(self._shape + trailing), x, factor)


class _PhaseDependent(nn.Module):
    """A layer that follows the module's mode, unless the file fixes `as_in_training`. Even then, a
    frozen module is a fixed function."""

    as_in_training: bool | None

    def _acts_as_in_training(self) -> bool:
        if self.as_in_training is None:
            return self.training
        return self.as_in_training and (self.training or not is_frozen_by_engine(self))


class Dropout(_PhaseDependent, nn.Dropout):
    def __init__(self, ratio: float, as_in_training: bool | None) -> None:
        super().__init__(ratio)
        self.as_in_training = as_in_training

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.p, self._acts_as_in_training())


class BatchNorm(_PhaseDependent):
    """Caffe's batch norm. Its blobs are decayed sums of the means, of the variances and of their
    weights, and are written only in training mode."""

    BLOBS = ("mean_sum", "variance_sum", "weight_sum")

    mean_sum: Tensor
    variance_sum: Tensor
    weight_sum: Tensor

    def __init__(self, fraction: float, eps: float, as_in_training: bool | None) -> None:
        super().__init__()
        self.fraction, self.as_in_training = fraction, as_in_training
        self.eps = max(eps, torch.finfo(torch.float32).tiny)  # PyTorch refuses 0.

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 1:
            return self.forward(x[:, None])[:, 0]
        if not self._acts_as_in_training():
            factor = self.weight_sum.reciprocal().where(self.weight_sum != 0, 0).flatten()
            mean, variance = (
                sums.flatten() * factor for sums in (self.mean_sum, self.variance_sum)
            )
            return F.batch_norm(x, mean, variance, eps=self.eps)
        if torch.compiler.is_exporting():  # A runtime's batch norm is for stored statistics.
            axes = [0, *range(2, x.ndim)]
            centred = x - x.mean(axes, keepdim=True)
            return centred / (centred.square().mean(axes, keepdim=True) + self.eps).sqrt()
        mean, variance = (self.mean_sum.new_zeros(x.shape[1]) for _ in range(2))
        if math.prod(x.shape) == x.shape[1]:  # PyTorch refuses a single value a channel.
            y, mean = x - x, x.detach().flatten()
        else:
            y = F.batch_norm(x, mean, variance, training=True, momentum=1.0, eps=self.eps)
        if self.training:
            self.weight_sum.mul_(self.fraction).add_(1)
            for sums, new in ((self.mean_sum, mean), (self.variance_sum, variance)):
                sums.mul_(self.fraction).add_(new.view_as(sums))
        return y
