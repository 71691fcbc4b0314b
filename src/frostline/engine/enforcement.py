"""Hold a model to a plan, for the `Engine` and for the callbacks of other trainers alike."""

import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from frostline.engine.checks import (
    warn_of_leftover_freezes,
    warn_of_lost_noise,
    warn_of_unstored_statistics,
)
from frostline.engine.interceptor import Interceptor
from frostline.engine.modes import Modes
from frostline.engine.unused import UnusedParameters
from frostline.engine.write_guard import WriteGuard
from frostline.errors import some, warn
from frostline.nn.attachments import Attachments
from frostline.plan.model_index import enclosing, parent_of
from frostline.plan.planner import Plan, Planner


class FreezeEnforcer:
    """Sets the modes and flags of a plan, and guards its frozen tensors while the model's code
    runs. What it attaches to the model lasts only as long as it does."""

    plan: Plan
    """The plan that was last applied."""

    def __init__(self, planner: Planner) -> None:
        warn_of_leftover_freezes(planner)
        self.planner, self.model_index = planner, planner.model_index
        # The model must not keep the enforcer alive.
        self._weak_wrapper = partial(_run_guarded, weakref.ref(self))
        self.modes = Modes(self.model_index, self._weak_wrapper)
        self.guard = WriteGuard(self.model_index, {}, ())
        self.unused = UnusedParameters(self.model_index, planner.unreached)
        self._in_pass = False
        self._calls = Attachments()
        self._guarded_modules: set[nn.Module] = set()
        self._checked: set[str] = set()
        self._warned_of: Plan | None = None

    def apply(self, plan: Plan) -> None:
        self.plan = plan
        self.modes.undo_merges(plan)
        self.modes.apply(plan)
        self.track_frozen()

    @contextmanager
    def following_flags(
        self, flags: dict[str, bool], step: int, refused: Container[str] = ()
    ) -> Iterator[None]:
        """Tell the planner of the user's changes to `requires_grad`, except those `refused`. The
        block applies the resulting plan; then a warning names the flags that this overrules."""
        if flags:
            self.planner.follow_flags({n: on for n, on in flags.items() if n not in refused}, step)
        yield
        by_cause: dict[str, list[str]] = {}
        for name in (name for name, is_set in flags.items() if is_set and name in self.plan.frozen):
            by_cause.setdefault(self._why_frozen(name), []).append(name)
        for cause, names in by_cause.items():
            warn(f"requires_grad was set on {some(names)}, which stays frozen because {cause}.")

    def warn_of_side_effects(self) -> None:
        """Warn, once for each, of modules that evaluation mode does too much or too little for."""
        if (plan := self.plan) is not self._warned_of:
            new = plan.evaluating - self._checked
            self._warned_of, self._checked = plan, self._checked | new
            warn_of_unstored_statistics(self.model_index, new)
            warn_of_lost_noise(self.model_index, new)

    def track_frozen(self) -> None:
        """Guard the plan's frozen tensors in the memory that they have now."""
        plan = self.plan
        rows = dict.fromkeys(plan.frozen) | {name: part.rows for name, part in plan.parts.items()}
        self.guard = WriteGuard(self.model_index, rows, plan.evaluating)

    @contextmanager
    def protecting(self, guard: WriteGuard) -> Iterator[None]:
        """Surround a pass. A module that is seen to write to frozen tensors is from then on also
        guarded when it is called directly, as `generate` and many validation loops do."""
        known, was_inside, self._in_pass = len(guard.writers), self._in_pass, True
        try:
            with self.modes.during_pass():
                found = guard.begin_pass()
                try:
                    yield
                finally:
                    guard.end_pass(found)
        finally:
            self._in_pass = was_inside
        if len(guard.writers) > known and guard is self.guard:
            self._guard_calls(enclosing(map(parent_of, guard.writers)), self._weak_wrapper)

    def run_guarded(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run code of the model's that the engine did not call itself."""
        if self._in_pass:
            return function(*args, **kwargs)
        with self.protecting(self.guard):
            if self.guard.is_idle:
                return function(*args, **kwargs)
            with Interceptor(self.guard, None, None):
                return function(*args, **kwargs)

    def release(self) -> None:
        """Leave the model's modes and flags as they would be without frostline."""
        self._unguard_calls()
        self.modes.release(self.planner.flags)
        self.unused.warn_of_all()

    def _guard_calls(self, names: Iterable[str], wrapper: Callable[..., Any]) -> None:
        """Run these modules in the guarding wrapper from now on, whoever calls them."""
        for module in {self.model_index.modules[name] for name in names} - self._guarded_modules:
            self._guarded_modules.add(module)
            self._calls.around(module, wrapper)

    def _unguard_calls(self) -> None:
        self._calls.remove()
        self._guarded_modules.clear()

    def _why_frozen(self, name: str) -> str:
        if name in self.model_index.untrainable:
            return "it is quantised. Add an adapter to its layer instead"
        if name in self.planner.frozen_by_flag:
            return "nothing would update it. Give it an optimizer before training starts"
        reason = self.plan.frozen[name].reason
        return f"{reason} outranks the flag. Change the rules, or call engine.unfreeze(...)"


def _run_guarded(
    enforcer: weakref.ref[FreezeEnforcer],
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    alive = enforcer()
    return alive.run_guarded(function, *args, **kwargs) if alive else function(*args, **kwargs)
