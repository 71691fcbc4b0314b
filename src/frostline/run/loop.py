"""The one training loop."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from frostline.engine.engine import Engine
from frostline.errors import TrainingError
from frostline.plan.seeding import seeded
from frostline.run.folder import RunFolder
from frostline.run.job import Batch, Job, Loss, Result
from frostline.run.progress import Reporter


def run(
    job: Job, *, out: Path | None, seed: int, device: torch.device, fast: bool, progress: bool
) -> Result:
    """Ctrl-C finishes the update and saves, then raises; a second one stops at once."""
    started = time.perf_counter()
    with closing(job.batches), seeded(seed, [device]):
        first = next(job.batches)
        engine = Engine(
            job.model,
            job.rules,
            seed=seed,
            fast=fast,
            device=device,
            probe=first.inputs if job.probe is None else job.probe,
            steps=job.first_step,
        )
        with closing(engine):
            engine._witness.allows_rewrites = False
            folder = None if out is None else RunFolder(out, job, engine)
            reporter = Reporter(job.first_step, job.last_step, progress)
            loop = _Loop(job, chain([first], job.batches), engine, device, folder, reporter)
            with _interruption() as interrupted:
                with reporter:
                    while not interrupted.is_set() and loop.update():
                        pass
                final = folder.finish() if folder else None
            if interrupted.is_set():
                raise KeyboardInterrupt(f"Stopped after update {engine.steps}.")
            loop.validate()
            engine.check()
    frozen, seconds = engine._witness.count, time.perf_counter() - started
    return Result(engine.steps, loop.loss, loop.scores, frozen, seconds, final)


class _Loop:
    def __init__(
        self,
        job: Job,
        batches: Iterator[Batch],
        engine: Engine,
        device: torch.device,
        folder: RunFolder | None,
        reporter: Reporter,
    ) -> None:
        self._job, self._batches, self._engine, self._device = job, batches, engine, device
        self._folder, self._reporter = folder, reporter
        self._validated_at: int | None = None
        self.loss = math.nan
        self.scores: dict[str, float] = {}

    def update(self) -> bool:
        """Make one update, if there are batches left."""
        job, engine = self._job, self._engine
        started = time.perf_counter()
        first = None if engine.steps == job.last_step else next(self._batches, None)
        if first is None:
            return False
        waiting = time.perf_counter() - started
        phase = job.phases[engine.steps % len(job.phases)] if job.phases else None
        loss = job.loss if callable(job.loss) else job.loss[str(phase)]
        with engine.phase(phase) if phase else nullcontext():
            images, later = self._gather(first, loss)
            rate, skipped = engine._main_rate(), engine._clock._skipped
            if not engine.step():
                return True
        step, seconds = engine.steps, time.perf_counter() - started
        self._reporter.update(step, self.loss, rate, images, seconds)
        if self._folder:
            line = {"step": step, "loss": self.loss, "rate": rate, "images": images}
            times = {"seconds": round(seconds, 4), "waiting": round(waiting + later, 4)}
            line |= {"loss_scale": engine.loss_scale} if engine._planner.loss_scale else {}
            plan = {key: value for key, value in (("phase", phase), ("skipped", skipped)) if value}
            self._folder.log(line | times | plan)
            if step % job.checkpoint_every == 0:
                self._folder.checkpoint()
        if job.validate_every and step % job.validate_every == 0:
            self.validate()
        return True

    def _gather(self, first: Batch, loss_of: Loss) -> tuple[int, float]:
        """One update's gradients. Returns its count of samples, and the seconds spent waiting."""
        engine, total, images, waiting = self._engine, 0.0, 0, 0.0
        asked = time.perf_counter()
        for batch in chain([first], self._batches):
            waiting += time.perf_counter() - asked
            targets = tree_map_only(Tensor, lambda t: t.to(self._device), batch.targets)
            loss = loss_of(engine(*batch.inputs.args, **batch.inputs.kwargs), targets)
            engine.backward(loss, weight=batch.size / first.size)
            total, images = total + float(loss.detach()) * batch.size, images + batch.size
            if not math.isfinite(total):
                engine._abandon_update()
                raise TrainingError(
                    f"The loss is {total} in update {engine.steps + 1}, so the run stops before "
                    "it reaches the weights. Lower the learning rate, or check the data."
                )
            if batch.ends_update:
                break
            asked = time.perf_counter()
        self.loss = total / images
        return images, waiting

    def validate(self) -> None:
        engine = self._engine
        if self._job.validate is None or self._validated_at == engine.steps:
            return
        # With generators of its own, so that how often we validate cannot change the training.
        with torch.no_grad(), seeded(engine._clock.seed, [self._device]):
            scores = self._job.validate(engine.eval())
        engine.train()
        if not hasattr(scores, "items"):
            raise TrainingError(
                f'validate must return a dict such as {{"top1": 0.9}}, not {scores!r}.'
            )
        self.scores = {name: float(value) for name, value in scores.items()}
        self._validated_at = engine.steps
        self._reporter.scores(engine.steps, self.scores)
        if self._folder:
            self._folder.log({"step": engine.steps, "scores": self.scores})


@contextmanager
def _interruption() -> Iterator[threading.Event]:
    asked = threading.Event()
    usual = signal.default_int_handler
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not usual:
        yield asked
        return

    def note(*_: object) -> None:
        asked.set()
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, note)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, usual)
