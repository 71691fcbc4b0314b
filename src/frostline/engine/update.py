"""Hold the gradients and buffer changes since the last `step()`. They are provisional.

A freeze drops a tensor's gradient and puts its buffers back. A phase only sets them aside while
it lasts, so that several phases can add to one update.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from frostline.engine.buffer_copies import BufferCopies, Statistics
from frostline.engine.plan_history import PlanHistory
from frostline.engine.reach import ReachedModules
from frostline.engine.watch import TensorWatch
from frostline.engine.write_guard import Snapshot
from frostline.errors import TrainingError, some, warn
from frostline.optim.frozen_rows import clear_gradient
from frostline.plan.assignment import Assignment
from frostline.plan.model_index import ModelIndex
from frostline.plan.planner import Plan
from frostline.plan.rows import Rows
from frostline.plan.update_rules import Clip
from frostline.tensors.parts import tensor_leaves

_NOTHING = TensorWatch({})


class PendingUpdate:
    def __init__(self, model_index: ModelIndex, plan: Plan, copies: BufferCopies) -> None:
        self._model_index, self._copies = model_index, copies
        self.history = PlanHistory(plan)
        self.outputs_train: bool | None = None
        """Whether every output so far has needed a gradient."""
        self.weight = 0.0
        self.phases: set[str] = set()
        self.expected: set[str] = set()
        """The parameters that were set to train in some backward pass."""
        self.reached = ReachedModules(model_index)
        self._plans: dict[str, Plan] = {}
        """For each parameter with a gradient, the plan that it was computed under."""
        self._rows: dict[str, Rows] = {}
        """The rows that were frozen when a gradient was computed."""
        self._before: dict[str, Snapshot] = {}
        self._watch = _NOTHING
        """It watches the buffers in `_before`."""
        self._gradients_aside: dict[str, Tensor] = {}
        self._buffers_aside: dict[str, Snapshot] = {}

    def keep_buffers(self, plan: Plan) -> None:
        """Before a forward pass in training mode, keep the buffers that are not kept yet."""
        if not self._before:
            self._before, self._watch = self._copies.take(plan)
            return
        self._follow_writes()
        refs = self._model_index.refs
        free = (n for n, ref in refs.items() if not ref.is_parameter and n not in plan.frozen)
        if new := [name for name in free if name not in self._before]:
            self._before |= {name: Snapshot.of(refs[name]) for name in new}
            self._watch_buffers()

    def accept_writes(self) -> None:
        """After a pass, note that what it wrote to buffers is not the user's."""
        self._watch.record()

    def note_output(self, output: object) -> None:
        if torch.is_grad_enabled() and self.outputs_train is not False:
            tensors = [output] if type(output) is Tensor else tensor_leaves(output)
            self.outputs_train = all(t.requires_grad for t in tensors if t.is_floating_point())

    def before_backward(self, behind: Sequence[Plan], current: Plan) -> Mapping[str, Plan]:
        """Prepare a backward pass through what was computed under the plans `behind` it. Return
        the parameters that it trains, each with the plan that its gradient will belong to."""
        trained: dict[str, Plan] = {}
        for old in behind:
            owner, names = _owner(old, current), old.training
            if old is not current:
                names = tuple(name for name in names if name not in current.frozen)
            self._require_one_rule(names, owner, trained)
            trained = dict.fromkeys(names, owner) | trained
        self._follow_writes()
        return trained

    def after_backward(
        self, trained: Mapping[str, Plan], behind: Sequence[Plan], current: Plan, weight: float
    ) -> None:
        self.weight += weight
        self.expected.update(trained)
        parameters = self._model_index.parameters
        given = {n: owner for n, owner in trained.items() if parameters[n].grad is not None}
        self._plans |= given | self._plans
        for plan in (*behind, current):
            for name in given.keys() & plan.parts.keys() if plan.parts else ():
                rows = plan.parts[name].rows
                self._rows[name] = rows | self._rows.get(name, rows)
                clear_gradient(parameters[name], rows)
        for plan in behind:
            if phase := _owner(plan, current).phase:
                self.phases.add(phase)
            self.reached.note(plan, current)

    @contextmanager
    def changing_to(self, plan: Plan) -> Iterator[None]:
        parameters, refs = self._model_index.parameters, self._model_index.refs
        self._follow_writes()
        for name in self._plans.keys() & plan.frozen.keys():
            if (gradient := parameters[name].grad) is not None:
                self._gradients_aside[name] = gradient
        stopped = (self._before.keys() & plan.frozen.keys()) - self._buffers_aside.keys()
        self._buffers_aside |= {name: Snapshot.of(refs[name]) for name in stopped}
        for name in stopped:
            self._before[name].restore()
        of_gradients = self._plans, self._rows, self._gradients_aside
        for table in (*of_gradients, self._before, self._buffers_aside):
            for name in [name for name in table if name in plan.lasting]:
                del table[name]
        yield
        self.history.change_to(plan)
        for name in self._gradients_aside.keys() - plan.frozen.keys():
            parameters[name].grad = self._gradients_aside.pop(name)
        for name in self._buffers_aside.keys() - plan.frozen.keys():
            self._buffers_aside.pop(name).restore()
        self._watch_buffers()

    def fill_in(self, names: Container[str], plan: Plan) -> None:
        """Give a zero gradient to those of these that train and have none."""
        for name, tensor in self._model_index.parameters.items() if names else ():
            if name in names and name not in plan.frozen and tensor.grad is None:
                tensor.grad = torch.zeros_like(tensor)

    def gradient_plans(self) -> dict[str, Plan]:
        """Return the plan that each gradient was computed under."""
        parameters = self._model_index.parameters
        return {
            name: plan for name, plan in self._plans.items() if parameters[name].grad is not None
        }

    def set_reduced(
        self,
        gradients: Mapping[str, tuple[Tensor, Plan]],
        rows: Iterable[tuple[str, Rows]],
        weight: float,
    ) -> None:
        """Replace this rank's gradients and weight with the sums over all ranks."""
        self.weight = weight
        for name, (gradient, owner) in gradients.items():
            self._model_index.parameters[name].grad, self._plans[name] = gradient, owner
            self.phases |= {owner.phase} if owner.phase else set()
        self._plans = {name: self._plans[name] for name in (*gradients, *self._plans)}
        for name, more in rows:
            self._rows[name] = more | self._rows.get(name, more)

    def moved_statistics(self, plan: Plan) -> list[str]:
        return [
            name
            for name, ref in self._model_index.refs.items()
            if ref.role == "statistic" and name not in plan.frozen and ref.module in self.reached
        ]

    def statistics(self) -> Statistics:
        return self._copies.statistics(self._before, self._watch)

    def committed_value(self, name: str) -> Tensor:
        """Return the value that `commit` will leave in a buffer."""
        ref = self._model_index.refs[name]
        stays = ref.module in self.reached or name not in self._before
        is_written = not stays and name in self._watch.changed()
        return ref.tensor if stays or is_written else self._before[name].values[0]

    def assignments(self, plan: Plan) -> dict[str, Assignment]:
        """Return the parameters to update, each with its optimizer."""
        plans = self._plans
        return {
            name: given
            for name, tensor in self._model_index.parameters.items()
            if tensor.grad is not None and (given := plans.get(name, plan).assignments.get(name))
        }

    def frozen_rows(self, plan: Plan) -> dict[str, Rows]:
        """Return the rows that are frozen now, or were when the gradient was computed."""
        rows = {name: part.rows for name, part in plan.parts.items()}
        return rows | {name: old | rows.get(name, old) for name, old in self._rows.items()}

    def clips(self, plan: Plan) -> dict[Clip, Container[str]]:
        """Return the clipping rules of every phase that has a gradient in this update."""
        plans = dict.fromkeys(self._plans.values()) or [plan]
        return {rule: names for earlier in plans for rule, names in earlier.clips.items()}

    def warn_of_lost_gradients(self, plan: Plan, frozen_by_flag: Container[str]) -> None:
        if not self._gradients_aside:
            return
        if cleared := sorted(name for name in self._gradients_aside if name in frozen_by_flag):
            warn(
                f"step() drops the gradient of {some(cleared)}, since its requires_grad was "
                "cleared after backward(), and what is frozen does not change. To use that "
                "gradient, set the flag again before step()."
            )
        self.expected -= self._gradients_aside.keys()
        if lost := [name for name in self._gradients_aside if self._plans[name].phase]:
            warn(
                f'step() in phase "{plan.phase}" drops the gradients that {some(lost)} got in '
                f'phase "{self._plans[lost[0]].phase}". Call step() in each phase, or after all.'
            )

    def commit(self) -> None:
        """Keep the buffers of the modules that a loss reached, and restore the others."""
        if self.reached.issuperset([snapshot.ref.module for snapshot in self._before.values()]):
            return
        self._follow_writes()
        for name, snapshot in self._before.items():
            if snapshot.ref.module not in self.reached and name not in self._buffers_aside:
                snapshot.restore()

    def undo(self) -> None:
        self.reached = ReachedModules(self._model_index)
        self.commit()

    def _require_one_rule(self, names: Sequence[str], plan: Plan, trained: dict[str, Plan]) -> None:
        if names and plan.unassigned:
            raise TrainingError(
                f"Outside a phase, {some(plan.unassigned)} would train with no optimizer. "
                "Compute the loss inside `with engine.phase(name):`, or add an fl.Optimize."
            )
        earlier = trained | self._plans
        for name in names if earlier else ():
            first = earlier.get(name, plan)
            if plan.phase != first.phase and _rule_for(plan, name) != _rule_for(first, name):
                raise TrainingError(
                    f"{name} already has a gradient from another phase, which gives it another "
                    "optimizer or other frozen rows. Call step() before changing the phase."
                )

    def _follow_writes(self) -> None:
        """Keep what the user wrote to buffers between our passes, as by `load_state_dict`."""
        if written := self._watch.changed():
            self._watch_buffers()
        for name in written:
            self._before[name] = Snapshot.of(self._model_index.refs[name])
            self._buffers_aside.pop(name, None)

    def _watch_buffers(self) -> None:
        self._watch = TensorWatch({name: kept.ref for name, kept in self._before.items()})


def _owner(forward: Plan, current: Plan) -> Plan:
    """A backward pass outside all phases belongs to the phase of its forward pass."""
    return forward if current.phase is None and forward.phase else current


def _rule_for(plan: Plan, name: str) -> object:
    part = plan.parts.get(name)
    return plan.assignments.get(name), part and part.rows
