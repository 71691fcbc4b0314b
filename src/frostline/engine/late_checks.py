"""Judge a run's update on an accelerator with one read from it.

On a CPU a run looks at each loss, statistic and gradient as soon as it exists. Here all of them are
read together, after clipping and before the optimizer has changed anything.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from frostline.optim import gradients
from frostline.optim.spikes import Spike, SpikeGuard
from frostline.tensors.transfers import DeferredReads

OVERFLOW = Spike("the gradient overflowed", "skipped")
"""This is no spike to the run. The loss scale takes care of it."""


class LateVeto(NamedTuple):
    """Holds the values that a run has yet to read, and its reason, if any, to skip the update."""

    reads: DeferredReads
    reason: Callable[[], str | None]


class LateChecks(NamedTuple):
    """Makes the checks of `Stepper.step` and `Updater.step`, in their order."""

    veto: LateVeto
    peaks: Callable[[], dict[str, float]]
    """This gives the largest magnitude of each gradient that needs a check, before clipping."""
    may_overflow: set[str]
    is_clamped: bool
    require_finite: Callable[[list[str]], None] | None
    guard: SpikeGuard | None
    phase: str | None

    def bound(self, tensors: Mapping[str, Tensor], sgd_rates: Mapping[str, float]) -> Spike | None:
        guarded = gradients.elements_of(tensors) if self.guard else {}
        norms = self.veto.reads.add_named(gradients.unread_norms(guarded))
        if reason := self.veto.reason():
            return Spike(reason, "skipped")
        wrong = {name: peak for name, peak in self.peaks().items() if not math.isfinite(peak)}
        if self.require_finite:
            unhandled = (name for name in wrong if name not in self.may_overflow)
            self.require_finite(
                [n for n in unhandled if math.isnan(wrong[n]) or not self.is_clamped]
            )
        if not self.may_overflow.isdisjoint(wrong):
            return OVERFLOW
        return self.guard.bound(tensors, sgd_rates, self.phase, norms()) if self.guard else None
