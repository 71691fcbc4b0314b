"""Hold a live model against its ledger.

A write that PyTorch tracks, such as `load_state_dict`, is taken as meant: it is followed and
recorded. Any other change to a frozen tensor is a breach.

Hashing is rationed. A change to a new plan is always hashed and recorded. Phases come back every
few updates, so a return to a known plan is hashed only if that is cheap, or is due again.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from frostline.engine.executor import Executor, Inputs
from frostline.errors import FrozenChangedError, some
from frostline.plan.decision import Plan
from frostline.plan.inventory import lineage, trace_of
from frostline.plan.rows import Rows
from frostline.proof.digests import digest
from frostline.proof.ledger import Event, Ledger
from frostline.proof.probe import Fingerprint, departures, fingerprint

# Routine checks are spaced so that they hash about this much an update.
_BYTES_PER_STEP = 2**20
_COST_PER_TENSOR = 2**14
_LEAST_INTERVAL_OFF_CPU = 100
_LEAST_INTERVAL_OF_RECORDS = 100


class _Item(NamedTuple):
    """A frozen tensor, or frozen rows of one."""

    name: str
    rows: Rows | None
    reason: str


class Witness:
    def __init__(self, executor: Executor, steady: Plan, probe: Inputs | None, step: int) -> None:
        """`steady` is the plan without phases and `when`. The probe covers what that freezes."""
        self._executor, self._probe = executor, probe
        self._slots = executor.inventory.slots
        self.ledger = Ledger()
        self.allows_rewrites = True
        self.restart("start", steady, step)

    @property
    def count(self) -> int:
        """How many frozen tensors the ledger vouches for."""
        return len(self._expected)

    def restart(self, event: Event, steady: Plan, step: int, **more: Any) -> None:
        """Take the model as it now is."""
        self._steady, self._checked = steady, step
        self._expected: dict[str, str] = {}
        self._recorded: set[str] = set()
        """What the ledger's entries have as frozen."""
        self._record_due: WeakKeyDictionary[Plan, int] = WeakKeyDictionary()
        self.phases: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        """Counts of updates, by phase and by skipped branch."""
        self._watch()
        self.ledger.add(event, step, self._record(step), self._free(), **self._reprobe(), **more)

    def follow(self, step: int, everything: bool = False) -> None:
        """Accept tracked writes to frozen tensors or, with `everything`, all of them."""
        keys = list(self._traces) if everything else self._touched()
        if not keys:
            return
        if not self.allows_rewrites:
            self._require_unwritten(keys, step)
        self._executor.follow([self._items[key].name for key in keys])
        self._note(keys)
        new = {k: d for k, d in self._digests(keys).items() if d != self._expected.get(k)}
        if new or everything:
            self._expected |= new
            self._recorded |= new.keys()
            self.ledger.add("rewrite", step, new, {}, **self._reprobe())

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        """Around a pass. What the guard put back passes; a write that it missed must not be
        taken for one of the user's."""
        try:
            yield
        finally:
            touched, guarded = self._touched(), self._executor.guard.suspects
            self._require_unwritten(
                [k for k in touched if self._items[k].name not in guarded], step
            )
            self._note(touched)

    def count_update(self, phases: Iterable[str], skipped: Iterable[str]) -> None:
        self.phases.update(phases)
        self.skipped.update(skipped)
        self._note(key for key, item in self._items.items() if item.rows)

    def check_if_due(self, step: int) -> None:
        if step + 1 >= self._checked + self._interval:
            self._require(self._expected, step + 1)
            self._checked = step + 1
            self._vouch()
        if step >= self._record_due[self._executor.plan] and (frozen := self._record(step)):
            self._add_change(step, frozen, {})

    def check(self, step: int) -> dict[str, Any]:
        """Check all frozen tensors and the probe. Returns the probe's part of an entry."""
        self._require(self._expected, step)
        self._checked = step
        self._vouch()
        if self._probe is None:
            return {}
        now = self._take_probe(self._probe)
        if moved := departures(self._probed, now):
            self.ledger.add("breach", step, {}, {}, probe=now)
            raise FrozenChangedError(
                f"At step {step}, frozen module {some(moved)} no longer gives the same output on "
                "the probe input, though its tensors are unchanged. Look for a changed attribute "
                "or hook; if the change is meant, call engine.refresh() after it."
            )
        return {"probe": now}

    def change(self, plan: Plan, steady: Plan, step: int, scheduled: bool) -> None:
        """Move the executor to another plan. A `scheduled` change is always recorded."""
        thawed = self._expected.keys() - _items_of(plan).keys()
        turns = steady is not self._steady
        if turns and self._probe is not None:
            self.check(step)
        else:
            self._require([key for key in self._expected if key in thawed], step)
        free = {k: d for k, d in self._expected.items() if k in thawed and k in self._recorded}
        self._expected = {k: d for k, d in self._expected.items() if k not in thawed}
        self._recorded -= thawed
        self._executor.apply(plan)
        self._steady, frozen = steady, {}
        self._watch()
        if (turns and scheduled) or step >= self._record_due.get(plan, 0):
            frozen = self._record(step)
        elif self._updates_to_hash(self._items.keys() - self._expected.keys()) < 1:
            self._vouch()
        probe = self._reprobe() if turns else {}
        if frozen or free or probe:
            self._add_change(step, frozen, free, **probe)

    def survey(self, step: int) -> dict[str, Any]:
        """Check, then give the parts of an entry that covers every tensor."""
        more = self.check(step)
        if frozen := self._record(step):
            self._add_change(step, frozen, {})
        counts = {"phases": self.phases, "skipped": self.skipped}
        more |= {key: dict(sorted(count.items())) for key, count in counts.items() if count}
        return {"step": step, "frozen": dict(self._expected), "free": self._free(), **more}

    def _add_change(
        self, step: int, frozen: dict[str, str], free: dict[str, str], **more: Any
    ) -> None:
        phase = self._executor.plan.phase
        self.ledger.add("change", step, frozen, free, **more, **({"phase": phase} if phase else {}))

    def _vouch(self) -> None:
        self._expected |= self._digests(key for key in self._items if key not in self._expected)

    def _record(self, step: int) -> dict[str, str]:
        """Digests of all that is frozen and not yet in the ledger, for the caller's entry."""
        self._vouch()
        new = {key: sha256 for key, sha256 in self._expected.items() if key not in self._recorded}
        self._recorded |= new.keys()
        wait = max(self._interval, _LEAST_INTERVAL_OF_RECORDS)
        self._record_due[self._executor.plan] = step + wait
        return new

    def _watch(self) -> None:
        self._items = _items_of(self._executor.plan)
        self._traces = {key: trace_of(self._tensor(key)) for key in self._items}
        self._interval = max(1, self._updates_to_hash(self._items))

    def _updates_to_hash(self, keys: Iterable[str]) -> int:
        tensors = [self._tensor(key) for key in keys]
        cost = sum(t.numel() * t.element_size() + _COST_PER_TENSOR for t in tensors)
        least = 0 if all(t.is_cpu for t in tensors) else _LEAST_INTERVAL_OFF_CPU
        return max(least, cost // _BYTES_PER_STEP)

    def _tensor(self, key: str) -> Tensor:
        return self._slots[self._items[key].name].tensor

    def _touched(self) -> list[str]:
        return [key for key, trace in self._traces.items() if trace != trace_of(self._tensor(key))]

    def _note(self, keys: Iterable[str]) -> None:
        self._traces.update({key: trace_of(self._tensor(key)) for key in keys})

    def _digests(self, keys: Iterable[str]) -> dict[str, str]:
        found = {}
        for key in keys:
            name, rows, _ = self._items[key]
            if (slot := self._slots[name]).is_stored:
                found[key] = digest(rows.read(slot.tensor) if rows else slot.tensor)
        return found

    def _free(self) -> dict[str, str]:
        stored = self._executor.inventory.stored()
        return {name: digest(t) for name, t in stored.items() if name not in self._expected}

    def _require_unwritten(self, keys: list[str], step: int) -> None:
        """Without a digest, the write itself is the breach, unless it may be to other rows."""
        self._require([k for k in keys if k in self._expected or not self._items[k].rows], step)

    def _require(self, keys: Iterable[str], step: int) -> None:
        if found := {k: d for k, d in self._digests(keys).items() if d != self._expected.get(k)}:
            self._breach(found, step)

    def _breach(self, found: dict[str, str], step: int) -> NoReturn:
        self.ledger.add("breach", step, found, {})
        reason = self._items[next(iter(found))].reason
        remedy = "If that was meant, call engine.refresh() straight after the write."
        names = (key if len(key) < 200 else f"{self._items[key].name}[...]" for key in found)
        raise FrozenChangedError(
            f"At step {step}, frozen tensor {some(names)} is found changed, in spite of {reason}. "
            "Something outside the engine wrote to it, for instance through .data. "
            + (remedy if self.allows_rewrites else "Remove the write, or do not freeze it.")
        )

    def _reprobe(self) -> dict[str, Any]:
        if self._probe is None:
            return {}
        self._probed = self._take_probe(self._probe)
        return {"probe": self._probed}

    def _take_probe(self, probe: Inputs) -> dict[str, Fingerprint]:
        executor, plan = self._executor, self._steady
        modules = executor.inventory.modules
        loose = [n for n in self._slots if n not in plan.frozen]
        moving = {outer for name in loose for outer in lineage(name)}
        fixed = {n: modules[n] for n in modules if n in plan.evaluating and n not in moving}
        if not fixed:
            return {}
        with torch.inference_mode(False), torch.enable_grad():
            inputs = probe.map(Tensor.clone)
            given = inputs.args, inputs.kwargs
            found = fingerprint(fixed, given, lambda: executor.inspect(inputs, fast=True))
        self._note(self._touched())
        return found


def _items_of(plan: Plan) -> dict[str, _Item]:
    whole = {name: _Item(name, None, hold.reason) for name, hold in plan.frozen.items()}
    return whole | {part.rows.key(name): _Item(name, *part) for name, part in plan.parts.items()}
