"""Run the one training loop, which updates, logs, validates and saves until the run ends."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch

from frostline.engine.checkpoint import Checkpoint
from frostline.engine.distributed.communicator import raised_on_all_ranks
from frostline.engine.dropblock_rates import DropBlockRates
from frostline.engine.late_checks import LateVeto
from frostline.engine.managed import ManagedEngine
from frostline.engine.precision_notes import suggestion
from frostline.engine.stepper import StepResult
from frostline.errors import TrainingError, warn
from frostline.optim.spikes import Spike
from frostline.plan.rng import seeded
from frostline.run import samples
from frostline.run.accumulation import Accumulated, Accumulator
from frostline.run.auto_cache import AutoCache
from frostline.run.batches import MicroBatch, Position
from frostline.run.best_score import EarlyStopping, ScoreSelector
from frostline.run.decision_notes import DecisionNotes
from frostline.run.divergence import DivergenceCheck
from frostline.run.folder import RunFolder
from frostline.run.job import Job, RunOptions
from frostline.run.observers import Observers
from frostline.run.progress import ProgressReporter
from frostline.run.signals import StopRequest
from frostline.run.stats import RunStats, Stopwatch

_MOST_SPIKE_WARNINGS = 3


class Loop:
    def __init__(
        self,
        job: Job,
        options: RunOptions,
        engine: ManagedEngine,
        folder: RunFolder | None,
        reporter: ProgressReporter,
        run_info: Mapping[str, Any],
        auto_cache: AutoCache | None,
        watch: Stopwatch,
        observers: Observers,
    ) -> None:
        """`run_info` goes into each checkpoint. Its `batch` is the size of the first batch."""
        self._job, self._engine, self._device = job, engine, options.device
        self._folder, self._reporter, self._run_info = folder, reporter, run_info
        self._auto_cache, self._watch, self._observers = auto_cache, watch, observers
        self._stats = folder and RunStats(folder, engine, watch, job)
        self._dropblock = DropBlockRates(engine.executor)
        self._accumulator = Accumulator(job, engine, watch, run_info["batch"])
        self._divergence = DivergenceCheck(engine) if options.spike_guard else None
        self._selector = ScoreSelector(job.best, job.losses, reporter.note)
        decisions = engine.planner.decisions
        self._decisions = decisions and DecisionNotes(decisions, job, reporter.note)
        self._position: Position = {"draws": 0}
        self._validated_at: int | None = None
        self.early_stopping = EarlyStopping(job, engine.planner.turning_points(job.first_step))
        engine.executor.precision.note = reporter.note
        self.loss = math.nan
        self.scores: dict[str, float] = {}

    @property
    def spikes(self) -> int:
        return self._divergence.state.spikes if self._divergence else 0

    @property
    def is_at_end(self) -> bool:
        """Return whether the run has made all of its updates, or has stopped improving."""
        return self.early_stopping.should_stop or self._engine.steps == self._job.expected_step

    def train(self, saved: Checkpoint | None, request: StopRequest) -> int:
        """Train until the end or a stop signal to any rank. Return the signal's number, or 0."""
        job, engine, communicator = self._job, self._engine, self._engine.communicator
        self.record_time("set-up")
        if saved:
            self._position = saved.run.get("position", {"draws": saved.steps - job.first_step})
            self.loss = saved.run.get("loss", math.nan)
            self.early_stopping.best = saved.run.get("standing")
            self._accumulator.unit = saved.run.get("unit", self._accumulator.unit)
            if self._auto_cache:
                self._auto_cache.load_state_dict(saved.run.get("auto_cache", {}))
            if self._divergence:
                self._divergence.load_state_dict(saved.run.get("spike_guard"))
            if self._divergence and self._folder:
                self._folder.checkpoints.trouble_since = self._divergence.state.trouble_since
            self._validate_if_due()
        self._suggest_precision()
        if self._decisions:
            self._decisions.begin(engine.steps)
        last_step = job.last_step or math.inf
        source = job.batches.micro_batches(
            self._position, communicator.rank, communicator.world_size
        )
        with closing(source) as batches:
            while engine.steps < last_step and not self.early_stopping.should_stop:
                if self._auto_cache and (decision := self._auto_cache.before_update()):
                    self._reporter.note(decision)
                self._watch.lap("set-up" if self._auto_cache and decision else "records")
                started = time.perf_counter()
                if (first := next(batches, None)) is None:
                    break
                stop = self._update(chain([first], batches), started, request)
                if stop := stop or (request.signal if communicator.world_size == 1 else 0):
                    return stop
        return 0

    def finish(self, is_interrupted: bool) -> None:
        self._require_not_diverged()
        if self._folder:
            self._checkpoint(self._folder)
            self._folder.finish(is_interrupted)
            self.record_time("checkpoints")

    def record_time(self, task: str) -> None:
        """Record the time since the last lap as spent on this task."""
        self._watch.lap(task)
        if self._stats:
            self._stats.end_span()

    def validate(self) -> None:
        engine, job = self._engine, self._job
        if job.validate is None or self._validated_at == engine.steps:
            return
        engine.wait_for_ranks("validating")  # The user's function may have collectives of its own.
        # An automatic cache was chosen for the training data alone.
        with self._evaluating(use_cache=self._auto_cache is None):
            scores = job.validate(engine)
        self.scores = engine.communicator.run_on_main("validating", lambda: _as_numbers(scores))
        self._validated_at = engine.steps
        self._watch.lap("validation")
        self._reporter.scores(engine.steps, self.scores)
        is_compared = bool(job.validate_every and (self._folder or job.patience))
        score = self._selector.select(self.scores, is_compared)
        if job.patience and engine.steps % (job.validate_every or 1) == 0:
            self.early_stopping.observe(engine.steps, score)
        if (folder := self._folder) and folder.is_best(score):
            self._checkpoint(folder)
            folder.mark_best(score)
        self._log({"step": engine.steps, "scores": self.scores})

    def save_samples(self) -> None:
        """Save sample predictions for the report. The weights are safe, so a failure only warns."""
        engine, job = self._engine, self._job
        if job.samples is None or self._folder is None:
            return
        try:
            is_compiled = engine.executor.compiler or engine.executor.is_compiled
            with (
                self._evaluating(use_cache=False),
                torch.compiler.set_stance("force_eager") if is_compiled else nullcontext(),
            ):
                if found := job.samples(engine):
                    content = samples.encode(found, engine.steps, job.confusion())
                    self._folder.write(samples.SAMPLES, content)
        except Exception as cause:
            warn(f"The run is saved, but its report will have no sample predictions: {cause!r}.")
        self._watch.lap("validation")

    def _update(self, batches: Iterator[MicroBatch], started: float, request: StopRequest) -> int:
        job, engine, divergence = self._job, self._engine, self._divergence
        phase = job.phases[engine.steps % len(job.phases)] if job.phases else None
        loss = job.loss if job.loss is None or callable(job.loss) else job.loss[str(phase)]
        with engine.phase(phase) if phase else nullcontext():
            may_skip = divergence is not None and divergence.has_begun
            local = self._accumulator.accumulate(batches, loss, started, may_skip)
            statistics = divergence.check_statistics(local.reads) if divergence else lambda: None
            self._position = local.position or self._position
            dropped = max(self._dropblock.rates().values(), default=None)
            if self._stats:
                self._stats.before_update()
            is_in_vain = self._auto_cache is not None and self._auto_cache.count_update()
            settle = partial(self._accumulator.settle, local, loss, may_skip)
            result = self._step(local, settle, statistics, [request.signal, is_in_vain])
        self._watch.lap("update")
        totals, weights, counts, signals, in_vain = zip(*result.notes, strict=True)
        if self._auto_cache and any(in_vain):
            self._reporter.note(self._auto_cache.give_up())
        if result.was_made:
            self.loss = sum(totals) / sum(weights)
        self._accumulator.count_empty(is_empty=not any(weights) and not result.spike)
        step, seconds, images = engine.steps, time.perf_counter() - started, sum(counts)
        line: dict[str, Any] = {"step": step}
        if result.was_made:
            self._reporter.update(step, self.loss, result.rate, images, seconds)
            line |= {"loss": self.loss, "rate": result.rate, "images": images}
            line |= {"loss_scale": engine.loss_scale} if engine.planner.loss_scale else {}
            line |= {} if dropped is None else {"dropblock": dropped}
            line |= {"seconds": round(seconds, 4), "waiting": round(local.data_seconds, 4)}
            plan = {"phase": phase, "skipped": result.skipped}
            line |= {key: value for key, value in plan.items() if value}
        if spike := result.spike:
            line["spike"] = {"cause": spike.cause, "action": spike.action}
        if len(line) > 1:
            self._log(line)
        if divergence and (result.was_made or spike):
            self._check_spike(divergence, spike, phase, local.origin)
        if result.was_made:
            self._after_update()
        return max(signals)

    def _step(
        self,
        local: Accumulated,
        settle: Callable[[], None],
        statistics: Callable[[], str | None],
        more_notes: list[Any],
    ) -> StepResult:
        """Try the update. Losses on an accelerator are read with the gradients' norms, unless other
        ranks must hear of them before the gradients are summed."""
        engine, guard = self._engine, self._divergence.guard if self._divergence else None

        def settled_notes() -> list[Any]:
            settle()
            return [local.loss, local.weight, local.samples, *more_notes]

        def late_reason() -> str | None:
            return statistics() or (None if local.are_losses_finite() else "a loss was not finite")

        if engine.world_size > 1 or not local.unread:
            notes = settled_notes()
            return engine.try_step(notes, local.origin, guard, statistics() or local.skip_reason)
        result = engine.try_step(
            None, local.origin, guard, None, LateVeto(local.reads, late_reason)
        )
        were_finite = local.are_losses_finite()
        result = result._replace(notes=[settled_notes()])
        if were_finite:
            return result
        reason = statistics() or local.skip_reason
        return result._replace(spike=Spike(reason, "skipped") if reason else None)

    def _suggest_precision(self) -> None:
        executor = self._engine.executor
        spelling = 'add --frozen-precision int8, or the rule FrozenPrecision("int8")'
        plan = executor.lasting_plan(self._engine.steps)
        if executor.fast and (line := suggestion(executor.planner, plan, spelling)):
            self._reporter.note(line)

    def _log(self, line: Mapping[str, Any]) -> None:
        if self._folder:
            self._folder.log(line)
        self._observers.log(line)

    def _after_update(self) -> None:
        job, engine = self._job, self._engine
        has_decided = self._decisions and self._decisions.after_update(engine.steps)
        if self._folder and self._stats:
            if engine.steps % job.checkpoint_every == 0:
                self._checkpoint(self._folder)
            elif has_decided:
                self._stats.end_span()
            else:
                self._stats.after_update()
        self._watch.lap("records")
        self._validate_if_due()
        if job.after_update and engine.communicator.is_main:
            job.after_update(engine, self.scores if self._validated_at == engine.steps else {})
            self._watch.lap("checkpoints")

    def _check_spike(
        self, divergence: DivergenceCheck, spike: Spike | None, phase: str | None, origin: str
    ) -> None:
        cause = divergence.observe(spike, self.loss, phase)
        if self._folder:
            self._folder.checkpoints.trouble_since = divergence.state.trouble_since
        if cause:
            raise raised_on_all_ranks(self._diverged(cause))
        if spike and divergence.state.spikes <= _MOST_SPIKE_WARNINGS:
            number = self._engine.steps + spike.is_skipped
            where = f" It was made of {origin}." if origin and not spike.restarts else ""
            is_last = divergence.state.spikes == _MOST_SPIKE_WARNINGS
            rest = " Later spikes are only counted and logged." if is_last else ""
            warn(f"In update {number} {spike.cause}, so it was {spike.action}.{where}{rest}")

    def _require_not_diverged(self) -> None:
        if self._divergence and (cause := self._divergence.scan()):
            raise self._diverged(cause)

    def _diverged(self, cause: str) -> TrainingError:
        last = ""
        if self._folder and (name := self._folder.checkpoints.last_healthy):
            last = f" The last sound checkpoint is {self._folder.path / name}."
        return TrainingError(
            f"The run has diverged, and stops after update {self._engine.steps}: {cause}. Lower "
            f"the learning rate, or look for wrong values in the data.{last}"
        )

    @contextmanager
    def _evaluating(self, use_cache: bool) -> Iterator[None]:
        """Evaluate with separate generators, so that evaluating cannot change the training. Frozen
        layers compute in their own precision, as they do in the model that the user keeps."""
        engine, features = self._engine, self._engine.executor.features
        engine.executor.features = features if use_cache else None
        try:
            exactly = engine.executor.precision.suspended()
            with torch.no_grad(), seeded(engine.clock.seed, [self._device]), exactly:
                engine.eval()
                yield
        finally:
            engine.executor.features = features
            engine.train()

    def _validate_if_due(self) -> None:
        if self._job.validate_every and self._engine.steps % self._job.validate_every == 0:
            self.validate()

    def _checkpoint(self, folder: RunFolder) -> None:
        self._require_not_diverged()
        state: dict[str, Any] = {
            "standing": self.early_stopping.best,
            "unit": self._accumulator.unit,
            "spike_guard": self._divergence and self._divergence.state_dict(),
            "auto_cache": self._auto_cache and self._auto_cache.state_dict(),
        }
        kept = {key: value for key, value in state.items() if value}
        self.record_time("records")
        folder.save_checkpoint(**self._run_info, **kept, position=self._position, loss=self.loss)
        self._watch.lap("checkpoints")


def _as_numbers(scores: Any) -> dict[str, float]:
    if not hasattr(scores, "items"):
        raise TrainingError(f'validate must return a dict such as {{"top1": 0.9}}, not {scores!r}.')
    return {str(name): float(value) for name, value in scores.items()}
