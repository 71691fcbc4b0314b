"""Supply a run with batches. A source can start at any update, and give any rank its share."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, Protocol

from frostline.data.pipeline import Batch
from frostline.data.prefetch import prefetched

Position = Mapping[str, Any]
"""A position in the data is plain data. `draws` counts the updates that have taken batches, which
includes any that overflowed. A source may add more keys."""


class MicroBatch(NamedTuple):
    batch: Batch | None
    """This is None where an update has nothing more for this rank."""
    after: Position | None
    """If the batch ends an update, this is where the next update starts."""


class Repeats(NamedTuple):
    """Describes data whose inputs come back with the very same bytes."""

    distinct: int
    per_update: int
    with_replacement: bool

    def share(self, updates: float, world_size: int) -> float:
        """Return the share of a rank's samples that it will have seen before."""
        passes = max(1e-9, updates * self.per_update / self.distinct)
        if self.with_replacement or world_size > 1:
            return 1 + math.expm1(-passes / world_size) / (passes / world_size)
        return max(0, 1 - 1 / passes)


class BatchSource(Protocol):
    def first(self) -> Batch:
        """Return the first batch of all, whatever the rank. This is called once, and first."""

    def micro_batches(
        self, start: Position, rank: int, world_size: int
    ) -> Generator[MicroBatch, None, None]: ...

    def repeats(self, first: Batch, world_size: int) -> Repeats | str:
        """Return how often inputs repeat exactly, or a message that says why they never do."""


@dataclass(frozen=True, kw_only=True)
class IndexedBatches:
    """Supplies batches without end, with `samples` in an update however many ranks there are."""

    make: Callable[[int, range], Batch]
    """This takes a step and positions within its update, and must depend on them alone."""
    samples: int
    batch: int
    """No batch is larger. Batches are smaller if that gives every rank the same number."""
    first_step: int = 0
    workers: int = 0
    distinct: int | None = None
    """There are this many different inputs, unless augmentation makes each one new."""
    with_replacement: bool = True
    """If not, the samples come in epochs."""

    def repeats(self, first: Batch, world_size: int) -> Repeats | str:
        if self.distinct is None:
            return "augmentation makes every input new; see --views"
        return Repeats(self.distinct, self.samples, self.with_replacement)

    def first(self) -> Batch:
        return self.make(self.first_step, range(min(self.batch, self.samples)))

    def micro_batches(
        self, start: Position, rank: int, world_size: int
    ) -> Generator[MicroBatch, None, None]:
        calls = -(-self.samples // (self.batch * world_size))
        size = -(-self.samples // (calls * world_size))

        def keys() -> Iterator[tuple[int, int]]:
            return ((draw, call) for draw in count(start["draws"]) for call in range(calls))

        def turn(key: tuple[int, int]) -> MicroBatch:
            draw, call = key
            low = (call * world_size + rank) * size
            positions = range(low, min(low + size, self.samples))
            batch = self.make(self.first_step + draw, positions) if positions else None
            return MicroBatch(batch, {"draws": draw + 1} if call == calls - 1 else None)

        return prefetched(turn, keys(), self.workers)
