"""Stop a run that has diverged, before a checkpoint takes in its values."""

import math
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from frostline.engine.managed import ManagedEngine
from frostline.optim.gradients import unread_joint_peaks, unread_peaks
from frostline.optim.spikes import Spike, SpikeGuard
from frostline.tensors.shards import served
from frostline.tensors.transfers import DeferredReads, to_host

_MOST_SPIKES, _WINDOW, _MILD = 10, 25, 0.5
_SUSPECT_LOSS, _RUNAWAY_LOSS, _RUNAWAY_UPDATES = 10, 1e4, 5
_UPDATES_BETWEEN_SCANS = 100
_DEFAULT_LIMIT = 1e10
# One batch may multiply a statistic by this. Each skip allows ten times more, up to the second.
_STATISTIC_GROWTH, _MOST_STATISTIC_GROWTH = 1e3, 1e6
# Raw data can make statistics and squared gradients huge from the start, and that is no fault.
_ROOM_ABOVE_START = {"weights": 1e3, "statistics": 1e6, "optimizer state": 1e6}
_ROOM_ABOVE_CALM = 1e2


@dataclass
class DivergenceState:
    """Holds all that a resumed run needs to decide alike. Checkpoints store these field names."""

    spikes: int = 0
    recent: list[float] = field(default_factory=list)
    """Each of the latest attempts at an update has 1 for a spike, less for a mild one, or 0."""
    first_losses: dict[str, float] = field(default_factory=dict)
    """This has the size of the first loss in each phase, or 1 if that is more."""
    runaway: int = 0
    """This many updates in a row have had a loss far above the first."""
    trouble_since: int | None = None
    """This many updates came before the spikes or high losses that are still recent."""
    limits: dict[str, float] = field(default_factory=dict)
    exempt: list[str] = field(default_factory=list)
    statistic_growth: float = _STATISTIC_GROWTH
    statistics: list[str] = field(default_factory=list)
    """These statistics have moved. A first move may be far, from 1 to the data's own scale."""


