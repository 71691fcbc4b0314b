"""Keep `Freeze` rules in a loop that another library runs.

The plan is the `Planner`'s, as in an `Engine`. A frozen parameter has no gradient, so the library's
optimizer skips it with all its state. Nothing is stored: the plan follows from the library's own
count of updates, so its checkpoints resume as they are. Whatever else moves a frozen tensor is out
of our reach, and `check` stops the run for it.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from frostline.codecs.tensor_bytes import checksum
from frostline.engine.cautions import warn_of_leftover_freezes, warn_of_unstored_statistics
from frostline.engine.guard import Guard
from frostline.engine.interceptor import Interceptor
from frostline.engine.modes import Modes
from frostline.errors import FrozenChangedError, PlanError, some
from frostline.nn.attachments import Attachments
from frostline.plan.decision import Plan, Planner
from frostline.plan.inventory import Inventory, lineage, parent_of
from frostline.plan.optimizers import SGD
from frostline.plan.rules import Freeze, Optimize, Rules, flatten

# The planner wants an optimizer for all that trains. This one stands for the library's.
_THEIRS = Optimize("*", SGD(lr=1.0))


def freezes(rules: Rules) -> tuple[Freeze, ...]:
    """The rules, if a callback can keep them all."""
    found = []
    for rule in flatten(rules):
        if not isinstance(rule, Freeze):
            raise PlanError(
                f"FreezeCallback keeps only Freeze rules, not {rule!r}: the optimizer and the "
                "loop stay the trainer's. Set it up there, or train with fl.Engine."
            )
        if rule._rows is not None:
            raise PlanError(
                f"FreezeCallback cannot keep {rule!r}: the trainer's optimizer updates whole "
                "tensors. Leave out rows=, or train with fl.Engine."
            )
        found.append(rule)
    if not found:
        raise PlanError('FreezeCallback needs a rule, as in FreezeCallback(fl.Freeze("backbone")).')
    return tuple(found)


def is_timed(rule: Freeze) -> bool:
    return bool(rule.since) or rule.until is not None or rule.when is not None


def hide_from_ddp(model: nn.Module, rules: Iterable[Freeze]) -> list[Tensor]:
    """DistributedDataParallel waits for every gradient that was needed when it was made. Clear the
    flags of what is frozen for good, and return those parameters."""
    inventory = Inventory(model)
    plan = Planner(inventory, [_THEIRS, *(r for r in rules if not is_timed(r))]).certain(0)
    frozen = (tensor for name, tensor in inventory.parameters.items() if name in plan.frozen)
    return [tensor.requires_grad_(False) for tensor in frozen if tensor.requires_grad]


def release_leftover(model: nn.Module) -> None:
    """Of a run that ended without telling its callback."""
    if isinstance(call := vars(model).get("_call_impl"), _Call):
        call.enforcer.release()


def _require_effect(rule: Freeze, planner: Planner) -> None:
    slots = planner.inventory.slots
    selected = rule._resolve(planner.inventory.catalog)
    names = {name for name in selected if name in slots and slots[name].is_parameter}
    if names and names <= planner.found_frozen:
        raise PlanError(
            f"All that {rule!r} selects has requires_grad=False already, so it would never train. "
            "Remove the code that freezes it, and leave that to the rule."
        )


class _Call:
    """Takes the place of a module's `_call_impl`. Unlike a pair of hooks, it also tidies up after a
    KeyboardInterrupt. A copy or pickle of the model does not inherit it."""

    def __init__(self, module: nn.Module, enforcer: "Enforcer") -> None:
        self._module, self.enforcer = module, enforcer

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if torch.compiler.is_compiling():
            return type(module)._call_impl(module, *args, **kwargs)
        return self.enforcer._guarded(partial(type(module)._call_impl, module, *args, **kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self._module)._call_impl, self._module)


class Enforcer:
    """For one run, from update `step` on. The model is left alone until the first `follow`."""

    def __init__(
        self, model: nn.Module, rules: Sequence[Freeze], step: int, is_replicated: bool
    ) -> None:
        release_leftover(model)
        self._is_replicated = is_replicated
        self._inventory = inventory = Inventory(model)
        self._planner = planner = Planner(inventory, [_THEIRS, *rules], step)
        for rule in filter(is_timed, rules):
            _require_effect(rule, planner)
        warn_of_leftover_freezes(planner)
        plans = [planner.certain(later) for later in planner.turning_points(step)]
        self._may_train = [n for n in inventory.parameters if any(n not in p.frozen for p in plans)]
        selected = {name for rule in rules for name in rule._resolve(inventory.catalog)}
        claimed = {id(inventory.slots[n].tensor) for n in selected if n in inventory.slots}
        self._may_freeze = [
            name
            for name, tensor in inventory.parameters.items()
            if id(tensor) in claimed and tensor.requires_grad
        ]
        self.modes, self._calls = Modes(inventory), Attachments()
        self._plan: Plan | None = None
        self._checksums: dict[str, str] = {}
        self._is_inside = False

    @property
    def is_active(self) -> bool:
        return self._plan is not None

    def require_fit(self, optimizers: Iterable[Optimizer]) -> None:
        parameters, held = self._inventory.parameters, set[int]()
        for optimizer in optimizers:
            own = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
            held |= own
            is_lbfgs = isinstance(getattr(optimizer, "optimizer", optimizer), LBFGS)
            if is_lbfgs and (names := [n for n in self._may_freeze if id(parameters[n]) in own]):
                raise PlanError(
                    f"LBFGS updates all its tensors as one vector, so it cannot leave out "
                    f"{some(names)}. Give it only what always trains, or use another optimizer."
                )
        if bare := [name for name in self._may_train if id(parameters[name]) not in held]:
            raise PlanError(
                f"{some(bare)} would train, now or after a thaw, but no optimizer holds it. Give "
                "the optimizer all that will ever train (it skips what is frozen), or add a "
                "Freeze for this."
            )

    def require_ddp_to_skip(self, setting: str) -> None:
        """Where DistributedDataParallel expects the same gradients in each update."""
        if self._may_freeze:
            raise PlanError(
                f"{some(self._may_freeze)} would be frozen for some updates, but "
                f"DistributedDataParallel waits for its gradient in each. Set {setting}, and "
                "leave static_graph off."
            )

    def follow(self, step: int) -> None:
        """Before each forward pass and each update, with the count of those completed."""
        plan = self._planner.decide(step)
        if plan is self._plan:
            self.modes.enforce()
            return
        inventory = self._inventory
        self.check(self._checksums.keys() - plan.frozen.keys())
        if self._plan is None:
            warn_of_unstored_statistics(inventory, plan)
        self._plan = plan
        self.modes.apply(plan)
        before, self._checksums = self._checksums, {}
        for name, slot in inventory.slots.items():
            if name in plan.frozen and slot.is_stored:
                if self._is_replicated and name not in before and not slot.is_parameter:
                    # Each rank has moved its own. DDP would put rank 0's here in the next pass.
                    torch.distributed.broadcast(slot.tensor, 0)
                self._checksums[name] = before.get(name) or checksum(slot.tensor)
        resting = {id(inventory.modules[name]) for name in plan.evaluating}
        self._guard = Guard(inventory, dict.fromkeys(plan.frozen), resting)
        self._calls.remove()
        # A training step may call any part of the model, and never the model itself.
        around = {outer for name in plan.frozen for outer in lineage(parent_of(name))}
        for module in {inventory.modules[name] for name in ("", *around, *plan.evaluating)}:
            self._calls.set(module, "_call_impl", _Call(module, self))

    def check(self, names: Iterable[str] | None = None) -> None:
        slots = self._inventory.slots
        names = self._checksums if names is None else sorted(names)
        if moved := [n for n in names if checksum(slots[n].tensor) != self._checksums[n]]:
            raise FrozenChangedError(
                f"{some(moved)} changed while frozen. Something wrote to it outside the model's "
                "forward pass, or in compiled code: look for a moving average, a callback or a "
                "load_state_dict, and leave frozen tensors out of it."
            )

    def release(self) -> None:
        """Leave the model's flags and modes as they would be without us."""
        if self.is_active:
            self._calls.remove()
            self.modes.release()
            self._plan, self._checksums = None, {}

    def _guarded(self, call: Any) -> Any:
        if self._is_inside:
            return call()
        self._is_inside = True
        try:
            self.modes.enforce()
            with self.modes.during_pass(), self._guard.protecting():
                if self._guard.is_idle:
                    return call()
                with Interceptor(self._guard, None, None):
                    return call()
        finally:
            self._is_inside = False
