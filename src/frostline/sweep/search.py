"""Carry out a sweep: time every plan, give each a short run, and the contenders a full one."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from frostline.codecs.columns import printable, short_bytes, short_count, short_duration
from frostline.codecs.toml import dotted_items
from frostline.errors import (
    FormatError,
    FrozenChangedError,
    PlanError,
    TrainingError,
    is_out_of_memory,
)
from frostline.recipes.defaults import CHOICES_HEADING
from frostline.recipes.recipe import Recipe
from frostline.sweep.plans import EVERYTHING, HEAD, SweepPlan, plans_for
from frostline.sweep.record import PlanResult, SweepRecord, read_record
from frostline.sweep.selection import Choice, Standings
from frostline.sweep.trials import OutOfTimeError, Trials

_SHORT_SHARE, _FEWEST_UPDATES = 1 / 8, 20
_SHARE_OF_ALL, _LEAST_SECONDS = 0.45, 60
"""Without a budget, a sweep may take this share of the time of all full runs, or a minute."""
_SHARE_FOR_HEAD, _SHARE_FOR_SHORT_RUNS = 0.25, 0.5


class Sweep:
    """Goes on from the record in its folder, if there is one."""

    def __init__(
        self, recipe: Recipe, trials: Trials, folder: Path, note: Callable[[str], None]
    ) -> None:
        self._since = time.monotonic()
        self._trials, self._folder, self._note = trials, folder, note
        job = trials.job(EVERYTHING)
        self.plans = {plan.name: plan for plan in plans_for(recipe, job.model)}
        settings = dict(dotted_items(recipe.document.data)) | {"device": trials.device.type}
        settings |= dict(dotted_items({change.key: change.value for change in recipe.pending}))
        self.record = SweepRecord(
            settings=settings | {"data.fingerprint": trials.fingerprint},
            updates=job.last_step or 0,
            plans=[PlanResult(name=name) for name in self.plans],
        )
        self.notes = list(takewhile(lambda line: line != CHOICES_HEADING, job.notes))
        """These say what was understood of the data and the model."""
        self._budget: float | None = None
        if kept := read_record(folder):
            kept.require_same(self.record, folder)
            self.record = kept

    def run(self, seconds: float | None, memory: float) -> Choice:
        """`seconds` is the budget for all starts of the sweep together."""
        self._budget = seconds
        if self.record.seconds:
            self._note(f"Going on with the sweep, after {short_duration(self.record.seconds)}.")
        try:
            with suppress(OutOfTimeError):
                self._measure(memory)
                self._run_head()
                self._run_briefly()
                self._run_in_full()
        finally:
            self._save()
        if not (standings := Standings(self.record)).plans:
            problems = [f"\n  {p.name}: {p.problem}" for p in self.record.plans if p.problem]
            if len(problems) == len(self.plans):
                raise FormatError(f"No plan can be trained:{''.join(problems)}")
            raise TrainingError("The time ran out before any plan had a score. Raise --minutes.")
        return standings.choice()

    def seconds_of_all(self) -> float:
        """Estimate how long full runs of all plans would take."""
        return sum(self._seconds_of(result) for result in self._usable())

    def _measure(self, memory: float) -> None:
        """Each start may have another amount of memory, so it tries again what was not timed."""
        for result in self.record.plans:
            if (result.memory or 0) > memory:
                _refuse(result, memory)
        for result in self.record.plans:
            if result.cold_seconds is not None or (result.memory or 0) > memory:
                continue
            self._require_time()
            result.problem = None
            with self._trying(result, TrainingError, FormatError, PlanError) as plan:
                self._trials.measure(plan, result, memory)
                if (result.memory or 0) > memory:
                    _refuse(result, memory)
                    continue
                self._note(
                    f"{plan.name}: {short_count(result.trainable_parameters)} parameters train, "
                    f"and an update takes {short_duration(result.seconds_per_update or 0)}."
                )

    def _run_head(self) -> None:
        """The other plans start their short runs from this head, so it gets a full one."""
        for result in (one for one in self._usable() if one.name == HEAD.name and not one.longest):
            is_quick = self._seconds_of(result) <= _SHARE_FOR_HEAD * self._seconds_left()
            self._train(result, None if is_quick or not self._budget else self._short_length())

    def _run_briefly(self) -> None:
        if self.record.short_updates is None:
            self.record.short_updates = self._short_length()
        for result in (one for one in self._usable() if not one.longest):
            self._train(result, self.record.short_updates)

    def _short_length(self) -> int:
        updates = self.record.updates
        length = min(updates, max(_FEWEST_UPDATES, round(_SHORT_SHARE * updates)))
        each = sum(result.cold_seconds or 0 for result in self._usable())
        if self._budget is None or not each:
            return length
        return max(1, min(length, int(_SHARE_FOR_SHORT_RUNS * self._seconds_left() / each)))

    def _run_in_full(self) -> None:
        while result := self._next_contender():
            self._train(result, None)
        self._trials.remove_runs()

    def _next_contender(self) -> PlanResult | None:
        """A run that has begun is finished first, though all of it would no longer fit."""
        contenders = Standings(self.record).contenders()
        begun = (one for one in contenders if self._trials.folder_of(one.name).is_dir())
        fitting = (one for one in contenders[:1] if self._seconds_of(one) <= self._seconds_left())
        return next(begun, None) or next(fitting, None)

    def _train(self, result: PlanResult, updates: int | None) -> None:
        self._require_time()
        full, name = self.record.updates, result.name
        updates = None if updates == full else updates
        kind = f"a short run of {updates:,}" if updates else f"a full run of {full:,}"
        self._note(f"{name}: {kind} updates. {self._progress()}")
        with self._trying(result, TrainingError) as plan:
            trial = self._trials.train(plan, result, updates, self._require_time)
            if not math.isfinite(trial.score):
                raise TrainingError("Its score is not a number")
            result.short, result.full = (trial, None) if updates else (result.short, trial)
            self.record.metric = metric = self._trials.metric
            self._note(f"{name}: {metric.removeprefix('-')} {trial}")
        if not updates:  # Until its score was saved, a kill would have lost the run.
            self._trials.remove_runs()

    @contextmanager
    def _trying(self, result: PlanResult, *faults: type[Exception]) -> Iterator[SweepPlan]:
        """A plan that has such a fault, or runs out of memory, is set aside."""
        try:
            yield self.plans[result.name]
        except FrozenChangedError:
            raise
        except faults as cause:
            result.problem = printable(str(cause).partition(". ")[0].removesuffix("."))
        except (MemoryError, RuntimeError) as cause:
            if not is_out_of_memory(cause):
                raise
            result.problem = "it ran out of memory"
        if result.problem:
            self._note(f"{result.name} is skipped: {result.problem}.")
        self._save()

    def _usable(self) -> list[PlanResult]:
        return [result for result in self.record.plans if not result.problem]

    def _seconds_of(self, result: PlanResult) -> float:
        overhead = result.longest.overhead if result.longest else 0
        return self.record.updates * (result.seconds_per_update or 0) + overhead

    def _seconds_spent(self) -> float:
        return self.record.seconds + time.monotonic() - self._since

    def _seconds_left(self) -> float:
        allowed = self._budget or max(_LEAST_SECONDS, _SHARE_OF_ALL * self.seconds_of_all())
        return allowed - self._seconds_spent()

    def _require_time(self) -> None:
        """Only a budget that the user gave cuts a run short."""
        if self._budget and self._seconds_left() <= 0:
            raise OutOfTimeError

    def _progress(self) -> str:
        spent, left = self._seconds_spent(), max(0, self._seconds_left())
        return (
            f"The sweep has taken {short_duration(spent)}, of about {short_duration(spent + left)}."
        )

    def _save(self) -> None:
        self.record.seconds, self._since = self._seconds_spent(), time.monotonic()
        self.record.write(self._folder)


def _refuse(result: PlanResult, memory: float) -> None:
    needed, allowed = short_bytes(result.memory or 0), short_bytes(memory)
    result.problem = f"it needs {needed} of memory, and may have {allowed}"
    result.cold_seconds = None
