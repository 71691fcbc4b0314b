"""DropBlock (Ghiasi, Lin and Le, 2018) and Darknet's variant drop squares of `[N, C, H, W]`."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from frostline.errors import PlanError
from frostline.nn.clock import Clocked
from frostline.plan import arguments
from frostline.plan.schedules import Schedule


class DropBlock(Clocked):
    """In training, zeroes squares that cover `rate * min(1, steps / ramp_steps)` of each map.

    `rate` may be a function of the count of completed updates. Each channel has its own mask,
    unless `shared`. A side of `block_size` that does not fit is cut to the map's. Each sample is
    then scaled by the inverse of the share that it kept.
    """

    def __init__(
        self, block_size: int, rate: float | Schedule, ramp_steps: int = 0, *, shared: bool = False
    ) -> None:
        super().__init__()
        arguments.check_drop_block("DropBlock", block_size, rate, ramp_steps)
        self.block_size, self.rate, self.ramp_steps = block_size, rate, ramp_steps
        self.shared = shared

    @property
    def current_rate(self) -> float:
        """Return the share that the next update drops."""
        rate = self.rate
        if callable(rate):
            steps = self._steps()
            rate = arguments.fraction("DropBlock", f"rate at step {steps}", rate(steps))
        return rate * min(1, self._steps() / self.ramp_steps) if self.ramp_steps else rate

    def extra_repr(self) -> str:
        shared = ", shared=True" if self.shared else ""
        return f"{self.block_size}, rate={self.rate}, ramp_steps={self.ramp_steps}{shared}"

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        _require_maps(self, x)
        rate = arguments.fraction("DropBlock", "rate", self.current_rate)
        if not rate or not x.numel():
            return x
        count, channels, rows, columns = x.shape
        tall, wide = min(self.block_size, rows), min(self.block_size, columns)
        chance = _corner_chance(rate, rows, columns, tall, wide)
        shape = 1 if self.shared else channels, rows - tall + 1, columns - wide + 1
        key = self._random_key(count)
        if x.is_cpu:
            corners = [key.generator(p).random(shape, np.float32) < chance for p in key.positions]
            dropped = torch.from_numpy(np.stack(corners))
        else:
            dropped = key.uniforms(shape, x.device) < chance
        return _drop(x, _widen(_widen(dropped, 2, tall), 3, wide))


class OneBlock(Clocked):
    """Drops at most one square of each channel, as Darknet's `dropblock=1` does.

    The square's chance and its side grow until 85% of `max_batches`. The side ends as `size` cells
    or, if that is 0, as `share` of the map's.
    """

    def __init__(self, probability: float, size: int, share: float, max_batches: int) -> None:
        super().__init__()
        self.probability, self.size, self.share = probability, size, share
        self.max_batches = max_batches

    @property
    def progress(self) -> float:
        """Return how far the ramp has come, up to 1. Darknet counts the first update as 1."""
        return min(1, (self._steps() + 1) / (0.85 * self.max_batches)) if self.max_batches else 1

    @property
    def current_rate(self) -> float:
        """Return the share that the next update is set to drop."""
        return self.probability * self.progress

    def extra_repr(self) -> str:
        return f"probability={self.probability}, size={self.size}, share={self.share}"

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not x.numel():
            return x
        count, channels, rows, columns = x.shape
        progress, shorter = self.progress, min(rows, columns)
        side = min(shorter, max(1, int((self.size or self.share * shorter) * progress)))
        chance = 1 - (1 - self.probability * progress / side**2) ** (rows * columns)
        key = self._random_key(count)
        if x.is_cpu:
            each = [key.generator(p).random((3, channels)) for p in key.positions]
            draws = torch.from_numpy(np.stack(each, 1))
        else:
            draws = key.uniforms((3, channels), x.device).transpose(0, 1)
        hit, top, left = draws[..., None]
        down, across = _span(top, rows, side) & (hit < chance), _span(left, columns, side)
        return _drop(x, down[..., None] & across[..., None, :])


def _span(uniform: Tensor, length: int, side: int) -> Tensor:
    """Return a mask of `side` cells from a random start. Darknet moves a run that would not fit."""
    start, last = (uniform * length).long(), length - side
    start = torch.where(start > last, start - last, start).clamp(max=last)
    cells = torch.arange(length, device=uniform.device)
    return (start <= cells) & (cells < start + side)


def _require_maps(layer: DropBlock, x: object) -> None:
    if not isinstance(x, Tensor) or x.ndim != 4:
        given = list(x.shape) if isinstance(x, Tensor) else f"a {type(x).__name__}"
        place = f" at {layer.clock_name}" if layer.clock_name else ""
        raise PlanError(
            f"DropBlock{place} needs maps of shape [samples, "
            f"channels, rows, columns], got {given}. Put it after a convolutional layer."
        )


@lru_cache(maxsize=256)
def _corner_chance(rate: float, rows: int, columns: int, tall: int, wide: int) -> float:
    """Return the chance of a block at each place that fits, so that blocks cover `rate` of the map.

    A cell that n places could cover is kept with chance (1 - chance) ** n. The paper's formula
    takes that to be linear, which ignores overlap: asked for 0.5, it gives about 0.38.
    """
    if rate == 1:
        return 1.0
    down = np.convolve(np.ones(rows - tall + 1), np.ones(tall))
    across = np.convolve(np.ones(columns - wide + 1), np.ones(wide))
    places, cells = np.unique(np.outer(down, across), return_counts=True)
    low, high = 0.0, rate
    for _ in range(30):
        middle = (low + high) / 2
        covered = 1 - cells @ (1 - middle) ** places / (rows * columns)
        low, high = (middle, high) if covered < rate else (low, middle)
    return high


def _widen(marks: Tensor, axis: int, size: int) -> Tensor:
    """Turn each mark into a run of `size` along the axis, which grows to hold it."""
    shape = list(marks.shape)
    shape[axis] += size - 1
    wider = marks.new_zeros(shape)
    for offset in range(size):
        wider.narrow(axis, offset, marks.shape[axis]).bitwise_or_(marks)
    return wider


def _drop(x: Tensor, dropped: Tensor) -> Tensor:
    """Zero the dropped cells and rescale. Count in integers, as half precision would overflow."""
    kept, cells = ~dropped, dropped[0].numel()
    count = kept.sum((1, 2, 3), keepdim=True).clamp(min=1)
    scale = cells / count.to(torch.promote_types(x.dtype, torch.float32))
    return x * (kept * scale.clamp(max=torch.finfo(x.dtype).max).to(x.dtype))
