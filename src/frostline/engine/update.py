"""All that has happened since the last `step()`. Until the next, it is provisional.

A freeze drops a tensor's gradient and puts its buffers back. A phase only sets them aside while
it lasts, so that several phases can add to one update.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from frostline.engine.guard import Copy
from frostline.engine.reach import Reach
from frostline.engine.timeline import Timeline
from frostline.errors import TrainingError, some, warn
from frostline.optim.partial import clear_gradient
from frostline.plan.assignment import Assignment
from frostline.plan.decision import Plan
from frostline.plan.inventory import Inventory, trace_of
from frostline.plan.rows import Rows
from frostline.plan.updating import Clip


class Update:
    def __init__(self, inventory: Inventory, plan: Plan) -> None:
        self._inventory = inventory
        self.timeline = Timeline(plan)
        self.outputs_train: bool | None = None
        """Whether every output so far has needed a gradient."""
        self.weight = 0.0
        self.phases: set[str] = set()
        self.reach = Reach(inventory)
        self._earned: dict[str, Plan] = {}
        """For each parameter with a gradient, the plan that it came under."""
        self._rows: dict[str, Rows] = {}
        """Those that were frozen when a gradient was computed."""
        self._before: dict[str, Copy] = {}
        self._traces: dict[str, object] = {}
        self._gradients_aside: dict[str, Tensor] = {}
        self._buffers_aside: dict[str, Copy] = {}

    @contextmanager
    def forward(self, plan: Plan) -> Iterator[None]:
        """Around a forward pass in training mode."""
        self._follow_writes()
        for name, slot in self._inventory.slots.items():
            if not slot.is_parameter and name not in plan.frozen and name not in self._before:
                self._before[name] = Copy.of(slot)
        try:
            yield
        finally:
            self._note_traces()

    def note_output(self, output: object) -> None:
        if torch.is_grad_enabled() and self.outputs_train is not False:
            tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
            self.outputs_train = all(t.requires_grad for t in tensors if t.is_floating_point())

    @contextmanager
    def backward(self, behind: Sequence[Plan], current: Plan, weight: float) -> Iterator[None]:
        """Around a backward pass through what was computed under the plans `behind` it. One
        outside all phases belongs to the phases of its forward passes."""
        owners = {old: old if current.phase is None and old.phase else current for old in behind}
        claims = {
            name: found
            for name in self._inventory.parameters
            if name not in current.frozen
            if (found := [owner for old, owner in owners.items() if name not in old.frozen])
        }
        self._require_fit(claims)
        self._follow_writes()
        yield
        self._note_traces()
        self.weight += weight
        self.phases |= {owner.phase for owner in owners.values() if owner.phase}
        for name, (owner, *_) in claims.items():
            if (tensor := self._inventory.parameters[name]).grad is not None:
                self._earned.setdefault(name, owner)
                for part in filter(None, (plan.parts.get(name) for plan in (*behind, current))):
                    self._rows[name] = part.rows | self._rows.get(name, part.rows)
                    clear_gradient(tensor, part.rows)
        for plan in behind:
            self.reach.note(plan, current)

    @contextmanager
    def changing_to(self, plan: Plan) -> Iterator[None]:
        parameters, slots = self._inventory.parameters, self._inventory.slots
        self._follow_writes()
        for name in self._earned.keys() & plan.frozen.keys():
            if (gradient := parameters[name].grad) is not None:
                self._gradients_aside[name] = gradient
        stopped = (self._before.keys() & plan.frozen.keys()) - self._buffers_aside.keys()
        self._buffers_aside |= {name: Copy.of(slots[name]) for name in stopped}
        for name in stopped:
            self._before[name].put_back()
        for table in (
            self._earned,
            self._rows,
            self._gradients_aside,
            self._before,
            self._buffers_aside,
        ):
            for name in [name for name in table if name in plan.lasting]:
                del table[name]
        yield
        self.timeline.change_to(plan)
        for name in self._gradients_aside.keys() - plan.frozen.keys():
            parameters[name].grad = self._gradients_aside.pop(name)
        for name in self._buffers_aside.keys() - plan.frozen.keys():
            self._buffers_aside.pop(name).put_back()
        self._note_traces()

    def fill_in(self, names: Container[str], plan: Plan) -> None:
        """Give a zero gradient to those of these that train and have none."""
        for name, tensor in self._inventory.parameters.items():
            if name in names and name not in plan.frozen and tensor.grad is None:
                tensor.grad = torch.zeros_like(tensor)

    def owners(self) -> dict[str, Plan]:
        """The plan that each gradient came under."""
        parameters = self._inventory.parameters
        return {
            name: plan for name, plan in self._earned.items() if parameters[name].grad is not None
        }

    def pool(
        self,
        gradients: Mapping[str, tuple[Tensor, Plan]],
        rows: Iterable[tuple[str, Rows]],
        weight: float,
    ) -> None:
        """Take on what all ranks have gathered."""
        self.weight = weight
        for name, (gradient, owner) in gradients.items():
            self._inventory.parameters[name].grad, self._earned[name] = gradient, owner
            self.phases |= {owner.phase} if owner.phase else set()
        self._earned = {name: self._earned[name] for name in (*gradients, *self._earned)}
        for name, more in rows:
            self._rows[name] = more | self._rows.get(name, more)

    def moved_statistics(self, plan: Plan) -> list[str]:
        return [
            name
            for name, slot in self._inventory.slots.items()
            if slot.role == "statistic" and name not in plan.frozen and slot.module in self.reach
        ]

    def settled(self, name: str) -> Tensor:
        """The value that `settle` will leave in a buffer."""
        slot = self._inventory.slots[name]
        stays = slot.module in self.reach or name not in self._before
        is_written = not stays and trace_of(slot.tensor) != self._traces[name]
        return slot.tensor if stays or is_written else self._before[name].values

    def assignments(self, plan: Plan) -> dict[str, Assignment]:
        """The parameters to update, each with its optimizer."""
        found = {
            name: self._earned.get(name, plan).assignments.get(name)
            for name, tensor in self._inventory.parameters.items()
            if tensor.grad is not None
        }
        return {name: given for name, given in found.items() if given}

    def frozen_rows(self, plan: Plan) -> dict[str, Rows]:
        """Those frozen now, or when the gradient was computed."""
        rows = {name: part.rows for name, part in plan.parts.items()}
        return rows | {name: old | rows.get(name, old) for name, old in self._rows.items()}

    def clips(self, plan: Plan) -> dict[Clip, Container[str]]:
        """Those of every phase that has a gradient in this update."""
        plans = dict.fromkeys(self._earned.values()) or [plan]
        return {rule: names for earlier in plans for rule, names in earlier.clips.items()}

    def warn_of_lost_gradients(self, plan: Plan) -> None:
        if lost := [name for name in self._gradients_aside if self._earned[name].phase]:
            warn(
                f'step() in phase "{plan.phase}" drops the gradients that {some(lost)} got in '
                f'phase "{self._earned[lost[0]].phase}". Call step() in each phase, or after all.'
            )

    def settle(self) -> None:
        """Put back the buffers of modules that no loss reached."""
        self._follow_writes()
        for name, copy in self._before.items():
            if copy.slot.module not in self.reach and name not in self._buffers_aside:
                copy.put_back()

    def undo(self) -> None:
        self.reach = Reach(self._inventory)
        self.settle()

    def _require_fit(self, claims: dict[str, list[Plan]]) -> None:
        for name, owners in claims.items():
            first = self._earned.get(name, owners[0])
            for plan in owners:
                if plan.unassigned:
                    raise TrainingError(
                        f"Outside a phase, {some(plan.unassigned)} would train with no optimizer. "
                        "Compute the loss inside `with engine.phase(name):`, or add an fl.Optimize."
                    )
                if plan.phase != first.phase and _way(plan, name) != _way(first, name):
                    raise TrainingError(
                        f"{name} already has a gradient from another phase, which gives it another "
                        "optimizer or other frozen rows. Call step() before changing the phase."
                    )

    def _follow_writes(self) -> None:
        """What the user wrote between our passes, as by `load_state_dict`, is there to stay."""
        for name, copy in self._before.items():
            if trace_of(copy.slot.tensor) != self._traces[name]:
                self._before[name] = Copy.of(copy.slot)
                self._traces[name] = trace_of(copy.slot.tensor)
                self._buffers_aside.pop(name, None)

    def _note_traces(self) -> None:
        self._traces = {name: trace_of(copy.slot.tensor) for name, copy in self._before.items()}


def _way(plan: Plan, name: str) -> object:
    part = plan.parts.get(name)
    return plan.assignments.get(name), part and part.rows
