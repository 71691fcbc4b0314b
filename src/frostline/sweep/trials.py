"""Train and time a sweep's plans, one at a time, on the same data and with one cache."""

import gc
import re
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from frostline.codecs.memory import processes_here, release_freed_memory
from frostline.codecs.tensor_files import read_safetensors, write_safetensors
from frostline.data.prefetch import spare_cores
from frostline.engine.managed import ManagedEngine
from frostline.fast.cache.features import FeatureCache
from frostline.plan.model_index import ModelIndex
from frostline.plan.rng import seeded
from frostline.plan.selectors import last
from frostline.proof.names import usual_spelling
from frostline.recipes.datasets import Splits, open_splits
from frostline.recipes.job import job
from frostline.recipes.networks import self_trained
from frostline.recipes.recipe import Recipe
from frostline.run.auto_cache import AutoCache
from frostline.run.batches import IndexedBatches, Repeats
from frostline.run.best_score import ScoreSelector
from frostline.run.config import TrainConfig
from frostline.run.evaluation import Validation
from frostline.run.job import Job, RunOptions
from frostline.run.observers import Observer
from frostline.run.progress import ProgressReporter
from frostline.run.runner import first_step_to_resume, run
from frostline.sweep.memory import trained_parameters, training_memory
from frostline.sweep.plans import HEAD, SweepPlan
from frostline.sweep.record import PlanResult, Trial

_HEAD_FILE, _RUNS = "head.safetensors", "running"
_TIMED_BATCHES, _BYTES_WORTH_COLLECTING = 3, 20e6
_BATCHES_FOR_ERROR = 32  # A score's standard error is found from the spread among the batches.


class OutOfTimeError(Exception):
    """The sweep's time ran out in the middle of a run."""


class _Timer(Observer):
    """Shows a run's progress, and keeps the times of updates with and without a cache miss."""

    def __init__(self, reporter: ProgressReporter, features: FeatureCache | None) -> None:
        self._reporter, self._features = reporter, features
        self._misses = features.misses if features else 0
        self._first: float | None = None
        self.cold: list[float] = []
        self.warm: list[float] = []
        self.seconds = 0.0

    def on_update(self, step: int, metrics: Mapping[str, Any]) -> None:
        seconds, misses = metrics["seconds"], self._features.misses if self._features else 0
        if self._first is None:  # This update also packs weights and makes optimizer state.
            self._first = seconds
        else:
            (self.warm if self._features and misses == self._misses else self.cold).append(seconds)
        self._misses, self.seconds = misses, self.seconds + seconds
        self._reporter.update(step, metrics["loss"], metrics["rate"], metrics["images"], seconds)

    def write_to(self, result: PlanResult) -> None:
        if len(self.cold) >= (1 if result.cold_seconds is None else _TIMED_BATCHES):
            result.cold_seconds = median(self.cold)
        elif result.cold_seconds is None:  # After the first batch, the cache had all of the data.
            result.cold_seconds = self._first
        if len(self.warm) >= (1 if result.warm_seconds is None else _TIMED_BATCHES):
            result.warm_seconds = median(self.warm)


