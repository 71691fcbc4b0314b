"""What a run notes for its report: its layers, how far they move, and where the time goes.

Nothing here reaches the training or the proof, so it may be rationed by the clock. A span ends at
every checkpoint, and so a resumed run goes on from the end of one.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from frostline.engine.engine import Engine
from frostline.run.folder import RunFolder, as_line
from frostline.run.history import read_lines
from frostline.run.movement import Movement, is_origin

DIARY, FORMAT = "diary.jsonl", 1
_SPANS = 100
_SHARE_OF_TIME = 0.003
_SECONDS_FREE = 0.04  # Of a whole run, so that one of a few seconds still has spans to show.


class Stopwatch:
    def __init__(self) -> None:
        self.started = self._last = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)

    def lap(self, task: str) -> float:
        """Put all the time since the last lap down to this task."""
        before, self._last = self._last, time.perf_counter()
        self._seconds[task] += self._last - before
        return self._last - before

    def take(self) -> dict[str, float]:
        taken, self._seconds = self._seconds, defaultdict(float)
        return {task: round(seconds, 5) for task, seconds in taken.items()}


class Diary:
    """On rank 0, once the engine has been restored."""

    def __init__(
        self, folder: RunFolder, engine: Engine, watch: Stopwatch, first: int, last: int | None
    ) -> None:
        """`first` and `last` are the steps at which the whole run starts and should end."""
        self._folder, self._engine, self._watch = folder, engine, watch
        self._first, self._last, self._since = first, last or first, engine.steps
        self._began, self._costs = time.perf_counter(), deque[float](maxlen=3)
        """When this span did, and the seconds that measuring the last few took."""
        kept = list(_until(folder.path / DIARY, engine.steps)) if engine.steps > first else []
        origins = {name: o for line in kept for name, o in line.get("origins", {}).items()}
        self._movement = Movement(engine._inventory, origins)
        opening = {"format": FORMAT, "step": engine.steps, **self._movement.network()}
        folder.write(DIARY, b"".join(map(as_line, kept or [opening])))

    def before_update(self) -> None:
        if origins := self._movement.meet(self._engine._executor.plan):
            self._note(origins=origins)
            dearer = min(self._costs, default=0) + self._watch.lap("records")
            self._costs.clear()
            self._costs.extend([dearer] if dearer > _SECONDS_FREE else [])
        self._watch.lap("records")

    def after_update(self) -> None:
        step = self._engine.steps
        share = (step - self._since) / (max(self._last, step) - self._first)
        allowed = share * _SECONDS_FREE + _SHARE_OF_TIME * (time.perf_counter() - self._began)
        is_due = share * _SPANS >= 1 and min(self._costs, default=0) <= allowed
        if is_due or step in self._engine._planner.edges:
            self.end_span()

    def end_span(self) -> None:
        """Without updates since the last, only the time is noted."""
        self._watch.lap("records")
        since, self._since = self._since, self._engine.steps
        span = {"since": since, "moved": self._movement.measure()} if since < self._since else {}
        self._note(**span, seconds=self._watch.take())
        if span:
            self._costs.append(self._watch.lap("records"))
            self._began = time.perf_counter()

    def _note(self, **facts: Any) -> None:
        self._folder.append(DIARY, as_line({"step": self._engine.steps, **facts}), sync=False)


def _until(path: Path, step: int) -> Iterator[dict[str, Any]]:
    """The lines up to a checkpoint. Nothing, if they cannot be built on."""
    lines = read_lines(path)
    if (opening := next(lines, {})).get("format") == FORMAT and opening["step"] < step:
        yield opening
        yield from (line for line in lines if line["step"] <= step and _is_whole(line))


def _is_whole(line: dict[str, Any]) -> bool:
    origins = line.get("origins", {})
    return isinstance(origins, dict) and all(map(is_origin, origins.values()))
