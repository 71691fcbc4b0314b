"""The one training loop."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from frostline.engine.checkpoint import Checkpoint
from frostline.engine.drops import Drops
from frostline.engine.engine import Engine
from frostline.errors import PlanError, TrainingError, nearest, some, warn
from frostline.plan.seeding import seeded
from frostline.run import samples
from frostline.run.caching import Advisor
from frostline.run.diary import Diary, Stopwatch
from frostline.run.feeds import Batch, Position, Turn
from frostline.run.folder import RunFolder
from frostline.run.job import Job, Loss
from frostline.run.patience import Patience
from frostline.run.progress import Reporter
from frostline.run.stopping import Asked

_LOWER_IS_BETTER = ("loss", "err", "perplexity", "ppl", "mse", "mae", "nll")


class Loop:
    def __init__(
        self,
        job: Job,
        engine: Engine,
        device: torch.device,
        folder: RunFolder | None,
        reporter: Reporter,
        facts: Mapping[str, Any],
        advisor: Advisor | None,
        watch: Stopwatch,
    ) -> None:
        """`facts` go into each checkpoint. Their `batch` is the size of the first."""
        self._job, self._engine, self._device = job, engine, device
        self._folder, self._reporter, self._facts = folder, reporter, facts
        self._advisor, self._watch = advisor, watch
        self._diary = folder and Diary(folder, engine, watch, job.first_step, job.expected_step)
        self._drops = Drops(engine._executor)
        self._origins: list[str] = []
        self._position: Position = {"draws": 0}
        self._validated_at: int | None = None
        self.patience = Patience(job, engine._planner.turning_points(job.first_step))
        self.loss = math.nan
        self.scores: dict[str, float] = {}

    def train(self, saved: Checkpoint | None, asked: Asked) -> int:
        """Until the end, or a signal to any rank, whose number is returned."""
        job, engine, replicas = self._job, self._engine, self._engine._replicas
        self.note_time("set-up")
        if saved:
            self._position = saved.run.get("position", {"draws": saved.steps - job.first_step})
            self.loss = saved.run.get("loss", math.nan)
            self.patience.standing = saved.run.get("standing")
            self._validate_if_due()
        with closing(job.feed.turns(self._position, replicas.rank, replicas.world)) as turns:
            while engine.steps < (job.last_step or math.inf) and not self.patience.is_over:
                if self._advisor and (decision := self._advisor.follow()):
                    self._reporter.note(decision)
                self._watch.lap("set-up" if self._advisor and decision else "records")
                started = time.perf_counter()
                if (first := next(turns, None)) is None:
                    break
                stop = self._update(chain([first], turns), started, asked)
                if stop := stop or (asked.number if replicas.world == 1 else 0):
                    return stop
        return 0

    def finish(self) -> None:
        if self._folder:
            self._checkpoint(self._folder)
            self._folder.finish()
            self.note_time("checkpoints")

    def note_time(self, task: str) -> None:
        """That since the last lap, which went on this task."""
        self._watch.lap(task)
        if self._diary:
            self._diary.end_span()

    def validate(self) -> None:
        engine, job = self._engine, self._job
        if job.validate is None or self._validated_at == engine.steps:
            return
        # With generators of its own, so that how often we validate cannot change the training.
        with torch.no_grad(), seeded(engine._clock.seed, [self._device]), self._validating():
            scores = job.validate(engine.eval())
        engine.train()
        self.scores = engine._replicas.led("validating", lambda: _as_numbers(scores))
        self._validated_at = engine.steps
        self._watch.lap("validation")
        self._reporter.scores(engine.steps, self.scores)
        criterion = self._criterion()
        score = self.scores[criterion.removeprefix("-")] if criterion else math.nan
        if job.patience and engine.steps % (job.validate_every or 1) == 0:
            self.patience.observe(engine.steps, criterion, score)
        if folder := self._folder:
            if folder.is_best(criterion, score):
                self._checkpoint(folder)
                folder.mark_best(criterion, score)
            folder.log({"step": engine.steps, "scores": self.scores})

    def keep_samples(self) -> None:
        """The weights are safe by now, and no picture is worth an error."""
        engine, job = self._engine, self._job
        if job.samples is None or self._folder is None:
            return
        try:
            with ExitStack() as stack, torch.no_grad(), self._uncached():
                stack.enter_context(seeded(engine._clock.seed, [self._device]))
                if engine._executor.compiler or engine._executor.is_compiled:
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                if found := job.samples(engine.eval()):
                    self._folder.write(samples.SAMPLES, samples.encode(found, engine.steps))
        except Exception as cause:
            warn(f"The run is saved, but its report will have no sample predictions: {cause!r}.")
        finally:
            engine.train()
            self._watch.lap("validation")

    def _update(self, turns: Iterator[Turn], started: float, asked: Asked) -> int:
        job, engine = self._job, self._engine
        phase = job.phases[engine.steps % len(job.phases)] if job.phases else None
        loss = job.loss if callable(job.loss) else job.loss[str(phase)]
        with engine.phase(phase) if phase else nullcontext():
            total, images, waiting = self._gather(turns, loss, started)
            dropped = max(self._drops.rates().values(), default=None)
            if self._diary:
                self._diary.before_update()
            outcome = engine._step(
                notes=[total, images, asked.number], samples=some(self._origins, 2)
            )
        self._watch.lap("update")
        totals, counts, signals = zip(*outcome.notes, strict=True)
        images = sum(counts)
        self.loss = sum(totals) / images
        if not outcome.was_made:
            return max(signals)
        step, seconds = engine.steps, time.perf_counter() - started
        self._reporter.update(step, self.loss, outcome.rate, images, seconds)
        if self._folder and self._diary:
            line = {"step": step, "loss": self.loss, "rate": outcome.rate, "images": images}
            line |= {"loss_scale": engine.loss_scale} if engine._planner.loss_scale else {}
            line |= {} if dropped is None else {"dropblock": dropped}
            line |= {"seconds": round(seconds, 4), "waiting": round(waiting, 4)}
            plan = {"phase": phase, "skipped": outcome.skipped}
            self._folder.log(line | {key: value for key, value in plan.items() if value})
            if step % job.checkpoint_every == 0:
                self._checkpoint(self._folder)
            else:
                self._diary.after_update()
        self._watch.lap("records")
        self._validate_if_due()
        if job.after_update and engine._replicas.leads:
            job.after_update(engine, self.scores if self._validated_at == step else {})
            self._watch.lap("checkpoints")
        return max(signals)

    def _gather(
        self, turns: Iterator[Turn], loss_of: Loss, asked: float
    ) -> tuple[float, int, float]:
        """This rank's gradients. Returns its sum of losses, its count of samples, and the seconds
        that it waited for them."""
        engine, total, images, waiting = self._engine, 0.0, 0, 0.0
        self._origins.clear()
        # Alone, an update of one batch has weight 1, and so the bytes of a plain loop.
        unit = self._facts["batch"] if engine._replicas.world > 1 else 0
        for batch, after in turns:
            waiting += time.perf_counter() - asked
            self._watch.lap("data")
            if batch is not None:
                unit = unit or batch.size
                self._origins.append(batch.origin)
                loss = self._loss(batch, loss_of)
                self._watch.lap("forward")
                engine.backward(loss, weight=batch.size / unit, last=after is not None)
                total, images = total + float(loss.detach()) * batch.size, images + batch.size
                self._watch.lap("backward")
            if after is not None:
                self._position = after
                break
            asked = time.perf_counter()
        return total, images, waiting

    def _loss(self, batch: Batch, loss_of: Loss) -> Tensor:
        engine = self._engine
        targets = tree_map_only(Tensor, lambda t: t.to(self._device), batch.targets)
        loss = loss_of(engine(*batch.inputs.args, **batch.inputs.kwargs), targets)
        if isinstance(loss, Tensor) and loss.numel() == 1 and not loss.isfinite():
            engine._abandon_update()
            raise TrainingError(
                f"The loss is {float(loss.detach())} in update {engine.steps + 1}"
                f"{', on ' * bool(batch.origin)}{batch.origin}. The run stops before it reaches "
                "the weights. Check those samples, or lower the learning rate."
            )
        return loss

    def _validating(self) -> AbstractContextManager[None]:
        """The advisor has judged the training data alone."""
        return self._uncached() if self._advisor else nullcontext()

    @contextmanager
    def _uncached(self) -> Iterator[None]:
        executor = self._engine._executor
        features, executor.features = executor.features, None
        try:
            yield
        finally:
            executor.features = features

    def _validate_if_due(self) -> None:
        if self._job.validate_every and self._engine.steps % self._job.validate_every == 0:
            self.validate()

    def _checkpoint(self, folder: RunFolder) -> None:
        standing = {"standing": self.patience.standing} if self.patience.standing else {}
        self.note_time("records")
        folder.checkpoint(**self._facts, **standing, position=self._position, loss=self.loss)
        self._watch.lap("checkpoints")

    def _criterion(self) -> str:
        if (best := self._job.best) is None:
            name = next(iter(self.scores), "")
            return "-" * any(word in name.lower() for word in _LOWER_IS_BETTER) + name
        if best.removeprefix("-") not in self.scores:
            raise PlanError(
                f"best={best!r} is not among the scores of validate. Nearest: "
                f"{nearest(best, self.scores)}."
            )
        return best


def _as_numbers(scores: Any) -> dict[str, float]:
    if not hasattr(scores, "items"):
        raise TrainingError(f'validate must return a dict such as {{"top1": 0.9}}, not {scores!r}.')
    return {str(name): float(value) for name, value in scores.items()}
