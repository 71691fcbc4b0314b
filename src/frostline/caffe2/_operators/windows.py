"""Convolution and pooling, and the window geometry that they share."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.caffe2._arguments import Arguments
from frostline.fast.trainable import conv2d

Pair = tuple[int, int]
Margins = tuple[int, int, int, int]
"""Margins are in the order of `F.pad`: left, right, top, bottom."""
_VALID, _SAME, _CAFFE = 1, 2, 3


@dataclass(frozen=True)
class WindowGeometry:
    kernel: Pair
    stride: Pair
    dilation: Pair
    pads: tuple[int, ...]
    """These are in Caffe2's order: top, left, bottom, right."""
    legacy: int
    channels_last: bool

    @classmethod
    def of(cls, args: Arguments, whole_image: bool = False) -> "WindowGeometry":
        kernel = (1, 1) if whole_image else _sides(args, "kernel", "hw", None, least=1)
        stride, dilation = (_sides(args, name, "hw", 1, least=1) for name in ("stride", "dilation"))
        pairs = [(sides[0], sides[1]) for sides in (kernel, stride, dilation)]
        pads, legacy = _sides(args, "pad", "tlbr", 0, least=0), args.integer("legacy_pad", 0)
        return cls(pairs[0], pairs[1], pairs[2], pads, legacy, args.channels_last())

    def margins(self, image: Tensor) -> Margins:
        if image.ndim != 4:
            raise ValueError(f"it needs images with 4 axes, not {image.ndim}")
        return (*self._margin(1, image.shape[3]), *self._margin(0, image.shape[2]))

    def to_channels_first(self, x: Tensor) -> Tensor:
        return x.movedim(-1, 1) if self.channels_last else x

    def to_own_order(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1) if self.channels_last else x

    def _margin(self, axis: int, size: int) -> Pair:
        head, tail = self.pads[axis], self.pads[axis + 2]
        stride, span = self.stride[axis], self.dilation[axis] * (self.kernel[axis] - 1) + 1
        if self.legacy == _VALID:
            return 0, 0
        if self.legacy == _SAME:
            total = max(0, (math.ceil(size / stride) - 1) * stride + span - size)
            return total // 2, total - total // 2
        if self.legacy == _CAFFE:
            last = math.ceil((size + 2 * head - span) / stride)
            if head and last * stride >= size + head:
                last -= 1
            return head, max(head, last * stride + span - size - head)
        return head, tail


@dataclass(frozen=True)
class ConvFunction:
    window: WindowGeometry
    groups: int

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        window = self.window
        x, weight = window.to_channels_first(x), window.to_channels_first(weight)
        if tuple(weight.shape[2:]) != window.kernel:
            raise ValueError(f"weights {list(weight.shape)} do not fit the kernel {window.kernel}")
        left, right, top, bottom = margins = window.margins(x)
        if (left, top) != (right, bottom):
            x, left, top = F.pad(x, margins), 0, 0
        y = conv2d(x, weight, bias, window.stride, (top, left), window.dilation, self.groups)
        return window.to_own_order(y)


@dataclass(frozen=True)
class PoolFunction:
    """Computes pooling. Padding never wins a maximum, and is not counted in an average."""

    window: WindowGeometry
    average: bool
    whole_image: bool

    def __call__(self, x: Tensor) -> Tensor:
        window = self.window
        x = window.to_channels_first(x)
        kernel, stride, margins = window.kernel, window.stride, window.margins(x)
        if self.whole_image:
            kernel, margins = (x.shape[2], x.shape[3]), (0, 0, 0, 0)
        if self.average:
            return window.to_own_order(_average(x, kernel, stride, margins))
        maximum: Any = _TiedMaximum.apply if x.requires_grad and x.is_cpu else _maximum
        return window.to_own_order(maximum(x, kernel, stride, margins))


def _torch_can_pad(kernel: Pair, margins: Margins) -> bool:
    left, right, top, bottom = margins
    return (left, top) == (right, bottom) and 2 * top <= kernel[0] and 2 * left <= kernel[1]


def _average(x: Tensor, kernel: Pair, stride: Pair, margins: Margins) -> Tensor:
    if _torch_can_pad(kernel, margins):
        return F.avg_pool2d(x, kernel, stride, (margins[2], margins[0]), count_include_pad=False)
    counted = F.avg_pool2d(F.pad(x.new_ones(1, *x.shape[2:]), margins), kernel, stride)
    return F.avg_pool2d(F.pad(x, margins), kernel, stride) / counted


def _maximum(x: Tensor, kernel: Pair, stride: Pair, margins: Margins) -> Tensor:
    if _torch_can_pad(kernel, margins):
        return F.max_pool2d(x, kernel, stride, (margins[2], margins[0]))
    return F.max_pool2d(F.pad(x, margins, value=-math.inf), kernel, stride)


class _TiedMaximum(torch.autograd.Function):
    """Max pooling that gives each equal maximum the whole gradient, as Caffe2 does on a CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Pair, stride: Pair, margins: Margins) -> Tensor:
        y = _maximum(x, kernel, stride, margins)
        ctx.save_for_backward(x, y)
        ctx.geometry = kernel, stride, margins
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (x, y), (kernel, stride, margins) = ctx.saved_tensors, ctx.geometry
        padded = F.pad(x, margins, value=-math.inf)
        total = torch.zeros_like(padded)
        for offsets in product(*map(range, kernel)):
            spans = zip(offsets, stride, y.shape[2:], strict=True)
            rows, columns = (slice(at, at + (n - 1) * step + 1, step) for at, step, n in spans)
            total[:, :, rows, columns].add_(gradient.where(padded[:, :, rows, columns] == y, 0))
        return F.pad(total, [-margin for margin in margins]), None, None, None


def _sides(
    args: Arguments, name: str, sides: str, default: int | None, least: int
) -> tuple[int, ...]:
    """Read a value for each side: from `pad`, the list `pads`, or `pad_t`, `pad_l` and so on."""
    if name not in args and f"{name}s" in args:
        values = args.integers(f"{name}s")
        if len(values) != len(sides) or min(values) < least:
            args.refuse(f"{name}s is {values}. Give {len(sides)} ints of at least {least}.")
        return tuple(values)
    if name not in args and any(f"{name}_{side}" in args for side in sides):
        return tuple(args.integer(f"{name}_{side}", default, least) for side in sides)
    return (args.integer(name, default, least),) * len(sides)
