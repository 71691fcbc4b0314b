"""Schedules as pure functions of the step. Checkpoints store their class and field names."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

Schedule = Callable[[int], float]


@dataclass(frozen=True)
class Constant:
    base: float

    def __call__(self, step: int) -> float:
        return self.base


@dataclass(frozen=True)
class StepDecay:
    """Gives `base * factor ** (step // every)`, which with `every=1` is exponential decay."""

    base: float
    factor: float
    every: int = 1

    def __call__(self, step: int) -> float:
        return self.base * self.factor ** (step // self.every)


@dataclass(frozen=True)
class MultiStep:
    """Applies each (step, factor) in turn, stopping at the first that is still to come."""

    base: float
    changes: tuple[tuple[int, float], ...]

    def __call__(self, step: int) -> float:
        rate = self.base
        for start, factor in self.changes:
            if start > step:
                break
            rate *= factor
        return rate


@dataclass(frozen=True)
class Poly:
    """Gives `base * (1 - step / length) ** power`, and stays at its end if `held`. Otherwise it
    goes on below zero, or is NaN where the power has no real value."""

    base: float
    power: float
    length: int
    held: bool = True

    def __call__(self, step: int) -> float:
        left = 1 - step / self.length
        value = (max(0.0, left) if self.held else left) ** self.power
        return math.nan if isinstance(value, complex) else self.base * value


@dataclass(frozen=True)
class Inverse:
    """Gives `base * (1 + gamma * step) ** -power`."""

    base: float
    gamma: float
    power: float

    def __call__(self, step: int) -> float:
        return self.base * (1 + self.gamma * step) ** -self.power


@dataclass(frozen=True)
class Cosine:
    """Follows half a cosine from `base` to `end` in `length` steps, and stays there."""

    base: float
    end: float
    length: float

    def __call__(self, step: float) -> float:
        done = min(1, step / self.length)
        return self.end + (self.base - self.end) * (1 + math.cos(math.pi * done)) / 2


@dataclass(frozen=True)
class Sigmoid:
    """Gives `base / (1 + exp(steepness * (step - middle)))`."""

    base: float
    steepness: float
    middle: int

    def __call__(self, step: int) -> float:
        return self.base / (1 + math.exp(min(700, self.steepness * (step - self.middle))))


@dataclass(frozen=True)
class Restarts:
    """Follows half cosines from `base` down to `floor`, each `growth` times as long as the one
    before and `shrink` times as high. With `reaches_floor`, as in Darknet, the step between two
    cycles is the last of the earlier one; otherwise it is the first of the later one."""

    base: float
    floor: float
    cycle: float
    growth: float
    reaches_floor: bool = True
    shrink: float = 1.0

    def __call__(self, step: int) -> float:
        within, cycle, number = float(step), self.cycle, 0
        if self.growth == 1:
            number = max(0, int((step - self.reaches_floor) // cycle))
            within -= number * cycle
        while within > cycle or (within == cycle and not self.reaches_floor):
            within, cycle, number = within - cycle, cycle * self.growth, number + 1
        return self.shrink**number * Cosine(self.base, self.floor, cycle)(within)


@dataclass(frozen=True)
class OneCycle:
    """Follows a cosine from `start` to `peak` at step `rise`, then one to `end` at step `last`."""

    start: float
    peak: float
    end: float
    rise: float
    last: int

    def __call__(self, step: int) -> float:
        if step < self.rise:
            return Cosine(self.start, self.peak, self.rise)(step)
        return Cosine(self.peak, self.end, self.last - self.rise)(step - self.rise)


@dataclass(frozen=True)
class Joined:
    """Follows the first of the `parts`, and each further one from its step in `starts`. With
    `restart`, each counts its own steps from 0."""

    parts: tuple[Schedule, ...]
    starts: tuple[int, ...]
    restart: bool = True

    def __call__(self, step: int) -> float:
        index = bisect_right(self.starts, step)
        return self.parts[index](step - (self.starts[index - 1] if index and self.restart else 0))


@dataclass(frozen=True)
class WarmUp:
    """Rises from `start` to `peak` as `(step / length) ** power`, then gives `after(step)`."""

    peak: float
    length: int
    power: float
    after: Schedule
    start: float = 0.0

    def __call__(self, step: int) -> float:
        if step < self.length:
            return self.start + (self.peak - self.start) * (step / self.length) ** self.power
        return self.after(step)


@dataclass(frozen=True)
class Adjusted:
    """Gives `factor * inner(step + ahead)`."""

    inner: Schedule
    factor: float = 1.0
    ahead: int = 0

    def __call__(self, step: int) -> float:
        return self.factor * self.inner(step + self.ahead)
