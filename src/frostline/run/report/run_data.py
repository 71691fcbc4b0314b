"""Read all that can be read from a run's folder, for the report. Judging it is left to `verify`."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from frostline.codecs.weight_folders import LEDGER, RECORD
from frostline.errors import FormatError
from frostline.plan.decisions import Decision, require_known_format
from frostline.proof import decisions, ledger
from frostline.run import samples
from frostline.run.saved_run import METRICS, read_lines
from frostline.run.stats import FORMAT, STATS

Line = dict[str, Any]
MOST_DECISIONS = 100


class PlanChange(NamedTuple):
    """Holds the names of the tensors that the plan thaws and freezes at one step."""

    step: int
    thawed: list[str]
    frozen: list[str]


@dataclass
class RunData:
    folder: Path

    @cached_property
    def record(self) -> Line:
        return self._object(RECORD) or {}

    @cached_property
    def entries(self) -> list[ledger.Entry]:
        """Return the ledger's entries, without those that a resume took back."""
        lines = read_lines(self.folder / LEDGER)
        keys = {"event", "frozen", "free", "link"}
        return [*ledger.attempts(line for line in lines if line.keys() >= keys)][-1]

    @cached_property
    def updates(self) -> list[Line]:
        return [line for line in self._metrics if "loss" in line]

    @cached_property
    def spikes(self) -> list[Line]:
        return [line for line in self._metrics if "spike" in line]

    @cached_property
    def scores(self) -> dict[str, dict[int, float]]:
        """Return the validation scores by name, and then by step."""
        found: dict[str, dict[int, float]] = {}
        for line in self._metrics:
            for name, score in line.get("scores", {}).items():
                found.setdefault(name, {})[line["step"]] = float(score)
        return found

    @cached_property
    def stats(self) -> list[Line]:
        lines = list(read_lines(self.folder / STATS))
        is_whole = lines and self._has_format(STATS, lines[0], FORMAT)
        return lines if is_whole else []

    @cached_property
    def samples(self) -> Line | None:
        found = self._object(samples.SAMPLES)
        return found if found and self._has_format(samples.SAMPLES, found, samples.FORMAT) else None

    @cached_property
    def step_range(self) -> tuple[int, int]:
        """Return the first and the last step on record."""
        steps = [line["step"] for line in (*self.entries, *self.stats[:1])]
        steps += [step for line in self.updates for step in (line["step"] - 1, line["step"])]
        return min(steps, default=0), max(steps, default=0)

    @cached_property
    def decisions(self) -> list[Decision]:
        """Return the decisions under which an update has been made."""
        made = decisions.decisions_in(self.entries)
        for decision in made:
            require_known_format(decision, LEDGER)
        return [decision for decision in made if decision["step"] < self.step_range[1]]

    @cached_property
    def plan(self) -> list[Line]:
        """Return what was frozen from which step: by the record's plan, and by the decisions unless
        they are too many to show."""
        planned: list[Line] = self.record.get("plan", [])
        if not 0 < len(self.decisions) <= MOST_DECISIONS:
            return planned
        plans = planned, decisions.decided_plan(self.record, self.decisions)

        def frozen(step: int) -> list[str]:
            latest = ([stage for stage in plan if stage["step"] <= step][-1] for plan in plans)
            return [name for stage in latest for name in stage["frozen"]]

        steps = sorted({stage["step"] for plan in plans for stage in plan})
        return [{"step": step, "frozen": frozen(step)} for step in steps]

    @cached_property
    def plan_changes(self) -> list[PlanChange]:
        """Return the changes of plan under which an update has been made."""
        found = []
        for before, after in pairwise(self.plan):
            old, new = (dict.fromkeys(stage["frozen"]) for stage in (before, after))
            if old != new and after["step"] < self.step_range[1]:
                thawed, frozen = [n for n in old if n not in new], [n for n in new if n not in old]
                found.append(PlanChange(after["step"], thawed, frozen))
        return found

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    @cached_property
    def _metrics(self) -> list[Line]:
        return list(read_lines(self.folder / METRICS))

    def _object(self, name: str) -> Line | None:
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            return None

    def _has_format(self, name: str, header: Line, known: int) -> bool:
        if isinstance(found := header.get("format"), int) and found > known:
            raise FormatError(
                f"{name} is in format {found}, which is newer than this frostline. Upgrade it."
            )
        return found == known
