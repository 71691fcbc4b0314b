"""Hold a live model against its ledger.

A write that PyTorch tracks, such as `load_state_dict`, is taken as meant: it is followed and
recorded. Any other change to a frozen tensor is a breach.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from frostline.engine.executor import Executor, Inputs
from frostline.errors import FrozenChangedError, some
from frostline.plan.decision import Plan
from frostline.plan.inventory import address, lineage
from frostline.proof.digests import digest
from frostline.proof.ledger import Event, Ledger
from frostline.proof.probe import Fingerprint, departures, fingerprint

# Routine checks are spaced so that they hash about this much an update.
_BYTES_PER_STEP = 2**20
_COST_PER_TENSOR = 2**14
_LEAST_INTERVAL_OFF_CPU = 100


def _trace_of(tensor: Tensor) -> tuple[int, int, int]:
    """What changes when a tensor is replaced, moved, or written to in a way that is tracked."""
    return id(tensor), address(tensor), 0 if tensor.is_inference() else tensor._version


class Witness:
    def __init__(self, executor: Executor, probe: Inputs | None, step: int) -> None:
        self._executor, self._probe = executor, probe
        self._slots = executor.inventory.slots
        self._checked = step
        self.ledger = Ledger()
        self.allows_rewrites = True
        self.restart("start", step)

    @property
    def count(self) -> int:
        """How many frozen tensors the ledger vouches for."""
        return len(self._expected)

    def restart(self, event: Event, step: int) -> None:
        """Take the model as it now is."""
        self._expected = self._digests(self._executor.plan.frozen)
        self._watch(step)
        self.ledger.add(event, step, dict(self._expected), self._free(), **self._reprobe())

    def follow(self, step: int, everything: bool = False) -> None:
        """Accept tracked writes to frozen tensors or, with `everything`, all of them."""
        names = list(self._traces) if everything else self._touched()
        if not names:
            return
        if not self.allows_rewrites:
            self._require(names, step)
        self._executor.follow(names)
        self._note(names)
        new = {n: d for n, d in self._digests(names).items() if d != self._expected.get(n)}
        if new or everything:
            self._expected |= new
            self.ledger.add("rewrite", step, new, {}, **self._reprobe())

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        """Around a pass. What the guard put back passes; a write that it missed must not be
        taken for one of the user's."""
        try:
            yield
        finally:
            touched = self._touched()
            self._require(set(touched) - self._executor.guard.suspects, step)
            self._note(touched)

    def check_if_due(self, step: int) -> None:
        if step >= self._checked + self._interval:
            self._require(self._expected, step)
            self._checked = step

    def check(self, step: int) -> dict[str, Any]:
        """Check all frozen tensors and the probe. Returns the probe's part of an entry."""
        self._require(self._expected, step)
        self._checked = step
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

    def change(self, plan: Plan, step: int) -> None:
        """Move the executor to another plan."""
        before = self._executor.plan
        thawed = {n: d for n, d in self._expected.items() if n not in plan.frozen}
        if self._probe is None:
            self._require(thawed, step)
        else:
            self.check(step)
        self._executor.apply(plan)
        frozen = self._digests(name for name in plan.frozen if name not in before.frozen)
        self._expected = {n: d for n, d in self._expected.items() if n not in thawed} | frozen
        self._watch(self._checked)
        self.ledger.add("change", step, frozen, thawed, **self._reprobe())

    def survey(self, step: int) -> dict[str, Any]:
        """Check, then give the parts of an entry that covers every tensor."""
        probe = self.check(step)
        return {"step": step, "frozen": dict(self._expected), "free": self._free(), **probe}

    def _watch(self, checked: int) -> None:
        tensors = {name: self._slots[name].tensor for name in self._executor.plan.frozen}
        self._traces = {name: _trace_of(tensor) for name, tensor in tensors.items()}
        cost = sum(t.numel() * t.element_size() + _COST_PER_TENSOR for t in tensors.values())
        least = 1 if all(t.is_cpu for t in tensors.values()) else _LEAST_INTERVAL_OFF_CPU
        self._interval, self._checked = max(least, cost // _BYTES_PER_STEP), checked

    def _touched(self) -> list[str]:
        slots = self._slots
        return [n for n, trace in self._traces.items() if trace != _trace_of(slots[n].tensor)]

    def _note(self, names: Iterable[str]) -> None:
        self._traces.update({name: _trace_of(self._slots[name].tensor) for name in names})

    def _digests(self, names: Iterable[str]) -> dict[str, str]:
        return {n: digest(self._slots[n].tensor) for n in names if self._slots[n].is_stored}

    def _free(self) -> dict[str, str]:
        return self._digests(name for name in self._slots if name not in self._expected)

    def _require(self, names: Iterable[str], step: int) -> None:
        if found := {n: d for n, d in self._digests(names).items() if d != self._expected.get(n)}:
            self._breach(found, step)

    def _breach(self, found: dict[str, str], step: int) -> NoReturn:
        self.ledger.add("breach", step, found, {})
        reason = self._executor.plan.frozen[next(iter(found))].reason
        remedy = "If that was meant, call engine.refresh() straight after the write."
        raise FrozenChangedError(
            f"At step {step}, frozen tensor {some(found)} is found changed, in spite of {reason}. "
            "Something outside the engine wrote to it, for instance through .data. "
            + (remedy if self.allows_rewrites else "Remove the write, or do not freeze it.")
        )

    def _reprobe(self) -> dict[str, Any]:
        if self._probe is None:
            return {}
        self._probed = self._take_probe(self._probe)
        return {"probe": self._probed}

    def _take_probe(self, probe: Inputs) -> dict[str, Fingerprint]:
        executor, plan = self._executor, self._executor.plan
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
