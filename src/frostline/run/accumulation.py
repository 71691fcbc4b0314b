"""Run the forward and backward passes of one update, with each batch weighted by its items."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from frostline._torch_compat import tree_leaves
from frostline.data.pipeline import Batch
from frostline.engine.checks import require_scalar
from frostline.engine.distributed.communicator import raised_on_all_ranks
from frostline.engine.managed import ManagedEngine
from frostline.errors import TrainingError, some, warn
from frostline.run.batches import MicroBatch, Position
from frostline.run.divergence import find_exploded_value
from frostline.run.job import Job, Loss
from frostline.run.own_loss import LabelCounter, loss_of
from frostline.run.stats import Stopwatch
from frostline.tensors.transfers import DeferredReads, to_device

_MOST_EMPTY_UPDATES = 100
_LONGEST_ORIGIN = 120


class _UnreadLoss(NamedTuple):
    batch: Batch
    weight: float
    read: Callable[[], list[float]]


@dataclass
class Accumulated:
    """Holds what this rank has put into an update."""

    loss: float = 0.0
    """This is the sum of the batches' losses, each times its weight."""
    weight: float = 0.0
    samples: int = 0
    data_seconds: float = 0.0
    origin: str = ""
    """This names the samples in a few words, for messages."""
    skip_reason: str | None = None
    position: Position | None = None
    reads: DeferredReads = field(default_factory=DeferredReads)
    unread: list[_UnreadLoss] = field(default_factory=list)
    """These losses are still on the accelerator, and count only after `Accumulator.settle`."""

    def are_losses_finite(self) -> bool:
        return all(math.isfinite(*loss.read()) for loss in self.unread)


