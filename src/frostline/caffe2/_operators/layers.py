"""The operators behind `brew`'s layers."""

import math
from dataclasses import dataclass
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frostline.caffe2._arguments import Arguments
from frostline.caffe2._operators.registry import MANY, Function, Kernel, operator, simple
from frostline.caffe2._operators.windows import ConvFunction, PoolFunction, WindowGeometry


@operator("Conv", inputs=(2, 3))
def _conv(args: Arguments) -> Function:
    return ConvFunction(WindowGeometry.of(args), args.integer("group", 1, least=1))


@operator("MaxPool", "AveragePool")
def _pool(args: Arguments) -> Function:
    whole_image = args.flag("global_pooling")
    window = WindowGeometry.of(args, whole_image)
    if window.dilation != (1, 1) or args.flag("count_include_pad"):
        args.refuse("pooling supports neither dilation nor count_include_pad. Leave them out.")
    return PoolFunction(window, args.op.type == "AveragePool", whole_image)


@operator("FC", inputs=(3, 3))
def _fc(args: Arguments) -> Function:
    return partial(_connect, args.integer("axis", 1), args.integer("axis_w", 1))


def _connect(axis: int, weight_axis: int, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(_flatten_from(x, axis), weight.flatten(weight_axis).flatten(0, -2), bias)


def _flatten_from(x: Tensor, axis: int) -> Tensor:
    return x.unsqueeze(-1) if axis == x.ndim else x.flatten(axis)


@dataclass(frozen=True)
class BatchNormFunction:
    """Computes batch norm. In training, it moves the stored statistics in place."""

    training: bool
    epsilon: float
    momentum: float
    """This has PyTorch's meaning, which is one minus Caffe2's."""
    channel_axis: int

    def __call__(
        self, x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor
    ) -> Tensor:
        is_channels_last = self.channel_axis != 1
        x = x.movedim(-1, 1) if is_channels_last else x
        y = F.batch_norm(
            x, mean, variance, scale, shift, self.training, self.momentum, self.epsilon
        )
        return y.movedim(1, -1) if is_channels_last else y

    def batch_mean(self, y: Tensor, x: Tensor, *others: Tensor) -> Tensor:
        return self._by_channel(x).mean(1)

    def batch_inverse_deviation(self, y: Tensor, x: Tensor, *others: Tensor) -> Tensor:
        return (self._by_channel(x).var(1, correction=0) + self.epsilon).rsqrt()

    def _by_channel(self, x: Tensor) -> Tensor:
        return x.movedim(self.channel_axis, 0).flatten(1).float()


@operator("SpatialBN", inputs=(5, 5), grad_inputs=3)
def _spatial_bn(args: Arguments) -> Kernel:
    training, axis = not args.flag("is_test"), -1 if args.channels_last() else 1
    norm = BatchNormFunction(
        training, args.number("epsilon", 1e-5), 1 - args.number("momentum", 0.9), axis
    )
    if training and args.op.outputs[1:3] != args.op.inputs[3:]:
        args.refuse("in training, outputs 2 and 3 must be inputs 4 and 5. Use brew.spatial_bn.")
    auxiliary = {3: norm.batch_mean, 4: norm.batch_inverse_deviation}
    return Kernel((norm,), auxiliary if training else {})


@operator("Dropout")
def _dropout(args: Arguments) -> Kernel:
    ratio = args.number("ratio", 0.5)
    if not 0 <= ratio < 1:
        args.refuse(f"ratio is {ratio}. Give one of at least 0 and below 1.")
    layer = nn.Identity() if args.flag("is_test") else nn.Dropout(ratio)
    return Kernel((layer,), {1: lambda y, x: (y != 0) | (x == 0)})


def _sum(*terms: Tensor) -> Tensor:
    if any(term.shape != terms[0].shape for term in terms):
        raise ValueError("the terms of a sum need equal shapes")
    return reduce(torch.add, terms)


@operator("Concat", inputs=(1, MANY), outputs=2)
def _concat(args: Arguments) -> Kernel:
    axis = args.integer("axis", 3 if args.channels_last() else 1)
    stacks = args.flag("add_axis")

    def sizes(y: Tensor, *parts: Tensor) -> Tensor:
        return torch.tensor([1 if stacks else x.shape[axis] for x in parts], dtype=torch.int32)

    return Kernel((partial(_join, torch.stack if stacks else torch.cat, axis),), {1: sizes})


def _join(join: Function, axis: int, *parts: Tensor) -> Tensor:
    return join(parts, axis)


@operator("Softmax")
def _softmax(args: Arguments) -> Function:
    return partial(softmax, args.integer("axis", 1))


def softmax(axis: int, x: Tensor) -> Tensor:
    return _flatten_from(x, axis).softmax(-1).reshape(x.shape)


@dataclass(frozen=True)
class _LocalResponse:
    size: int
    alpha: float
    beta: float
    bias: float
    channel_axis: int

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.scale(x, x).pow(-self.beta)

    def scale(self, y: Tensor, x: Tensor) -> Tensor:
        squares = F.pad(x.square().movedim(self.channel_axis, -1), (self.size // 2,) * 2)
        nearby = squares.unfold(-1, self.size, 1).mean(-1).movedim(-1, self.channel_axis)
        return self.bias + self.alpha * nearby


@operator("LRN")
def _lrn(args: Arguments) -> Kernel:
    size, axis = args.integer("size", least=1), -1 if args.channels_last() else 1
    if size % 2 == 0:
        args.refuse(f"size is {size}. Give an odd one.")
    norm = _LocalResponse(
        size, args.number("alpha"), args.number("beta"), args.number("bias", 1.0), axis
    )
    return Kernel((norm,), {1: norm.scale})


@operator("Relu")
def _relu(args: Arguments) -> Function:
    return nn.ReLU()


@operator("LeakyRelu")
def _leaky_relu(args: Arguments) -> Function:
    return nn.LeakyReLU(args.number("alpha", 0.01))


@operator("Flatten")
def _flatten(args: Arguments) -> Function:
    return partial(_as_matrix, args.integer("axis", 1))


def _as_matrix(axis: int, x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


simple("Sum", _sum, inputs=(1, MANY))
simple("Sigmoid", torch.sigmoid)
simple("Tanh", torch.tanh)
