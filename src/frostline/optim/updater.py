"""Apply each parameter's optimizer, through `torch.optim` itself so that the numbers are its own.

A parameter without a gradient is left out, with all its state. One that has never had a gradient
holds no optimizer memory.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from frostline.plan.assignment import Assignment
from frostline.plan.optimizers import Optimizer


class Updater:
    def __init__(
        self, parameters: Mapping[str, Tensor], assignments: Mapping[str, Assignment]
    ) -> None:
        members: dict[int, tuple[Optimizer, dict[float, list[str]]]] = {}
        for name in parameters:
            if given := assignments.get(name):
                _, by_decay = members.setdefault(id(given.optimizer), (given.optimizer, {}))
                by_decay.setdefault(given.decay, []).append(name)
        self._parameters = parameters
        self._optimizers: list[tuple[Optimizer, torch.optim.Optimizer]] = []
        self._keeper: dict[str, torch.optim.Optimizer] = {}
        for rule, by_decay in members.values():
            groups = [
                {"params": [parameters[name] for name in names], "weight_decay": decay}
                for decay, names in by_decay.items()
            ]
            optimizer = rule.implementation(groups, **rule.arguments())
            self._optimizers.append((rule, optimizer))
            self._keeper.update({name: optimizer for names in by_decay.values() for name in names})

    def step(self, steps: int, total_weight: float) -> None:
        """Update from gradients that are summed over batches of this total weight."""
        rates = [rule.rate(steps) for rule, _ in self._optimizers]  # May raise: change nothing yet.
        if total_weight != 1:
            for parameter in self._parameters.values():
                if parameter.grad is not None:
                    parameter.grad.div_(total_weight)
        for (_, optimizer), rate in zip(self._optimizers, rates, strict=True):
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
        self.forget_gradients()

    def main_rate(self, steps: int) -> float:
        """For display: the highest rate among the optimizers that have a gradient to apply."""
        rates = (
            rule.rate(steps)
            for rule, optimizer in self._optimizers
            if any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
        )
        return max(rates, default=0.0)

    def forget_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def state(self) -> dict[str, dict[str, Tensor]]:
        """Optimizer state by parameter name, dormant state included."""
        found: dict[str, dict[str, Any]] = {
            name: optimizer.state.get(self._parameters[name], {})
            for name, optimizer in self._keeper.items()
        }
        return {name: state for name, state in found.items() if state}

    def kinds(self) -> dict[str, str]:
        return {name: type(optimizer).__name__ for name, optimizer in self._keeper.items()}

    def restore(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        for _, optimizer in self._optimizers:
            order = [names[id(p)] for group in optimizer.param_groups for p in group["params"]]
            numbered = {n: dict(state[name]) for n, name in enumerate(order) if name in state}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": numbered})
