"""Caffe's layers without blobs, where PyTorch has none that means the same."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frostline.nn.layers import Shortcut, sum_pool
from frostline.sources.caffe.fillers import Shape
from frostline.tensors.transfers import constant


class Pooling(nn.Module):
    """Pools windows or, without a `kernel`, the whole map. Padding counts in an average, but the
    part of the last window that hangs over beyond the padding does not."""

    def __init__(
        self, average: bool, kernel: Shape | None, stride: Shape, pad: Shape, rounds_up: bool
    ) -> None:
        super().__init__()
        self.average, self.rounds_up = average, rounds_up
        self.kernel, self.stride, self.pad = kernel, stride, pad

    def sides(self, given: Sequence[int]) -> Shape:
        found = []
        for n, k, s, p in zip(given, self.kernel or given, self.stride, self.pad, strict=True):
            last = -((k - n - 2 * p) // s) if self.rounds_up else (n + 2 * p - k) // s
            found.append(last + (not (any(self.pad) and last * s >= n + p)))
        return tuple(found)

    def forward(self, x: Tensor) -> Tensor:
        given = tuple(x.shape[2:])
        kernel, sides = self.kernel or given, self.sides(given)
        axes = list(zip(given, kernel, self.stride, self.pad, sides, strict=True))
        # Where the last window starts on a real cell and none is left out, PyTorch agrees.
        if all(2 * p <= k <= n + 2 * p and (m - 1) * s < n + p for n, k, s, p, m in axes):
            hangs_over = any((m - 1) * s + k > n + 2 * p for n, k, s, p, m in axes)
            pool: Any = F.avg_pool2d if self.average else F.max_pool2d
            return pool(x, kernel, self.stride, self.pad, ceil_mode=hangs_over)
        margins = [m for n, k, s, p, m in axes[::-1] for m in (p, (m - 1) * s + k - n - p)]
        if not self.average:
            padded = F.pad(x, margins, value=torch.finfo(x.dtype).min)
            return F.max_pool2d(padded, kernel, self.stride)
        heights, widths = (
            constant([min(k, n + 2 * p - i * s) for i in range(m)], x) for n, k, s, p, m in axes
        )
        sums = sum_pool(F.pad(x, margins), kernel, self.stride)
        return sums / heights.outer(widths)


class LRN(nn.Module):
    def __init__(self, size: int, alpha: float, beta: float, k: float, across: bool) -> None:
        super().__init__()
        self.size, self.alpha, self.beta, self.k, self.across = size, alpha, beta, k, across

    def forward(self, x: Tensor) -> Tensor:
        squares = x * x
        if self.across:
            squares, k, count = squares.flatten(2)[:, None], self.k, self.size
            reach = min(self.size // 2, x.shape[1]), 0
        else:
            k, count = 1, self.size**2
            reach = min(self.size // 2, x.shape[2]), min(self.size // 2, x.shape[3])
        sums = sum_pool(squares, tuple(2 * r + 1 for r in reach), (1, 1), reach)
        return x * (k + self.alpha / count * sums.reshape(x.shape)).pow(-self.beta)


class Sum(Shortcut):
    """A plain Eltwise sum of two images, in the form that stochastic depth recognises."""


class Eltwise(nn.Module):
    def __init__(self, operation: str, coefficients: Sequence[float]) -> None:
        super().__init__()
        self.operation, self.coefficients = operation, tuple(coefficients)

    def forward(self, first: Tensor, second: Tensor, *others: Tensor) -> Tensor:
        terms = first, second, *others
        if any(term.shape != first.shape for term in terms):
            raise ValueError("they need equal shapes")
        if self.operation == "MAX":  # A tie goes to the second, and one takes the whole gradient.
            return reduce(lambda best, x: x.where(x > best, best), (first, *others), second)
        if self.operation == "PROD":
            return reduce(torch.mul, terms)
        scaled = zip(terms, self.coefficients or [1] * len(terms), strict=True)
        return reduce(torch.add, (x if factor == 1 else x * factor for x, factor in scaled))


class Axpy(nn.Module):
    """Gives `a * x + y`, with a factor for each sample and channel, as SENet's layer does."""

    def forward(self, a: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return torch.addcmul(y, a.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), x)


class Crop(nn.Module):
    """Cuts its first input to the size of its second, in each axis that has an offset."""

    def __init__(self, offsets: Mapping[int, int]) -> None:
        super().__init__()
        self.offsets = dict(offsets)

    def forward(self, x: Tensor, like: Tensor) -> Tensor:
        for axis, offset in self.offsets.items():
            x = x.narrow(axis, offset, like.shape[axis])
        return x


class Concat(nn.Module):
    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, self.axis)


class Slice(nn.Module):
    """Cuts an axis at `points` or, without any, into `count` equal parts."""

    def __init__(self, axis: int, points: Sequence[int], count: int) -> None:
        super().__init__()
        self.axis, self.points, self.count = axis, tuple(points), count

    def lengths(self, side: int) -> list[int]:
        if self.points:
            return [end - start for start, end in pairwise((0, *self.points, side))]
        return [side // self.count] * self.count

    def forward(self, x: Tensor) -> Any:
        return x if self.count == 1 else x.split(self.lengths(x.shape[self.axis]), self.axis)


class Split(nn.Identity):
    """Gives its one input to every top. Autograd adds up the gradients of their readers."""


class Reshape(nn.Module):
    """Replaces the axes from `start` to `end` by `dims`, where 0 copies and -1 is inferred."""

    def __init__(self, start: int, end: int, dims: Sequence[int]) -> None:
        super().__init__()
        self.start, self.end, self.dims = start, end, tuple(dims)

    def shape_for(self, given: Sequence[int]) -> Shape:
        middle = (side or given[at] for at, side in enumerate(self.dims, self.start))
        shape = *given[: self.start], *middle, *given[self.end :]
        rest = math.prod(given) // max(1, abs(math.prod(shape)))
        return tuple(rest if side == -1 else side for side in shape)

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self.shape_for(x.shape))