class Trials:
    def __init__(self, recipe: Recipe, config: TrainConfig) -> None:
        """The recipe has what all plans have in common."""
        self._folder = config.out
        self._recipe, self._options = recipe, config.run_options()
        workers = spare_cores(self._options.device, processes_here())
        self._config = replace(config, workers=workers, shard=False)
        self._splits = None if self_trained(recipe) else _shuffled(open_splits(recipe))
        cache = self._options.cache if self._options.fast else None
        self.features = FeatureCache(cache) if cache else None
        self.device = self._options.device
        self._model_bytes = 0
        self.metric = ""
        """This is the name of the last trial's score, after a `-` if lower is better."""

    @property
    def fingerprint(self) -> str | None:
        return self._splits and self._splits.fingerprint

    def folder_of(self, name: str) -> Path:
        """Return the folder of this plan's full run, which lasts only until that ends."""
        return self._folder / _RUNS / re.sub(r"\W+", "-", name).strip("-")

    def remove_runs(self) -> None:
        shutil.rmtree(self._folder / _RUNS, ignore_errors=True)

    def job(self, plan: SweepPlan, updates: int | None = None, folder: Path | None = None) -> Job:
        """Return the plan's job, with fresh weights. It may go on with the run in `folder`."""
        if self._model_bytes > _BYTES_WORTH_COLLECTING:
            gc.collect()  # An engine has cycles, and the last plan's model must go first.
            release_freed_memory()
        config = self._config
        if folder:
            config = replace(config, out=folder, first_step=first_step_to_resume(folder, True))
        valid = self._splits and self._splits.valid
        size = -(-len(valid) // _BATCHES_FOR_ERROR) if valid else None
        with seeded(self._options.seed):
            made = job(plan.recipe(self._recipe, updates), config, (), self._splits, size)
        self._model_bytes = sum(parameter.nbytes for parameter in made.model.parameters())
        if not isinstance(made.validate, Validation):
            raise self._recipe["data"].error(
                None,
                "a sweep compares scores on a validation set, and this has none that it can "
                "resample. Give --valid, or data of which a part can be held out.",
            )
        unused: dict[str, Any] = dict.fromkeys(
            ("validate_every", "patience", "samples", "before_training", "after_update")
        )
        return replace(made, **unused)

    def measure(self, plan: SweepPlan, result: PlanResult, memory: float) -> None:
        """Find the plan's size and, if it fits in this much memory, the time of an update."""
        made, options = self.job(plan), self._options
        first = made.batches.first()
        engine = ManagedEngine(
            made.model, made.rules, fast=options.fast, device=self.device, parallel=False
        )
        with closing(engine):
            result.trainable_parameters = sum(p.numel() for p in trained_parameters(engine))
            result.memory = training_memory(made, engine, first)
            if self.features and options.cache and options.if_it_pays:
                AutoCache(made, engine, options.cache, first).before_update()
            is_cached = self.features and (engine.executor.features or not options.if_it_pays)
        del engine
        if (
            is_cached
            and plan.frozen
            and isinstance(repeats := made.batches.repeats(first, 1), Repeats)
        ):
            result.hit_rate = repeats.share(made.last_step or 1, 1)
        if result.memory <= memory:
            self._run(_repeating(made, bool(result.hit_rate)), result, shows_progress=False)

    def train(
        self,
        plan: SweepPlan,
        result: PlanResult,
        updates: int | None,
        after_update: Callable[[], None],
    ) -> Trial:
        """Train the plan and score it. A run of fewer `updates` than a full one would mostly show
        how fast its head learns, so it starts from the head that was trained alone."""
        started, head = time.monotonic(), self._folder / _HEAD_FILE
        folder = None if updates else self.folder_of(plan.name)
        made = self.job(plan, updates, folder)
        if updates and plan is not HEAD and head.is_file():
            _load(made.model, read_safetensors(head)[0])
        validation = made.validate
        assert isinstance(validation, Validation)
        watched = replace(made, after_update=lambda *_: after_update())
        scores, seconds = self._run(watched, result, True, folder)
        if plan is HEAD and not result.longest:
            write_safetensors(head, _head_of(made.model))
        self.metric, score = ScoreSelector(made.best, made.losses, print).select(scores, False)
        return Trial(
            updates=made.last_step or 0,
            score=score,
            error=validation.standard_error(self.metric.removeprefix("-")),
            overhead=max(0, time.monotonic() - started - seconds),
        )

    def _run(
        self, made: Job, result: PlanResult, shows_progress: bool, folder: Path | None = None
    ) -> tuple[dict[str, float], float]:
        """Return the run's scores, and the seconds that its updates took."""
        if features := self.features if result.hit_rate else None:
            features.store.mark_all_idle()
        with ProgressReporter(0, made.last_step, shows_progress, "samples") as reporter:
            timer = _Timer(reporter, features)
            options: RunOptions = replace(
                self._options,
                out=folder,
                resume=folder is not None,
                keep=1,
                cache=None,
                features=features,
                observers=[timer],
                progress=False,
                tensorboard=False,
                shard=False,
            )
            scores = run(made, options).scores
        timer.write_to(result)
        return scores, timer.seconds


def _shuffled(splits: Splits) -> Splits:
    """Mix the validation set, since batches of one class would overstate a score's noise."""
    if splits.valid is None:
        return splits
    order = np.random.default_rng(0).permutation(len(splits.valid))
    return splits._replace(valid=splits.valid.subset(order))


def _head_of(model: nn.Module) -> dict[str, Tensor]:
    names = last(0).resolve(ModelIndex(model).name_index)
    return {name: tensor.detach() for name, tensor in model.named_parameters() if name in names}


@torch.no_grad()
def _load(model: nn.Module, head: Mapping[str, Tensor]) -> None:
    """An adapter may have renamed some of the head's layers. If it leaves them all frozen, as in a
    language model, the plan could not have had this head, and keeps its own."""
    own = {usual_spelling(name): tensor for name, tensor in model.named_parameters()}
    if any(own[name].requires_grad for name in own.keys() & head.keys()):
        for name in own.keys() & head.keys():
            own[name].copy_(head[name])


def _repeating(made: Job, twice: bool) -> Job:
    """Return a job of a few updates, whose batches may come a second time to hit the cache."""
    batches = made.batches
    assert isinstance(batches, IndexedBatches)
    steps = [0, *list(range(1, _TIMED_BATCHES + 1)) * (1 + twice)]

    def make(step: int, places: range) -> Any:
        return batches.make(steps[step % len(steps)], places)

    return replace(made, batches=replace(batches, make=make), last_step=len(steps), validate=None)
