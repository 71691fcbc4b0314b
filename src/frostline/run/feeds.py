"""Where a run's batches come from. A feed can start at any update, and give any rank its share."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, Protocol

from frostline.data.prefetch import prefetched
from frostline.engine.executor import Inputs

Position = Mapping[str, Any]
"""A place in the data, as plain data. `draws` counts the updates that have taken batches, which
includes any that overflowed. A feed may add more."""


class Batch(NamedTuple):
    inputs: Inputs
    targets: Any
    size: int
    origin: str = ""
    """Which samples these are, for a message."""


class Turn(NamedTuple):
    batch: Batch | None
    """None where an update has nothing more for this rank."""
    after: Position | None
    """If this ends an update, where the next one starts."""


class Repeats(NamedTuple):
    """Of data whose inputs come back with the very same bytes."""

    distinct: int
    per_update: int
    with_replacement: bool

    def share(self, updates: float, world: int) -> float:
        """Of a rank's samples, how many it will have seen before."""
        passes = max(1e-9, updates * self.per_update / self.distinct)
        if self.with_replacement or world > 1:
            return 1 + math.expm1(-passes / world) / (passes / world)
        return max(0, 1 - 1 / passes)


class Feed(Protocol):
    def first(self) -> Batch:
        """The first batch of all, whatever the rank. Asked for once, before `turns`."""

    def turns(self, start: Position, rank: int, world: int) -> Generator[Turn, None, None]: ...

    def repeats(self, first: Batch, world: int) -> Repeats | str:
        """Or else why they do not."""


@dataclass(frozen=True, kw_only=True)
class Drawn:
    """Without end, and with `samples` in an update however many processes there are."""

    make: Callable[[int, range], Batch]
    """The samples at these positions of the update that follows this many. It must depend on its
    arguments alone."""
    samples: int
    batch: int
    """The most at once. Batches are smaller if that gives every process the same number."""
    first_step: int = 0
    workers: int = 0
    distinct: int | None = None
    """How many different inputs there are, unless augmentation makes each one new."""
    with_replacement: bool = True
    """Or else in passes."""

    def repeats(self, first: Batch, world: int) -> Repeats | str:
        if self.distinct is None:
            return "augmentation makes every input new; see --views"
        return Repeats(self.distinct, self.samples, self.with_replacement)

    def first(self) -> Batch:
        return self.make(self.first_step, range(min(self.batch, self.samples)))

    def turns(self, start: Position, rank: int, world: int) -> Generator[Turn, None, None]:
        calls = -(-self.samples // (self.batch * world))
        size = -(-self.samples // (calls * world))

        def keys() -> Iterator[tuple[int, int]]:
            return ((draw, call) for draw in count(start["draws"]) for call in range(calls))

        def turn(key: tuple[int, int]) -> Turn:
            draw, call = key
            low = (call * world + rank) * size
            positions = range(low, min(low + size, self.samples))
            batch = self.make(self.first_step + draw, positions) if positions else None
            return Turn(batch, {"draws": draw + 1} if call == calls - 1 else None)

        return prefetched(turn, keys(), self.workers)