class DivergenceCheck:
    """Follows the spikes and losses, which all ranks share. Methods return any reason to stop."""

    def __init__(self, engine: ManagedEngine) -> None:
        self._engine, self.guard = engine, SpikeGuard(engine.updater.whole_norms)
        self.state, self._scanned_at = DivergenceState(), engine.steps
        self._has_large_statistics = False
        self._set_limits()

    @property
    def has_begun(self) -> bool:
        """Return whether an update has gone well, so that a fault is not simply the model's."""
        return bool(self.state.first_losses)

    def check_statistics(self, reads: DeferredReads) -> Callable[[], str | None]:
        """Return a function that says why this rank's batches must be skipped, if they made a
        statistic far larger. Nothing is read from the device until it is called."""
        state, (before, now) = self.state, self._engine.statistics()
        if not now:
            return lambda: None
        seen = set(state.statistics)
        moves = {n: (now[n] != before[n]).any() for n in now if n not in seen}
        now = {name: tensor for name, tensor in now.items() if name in seen} if moves else now
        read_moves, read_joint = reads.add_named(moves), reads.add(unread_joint_peaks(now.values()))

        def add_peaks() -> list[Callable[[], dict[str, float]]]:
            return [reads.add_named(unread_peaks(tensors)) for tensors in (before, now)]

        # One value shows that all statistics are small. Once one is large, it tends to stay so.
        read_peaks = add_peaks() if self._has_large_statistics else None

        @cache
        def reason() -> str | None:
            state.statistics += [name for name, has_moved in read_moves().items() if has_moved]
            self._has_large_statistics = not all(p <= state.statistic_growth for p in read_joint())
            if not self._has_large_statistics:
                return None
            earlier, later = (read() for read in read_peaks or add_peaks())
            for name, peak in later.items():
                if not (growth := peak / max(1, earlier[name])) <= state.statistic_growth:
                    return f"the batch made {name} {growth:.3g} times larger"
            return None

        return reason

    def observe(self, spike: Spike | None, loss: float, phase: str | None) -> str | None:
        """Record an update, whether it was made or skipped."""
        state, steps = self.state, self._engine.steps
        was_calm, is_first = state.trouble_since is None, not self.has_begun
        if spike and spike.restarts:
            state.first_losses, is_first = {phase or "": max(1.0, abs(loss))}, True
            state.limits.pop("optimizer state", None)
        if spike and spike.is_skipped:
            state.statistic_growth = min(10 * state.statistic_growth, _MOST_STATISTIC_GROWTH)
        state.spikes += spike is not None
        severity = 0 if spike is None else _MILD if spike.is_mild else 1
        state.recent = [*state.recent, severity][-_WINDOW:]
        growth = 0.0
        if spike is None:
            growth = loss / state.first_losses.setdefault(phase or "", max(1.0, abs(loss)))
            state.runaway = state.runaway + 1 if growth > _RUNAWAY_LOSS else 0
        if not any(state.recent) and abs(growth) <= _SUSPECT_LOSS:
            state.trouble_since = None
        elif state.trouble_since is None:
            state.trouble_since = steps - (spike is None or not spike.is_skipped)
        if spike and sum(state.recent) >= _MOST_SPIKES:
            count = f"{sum(map(bool, state.recent))} of the last {len(state.recent)} updates"
            return f"{count} were spikes, and in the last one {spike.cause}"
        if state.runaway >= _RUNAWAY_UPDATES:
            return f"the loss has grown to {loss:.3g}, and stayed high for {state.runaway} updates"
        if is_first:
            self._set_limits()
        elif was_calm and state.trouble_since is not None:
            self._accept_optimizer_state()
        is_due = state.trouble_since is not None or steps % _UPDATES_BETWEEN_SCANS == 0
        return self.scan() if is_due or is_first else None

    def scan(self) -> str | None:
        """Look for an exploded value among all that training changes."""
        if self._scanned_at == self._engine.steps:
            return None
        self._scanned_at = self._engine.steps
        calm = {"optimizer state": sys.float_info.max} if self.state.trouble_since is None else {}
        return find_exploded_value(self._engine, self.state.limits | calm, self.state.exempt)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.state) | {"gradients": self.guard.state()}

    def load_state_dict(self, saved: Mapping[str, Any] | None) -> None:
        """Go on from a checkpoint's state, which is None if it was written without the guard."""
        self._scanned_at = self._engine.steps
        if saved is None:
            self.state = DivergenceState()
            self._set_limits()
        else:
            self.state = DivergenceState(**{k: v for k, v in saved.items() if k != "gradients"})
            self.guard.restore(saved["gradients"])

    def _accept_optimizer_state(self) -> None:
        """Raise the limit, since gradients that grew while the loss was normal are no fault."""
        limits, kind = self.state.limits, "optimizer state"
        sizes = filter(math.isfinite, _largest(_trained_tensors(self._engine)[kind].values()))
        limits[kind] = max(
            limits.get(kind, _DEFAULT_LIMIT), _ROOM_ABOVE_CALM * max(sizes, default=0)
        )

    def _set_limits(self) -> None:
        """Give a limit to each kind of value that has none yet. A tensor that starts out with an
        infinity, as a mask may, is not looked at again."""
        state = self.state
        for kind, tensors in _trained_tensors(self._engine).items():
            if kind not in state.limits and (kind == "weights" or self.has_begun):
                sizes = dict(zip(tensors, _largest(tensors.values()), strict=True))
                start = max(filter(math.isfinite, sizes.values()), default=0)
                state.limits[kind] = max(_DEFAULT_LIMIT, start * _ROOM_ABOVE_START[kind])
                if kind == "weights":
                    state.exempt = [name for name, size in sizes.items() if size == math.inf]


def find_exploded_value(
    engine: ManagedEngine, limits: Mapping[str, float], exempt: Container[str] = ()
) -> str | None:
    """Return a sentence on the first value above its limit, or on one that is not finite."""
    for kind, tensors in _trained_tensors(engine).items():
        for name, size in zip(tensors, _largest(tensors.values()), strict=True):
            if not size <= limits.get(kind, _DEFAULT_LIMIT) and name not in exempt:
                what = f"the {kind} of {name}" if kind == "optimizer state" else name
                return f"{what} has reached {size:.3g}"
    return None


def _trained_tensors(engine: ManagedEngine) -> dict[str, dict[str, Tensor]]:
    model_index, frozen = engine.model_index, engine.executor.plan.lasting
    free = {n: ref for n, ref in model_index.refs.items() if n not in frozen}
    kinds = {
        "weights": {name: ref.tensor for name, ref in free.items() if ref.is_parameter},
        "statistics": {name: s.tensor for name, s in free.items() if s.role == "statistic"},
        "optimizer state": {
            f"{name} ({key})": value
            for name, state in engine.updater.state().items()
            for key, value in state.items()
        },
    }
    return {
        kind: {name: t for name, t in tensors.items() if _is_measurable(t)}
        for kind, tensors in kinds.items()
    }


def _is_measurable(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return is_dense and value.is_floating_point() and value.numel() > 0


def _largest(tensors: Iterable[Tensor]) -> list[float]:
    ends = [
        torch.tensor(found.server.largest(found.key), dtype=torch.float64)
        if (found := served(tensor))
        else torch.stack(tensor.detach().aminmax()).abs().max()
        for tensor in tensors
    ]
    return to_host(ends)
