"""Make one update: mean, overflow check, clipping, penalties, optimizers, averages.

A parameter without a gradient is left out, with all its state. One that has never had a gradient
holds no optimizer memory.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from frostline.optim import gradients
from frostline.optim.copies import HALVES, Averages, Masters
from frostline.optim.keeper import Keeper, Task
from frostline.optim.partial import clear_gradient, keeping_rows
from frostline.optim.scale import Scale
from frostline.optim.thaws import Thaws
from frostline.plan.assignment import Assignment
from frostline.plan.decision import Planner
from frostline.plan.rows import Rows
from frostline.plan.updating import Clip

_Key = tuple[str, str | None]
"""A parameter, and the phase that has its own optimizer for it."""


class Updater:
    def __init__(self, planner: Planner, fast: bool) -> None:
        self._parameters = parameters = planner.inventory.parameters
        self.thaws, self.scale = Thaws(planner.thaws), Scale(planner.loss_scale)
        self.masters, self.averages = Masters(), Averages(planner.averages)
        self._keepers: dict[_Key, Keeper] = {}
        self._state: dict[_Key, dict[str, Any]] = defaultdict(dict)
        members: dict[object, dict[str, Assignment]] = defaultdict(dict)
        for scope in planner.assignments:
            for name in [name for name in parameters if name in scope]:
                members[id(scope[name].optimizer), scope[name].phase][name] = scope[name]
        for group in members.values():
            given = next(iter(group.values()))
            keeper = Keeper(given.optimizer, [parameters[name] for name in group], fast)
            self._keepers.update({(name, given.phase): keeper for name in group})

    def step(
        self,
        steps: int,
        total_weight: float,
        assignments: Mapping[str, Assignment],
        frozen_rows: Mapping[str, Rows],
        clips: Mapping[Clip, Container[str]],
    ) -> bool:
        """Update these parameters, from gradients summed over batches of this total weight.
        After an overflow, change nothing and return False."""
        rates = self.rates(steps, assignments)  # May raise: change nothing yet.
        parameters = {name: self._parameters[name] for name in assignments}
        for name in parameters.keys() & frozen_rows.keys():
            clear_gradient(parameters[name], frozen_rows[name])
        at_risk = [p for p in parameters.values() if self.scale.rule or p.dtype == torch.float16]
        if not gradients.are_finite(at_risk):
            return False
        divisor = total_weight * self.scale.value
        targets = {name: self._target(name, given, divisor) for name, given in assignments.items()}
        for rule, names in clips.items():
            gradients.clip(rule, [tensor for name, tensor in targets.items() if name in names])
        for name in self.thaws.begin(assignments, steps):
            for key in [key for key in self._state if key[0] == name]:
                del self._state[key]
        for name, tensor in targets.items():
            self.averages.before_update(name, tensor, steps)
        self._optimize(targets, assignments, rates, frozen_rows)
        for name, tensor in targets.items():
            self.averages.after_update(name, tensor, frozen_rows.get(name), steps)
            if tensor is not parameters[name]:
                parameters[name].detach().copy_(tensor)
                tensor.grad = None
        self.scale.count_success()
        self.forget_gradients()
        return True

    def spoilt(self, names: Iterable[str], clips: Iterable[Clip]) -> list[str]:
        """Those whose gradient is not finite, where that is no overflow that will be handled."""
        if self.scale.rule:
            return []
        tensors = {n: self._parameters[n] for n in names}
        found = {n: gradients.elements(t) for n, t in tensors.items() if t.dtype != torch.float16}
        sums = [values.sum().float() for values in found.values()]
        if not sums or torch.stack([total.to(sums[0].device) for total in sums]).isfinite().all():
            return []
        is_clamped = any(rule.value is not None for rule in clips)
        return [n for n, g in found.items() if (g.isnan() if is_clamped else ~g.isfinite()).any()]

    def rates(self, steps: int, assignments: Mapping[str, Assignment]) -> dict[str, float]:
        rules = {id(given.optimizer): given.optimizer for given in assignments.values()}
        rates = {key: rule.rate(steps) for key, rule in rules.items()}
        return {
            name: rates[id(given.optimizer)] * given.factor * self.thaws.factor(name, steps)
            for name, given in assignments.items()
        }

    def forget_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def state(self) -> dict[str, dict[str, Any]]:
        """Optimizer state by parameter name, dormant state included."""
        return {_label(*key): state for key, state in self._state.items() if state}

    def copies(self) -> dict[str, Tensor]:
        kinds = {"master": self.masters.values, "average": self.averages.values}
        return {f"{kind}/{name}": t for kind, table in kinds.items() for name, t in table.items()}

    def kinds(self) -> dict[str, str]:
        return {
            _label(*k): keeper.rule.implementation.__name__ for k, keeper in self._keepers.items()
        }

    def restore(
        self,
        state: Mapping[str, Mapping[str, Any]],
        copies: Mapping[str, Tensor],
        scale: list[float] | None,
    ) -> None:
        self._state.clear()
        for key, keeper in self._keepers.items():
            for part, value in state.get(_label(*key), {}).items():
                self._state[key][part] = keeper.placed(part, value, self._parameters[key[0]])
        tables: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for label, value in copies.items():
            kind, _, name = label.partition("/")
            like = self._parameters[name]
            tables[kind][name] = torch.empty_like(like, dtype=value.dtype).copy_(value)
        self.masters.values = tables["master"]
        self.averages.restore(tables["average"])
        self.scale.restore(scale)

    def _target(self, name: str, given: Assignment, divisor: float) -> Tensor:
        """The parameter or its master copy, with the mean gradient."""
        tensor = self._parameters[name]
        gradient = tensor.grad
        assert gradient is not None
        if given.optimizer.master and tensor.dtype in HALVES:
            tensor = self.masters.follow(name, tensor)
            gradient = tensor.grad = gradient.float()
        if divisor != 1:
            gradient.div_(divisor)
        return tensor

    def _optimize(
        self,
        targets: Mapping[str, Tensor],
        assignments: Mapping[str, Assignment],
        rates: Mapping[str, float],
        frozen_rows: Mapping[str, Rows],
    ) -> None:
        tasks: dict[Keeper, list[Task]] = defaultdict(list)
        with ExitStack() as stack:
            for name, tensor in targets.items():
                given = assignments[name]
                keeper, state = self._keepers[name, given.phase], self._state[name, given.phase]
                keeper.prepare(tensor, state)
                if given.l1:
                    gradients.add_l1(tensor, given.l1)
                if name in frozen_rows:
                    stack.enter_context(keeping_rows(tensor, frozen_rows[name], state))
                tasks[keeper].append(Task(tensor, state, rates[name], given.decay))
            for keeper, lent in tasks.items():
                keeper.step(lent)


def _label(name: str, phase: str | None) -> str:
    return name if phase is None else f"{name}@{phase}"
