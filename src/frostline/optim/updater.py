"""Apply each parameter's optimizer, through `torch.optim` itself so that the numbers are its own.

A parameter without a gradient is left out, with all its state. One that has never had a gradient
holds no optimizer memory.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from frostline.optim.partial import keeping_rows
from frostline.optim.thaws import Thaws
from frostline.plan.assignment import Assignment
from frostline.plan.rows import Rows


class Updater:
    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        assignments: Iterable[Mapping[str, Assignment]],
        thaws: Thaws,
    ) -> None:
        self._parameters, self.thaws = parameters, thaws
        self._keepers: dict[tuple[str, str | None], torch.optim.Optimizer] = {}
        """By parameter, and by the phase that has its own optimizer for it."""
        members: dict[object, dict[str, Assignment]] = defaultdict(dict)
        for scope in assignments:
            for name in [name for name in parameters if name in scope]:
                members[id(scope[name].optimizer), scope[name].phase][name] = scope[name]
        for group in members.values():
            given = next(iter(group.values()))
            tensors = [parameters[name] for name in group]
            keeper = given.optimizer.implementation(tensors, **given.optimizer.arguments())
            self._keepers.update({(name, given.phase): keeper for name in group})

    def step(
        self,
        steps: int,
        total_weight: float,
        assignments: Mapping[str, Assignment],
        frozen_rows: Mapping[str, Rows],
    ) -> None:
        """Update these parameters, from gradients summed over batches of this total weight."""
        rates = self.rates(steps, assignments)  # May raise: change nothing yet.
        for name in self.thaws.begin(assignments, steps):
            for keeper in [keeper for (n, _), keeper in self._keepers.items() if n == name]:
                keeper.state.pop(self._parameters[name], None)
        groups: dict[torch.optim.Optimizer, dict[tuple[float, float], list[Tensor]]] = {}
        with ExitStack() as stack:
            for name, given in assignments.items():
                tensor, keeper = self._parameters[name], self._keepers[name, given.phase]
                groups.setdefault(keeper, {}).setdefault((rates[name], given.decay), []).append(
                    tensor
                )
                if total_weight != 1 and tensor.grad is not None:
                    tensor.grad.div_(total_weight)
                if name in frozen_rows:
                    stack.enter_context(
                        keeping_rows(tensor, frozen_rows[name], keeper.state[tensor])
                    )
            for keeper, members in groups.items():
                stack.callback(setattr, keeper, "param_groups", keeper.param_groups)
                keeper.param_groups = [
                    keeper.param_groups[0] | {"params": tensors, "lr": rate, "weight_decay": decay}
                    for (rate, decay), tensors in members.items()
                ]
                keeper.step()
        self.forget_gradients()

    def rates(self, steps: int, assignments: Mapping[str, Assignment]) -> dict[str, float]:
        rules = {id(given.optimizer): given.optimizer for given in assignments.values()}
        rates = {key: rule.rate(steps) for key, rule in rules.items()}
        return {
            name: rates[id(given.optimizer)] * self.thaws.factor(name, steps)
            for name, given in assignments.items()
        }

    def forget_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def state(self) -> dict[str, dict[str, Tensor]]:
        """Optimizer state by parameter name, dormant state included."""
        found: dict[str, dict[str, Any]] = {
            _label(name, phase): keeper.state.get(self._parameters[name], {})
            for (name, phase), keeper in self._keepers.items()
        }
        return {label: state for label, state in found.items() if state}

    def kinds(self) -> dict[str, str]:
        return {_label(*key): type(keeper).__name__ for key, keeper in self._keepers.items()}

    def restore(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        labels: dict[torch.optim.Optimizer, list[str]] = defaultdict(list)
        for key, keeper in self._keepers.items():
            labels[keeper].append(_label(*key))
        for keeper, order in labels.items():
            numbered = {n: dict(state[label]) for n, label in enumerate(order) if label in state}
            keeper.load_state_dict(keeper.state_dict() | {"state": numbered})


def _label(name: str, phase: str | None) -> str:
    return name if phase is None else f"{name}@{phase}"
