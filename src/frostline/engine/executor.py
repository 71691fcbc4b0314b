"""Run the model under a plan. There is one path: the model's own `forward`."""

from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_map_only

from frostline.engine.additions import Additions
from frostline.engine.compiling import Compiler
from frostline.engine.guard import Copy, Guard
from frostline.engine.interceptor import Interceptor
from frostline.engine.modes import Modes
from frostline.fast.caching.features import Crossing, Features, Survey
from frostline.fast.caching.tape import CachingTape
from frostline.fast.caching.unloaded import Unloaded
from frostline.fast.layout import is_large_batch
from frostline.fast.memory import keep_freed_memory
from frostline.fast.path import FastPath
from frostline.fast.tape import Tape
from frostline.nn.operands import tensors_in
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
    def __init__(self, inventory: Inventory, plan: Plan, additions: Additions, fast: bool) -> None:
        self.inventory, self.additions = inventory, additions
        self.modes = Modes(inventory)
        self.is_compiled = any(
            module._compiled_call_impl or "_orig_mod" in module._modules
            for module in inventory.modules.values()
        )
        self._has_convolutions = any(isinstance(m, nn.Conv2d) for m in inventory.modules.values())
        self._has_scripts = any(isinstance(m, ScriptModule) for m in inventory.modules.values())
        self.fast = FastPath() if fast and not self.is_compiled else None
        additions.bind_clock()
        if self.fast:
            keep_freed_memory()
        self.features: Features | None = None
        self.compiler: Compiler | None = None
        self.plan = plan
        inventory.model.train()
        self.apply(plan)

    def apply(self, plan: Plan) -> None:
        if self.features and self.plan.lasting != plan.lasting:
            self.features.store.turn_over()
        self.plan = plan
        self.modes.apply(plan)
        self.additions.apply(plan.additions)
        self.follow(())

    def release(self) -> None:
        self.modes.release()
        self.additions.remove()

    def follow(self, rewritten: Iterable[str]) -> None:
        """Drop all that was derived from these tensors, which have new values or new memory."""
        slots, modules = self.inventory.slots, self.inventory.modules
        resting = {id(modules[name]) for name in self.plan.evaluating}
        rows = {name: part.rows for name, part in self.plan.parts.items()}
        self.guard = Guard(self.inventory, dict.fromkeys(self.plan.frozen) | rows, resting)
        if self.fast:
            self.fast.follow(slots[name].tensor for name in self.plan.frozen)
        if (rewritten := list(rewritten)) and self.features:
            self.features.store.turn_over()
        self.forget(rewritten)

    def forget(self, changed: Iterable[str]) -> None:
        if self.fast:
            self.fast.forget(self.inventory.slots[name].tensor for name in changed)

    def forward(self, inputs: Inputs) -> Any:
        plan = self.plan
        with self.compiler.serving(plan) if self.compiler else nullcontext():
            if plan.frozen or plan.evaluating or plan.parts or self._may_gain(inputs):
                return self._intercepted(inputs, self.guard, fast=True, features=self.features)
            inputs = self._loaded(inputs, None)
            return self.inventory.model(*inputs.args, **inputs.kwargs)

    def backward(self, loss: Tensor, made_under: Plan) -> None:
        """Activation checkpointing calls modules again. They must be in the modes of the forward
        pass, and their buffers must not move twice."""
        seen: set[nn.Module] = set()

        def recomputing(module: nn.Module, args: Any) -> None:
            if not seen and made_under is not self.plan:
                self.modes.switch(made_under)
                self.additions.apply(made_under.additions)
                undo.callback(self.modes.apply, self.plan)
                undo.callback(self.additions.apply, self.plan.additions)
                self.guard.suspects |= self.plan.frozen.keys() - self.inventory.parameters.keys()
            if module not in seen:
                seen.add(module)
                for slot in self.inventory.buffers.get(module, ()):
                    undo.callback(Copy.of(slot).put_back)

        with self.modes.during_pass(), self.guard.protecting(), ExitStack() as undo:
            if not self.is_compiled:
                undo.enter_context(register_module_forward_pre_hook(recomputing))
            loss.backward()

    def inspect(self, inputs: Inputs, fast: bool) -> None:
        """A pass of our own, which leaves no trace in the model or the random generators."""
        with self.modes.evaluating():
            self._traceless(inputs, fast, 0, None)

    def survey(self, inputs: Inputs, seed: int) -> list[Crossing]:
        """What a cache would hold after this training pass. It moves the clock."""
        self._traceless(inputs.map(Tensor.clone), True, seed, found := Survey())
        return found.crossings

    def _traceless(self, inputs: Inputs, fast: bool, seed: int, survey: Survey | None) -> None:
        slots = self.inventory.slots
        guard = Guard(self.inventory, dict.fromkeys(slots), set())
        devices = {slot.tensor.device for slot in slots.values()}
        eager = torch.compiler.set_stance("force_eager") if self.is_compiled else nullcontext()
        with seeded(seed, devices), eager:
            self._intercepted(inputs, guard, fast, survey)

    def _loaded(self, inputs: Inputs, tape: Tape | None) -> Inputs:
        if not any(isinstance(value, Unloaded) for value in inputs.args):
            return inputs
        device = next(iter(self.inventory.parameters.values())).device

        def load(batch: Unloaded) -> Tensor:
            if isinstance(tape, CachingTape) and not self.guard.is_idle:
                return tape.stand_in(batch, device)
            return batch.whole().to(device)

        return Inputs(tree_map_only(Unloaded, load, inputs.args), inputs.kwargs)

    def _may_gain(self, inputs: Inputs) -> bool:
        """With nothing frozen, only convolutions on large batches of images have a faster way."""
        if self.fast is None or not self._has_convolutions or not torch.is_grad_enabled():
            return False
        if self.compiler:
            return False
        return any(map(is_large_batch, tensors_in((*inputs.args, *inputs.kwargs.values()))))

    def _intercepted(
        self, inputs: Inputs, guard: Guard, fast: bool, features: Features | Survey | None
    ) -> Any:
        tape = self.fast.tape(features) if fast and self.fast else None
        layouts = self.fast.layouts(may_turn=not self._has_scripts) if self.fast and tape else None
        with self.modes.during_pass(), guard.protecting():
            inputs = self._loaded(inputs, tape)
            with Interceptor(guard, tape, layouts):
                output = self.inventory.model(*inputs.args, **inputs.kwargs)
            del inputs  # Or a batch that was never needed would now be loaded.
            if tape and layouts:
                tape.finish()
                layouts.finish()
        return output
