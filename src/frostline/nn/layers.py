"""These are the layers of imported networks that `torch.nn` lacks.

No layer here writes to its inputs: `Graph` relies on that to pass them without a copy.
All take `[image, channel, row, column]`, in either memory layout.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frostline.nn.activations import ACTIVATIONS
from frostline.nn.clock import Clocked

Shape = tuple[int, int, int]
"""The channels, rows and columns of one sample."""


def sum_pool(
    x: Tensor, kernel: tuple[int, ...], stride: tuple[int, ...], padding: tuple[int, ...] = (0, 0)
) -> Tensor:
    """Return the sum of each window."""
    if torch.compiler.is_exporting():  # The ONNX exporter drops `divisor_override` unannounced.
        return F.avg_pool2d(x, kernel, stride, padding) * math.prod(kernel)
    return F.avg_pool2d(x, kernel, stride, padding, divisor_override=1)


class Activation(nn.Module):
    def __init__(self, activation: str) -> None:
        super().__init__()
        self.activation = activation

    def extra_repr(self) -> str:
        return self.activation

    def activate(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](x)

    def forward(self, x: Tensor, /, *others: Tensor) -> Tensor:
        return self.activate(x)


class Convolutional(Activation):
    """Applies a convolution, then batch norm or a bias, and then an activation."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d | None, activation: str) -> None:
        super().__init__(activation)
        self.conv = conv
        self.norm = norm

    def forward(self, x: Tensor, /, *others: Tensor) -> Tensor:
        x = self.conv(x)
        return self.activate(x if self.norm is None else self.norm(x))


class Connected(Activation):
    """Applies a linear layer to the flattened input. The output is a 1 x 1 map."""

    def __init__(self, linear: nn.Linear, norm: nn.BatchNorm2d | None, activation: str) -> None:
        super().__init__(activation)
        self.linear = linear
        self.norm = norm

    def forward(self, x: Tensor, /, *others: Tensor) -> Tensor:
        x = self.linear(x.flatten(1))[:, :, None, None]
        return self.activate(x if self.norm is None else self.norm(x))


class Local(Activation):
    """A convolution whose kernels and biases differ at each place of its output, `shape`."""

    def __init__(
        self, channels: int, shape: Shape, size: int, stride: int, padding: int, activation: str
    ) -> None:
        super().__init__(activation)
        self.shape, self.size, self.stride, self.padding = shape, size, stride, padding
        inputs, outputs = channels * size**2, math.prod(shape)
        bound = math.sqrt(2 / inputs)
        self.weight = nn.Parameter(torch.empty(outputs, inputs).uniform_(-bound, bound))
        """The rows go by place and then by filter. The biases go by filter and then by place."""
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, /, *others: Tensor) -> Tensor:
        patches = F.unfold(x, self.size, padding=self.padding, stride=self.stride)
        kernels = self.weight.unflatten(0, (-1, self.shape[0]))
        x = (kernels @ patches.permute(2, 1, 0)).permute(2, 1, 0).unflatten(2, self.shape[1:])
        return self.activate(x + self.bias.view(self.shape))


