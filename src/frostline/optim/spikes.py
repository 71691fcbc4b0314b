"""Scale down a gradient that is far outside the recent ones, before it reaches the optimizer.

An update that is not a spike keeps every bit. The decision rests on the gradients that all ranks
share and on a history that checkpoints keep, so it is the same on every rank and after a resume.
The history is by parameter, since thaws, phases and skipped blocks change which ones take part.

A large gradient that keeps coming back is part of the data, as a rare class is. So the limits rise
with the spikes that they have caught, and such a gradient passes in the end.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from torch import Tensor

from frostline.optim import gradients
from frostline.optim.gradients import WholeNorms, elements

# The usual size of a gradient is the largest recent one, which fades with each update.
_DECAY = 0.9
# Under any optimizer, a gradient is a spike if it is this many times the usual one, and also far
# above both 1 and the largest so far. A run that has converged may well meet a hard batch.
_TIMES_USUAL, _TIMES_LARGEST, _MOST_DOUBLINGS = 100, 10, 5
# Only the second update can show that the first was an outlier.
_FIRST_TIMES_SECOND = 1e5
# SGD follows a gradient's full length, so for it less is enough. Steps count with their momentum,
# as shares of the weights' own length. A run whose usual steps are long is near to instability.
_LONG_USUAL_STEP, _SAFE_IF_NEAR, _SAFE_OTHERWISE, _LEAST_UPDATES_UNDER_SGD = 0.03, 0.25, 2, 10
# There one spike makes the next more likely, and a row of them can each be just under the limit.
_STRICT_UPDATES, _SPIKES_BEFORE_TOLERANCE = 50, 8


class _Limits(NamedTuple):
    times_usual_under_sgd: float
    growth: float
    """The most that one update can multiply the usual size by."""


_NORMAL, _STRICT = _Limits(4, 2), _Limits(1.5, 1.05)


class Spike(NamedTuple):
    """Describes what was wrong with an update, and what was done about it."""

    cause: str
    action: Literal["scaled down", "skipped", "made with a new optimizer state"]
    is_mild: bool = False
    """Whether it was only too long a step for SGD, which a run can well recover from."""

    @property
    def is_skipped(self) -> bool:
        return self.action == "skipped"

    @property
    def restarts(self) -> bool:
        return self.action == "made with a new optimizer state"


_NormHistory = tuple[float, float, float, int]
"""It has the usual and the largest norm of one parameter's gradient, its longest step, and the
number of its updates. Spikes are left out."""
_USUAL, _LARGEST, _LONGEST_STEP, _UPDATES = range(4)


def _norm_of(histories: Mapping[str, _NormHistory], field: int) -> float:
    return math.hypot(*map(itemgetter(field), histories.values()))


@dataclass
class _SpikeCounts:
    """Counts the spikes so far. Checkpoints store the names of the fields."""

    in_a_row: int = 0
    wary_for: int = 0
    """The number of updates for which the strict limits still hold."""
    mild: int = 0
    doublings: int = 0
    """The number of spikes that were not far above the limit. Each doubles it."""


class SpikeGuard:
    def __init__(self, whole_norms: WholeNorms | None = None) -> None:
        self._whole_norms = whole_norms
        self._history: dict[str, _NormHistory] = {}
        self._counts = _SpikeCounts()

    @property
    def has_history(self) -> bool:
        return bool(self._history)

    def bound(
        self,
        tensors: Mapping[str, Tensor],
        sgd_rates: Mapping[str, float],
        phase: str | None,
        norms: Mapping[str, float] | None = None,
    ) -> Spike | None:
        """Judge the mean gradients of an update, and scale them down if they are a spike.
        `sgd_rates` has, for the tensors under SGD, how far a gradient of 1 moves them in all.
        `norms` are those of the gradients, if they have been read already."""
        if norms is None:
            norms = gradients.norms(gradients.elements_of(tensors), self._whole_norms)
        if not all(map(math.isfinite, norms.values())):
            return Spike("the gradient was not finite", "skipped")
        keys = [f"{name}@{phase}" for name in norms] if phase else list(norms)
        known = {n: old for n, old in zip(norms, map(self._history.get, keys), strict=True) if old}
        norm, usual = math.hypot(*map(norms.__getitem__, known)), _norm_of(known, _USUAL)
        by_sgd = {name: history for name, history in known.items() if name in sgd_rates}
        excess = norm / self._limit(usual, _norm_of(known, _LARGEST))
        safe_share = self._safe_share(by_sgd, norms, sgd_rates, tensors)
        if usual and (excess > 1 or safe_share < 1):
            # A power of two is exact, and does not depend on how a machine rounded the norms.
            factor = 2.0 ** min(-1, round(math.log2(min(usual / norm, safe_share))))
            for tensor in tensors.values():
                elements(tensor).mul_(factor)
            self._note_spike([key for key in keys if key in self._history], excess)
            cause = f"the gradient was {norm / usual:.3g} times its usual size"
            return Spike(cause, "scaled down", is_mild=excess <= 1)
        spike = None
        if usual > _FIRST_TIMES_SECOND * max(1, norm) and self._has_seen_one_update():
            cause = f"the gradient was {norm / usual:.3g} times that of a wild first update"
            spike, known, usual = Spike(cause, "made with a new optimizer state"), {}, 0
        counted = min(1, self._limits.growth * usual / norm) if usual and norm else 1
        for key, (name, size) in zip(keys, norms.items(), strict=True):
            recent, largest, longest, updates = known.get(name) or (size / _DECAY, 0, 0, 0)
            recent, now, step = _DECAY * recent, size * counted, size * sgd_rates.get(name, 0)
            self._history[key] = (  # Calls of `max` would double the time of this loop.
                now if now > recent else recent,
                size if size > largest else largest,
                step if step > longest else longest,
                updates + 1,
            )
        self._counts.in_a_row, self._counts.wary_for = 0, max(0, self._counts.wary_for - 1)
        return spike

    def state(self) -> dict[str, Any]:
        return {"history": dict(self._history), "counts": asdict(self._counts)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._history = {key: tuple(values) for key, values in state["history"].items()}
        self._counts = _SpikeCounts(**state["counts"])

    @property
    def _limits(self) -> _Limits:
        return _STRICT if self._counts.wary_for else _NORMAL

    def _has_seen_one_update(self) -> bool:
        return all(history[_UPDATES] == 1 for history in self._history.values())

    def _limit(self, usual: float, largest: float) -> float:
        """Return the largest norm that is no spike under any optimizer."""
        doublings = max(self._counts.in_a_row, self._counts.doublings)
        return 2**doublings * max(_TIMES_USUAL * usual, _TIMES_LARGEST * max(1, largest))

    def _note_spike(self, keys: Iterable[str], excess: float) -> None:
        counts = self._counts
        counts.in_a_row += 1
        counts.mild += excess <= 1
        counts.doublings += 1 < excess <= 2 ** (_MOST_DOUBLINGS - counts.doublings)
        is_recurring = excess <= 1 and counts.mild > _SPIKES_BEFORE_TOLERANCE
        counts.wary_for = 0 if is_recurring else _STRICT_UPDATES
        for key in keys:
            usual, largest, longest, updates = self._history[key]
            longest *= 1 + is_recurring
            self._history[key] = usual * _STRICT.growth, largest, longest, updates

    def _safe_share(
        self,
        known: Mapping[str, _NormHistory],
        norms: Mapping[str, float],
        rates: Mapping[str, float],
        tensors: Mapping[str, Tensor],
    ) -> float:
        """Return 1 unless the step of SGD is a spike, and then the share of it that is safe. A run
        that has had no spike lately may also repeat the longest step that it has survived."""
        step = math.hypot(*[norms[name] * rates[name] for name in known])
        usual = math.hypot(*[history[_USUAL] * rates[name] for name, history in known.items()])
        longest = _norm_of(known, _LONGEST_STEP)
        survived = 0 if self._counts.wary_for else longest
        if step <= max(self._limits.times_usual_under_sgd * usual, survived):
            return 1
        if max(history[_UPDATES] for history in known.values()) < _LEAST_UPDATES_UNDER_SGD:
            return 1
        weights = {name: tensors[name].detach() for name in known}
        length = math.hypot(*gradients.norms(weights, self._whole_norms).values())
        if usual > _LONG_USUAL_STEP * length:
            return min(1, _SAFE_IF_NEAR * length / step) or 1
        is_known = step <= _NORMAL.times_usual_under_sgd * longest
        return 1 if is_known else min(1, _SAFE_OTHERWISE * length / step)
