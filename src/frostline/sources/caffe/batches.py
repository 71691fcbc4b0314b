"""Make a solver's training batches. An update has the same samples on any number of ranks."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from frostline.data.pipeline import Batch
from frostline.engine.executor import Inputs
from frostline.errors import warn
from frostline.run.batches import IndexedBatches, MicroBatch, Position
from frostline.sources.caffe.data_layers import DataLayers
from frostline.sources.caffe.layer_types import KINDS
from frostline.sources.caffe.layout import Layout


@dataclass(frozen=True, kw_only=True)
class SolverBatches(IndexedBatches):
    whole: IndexedBatches | None
    """This deals out whole forward passes, where a part of one would give another loss."""
    with_replacement: bool = False

    def micro_batches(
        self, start: Position, rank: int, world_size: int
    ) -> Generator[MicroBatch, None, None]:
        if self.whole is None:
            return super().micro_batches(start, rank, world_size)
        if self.whole.samples < world_size:
            warn(
                "This net's loss is not a plain mean over its batch, so each pass stays in one "
                f"process, and {world_size - self.whole.samples} of {world_size} have nothing to "
                f"do. Lower batch_size, and raise iter_size to {world_size}."
            )
        return self.whole.micro_batches(start, rank, world_size)


def training_batches(
    layout: Layout, data: DataLayers, iter_size: int, workers: int
) -> SolverBatches:
    size = data.batch_size
    norms = [layer.node for layer in layout.layers if layer.type == "BatchNorm"]
    outputs = (*layout.loss_weights, *norms)  # A norm adapts even where no loss needs it.

    def batch(inputs: Sequence[Tensor], first: int) -> Batch:
        count = math.prod(inputs[0].shape[:1])
        origin = f"samples {first:,} to {first + count - 1:,} in the order of reading"
        return Batch(Inputs(tuple(inputs), {"outputs": outputs}), None, count, origin)

    def part(step: int, positions: range) -> Batch:
        first = step * iter_size * size + positions[0]
        return batch(data.take(range(first, first + len(positions)))[0], first)

    def one_pass(step: int, positions: range) -> Batch:
        number = step * iter_size + positions[0]
        return batch(data.batch(number)[0], number * size)

    batches = partial(SolverBatches, samples=iter_size * size, batch=size, distinct=data.distinct)
    if _is_mean_over_samples(layout):
        return batches(make=part, workers=workers, whole=None)
    whole = IndexedBatches(make=one_pass, samples=iter_size, batch=1, workers=workers)
    return batches(make=one_pass, whole=whole)


def _is_mean_over_samples(layout: Layout) -> bool:
    if any(layer.type == "Python" for layer in layout.layers):
        return False
    means = set()
    for layer in [layer for layer in layout.layers if KINDS[layer.type].is_loss]:
        module = layer.module()
        rule, ignored = (getattr(module, name, None) for name in ("normalization", "ignored"))
        if rule != "NONE" and (rule != "VALID" or ignored is None):
            means.add(layer.tops[0])
    return means.issuperset(layout.loss_weights) and layout.of_one_sample() is not None