class Shortcut(Activation):
    """Adds sources to the first input, over the channels that they have in common.

    A source that is k times larger is sampled at every k-th row and column; one that is k times
    smaller is added into every k-th. `shapes` are those of one sample of the first two inputs,
    at the network's own size.
    """

    def __init__(self, activation: str, shapes: tuple[Shape, Shape]) -> None:
        super().__init__(activation)
        self.shapes = shapes

    def first_shape(self, second: Tensor) -> tuple[int, ...]:
        """Return the shape that the first input would have, had it been computed."""
        (channels, *sides), (_, *usual) = self.shapes
        scaled = zip(sides, second.shape[2:], usual, strict=True)
        return len(second), channels, *(-(-side * now // was) for side, now, was in scaled)

    def forward(self, x: Tensor, /, *others: Tensor) -> Tensor:
        for source in others:
            if source.shape == x.shape:
                x = x + source
                continue
            channels = min(x.shape[1], source.shape[1])
            sample = max(1, source.shape[3] // x.shape[3])
            spread = max(1, x.shape[3] // source.shape[3])
            rows, columns = min(x.shape[2], source.shape[2]), min(x.shape[3], source.shape[3])
            x = x.clone()
            target = x[:, :channels, ::spread, ::spread][:, :, :rows, :columns]
            target += source[:, :channels, ::sample, ::sample][:, :, :rows, :columns]
        return self.activate(x)


class Product(Activation):
    """Multiplies its inputs, with broadcasting."""

    def forward(self, x: Tensor, /, *others: Tensor) -> Tensor:
        for source in others:
            x = source * x
        return self.activate(x)


class MaxPool(nn.Module):
    """Takes each window's maximum. `padding` is the total of both sides; an odd cell goes last."""

    def __init__(self, size: int, stride: tuple[int, int], padding: int) -> None:
        super().__init__()
        self.size, self.stride, self.padding = size, stride, padding

    def forward(self, x: Tensor) -> Tensor:
        before = self.padding // 2
        bottom, right = (
            (side + self.padding - self.size) // stride * stride + self.size - before - side
            for side, stride in zip(x.shape[2:], self.stride, strict=True)
        )
        if max(bottom, right) <= before <= self.size // 2:
            return F.max_pool2d(x, self.size, self.stride, before)
        after = self.padding - before
        x = F.pad(x, (before, after, before, after), value=-math.inf)
        return F.max_pool2d(x, self.size, self.stride)


class LocalAvgPool(nn.Module):
    """Takes each window's mean. Padding is placed as in `MaxPool`, and does not count."""

    def __init__(self, size: int, stride: tuple[int, int], padding: int) -> None:
        super().__init__()
        self.size, self.stride, self.padding = size, stride, padding

    def forward(self, x: Tensor) -> Tensor:
        return self._padded_means(x) / self._padded_means(x.new_ones(1, 1, *x.shape[2:]))

    def _padded_means(self, x: Tensor) -> Tensor:
        sides = self.padding // 2, self.padding - self.padding // 2
        return F.avg_pool2d(F.pad(x, sides * 2), self.size, self.stride)


class Route(nn.Module):
    """Joins channels. Each input is first cut into `groups` blocks, of which one is taken."""

    def __init__(self, groups: int = 1, group: int = 0) -> None:
        super().__init__()
        self.groups, self.group = groups, group

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.groups > 1:
            inputs = tuple(x.chunk(self.groups, 1)[self.group] for x in inputs)
        return inputs[0] if len(inputs) == 1 else torch.cat(inputs, 1)


class Upsample(nn.Module):
    """Enlarges maps by nearest neighbour. A negative stride sums blocks instead."""

    def __init__(self, stride: int, scale: float) -> None:
        super().__init__()
        self.stride, self.scale = stride, scale

    def forward(self, x: Tensor) -> Tensor:
        if self.stride < 0:
            x = sum_pool(x, (-self.stride,) * 2, (-self.stride,) * 2)
        else:
            x = F.interpolate(x, size=(x.shape[2] * self.stride, x.shape[3] * self.stride))
        return x if self.scale == 1 else x * self.scale


class Reorg(nn.Module):
    """Moves space to depth, with the offset as the outer channel index, unlike `pixel_unshuffle`.

    `scrambled` gives YOLOv2's order, which reads each image's memory with another shape first.
    """

    def __init__(self, stride: int, scrambled: bool) -> None:
        super().__init__()
        self.stride, self.scrambled = stride, scrambled

    def forward(self, x: Tensor) -> Tensor:
        count, channels, rows, columns = x.shape
        s = self.stride
        if self.scrambled:
            x = x.reshape(count, channels // s**2, rows, s, columns, s)
        else:
            x = x.reshape(count, channels, rows // s, s, columns // s, s)
        return x.permute(0, 3, 5, 1, 2, 4).reshape(count, channels * s**2, rows // s, columns // s)


class Crop(Clocked):
    """Cuts a window: the centre, or in training a random one for each image, perhaps mirrored."""

    def __init__(self, rows: int, columns: int, flip: bool, adjust: bool) -> None:
        super().__init__()
        self.rows, self.columns, self.flip, self.adjust = rows, columns, flip, adjust

    def forward(self, x: Tensor) -> Tensor:
        spare_rows, spare_columns = x.shape[2] - self.rows, x.shape[3] - self.columns
        if self.training and len(x):
            windows, key = [], self._random_key(len(x))
            for image, position in zip(x, key.positions, strict=True):
                choices = spare_rows + 1, spare_columns + 1, 1 + self.flip
                top, left, mirror = key.generator(position).integers(choices).tolist()
                window = self._cut(image, top, left)
                windows.append(window.flip(-1) if mirror else window)
            x = torch.stack(windows)
        else:
            x = self._cut(x, spare_rows // 2, spare_columns // 2)
        return x * 2 - 1 if self.adjust else x

    def _cut(self, x: Tensor, top: int, left: int) -> Tensor:
        return x[..., top : top + self.rows, left : left + self.columns]


class Softmax(nn.Module):
    """Takes the softmax over each of `groups` equal runs of the flattened input."""

    def __init__(self, groups: int, temperature: float) -> None:
        super().__init__()
        self.groups, self.temperature = groups, temperature

    def runs(self, x: Tensor) -> Tensor:
        return x.flatten(1).unflatten(1, (self.groups, -1)) / self.temperature

    def forward(self, x: Tensor) -> Tensor:
        return self.runs(x).softmax(2).flatten(1)
