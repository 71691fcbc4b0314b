"""The command `sweep`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from shlex import quote
from typing import Any

from frostline.cli.output import INTERRUPTED, Output, note
from frostline.codecs.columns import printable, short_bytes, short_count, short_duration, table
from frostline.codecs.files import replacing
from frostline.engine.distributed.communicator import launched_as
from frostline.errors import FormatError
from frostline.plan.rng import seeded
from frostline.recipes.recipe import Recipe, configured_recipe, with_run_options
from frostline.recipes.template import commented
from frostline.run.config import TrainConfig
from frostline.run.lock import lock_folder, require_usable
from frostline.run.signals import Terminated
from frostline.sources.registry import RUN_RECIPE
from frostline.sweep.memory import usable_memory
from frostline.sweep.page import page
from frostline.sweep.plans import require_no_plan
from frostline.sweep.record import RECORD, PlanResult, SweepRecord
from frostline.sweep.search import Sweep
from frostline.sweep.selection import Choice
from frostline.sweep.trials import Trials

_PAGE, _ABSENT = "sweep.html", "-"


def sweep(config: TrainConfig, minutes: float | None, gigabytes: float | None) -> Output:
    if launched_as()[1] > 1:
        raise FormatError("A sweep runs in one process. Start it without torchrun.")
    for flag, amount in (("--minutes", minutes), ("--memory-gb", gigabytes)):
        if amount is not None and not 0 < amount < float("inf"):
            raise FormatError(f"{flag} {amount:g}: give a number above 0, or leave this out.")
    recipe, out = configured_recipe(config), config.out
    require_no_plan(recipe)
    require_usable(out, True, RECORD)
    trials = Trials(recipe, with_run_options(config, recipe))
    search = Sweep(recipe, trials, out, note)
    for line in search.notes:
        note(line)
    with lock_folder(out, True, RECORD):
        memory = gigabytes * 1e9 if gigabytes else usable_memory(trials.device)
        try:
            choice = search.run(minutes and 60 * minutes, memory)
        except (KeyboardInterrupt, Terminated) as stop:
            note("Interrupted. The same command goes on with the sweep.")
            sys.exit(stop.code if isinstance(stop, Terminated) else INTERRUPTED)
        _write_recipe(search, recipe, choice, out)
        rows, notes = _rows(search.record, choice), list(_notes(search, choice))
        model = printable(recipe.model.source or config.net.name)
        _write(out / _PAGE, page(search.record, choice, rows, model=model, notes=notes))
    lines = [table(rows, "<>>>>><"), "", f"Chosen: {choice.plan.name}. {choice.reason}", *notes]
    paths = {"recipe": str(out / RUN_RECIPE), "page": str(out / _PAGE)}
    lines += [f"Page: {paths['page']}", f"Train it with: frostline train {quote(paths['recipe'])}"]
    return Output("\n".join(lines), _facts(search, choice) | paths)


def _write_recipe(search: Sweep, recipe: Recipe, choice: Choice, out: Path) -> None:
    """The user may have edited the recipe of an earlier start, so that one is never lost."""
    record, path = search.record, out / RUN_RECIPE
    if path.exists() and record.chosen == choice.plan.name:
        return
    with seeded(recipe.train.seed):
        text, _ = commented(search.plans[choice.plan.name].recipe(recipe), path, has_root=True)
    if path.exists():
        earlier = (out / f"earlier-{number}.toml" for number in range(1, sys.maxsize))
        kept = path.rename(next(other for other in earlier if not other.exists()))
        note(f"The choice has changed. The earlier recipe is now {kept}.")
    _write(path, f"# A sweep chose this plan: {choice.plan.name}.\n{text}")
    record.chosen = choice.plan.name
    record.write(out)


def _write(path: Path, text: str) -> None:
    with replacing(path) as unfinished:
        unfinished.write_text(text, "utf-8", errors="replace")


def _rows(record: SweepRecord, choice: Choice) -> list[list[str]]:
    def row(plan: PlanResult) -> list[str]:
        outcome, why = choice.outcomes[plan.name]
        return [
            plan.name,
            str(plan.full or _ABSENT),
            str(plan.short or _ABSENT),
            short_duration(plan.seconds_per_update) if plan.seconds_per_update else _ABSENT,
            short_bytes(plan.memory) if plan.memory else _ABSENT,
            short_count(plan.trainable_parameters) or _ABSENT,
            f"{outcome}: {why}" if why else outcome,
        ]

    metric = printable(record.metric.removeprefix("-"))
    headings = ["plan", metric, "short run", "update", "memory", "trainable", "outcome"]
    return [headings, *map(row, record.plans)]


def _notes(search: Sweep, choice: Choice) -> Iterator[str]:
    record = search.record
    late = [name for name, (outcome, _) in choice.outcomes.items() if outcome == "out of time"]
    if late := [choice.plan.name] * (choice.plan.full is None) + late:
        yield (
            f"There was no time for a full run of {', '.join(late)}. The same command with a "
            "larger --minutes goes on."
        )
    yield (
        f"The sweep took {short_duration(record.seconds)}. Full runs of all plans would take about "
        f"{short_duration(search.seconds_of_all())}."
    )


def _facts(search: Sweep, choice: Choice) -> dict[str, Any]:
    record = search.record

    def described(plan: PlanResult) -> dict[str, Any]:
        trial, (outcome, why) = plan.longest, choice.outcomes[plan.name]
        return {
            "name": plan.name,
            "score": trial and trial.score,
            "standard_error": trial and trial.error,
            "updates": trial.updates if trial else 0,
            "short_score": plan.short and plan.short.score,
            "trainable_parameters": plan.trainable_parameters,
            "seconds_per_update": plan.seconds_per_update,
            "memory_bytes": plan.memory,
            "outcome": outcome,
            "reason": why or None,
        }

    return {
        "chosen": choice.plan.name,
        "reason": choice.reason,
        "metric": record.metric.removeprefix("-"),
        "lower_is_better": record.sign < 0,
        "noise": choice.noise,
        "updates": record.updates,
        "seconds": round(record.seconds, 1),
        "plans": [described(plan) for plan in record.plans],
    }
