"""A solver's passes as a feed. An update has the same samples however many processes share it."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from frostline.engine.executor import Inputs
from frostline.errors import warn
from frostline.formats.caffe.feeding import Feed
from frostline.formats.caffe.kinds import KINDS
from frostline.formats.caffe.layout import Layout
from frostline.run.feeds import Batch, Drawn, Position, Turn


@dataclass(frozen=True, kw_only=True)
class Passes(Drawn):
    whole: Drawn | None
    """Deals out whole passes, where a part of one would give another loss."""
    with_replacement: bool = False

    def turns(self, start: Position, rank: int, world: int) -> Generator[Turn, None, None]:
        if self.whole is None:
            return super().turns(start, rank, world)
        if self.whole.samples < world:
            warn(
                "This net's loss is not a plain mean over its batch, so each pass stays in one "
                f"process, and {world - self.whole.samples} of {world} have nothing to do. Lower "
                f"batch_size, and raise iter_size to {world}."
            )
        return self.whole.turns(start, rank, world)


def passes(layout: Layout, feed: Feed, iter_size: int, workers: int) -> Passes:
    size = feed.batch_size
    norms = [layer.node for layer in layout.layers if layer.type == "BatchNorm"]
    outputs = (*layout.loss_weights, *norms)  # A norm adapts even where no loss needs it.

    def batch(inputs: Sequence[Tensor], first: int) -> Batch:
        count = len(inputs[0])
        origin = f"samples {first:,} to {first + count - 1:,} in the order of reading"
        return Batch(Inputs(tuple(inputs), {"outputs": outputs}), None, count, origin)

    def part(step: int, positions: range) -> Batch:
        first = step * iter_size * size + positions[0]
        return batch(feed.take(range(first, first + len(positions)))[0], first)

    def one_pass(step: int, positions: range) -> Batch:
        number = step * iter_size + positions[0]
        return batch(feed.batch(number)[0], number * size)

    feeding = partial(Passes, samples=iter_size * size, batch=size, distinct=feed.distinct)
    if _is_mean_over_samples(layout):
        return feeding(make=part, workers=workers, whole=None)
    whole = Drawn(make=one_pass, samples=iter_size, batch=1, workers=workers)
    return feeding(make=one_pass, whole=whole)


def _is_mean_over_samples(layout: Layout) -> bool:
    means = set()
    for layer in [layer for layer in layout.layers if KINDS[layer.type].is_loss]:
        module = layer.module()
        rule, ignored = (getattr(module, name, None) for name in ("normalization", "ignored"))
        if rule != "NONE" and (rule != "VALID" or ignored is None):
            means.add(layer.tops[0])
    return means.issuperset(layout.loss_weights) and layout.of_one_sample() is not None
