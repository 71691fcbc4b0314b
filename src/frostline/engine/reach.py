"""Which modules with moving buffers a loss has reached.

For a module with parameters that train, their gradients tell. Any other is watched, with the
modules around it: the innermost whose outputs all need a gradient tells by getting one. Where none
does, as for adapting statistics in a frozen trunk, nothing can tell, and it counts as reached.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from frostline.nn.attachments import Attachments
from frostline.plan.decision import Plan
from frostline.plan.inventory import Inventory, join, lineage, parent_of


class Reach:
    """For one update."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._watched: dict[nn.Module, bool] = {}
        self._reached: set[nn.Module] = set()

    def __contains__(self, module: nn.Module) -> bool:
        return module in self._reached

    @contextmanager
    def watching(self, plan: Plan) -> Iterator[None]:
        """Around a forward pass."""
        blind = (name for name, m in self._owners(plan).items() if not _training(name, m, plan))
        hooks = Attachments()
        for module in {self._inventory.modules[n] for name in blind for n in lineage(name)}:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.after(module, self._watch)
        try:
            yield
        finally:
            hooks.remove()

    def note(self, plan: Plan, current: Plan) -> None:
        """After a backward pass through what was computed under `plan`."""
        modules = self._inventory.modules
        for name, module in self._owners(plan, current).items():
            if name and (parameters := _training(name, module, plan, current)):
                reached = any(parameter.grad is not None for parameter in parameters)
            else:
                verdicts = (self._watched.get(modules[outer]) for outer in lineage(name))
                reached = next((verdict for verdict in verdicts if verdict is not None), True)
            if reached:
                self._reached.add(module)

    def _owners(self, *plans: Plan) -> dict[str, nn.Module]:
        return {
            parent_of(name): slot.module
            for name, slot in self._inventory.slots.items()
            if not slot.is_parameter and all(name not in plan.frozen for plan in plans)
        }

    def _watch(self, module: nn.Module, args: Any, output: Any) -> None:
        tensors = [
            t for t in tree_leaves(output) if isinstance(t, Tensor) and t.is_floating_point()
        ]
        if tensors and all(tensor.grad_fn is not None for tensor in tensors):
            self._watched.setdefault(module, False)
            for tensor in tensors:
                tensor.register_hook(partial(_arrive, self._watched, module))


def _arrive(watched: dict[nn.Module, bool], module: nn.Module, gradient: Tensor) -> None:
    watched[module] = True


def _training(name: str, module: nn.Module, *plans: Plan) -> list[nn.Parameter]:
    return [
        parameter
        for key, parameter in module._parameters.items()
        if parameter is not None and all(join(name, key) not in plan.frozen for plan in plans)
    ]
