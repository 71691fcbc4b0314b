"""Make one update: the forward passes, the backward passes and the optimizers' step."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline.engine.buffer_copies import BufferCopies
from frostline.engine.distributed.communicator import Message, raised_on_all_ranks
from frostline.engine.distributed.strategy import Strategy
from frostline.engine.executor import Executor, Inputs, Select
from frostline.engine.integrity import IntegrityChecker
from frostline.engine.language_checks import ReferenceCheck, warn_of_rounded_frequencies
from frostline.engine.late_checks import OVERFLOW, LateChecks, LateVeto
from frostline.engine.update import PendingUpdate
from frostline.errors import TrainingError, some, warn
from frostline.nn.clock import Clock
from frostline.optim.copies import widened
from frostline.optim.spikes import Spike, SpikeGuard
from frostline.optim.updater import Bound, Updater


class StepResult(NamedTuple):
    """Describes one attempt at an update. `rate` is its highest learning rate, `skipped` has the
    branches that all ranks skipped, and `notes` has each rank's notes."""

    was_made: bool
    rate: float
    skipped: list[str]
    notes: list[Any]
    spike: Spike | None


@dataclass
class Stepper:
    """Holds the pending update, and keeps the executor on the plan for this step and phase."""

    strategy: Strategy
    clock: Clock
    executor: Executor
    updater: Updater
    integrity: IntegrityChecker
    phase: str | None = None
    is_closed: bool = False

    def __post_init__(self) -> None:
        self.planner = self.executor.planner
        warn_of_rounded_frequencies(self.planner.model_index.model)
        self._reference = ReferenceCheck(self.planner.model_index)
        self._noted_plan: object = None
        self._is_on_accelerator = self.executor.device.type != "cpu"
        self._copies = BufferCopies(self.planner.model_index)
        self.begin_update()

    def begin_update(self) -> None:
        self.update = PendingUpdate(self.planner.model_index, self.executor.plan, self._copies)

    def follow_model(self) -> None:
        """Take up what the user has done to the model since the engine last ran."""
        self._require_open()
        self.planner.model_index.require_unchanged()
        executor, steps = self.executor, self.clock.steps
        flags = executor.modes.changed_flags()
        with executor.following_flags(flags, steps) if flags else nullcontext():
            executor.modes.enforce()
            self.integrity.follow(steps)
            if flags:
                self.follow_plan(sure=False)

    def follow_plan(self, sure: bool) -> None:
        """Change to the plan for this step and phase. Unless the step is `sure` to come, a `when`
        that has no answer for it keeps its last."""
        planner, step = self.planner, self.clock.steps
        plan = planner.decide(step, self.phase, sure=sure)
        if plan is not self.executor.plan:
            if self._is_on_accelerator:  # The last look may have been a quick one.
                self.integrity.follow(step)
            with self.update.changing_to(plan):
                steady, is_scheduled = planner.steady(step), step in planner.edges
                self.integrity.change(plan, steady, step, is_scheduled, planner.unfrozen)

    def catch_up(self) -> None:
        """Follow the model and the plan. Call this before `forward`."""
        self.follow_model()
        self.follow_plan(sure=True)

    def catch_up_for_step(self) -> None:
        """Do the same before `step`. An accelerator waits for the host, so there a look at
        the flags will mostly do. The next forward pass or check finds what that misses."""
        self._require_open()
        is_quick = self._is_on_accelerator and not self._has_new_flags()
        if is_quick and not self.integrity.must_follow_before_step(self.clock.steps):
            self.executor.modes.drop_frozen_gradients()
        else:
            self.follow_model()
        self.follow_plan(sure=True)

    def forward(self, inputs: Inputs, select: Select | None) -> Any:
        executor, plan, update = self.executor, self.executor.plan, self.update
        executor.warn_of_side_effects()
        if plan is not self._noted_plan:
            self._reference.note(n for n in executor.model_index.parameters if n not in plan.frozen)
            self._noted_plan = plan
        self._reference.before_pass()
        if is_training := executor.model_index.model.training:
            update.keep_buffers(plan)
        is_watched = is_training and not executor.is_compiled
        try:
            watching = update.reached.watching(plan) if is_watched else nullcontext()
            with watching, self.strategy.during_forward():
                output = executor.forward(inputs, select)
        finally:
            if is_training:
                update.accept_writes()
            if self._may_have_written:
                self.integrity.end_pass(self.clock.steps)
        if decided := executor.precision.announce(self.strategy.communicator.is_main):
            self.integrity.ledger.add("change", self.clock.steps, {}, {}, precision=decided)
        update.note_output(output)
        return output

    def backward(self, loss: Tensor, weight: float, last: bool) -> None:
        update, steps = self.update, self.clock.steps
        # That all the branches which train were dropped is chance, and no mistake.
        by_chance = self.clock.state.dropped_a_branch and not update.outputs_train
        if not loss.requires_grad and not by_chance:
            raise TrainingError(
                f"At step {steps} there is nothing to train: the loss depends only on what "
                "is frozen, or was computed under torch.no_grad() or in a reentrant checkpoint "
                "whose inputs are frozen. See engine.explain()."
            )
        if not self.executor.model_index.model.training:
            warn("backward() was called in evaluation mode. Call engine.train() after evaluating.")
        self._require_open()
        if is_checked := self._may_have_written or self._has_new_flags():
            self.follow_model()
        plan, behind = self.executor.plan, update.history.behind(loss)
        trained, has_recomputed = update.before_backward(behind, plan), False
        try:
            if loss.requires_grad:
                factor = weight * self.updater.scale.value
                scaled = loss if factor == 1 else widened(loss) * factor
                with self.strategy.during_backward(loss, steps, last):
                    forward_plan = behind[0] if len(behind) == 1 else plan
                    has_recomputed = self.executor.backward(scaled, forward_plan, is_checked)
        finally:
            if is_checked:
                self.integrity.end_pass(steps)
        if is_checked or has_recomputed:
            update.accept_writes()
        update.after_backward(trained, behind, plan, float(weight))
        self.clock.state.end_batch()

    def step(
        self,
        notes: Any,
        samples: str | None,
        guard: SpikeGuard | None,
        veto: str | None,
        late: LateVeto | None = None,
    ) -> StepResult:
        """Try to make the pending update.

        `notes` is plain data for the other ranks. A run says which `samples` the gradients came
        from: it skips an update that has none, and one that is not finite is an error unless a
        `guard` takes it. With a `veto`, which says why, all ranks skip the update. A run in one
        process may give its veto `late`, so that the device is read only once.
        """
        update, plan, steps = self.update, self.executor.plan, self.clock.steps
        self.integrity.check_if_due(steps)
        ours: Message = {"weight": update.weight, "skipped": self.clock.state.skipped}
        ours |= {"notes": notes} | ({"veto": veto} if veto else {})
        ours |= self.executor.precision.offer() if self.strategy.communicator.world_size > 1 else {}
        messages = self.strategy.reduce(update, steps, ours, self.follow_model)
        self.executor.precision.adopt(messages)
        all_notes = [message["notes"] for message in messages]
        veto = next((message["veto"] for message in messages if "veto" in message), None)
        if veto or (samples is not None and not update.weight):
            self.abandon()
            self.strategy.end_step()
            return StepResult(False, 0.0, [], all_notes, Spike(veto, "skipped") if veto else None)
        if not update.weight:
            remedy = "Call engine.backward(loss) first, in place of loss.backward()."
            raise raised_on_all_ranks(TrainingError(f"step() has no gradients to use. {remedy}"))
        update.warn_of_lost_gradients(plan, self.planner.frozen_by_flag)
        update.fill_in(self.planner.unreached, plan)
        assignments = update.assignments(plan)
        rate = self.updater.highest_rate(steps, assignments)
        first, *others = (message["skipped"] for message in messages if message["weight"])
        skipped = [name for name in first if all(name in theirs for theirs in others)]
        rows, clips = update.frozen_rows(plan), update.clips(plan)
        require_finite = None
        if samples is not None and not (guard and guard.has_history):
            require_finite = partial(self._require_finite, samples=samples)
        bound: Bound | None = partial(guard.bound, phase=plan.phase) if guard else None
        if late:
            risky = self.updater.may_overflow(assignments)
            checked = assignments if require_finite else risky
            peaks = late.reads.add_named(self.updater.gradient_peaks(checked))
            is_clamped = any(rule.value is not None for rule in clips)
            bound = LateChecks(
                late, peaks, set(risky), is_clamped, require_finite, guard, plan.phase
            ).bound
        elif require_finite:
            require_finite(self.updater.non_finite(assignments, clips))
        was_made, spike = self.updater.step(
            steps, update.weight, assignments, rows, clips, bound, checks_overflow=not late
        )
        spike = None if spike is OVERFLOW else spike
        if was_made:
            self.updater.thaws.note(plan.lasting)
            update.commit()
            torch.clear_autocast_cache()  # The user's own autocast block may span updates.
            self.strategy.sync_buffers(messages, steps)
            self.executor.forget(assignments)
            self.integrity.count_update(update.phases, skipped)
            self.begin_update()
            self.clock.step()
            self.follow_plan(sure=False)
        else:
            self.abandon()
            if spike is None:
                self.updater.scale.back_off(steps)
        self.strategy.end_step()
        if was_made:
            self.executor.unused.count(plan, update.expected, assignments, bool(skipped))
        return StepResult(was_made, rate, skipped, all_notes, spike)

    def abandon(self) -> None:
        """Undo all since the last update: gradients, and statistics that moved."""
        self.update.undo()
        self.updater.forget_gradients()
        self.begin_update()
        self.clock.state.set_steps(self.clock.steps)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.executor.release()
            self.strategy.close()

    @property
    def _may_have_written(self) -> bool:
        """Return False only on an accelerator, after a pass whose code cannot write to anything
        frozen. A write around such a pass is the user's, and is followed before the step."""
        return self.executor.was_watched or not self._is_on_accelerator

    def _has_new_flags(self) -> bool:
        return bool(self.executor.modes.changed_flags())

    def _require_open(self) -> None:
        if self.is_closed:
            raise TrainingError("This Engine is closed. Make a new one.")

    def _require_finite(self, non_finite: list[str], samples: str) -> None:
        if non_finite:
            self.abandon()
            text = (
                f"In update {self.clock.steps + 1} the gradient of {some(non_finite)} is not "
                "finite, though the loss is. That update was not made. Look for a root or "
                f"logarithm of 0, or at the data: {samples}."
            )
            raise raised_on_all_ranks(TrainingError(text))
