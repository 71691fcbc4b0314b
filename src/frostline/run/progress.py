"""Show progress on standard error, as a bar on a terminal or as plain lines in a log."""

import sys
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_SECONDS_BETWEEN_LINES = 10


class ProgressReporter:
    def __init__(self, first_step: int, last_step: int | None, enabled: bool, unit: str) -> None:
        self._unit = unit
        self._first, self._last, self._enabled = first_step, last_step, enabled
        self._recent: deque[tuple[float, int, float]] = deque(maxlen=20)
        self._printed_at = float("-inf")
        self._unprinted = ""
        self._bar: Progress | None = None
        if enabled and sys.stderr.isatty():
            columns = BarColumn(bar_width=None), TextColumn("{task.description}")
            self._bar = Progress(
                *columns,
                console=Console(stderr=True),
                expand=True,
                refresh_per_second=2,
                redirect_stdout=False,
            )
            total = None if last_step is None else last_step - first_step
            self._task = self._bar.add_task("starting", total=total)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *problem: object) -> None:
        if self._bar:
            self._bar.stop()
        self._flush()

    def update(self, step: int, loss: float, rate: float, images: int, seconds: float) -> None:
        """Show an update. Loss and speed are shown as means over the last few updates."""
        self._last = self._last and max(self._last, step)
        self._recent.append((loss, images, seconds))
        losses, count, spent = (sum(column) for column in zip(*self._recent, strict=True))
        spent, updates = max(spent, 1e-9), len(self._recent)
        text = f"{step}" if self._last is None else f"{step}/{self._last}"
        text += (
            f"  loss {losses / updates:.4g}  rate {rate:.3g}  {count / spent:.1f} {self._unit}/s"
        )
        if self._last is not None:
            text += f"  {timedelta(seconds=round((self._last - step) * spent / updates))} left"
        if self._bar:
            self._bar.update(self._task, completed=step - self._first, description=text)
        elif self._enabled:
            self._unprinted = f"step {text}"
            if time.monotonic() >= self._printed_at + _SECONDS_BETWEEN_LINES:
                self._flush()

    def note(self, text: str) -> None:
        if self._enabled:
            self._flush()
            print(text, file=sys.stderr, flush=True)

    def scores(self, step: int, scores: Mapping[str, float]) -> None:
        figures = "  ".join(f"{name} {value:.4g}" for name, value in scores.items())
        self.note(f"step {step}  {figures}")

    def _flush(self) -> None:
        if self._unprinted:
            print(self._unprinted, file=sys.stderr, flush=True)
            self._unprinted, self._printed_at = "", time.monotonic()
