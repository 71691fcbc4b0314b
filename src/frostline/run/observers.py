"""Tell observers what a run does. They get copies of plain data, and never the model.

Each call has random generators of its own, and an observer that fails costs only its own records.
So a run ends with the same bytes with and without them.
"""

import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch

from frostline.engine.managed import ManagedEngine
from frostline.engine.watch import TensorWatch
from frostline.errors import TrainingError, some, warn
from frostline.plan.rng import seeded

if TYPE_CHECKING:
    from frostline.run.job import Result

_MOST_FAILURES_IN_A_ROW = 3
_TAGS = {
    "loss": "train/loss",
    "rate": "train/rate",
    "dropblock": "train/dropblock",
    "loss_scale": "train/loss_scale",
    "seconds": "time/update",
    "waiting": "time/waiting",
}


class Observer:
    """Is told what a run does, on rank 0. Override the methods that you need."""

    def on_start(self, settings: Mapping[str, Any]) -> None:
        """Take the run's settings. `settings["step"]` updates were made before this start."""

    def on_update(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Take an update's line of `metrics.jsonl`, with its `loss`, `rate` and `seconds`."""

    def on_validation(self, step: int, scores: Mapping[str, float]) -> None:
        """Take the scores of the model after `step` updates."""

    def on_end(self, result: "Result") -> None:
        """Take the result of a run that has finished, and is saved."""

    def on_failure(self, error: BaseException) -> None:
        """Take the error or the interrupt that has stopped the run, in place of `on_end`."""


class CurveObserver(Observer):
    """Gives a run's curves the same names in every tracker. A subclass writes them."""

    def on_update(self, step: int, metrics: Mapping[str, Any]) -> None:
        phase = f"/{metrics['phase']}" if "phase" in metrics else ""
        self._write(step, {tag + phase: metrics[k] for k, tag in _TAGS.items() if k in metrics})

    def on_validation(self, step: int, scores: Mapping[str, float]) -> None:
        self._write(step, {f"validation/{name}": score for name, score in scores.items()})

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        raise NotImplementedError


class Observers:
    """Calls the observers of one run."""

    def __init__(self, observers: Sequence[Observer], engine: ManagedEngine) -> None:
        self._engine = engine
        self._observers = list(observers) if engine.communicator.is_main else []
        self._started: list[Observer] = []
        self._failures = Counter[int]()  # These are the failures in a row, by the observer's id.
        self._warned_of: set[int] = set()
        self._watch: TensorWatch | None = None

    @contextmanager
    def observing(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Surround the run, and call `end` last. One that cannot start is told nothing more."""
        try:
            for observer in self._observers:
                with self._only_reading(observer):
                    if self._call(observer, "on_start", deepcopy(settings)):
                        self._started.append(observer)
            yield
        except BaseException as error:
            for observer in self._started:
                self._call(observer, "on_failure", error)
            raise

    def log(self, line: Mapping[str, Any]) -> None:
        """Pass on a line of `metrics.jsonl`, unless it is that of an update that was skipped."""
        for observer in self._started:
            if self._failures[id(observer)] < _MOST_FAILURES_IN_A_ROW:
                with self._only_reading(observer):
                    if "scores" in line:
                        self._call(observer, "on_validation", line["step"], dict(line["scores"]))
                    elif "loss" in line:
                        self._call(observer, "on_update", line["step"], deepcopy(line))

    def end(self, result: "Result") -> None:
        started, self._started = self._started, []
        for observer in started:
            with self._only_reading(observer):
                self._call(observer, "on_end", deepcopy(result))

    def _call(self, observer: Observer, method: str, *arguments: Any) -> bool:
        """Return whether the call went well."""
        key = id(observer)
        try:
            # With the run's own seed, a tracker would draw the same name for every run.
            with torch.no_grad(), seeded(secrets.randbits(32), self._engine.model_index.devices()):
                getattr(observer, method)(*arguments)
        except Exception as cause:
            self._failures[key] += 1
            is_dropped = method == "on_start" or self._failures[key] == _MOST_FAILURES_IN_A_ROW
            if is_dropped or key not in self._warned_of:
                self._warned_of.add(key)
                effect = (
                    "It is told of no more updates" if is_dropped else "The run is not affected"
                )
                warn(f"{type(observer).__name__}.{method} failed: {cause!r}. {effect}.")
            return False
        del self._failures[key]
        return True

    @contextmanager
    def _only_reading(self, observer: Observer) -> Iterator[None]:
        """An observer may hold the model by itself. Undo its `eval()`, and stop at a write."""
        index = self._engine.model_index
        self._watch = watch = self._watch or TensorWatch(index.refs)
        watch.record()
        modes = [module.training for module in index.modules.values()]
        yield
        if modes != [module.training for module in index.modules.values()]:
            self._engine.train(modes[0])
            for module, mode in zip(index.modules.values(), modes, strict=True):
                module.training = mode
        if written := watch.changed():
            raise TrainingError(
                f"{type(observer).__name__} wrote to {some(written)}, but an observer may only "
                "read. If it calls the model, call model.eval() first, or do that in validate."
            )
