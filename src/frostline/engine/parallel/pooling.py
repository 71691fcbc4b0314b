"""Make one update out of every rank's own.

The ranks first tell each other which gradients they have, and then sum those that any has. So
what is frozen, skipped or unused everywhere sends nothing, and the set may change at every update.

A rank that knows its last backward pass asks for an early round, with the gradients it expects.
The others join in from wherever they are. The final round, in `step`, has the facts, and sends what
the early one missed.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import or_
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from frostline.engine.executor import Executor
from frostline.engine.parallel import agreement
from frostline.engine.parallel.buckets import Sums, sparse_sum
from frostline.engine.parallel.replicas import Message, Replicas
from frostline.engine.timeline import leaves_of
from frostline.engine.update import Update
from frostline.plan import outline
from frostline.plan.decision import Plan, Planner
from frostline.plan.inventory import trace_of
from frostline.plan.rows import Rows

_UPDATING = "making an update"
_UPDATES_BETWEEN_COMPARISONS = 100


class Pool:
    def __init__(self, replicas: Replicas, executor: Executor, planner: Planner) -> None:
        self._replicas, self._executor, self._planner = replicas, executor, planner
        inventory = executor.inventory
        self._parameters, self._slots = inventory.parameters, inventory.slots
        self._bits = {name: 1 << number for number, name in enumerate(self._slots)}
        self._summaries: WeakKeyDictionary[Plan, str] = WeakKeyDictionary()
        self._early: Sums | None = None
        self.note_values()

    def note_values(self) -> None:
        """The ranks' tensors are the same now."""
        self._traces = {name: trace_of(slot.tensor) for name, slot in self._slots.items()}
        self._marks = {name: agreement.mark(self._slots[name].tensor) for name in self._others()}

    @contextmanager
    def overlapping(self, loss: Tensor, step: int) -> Iterator[None]:
        """Around an update's last backward pass."""
        plan, leaves = self._executor.plan, leaves_of(loss)
        awaited = {name for name, p in self._parameters.items() if id(p) in leaves}
        awaited -= plan.frozen.keys()
        expected = [
            name
            for name, tensor in self._parameters.items()
            if name in awaited or tensor.grad is not None
            if name not in plan.parts and not getattr(self._slots[name].module, "sparse", False)
        ]
        heard = self._round(step, early=self._mask(expected))
        with self._start_early(heard).during_backward(awaited):
            yield

    def gather(self, update: Update, step: int, **more: Any) -> list[Message]:
        """Give `update` the gradients and weight of all ranks. Returns what each said."""
        while True:
            heard = self._round(step, **self._facts(update), **more)
            if not any("early" in said for said in heard):
                break
            self._start_early(heard).send_all()
        early, self._early = self._early, None
        sums = dict(early.results()) if early else {}
        names = self._any(heard, "have")
        sparse = set(self._any(heard, "sparse"))
        stale = set(self._any(heard, "stale"))
        late = [n for n in names if n not in sparse and (n not in sums or n in stale)]
        rest = Sums(self._replicas, {name: self._parameters[name] for name in late})
        rest.send_all()
        sums |= rest.results()
        sums |= {n: sparse_sum(self._replicas, self._parameters[n]) for n in names if n in sparse}
        owners = {
            name: self._planner.decide(step, phase or None)
            for said in reversed(heard)
            for phase, mask in said.get("phases", {}).items()
            for name in self._names(mask)
        }
        rows = [
            (name, Rows(tuple(map(tuple, runs))))
            for said in heard
            for name, runs in said.get("rows", {}).items()
        ]
        plan = self._executor.plan
        update.pool(
            {name: (sums[name], owners.get(name, plan)) for name in names},
            rows,
            sum(said["weight"] for said in heard),
        )
        agreement.level(self._replicas, self._slots, [s.get("written", {}) for s in heard])
        return heard

    def share_buffers(self, heard: Sequence[Message], step: int) -> None:
        """After the update. A statistic is the mean over the ranks that moved it, and a count is
        the highest. Other buffers are those of the lowest rank that changed them. Now and then all
        that trains is compared too, since a write through `.data` leaves no trace."""
        movers = [set(self._names(said.get("moved", "0"))) for said in heard]
        if names := self._any(heard, "moved"):
            self._average(names, movers)
        agreement.level(self._replicas, self._slots, [said.get("others", {}) for said in heard])
        if step % _UPDATES_BETWEEN_COMPARISONS == 0:
            live = {n: s for n, s in self._slots.items() if n not in self._executor.plan.frozen}
            agreement.adopt(self._replicas, live, "comparing tensors")

    def _others(self) -> list[str]:
        """Live buffers that are not a norm's statistics."""
        return [
            name
            for name, slot in self._slots.items()
            if not slot.is_parameter and slot.role != "statistic"
            if name not in self._executor.plan.frozen
        ]

    def _average(self, names: Sequence[str], movers: Sequence[Container[str]]) -> None:
        """In float64, so that values that all ranks share stay as they are."""
        rank, world = self._replicas.rank, self._replicas.world
        tensors = [self._slots[name].tensor.data for name in names]
        parts = []
        for name, tensor in zip(names, tensors, strict=True):
            floats = tensor.is_floating_point()
            part = tensor.new_zeros(1 if floats else world, tensor.numel(), dtype=torch.float64)
            if name in movers[rank]:
                part[0 if floats else rank] = tensor.flatten()
            parts.append(part.flatten().to(tensors[0].device))
        flat = torch.cat(parts)
        self._replicas.add_up(flat)()
        totals = flat.split([len(part) for part in parts])
        for name, tensor, total in zip(names, tensors, totals, strict=True):
            if tensor.is_floating_point():
                tensor.copy_(total.view(tensor.shape) / sum(name in moved for moved in movers))
            else:
                tensor.copy_(total.view(world, *tensor.shape).amax(0))

    def _facts(self, update: Update) -> Message:
        plan, slots = self._executor.plan, self._slots
        gradients = {n: p.grad for n, p in self._parameters.items() if p.grad is not None}
        sparse = {n for n, g in gradients.items() if g.is_sparse and g.sparse_dim() == 1}
        phases: dict[str, list[str]] = {}
        for name, owner in update.owners().items():
            if owner.phase != plan.phase:
                phases.setdefault(owner.phase or "", []).append(name)
        current = self._early.current() if self._early else gradients
        marks = {name: agreement.mark(update.settled(name)) for name in self._others()}
        facts = {
            "have": self._mask(gradients),
            "stale": self._mask(n for n in self._early_names() if n not in current),
            "sparse": self._mask(sparse),
            "moved": self._mask(update.moved_statistics(plan)),
            "phases": {phase: self._mask(names) for phase, names in phases.items()},
            "rows": {
                name: rows.runs
                for name, rows in update.frozen_rows(plan).items()
                if name not in plan.parts or rows != plan.parts[name].rows
            },
            "others": {name: mark for name, mark in marks.items() if mark != self._marks.get(name)},
            "written": {name: agreement.mark(slots[name].tensor) for name in self._written()},
        }
        return {k: v for k, v in facts.items() if v and v != "0"} | {"weight": update.weight}

    def _written(self) -> list[str]:
        """Those that someone else wrote to since the last update, perhaps on this rank only."""
        guarded = self._executor.guard.suspects
        return [
            name
            for name, slot in self._slots.items()
            if slot.is_parameter or name in self._executor.plan.frozen
            if name not in guarded and trace_of(slot.tensor) != self._traces[name]
        ]

    def _early_names(self) -> Iterable[str]:
        return self._early.names if self._early else ()

    def _round(self, step: int, **content: Any) -> list[Message]:
        plan, planner = self._executor.plan, self._planner
        is_early = "early" in content
        if plan not in self._summaries:
            self._summaries[plan] = agreement.summary(outline.of_plan(planner, plan))
        ours = agreement.summary([step, self._summaries[plan], outline.rates(plan, step)])
        heard = self._replicas.exchange(_UPDATING, plan=ours, **content)
        if not is_early and not any("early" in said for said in heard):
            plans = [said["plan"] for said in heard]
            agreement.require_same(self._replicas, plans, lambda: self._words(step), "the plan")
        return heard

    def _words(self, step: int) -> Mapping[str, str]:
        plan = self._executor.plan
        facts = {"the count of updates": f"is {step}"}
        return facts | outline.of_plan(self._planner, plan, step)

    def _start_early(self, heard: Sequence[Message]) -> Sums:
        if self._early:
            self._early.results()
        names = self._any(heard, "early", "have")
        self._early = Sums(self._replicas, {name: self._parameters[name] for name in names})
        return self._early

    def _any(self, heard: Sequence[Message], *keys: str) -> list[str]:
        masks = (int(said.get(key, "0"), 16) for said in heard for key in keys)
        return self._names(f"{reduce(or_, masks):x}")

    def _mask(self, names: Iterable[str]) -> str:
        return f"{sum(self._bits[name] for name in names):x}"

    def _names(self, mask: str) -> list[str]:
        bits = int(mask, 16)
        return [name for name, bit in self._bits.items() if bits & bit] if bits else []
