"""The one path from a data set through a transform to a batch.

A batch depends only on its samples' keys and on the generators that come with them. So the number
of threads or processes cannot change it, and neither can resuming a run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from numpy.random import Generator

from frostline.engine.executor import Inputs

Pair = tuple[Any, Any]
"""An input with its target, for one sample or for a batch."""


class Batch(NamedTuple):
    inputs: Inputs
    targets: Any
    size: int
    origin: str = ""
    """This names the samples in messages."""


LoadBatch = Callable[[], Batch]


@dataclass(frozen=True)
class Pipeline:
    """Reads samples by their keys, transforms each of them, and collates them."""

    read: Callable[[Sequence[Any]], Sequence[Any]]
    transform: Callable[[Any, Any], Pair]
    """It takes a sample and a generator, which is None where nothing may be drawn."""
    collate: Callable[[Sequence[Any], Sequence[Any]], Pair]
    """It takes the samples' inputs and their targets."""

    def samples(self, keys: Sequence[Any], rngs: Sequence[Generator | None] = ()) -> list[Pair]:
        each = zip(self.read(keys), rngs or [None] * len(keys), strict=True)
        return [self.transform(sample, rng) for sample, rng in each]

    def batch(
        self, keys: Sequence[Any], rngs: Sequence[Generator | None] = (), origin: str = ""
    ) -> Batch:
        inputs, targets = self.collate(*zip(*self.samples(keys, rngs), strict=True))
        return Batch(Inputs.of(inputs), targets, len(keys), origin)

    def batches(self, keys: Sequence[Any], size: int) -> list[LoadBatch]:
        """Cut the keys into batches, in order. Each is loaded when it is called."""
        return [partial(self.batch, keys[at : at + size]) for at in range(0, len(keys), size)]


def each_key(read: Callable[[Any], Any]) -> Callable[[Sequence[Any]], list[Any]]:
    """Turn a function that reads one sample into a pipeline's `read`."""
    return lambda keys: [read(key) for key in keys]
