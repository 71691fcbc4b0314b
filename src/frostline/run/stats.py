"""Record a run's layers, how far they move, and where the time goes, for its report.

Nothing here affects the training or the proof, so how often it is done may depend on the clock.
Movement is measured over spans of updates. A span ends at every checkpoint, so a resumed run goes
on from the end of one.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from frostline.engine.managed import ManagedEngine
from frostline.run.folder import RunFolder, as_line
from frostline.run.job import Job
from frostline.run.movement import LayerMovement, is_origin
from frostline.run.saved_run import read_lines

STATS, FORMAT = "diary.jsonl", 1
_SPANS = 100
_LEAST_SPAN_OFF_CPU = 100  # A measurement waits for the device once for each tensor.
_SHARE_OF_TIME = 0.003
_SECONDS_FREE = 0.04  # Every run may spend this, so that a short one has spans too.


class Stopwatch:
    def __init__(self) -> None:
        self.started = self._last = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)

    def lap(self, task: str) -> float:
        """Add the time since the last lap to this task, and return it."""
        before, self._last = self._last, time.perf_counter()
        self._seconds[task] += self._last - before
        return self._last - before

    def take(self) -> dict[str, float]:
        taken, self._seconds = self._seconds, defaultdict(float)
        return {task: round(seconds, 5) for task, seconds in taken.items()}


class RunStats:
    """Writes the statistics file. Only rank 0 has one, made after the engine is restored."""

    def __init__(
        self, folder: RunFolder, engine: ManagedEngine, watch: Stopwatch, job: Job
    ) -> None:
        first, last = job.first_step, job.expected_step
        self._folder, self._engine, self._watch = folder, engine, watch
        self._first, self._last, self._since = first, last or first, engine.steps
        self._span_began = time.perf_counter()
        self._least_span = 1 if engine.executor.device.type == "cpu" else _LEAST_SPAN_OFF_CPU
        self._costs = deque[float](maxlen=3)  # The last few measurements took this many seconds.
        kept = list(_lines_until(folder.path / STATS, engine.steps)) if engine.steps > first else []
        origins = {name: o for line in kept for name, o in line.get("origins", {}).items()}
        self._movement = LayerMovement(engine.model_index, origins)
        header = {"format": FORMAT, "step": engine.steps, **self._movement.describe_layers()}
        folder.write(STATS, b"".join(map(as_line, kept or [header])))

    def before_update(self) -> None:
        if origins := self._movement.before_update(self._engine.executor.plan):
            self._append(origins=origins)
            cost = min(self._costs, default=0) + self._watch.lap("records")
            self._costs.clear()
            self._costs.extend([cost] if cost > _SECONDS_FREE else [])
        self._watch.lap("records")

    def after_update(self) -> None:
        step = self._engine.steps
        share = (step - self._since) / (max(self._last, step) - self._first)
        allowed = share * _SECONDS_FREE + _SHARE_OF_TIME * (time.perf_counter() - self._span_began)
        is_due = share * _SPANS >= 1 and min(self._costs, default=0) <= allowed
        is_due = is_due and step - self._since >= self._least_span
        if is_due or step in self._engine.planner.edges:
            self.end_span()

    def end_span(self) -> None:
        """Record the times since the last span and, if there were updates, the movement."""
        self._watch.lap("records")
        since, self._since = self._since, self._engine.steps
        span = {"since": since, "moved": self._movement.measure()} if since < self._since else {}
        self._append(**span, seconds=self._watch.take())
        if span:
            self._costs.append(self._watch.lap("records"))
            self._span_began = time.perf_counter()

    def _append(self, **facts: Any) -> None:
        self._folder.append(STATS, as_line({"step": self._engine.steps, **facts}), sync=False)


def _lines_until(path: Path, step: int) -> Iterator[dict[str, Any]]:
    """Yield the lines up to a checkpoint, or none if the file cannot be continued."""
    lines = read_lines(path)
    if (header := next(lines, {})).get("format") == FORMAT and header["step"] < step:
        yield header
        yield from (line for line in lines if line["step"] <= step and _is_valid(line))


def _is_valid(line: dict[str, Any]) -> bool:
    origins = line.get("origins", {})
    return isinstance(origins, dict) and all(map(is_origin, origins.values()))
