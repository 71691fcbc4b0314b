"""Learning rates as pure functions of the step: comparable, printable, with nothing to restore."""

import math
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
    """`base * factor ** (step // every)`; with `every=1`, exponential decay."""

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
    """`base * (1 - step / length) ** power`, held at its end."""

    base: float
    power: float
    length: int

    def __call__(self, step: int) -> float:
        return self.base * max(0.0, 1 - step / self.length) ** self.power


@dataclass(frozen=True)
class Sigmoid:
    """`base / (1 + exp(steepness * (step - middle)))`."""

    base: float
    steepness: float
    middle: int

    def __call__(self, step: int) -> float:
        return self.base / (1 + math.exp(min(700, self.steepness * (step - self.middle))))


@dataclass(frozen=True)
class Restarts:
    """Half cosines from `base` down to `floor`, each `growth` times as long as the one before."""

    base: float
    floor: float
    cycle: int
    growth: int

    def __call__(self, step: int) -> float:
        cycle = self.cycle
        if self.growth == 1 and step:
            step = (step - 1) % cycle + 1
        while step > cycle:
            step, cycle = step - cycle, cycle * self.growth
        return self.floor + (self.base - self.floor) * (1 + math.cos(math.pi * step / cycle)) / 2


@dataclass(frozen=True)
class WarmUp:
    """`peak * (step / length) ** power` for `length` steps; then `after`, at the same step."""

    peak: float
    length: int
    power: float
    after: Schedule

    def __call__(self, step: int) -> float:
        if step < self.length:
            return self.peak * (step / self.length) ** self.power
        return self.after(step)


@dataclass(frozen=True)
class Adjusted:
    """`factor * inner(step + ahead)`."""

    inner: Schedule
    factor: float = 1.0
    ahead: int = 0

    def __call__(self, step: int) -> float:
        return self.factor * self.inner(step + self.ahead)
