"""Run the model under a plan. There is one path: the model's own `forward`."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from frostline.engine.guard import Guard
from frostline.engine.interceptor import Interceptor
from frostline.engine.modes import Modes
from frostline.fast.path import FastPath
from frostline.plan.decision import Plan
from frostline.plan.inventory import Inventory
from frostline.plan.seeding import seeded


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, value: Any) -> "Inputs":
        """A tuple or list is positional arguments, a mapping is keywords; else there is one."""
        if isinstance(value, Inputs):
            return value
        if hasattr(value, "keys"):
            return cls((), dict(value))
        return cls(tuple(value)) if isinstance(value, tuple | list) else cls((value,))

    def map(self, function: Any) -> "Inputs":
        return Inputs(*tree_map_only(Tensor, function, (self.args, self.kwargs)))


class Executor:
    def __init__(self, inventory: Inventory, plan: Plan, fast: bool) -> None:
        self.inventory = inventory
        self.modes = Modes(inventory)
        self.is_compiled = any(
            module._compiled_call_impl or "_orig_mod" in module._modules
            for module in inventory.modules.values()
        )
        self.fast = FastPath() if fast and not self.is_compiled else None
        inventory.model.train()
        self.apply(plan)

    def apply(self, plan: Plan) -> None:
        self.plan = plan
        self.modes.apply(plan)
        self.follow(())

    def follow(self, rewritten: Iterable[str]) -> None:
        """Drop all that was derived from these tensors, which have new values or new memory."""
        slots, modules = self.inventory.slots, self.inventory.modules
        resting = {id(modules[name]) for name in self.plan.evaluating}
        self.guard = Guard(self.inventory, self.plan.frozen, resting)
        if self.fast:
            frozen = (slots[name].tensor for name in self.plan.frozen)
            self.fast.follow(frozen, (slots[name].tensor for name in rewritten))

    def forward(self, inputs: Inputs) -> Any:
        if not self.plan.frozen and not self.plan.evaluating:
            return self.inventory.model(*inputs.args, **inputs.kwargs)
        return self._intercepted(inputs, self.guard, fast=True)

    def backward(self, loss: Tensor) -> None:
        with self.modes.during_pass(), self.guard.protecting():
            loss.backward()

    def inspect(self, inputs: Inputs, fast: bool) -> None:
        """A pass of our own, which leaves no trace in the model or the random generators."""
        slots = self.inventory.slots
        guard = Guard(self.inventory, slots, set())
        devices = {slot.tensor.device for slot in slots.values()}
        eager = torch.compiler.set_stance("force_eager") if self.is_compiled else nullcontext()
        with self.modes.evaluating(), seeded(0, devices), eager:
            self._intercepted(inputs, guard, fast)

    def _intercepted(self, inputs: Inputs, guard: Guard, fast: bool) -> Any:
        tape = self.fast.tape() if fast and self.fast else None
        with self.modes.during_pass(), guard.protecting():
            with Interceptor(guard, tape):
                output = self.inventory.model(*inputs.args, **inputs.kwargs)
            if tape:
                tape.finish()
        return output
