"""All that a run's folder says of it, as far as that can be read. Judging it is for `verify`."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from frostline.codecs.weight_folders import LEDGER, RECORD
from frostline.errors import FormatError
from frostline.proof import ledger
from frostline.run import diary, samples
from frostline.run.history import METRICS, read_lines

Line = dict[str, Any]


class Turn(NamedTuple):
    """A change in the plan, by the names of tensors."""

    step: int
    thawed: list[str]
    frozen: list[str]


@dataclass
class Account:
    folder: Path

    @cached_property
    def record(self) -> Line:
        return self._object(RECORD) or {}

    @cached_property
    def course(self) -> list[ledger.Entry]:
        """The ledger's entries, without those that a resume took back."""
        lines = read_lines(self.folder / LEDGER)
        keys = {"event", "frozen", "free", "link"}
        return [*ledger.courses(line for line in lines if line.keys() >= keys)][-1]

    @cached_property
    def updates(self) -> list[Line]:
        return [line for line in self._metrics if "loss" in line]

    @cached_property
    def scores(self) -> dict[str, dict[int, float]]:
        """By name, and then by step."""
        found: dict[str, dict[int, float]] = {}
        for line in self._metrics:
            for name, score in line.get("scores", {}).items():
                found.setdefault(name, {})[line["step"]] = float(score)
        return found

    @cached_property
    def diary(self) -> list[Line]:
        lines = list(read_lines(self.folder / diary.DIARY))
        is_whole = lines and self._has_format(diary.DIARY, lines[0], diary.FORMAT)
        return lines if is_whole else []

    @cached_property
    def samples(self) -> Line | None:
        found = self._object(samples.SAMPLES)
        return found if found and self._has_format(samples.SAMPLES, found, samples.FORMAT) else None

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The first and the last step on record."""
        steps = [line["step"] for line in (*self.course, *self.diary[:1])]
        steps += [step for line in self.updates for step in (line["step"] - 1, line["step"])]
        return min(steps, default=0), max(steps, default=0)

    @cached_property
    def turns(self) -> list[Turn]:
        """Those that an update has been made under."""
        found = []
        for before, after in pairwise(self.record.get("plan", ())):
            old, new = (dict.fromkeys(stage["frozen"]) for stage in (before, after))
            turn = Turn(
                after["step"], [n for n in old if n not in new], [n for n in new if n not in old]
            )
            found += [turn] if old != new and turn.step < self.extent[1] else []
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

    def _has_format(self, name: str, opening: Line, known: int) -> bool:
        if isinstance(found := opening.get("format"), int) and found > known:
            raise FormatError(
                f"{name} is in format {found}, which is newer than this frostline. Upgrade it."
            )
        return found == known