class Accumulator:
    def __init__(self, job: Job, engine: ManagedEngine, watch: Stopwatch, first_size: int) -> None:
        """`first_size` is the number of samples in the run's first batch."""
        self._engine, self._watch, self._selection = engine, watch, job.selection
        self._weigh = job.batch_weight or (LabelCounter(engine) if job.loss is None else None)
        self._first_size = first_size
        self.unit: float | None = None if self._weigh else first_size
        """With several ranks, this weight counts as 1. Another would round differently."""
        self._empty_updates, self._has_warned = 0, False
        self._defers = engine.executor.device.type != "cpu" and not engine.is_sharded

    def accumulate(
        self,
        batches: Iterator[MicroBatch],
        loss_fn: Loss | None,
        waiting_since: float,
        may_skip: bool,
    ) -> Accumulated:
        """Compute this rank's gradients. If the update `may_skip`, an overflow is no error."""
        engine, total, origins = self._engine, Accumulated(), list[str]()
        is_alone, unit = engine.world_size == 1, 0.0
        for batch, after in batches:
            total.data_seconds += time.perf_counter() - waiting_since
            self._watch.lap("data")
            weight, loss = 0.0, None
            if batch is not None:
                is_shared = not is_alone or after is None or bool(origins)
                weight, loss = self._forward(batch, loss_fn, is_shared)
                origins.append(batch.origin)
                total.samples += batch.size
            if not is_alone and self.unit is None:
                self._agree_on_unit(weight / batch.size if batch else 0)
            if batch is not None and loss is not None and weight:
                value = None if self._defers else float(loss.detach())
                if value is not None and not math.isfinite(value):
                    total.skip_reason = self._skip_or_raise(value, batch, may_skip)
                else:
                    # On one rank a lone batch has weight 1, which gives the bytes of a plain loop.
                    unit = unit or (weight if is_alone else self.unit or 1)
                    engine.backward(loss, weight=weight / unit, last=after is not None)
                    if value is None:
                        read = total.reads.add([(loss.reshape(()) if loss.ndim else loss).detach()])
                        total.unread.append(_UnreadLoss(batch, weight, read))
                    else:
                        total.loss += value * weight
                        total.weight += weight
                self._watch.lap("backward")
            del loss
            if after is not None:
                total.position = after
                break
            waiting_since = time.perf_counter()
        total.origin = _shortened(some(filter(None, origins), 2))
        return total

    def settle(self, total: Accumulated, loss_fn: Loss | None, may_skip: bool) -> None:
        """Add the unread losses to the total, and treat one that is not finite as on a CPU."""
        unread, total.unread = total.unread, []
        for batch, weight, read in unread:
            if math.isfinite(value := read()[0]):
                total.loss, total.weight = total.loss + value * weight, total.weight + weight
            elif len(unread) > 1 or self._has_items(batch, loss_fn):
                total.skip_reason = self._skip_or_raise(value, batch, may_skip)

    def _has_items(self, batch: Batch, loss_fn: Loss | None) -> bool:
        """Return whether a lone batch has anything that its loss counts, since a mean of nothing
        is NaN too. Only the loss's history shows that, so it is computed again."""
        if self._weigh is None or self._engine.world_size > 1:
            return True
        weight, _ = self._forward(batch, loss_fn, is_shared=True)
        self._engine.abandon_update()
        return weight > 0

    def count_empty(self, is_empty: bool) -> None:
        """Count the updates in a row in which no rank had a label to learn from."""
        self._empty_updates = self._empty_updates + 1 if is_empty else 0
        if self._empty_updates == _MOST_EMPTY_UPDATES:
            raise raised_on_all_ranks(
                TrainingError(
                    f"The last {_MOST_EMPTY_UPDATES} updates had no label to learn from. Check "
                    "that the labels are not all ignored, or cut off with the ends of long texts."
                )
            )
        if is_empty and not self._has_warned:
            self._has_warned = True
            warn(
                f"The batches for update {self._engine.steps + 1} have no label that the loss "
                "counts. They are skipped, as are any others like them."
            )

    def _forward(self, batch: Batch, loss_fn: Loss | None, is_shared: bool) -> tuple[float, Tensor]:
        engine, targets, weight = self._engine, batch.targets, float(batch.size)
        if loss_fn is None:
            outputs = loss = loss_of(engine, batch, "data")
        else:
            targets = to_device(targets, engine.device)
            with engine.executor.precision.judged_by(lambda found: loss_fn(found, targets)):
                outputs = engine.forward_only(batch.inputs, self._selection(targets))
            loss = loss_fn(outputs, targets)
        require_scalar(loss)
        if self._weigh:
            weight = self._weigh(batch, outputs, loss, is_shared)
        self._watch.lap("forward")
        return weight, loss

    def _agree_on_unit(self, items_per_sample: float) -> None:
        messages = self._engine.communicator.exchange("weighing a batch", items=items_per_sample)
        self.unit = self._first_size * next(filter(None, (m["items"] for m in messages)), 1)

    def _skip_or_raise(self, loss: float, batch: Batch, may_skip: bool) -> str:
        """Return why to skip a loss that is not finite, or raise if the update may not be
        skipped."""
        engine = self._engine
        given = tree_leaves((batch.inputs.args, batch.inputs.kwargs, batch.targets))
        floats = [t for t in given if isinstance(t, Tensor) and t.is_floating_point()]
        is_finite = all(tensor.to_dense().isfinite().all() for tensor in floats)
        if may_skip and is_finite:
            return f"the loss was {loss}"
        engine.abandon_update()
        what = f"The loss is {loss} in update {engine.steps + 1}"
        if is_finite and (exploded := find_exploded_value(engine, {})):
            raise TrainingError(
                f"{what}: the run has diverged, and {exploded}. Lower the learning rate."
            )
        origin = batch.origin if not is_finite else _shortened(batch.origin)
        remedy = "Check the loss on that data." if is_finite else "The data holds NaN or infinity."
        raise TrainingError(
            f"{what}{', on ' * bool(origin)}{origin}. That update was not made. {remedy}"
        )


def _shortened(origin: str) -> str:
    """Cut a long list of files after its first few."""
    if len(origin) <= _LONGEST_ORIGIN:
        return origin
    first, *others = origin.split(", ")
    kept = [first]
    for part in others:
        if sum(map(len, kept)) + len(part) > _LONGEST_ORIGIN:
            break
        kept.append(part)
    return ", ".join(kept) + " and others" * (len(kept) <= len(others))
