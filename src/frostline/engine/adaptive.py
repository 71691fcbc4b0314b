"""Carry out `FreezeSettled` and `SampleBlocks`. An engine without them has none of these parts."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from frostline.engine.settling import Settling
from frostline.engine.stepper import Stepper, StepResult
from frostline.plan.adaptive_rules import FreezeSettled, SampleBlocks
from frostline.plan.decisions import FORMAT, Decision


class AdaptiveStepper(Stepper):
    """Decides after each update that was made, on all ranks, and writes that in the ledger."""

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.planner.decisions is not None
        self.decisions = decisions = self.planner.decisions
        is_measured = isinstance(decisions.rule, FreezeSettled)
        self._settling = Settling(self.planner, decisions, self.strategy) if is_measured else None
        for decision in decisions.in_force(self.clock.steps):
            self._record(decision)

    def step(self, *args: Any, **kwargs: Any) -> StepResult:
        plan, result = self.executor.plan, super().step(*args, **kwargs)
        if not result.was_made:
            return result
        step, rule = self.clock.steps, self.decisions.rule
        if self._settling and (decision := self._settling.after_update(step, plan)):
            self.decisions.settled.append(decision)
            self.follow_plan(sure=False)
            self._record(decision)
        elif isinstance(rule, SampleBlocks) and (decision := self.decisions.made_at(step)):
            self._record(decision)
            if rule.drop_state:
                self._drop_idle_state(step)
        return result

    def state(self) -> tuple[dict[str, Any], dict[int, Tensor]]:
        """Return what a checkpoint keeps: plain data, and a sample of each stage's origin."""
        about = {"format": FORMAT, "made": self.decisions.in_force(self.clock.steps)}
        if self._settling is None:
            return about, {}
        return about | {"settling": self._settling.state()}, self._settling.origins

    def restore(self, about: Mapping[str, Any], origins: Mapping[int, Tensor]) -> None:
        if self._settling:
            self._settling.restore(about.get("settling", {}), origins)

    def _record(self, decision: Decision) -> None:
        self.integrity.record(self.clock.steps, decision=decision)

    def _drop_idle_state(self, step: int) -> None:
        """A parameter that the user has thawed is not idle, whatever was drawn."""
        idle = (self.decisions.stages[number] for number, _ in self.decisions.held(step, True))
        frozen = self.planner.certain(step).frozen
        self.updater.drop_state({name for stage in idle for name in stage.names if name in frozen})
