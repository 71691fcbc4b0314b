"""Keep what a sweep has found in its folder, so that it can go on after a kill."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from frostline.codecs.files import replacing
from frostline.codecs.weight_folders import read_config
from frostline.errors import FormatError, some
from frostline.tasks.scores import shown

RECORD, FORMAT = "sweep.json", 1


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Describes one run of a plan, whose schedule was fitted to its number of updates."""

    updates: int
    score: float
    error: float
    """This is the score's standard error, from the size of the validation set."""
    overhead: float
    """This many seconds went into all but the updates: loading, checking and validating."""

    def __str__(self) -> str:
        return f"{shown(self.score)} ± {shown(self.error)}"


@dataclass(kw_only=True)
class PlanResult:
    """Holds all that is known of one plan so far."""

    name: str
    trainable_parameters: int | None = None
    memory: int | None = None
    """This is an estimate in bytes."""
    hit_rate: float = 0
    """In a full run, this share of the samples would find their frozen features in the cache."""
    cold_seconds: float | None = None
    """An update takes this long if it computes the frozen part."""
    warm_seconds: float | None = None
    """An update takes this long if the cache has all of its samples."""
    short: Trial | None = None
    full: Trial | None = None
    problem: str | None = None
    """This says why the plan cannot be trained, if so."""

    @property
    def seconds_per_update(self) -> float | None:
        """Return the mean over a full run that starts with an empty cache."""
        if self.cold_seconds is None or self.warm_seconds is None:
            return self.cold_seconds
        return self.hit_rate * self.warm_seconds + (1 - self.hit_rate) * self.cold_seconds

    @property
    def longest(self) -> Trial | None:
        return self.full or self.short


@dataclass(kw_only=True)
class SweepRecord:
    format: int = FORMAT
    settings: dict[str, Any]
    """These are the recipe's keys by their dotted names, and the data's fingerprint."""
    metric: str = ""
    """This is the score's name, after a `-` if lower is better."""
    updates: int
    """A full run has this many."""
    short_updates: int | None = None
    seconds: float = 0
    """The sweep has taken this long, in all of its starts."""
    plans: list[PlanResult] = field(default_factory=list)
    chosen: str | None = None
    """The recipe in the folder is this plan's."""

    @property
    def sign(self) -> int:
        """Return the factor that makes a higher score the better one."""
        return -1 if self.metric.startswith("-") else 1

    def write(self, folder: Path) -> None:
        with replacing(folder / RECORD) as unfinished:
            unfinished.write_text(json.dumps(asdict(self), indent=1))

    def require_same(self, other: "SweepRecord", folder: Path) -> None:
        """Data may have moved, if its fingerprint says that it is the same."""
        before, now = self.settings, other.settings
        moved = ("data.train", "data.valid") if now.get("data.fingerprint") else ()
        changes = [
            "the data has other samples"
            if key == "data.fingerprint"
            else f"{key} was {before.get(key, 'absent')} and is {now.get(key, 'absent')}"
            for key in before | now
            if before.get(key) != now.get(key) and key not in moved
        ]
        if not changes and [p.name for p in self.plans] != [p.name for p in other.plans]:
            changes = ["it has other plans"]
        if changes:
            raise FormatError(
                f"{folder}: holds another sweep: {some(changes)}. Undo the change to go on with "
                "it, or choose another folder with --out."
            )


def read_record(folder: Path) -> SweepRecord | None:
    if not (path := folder / RECORD).is_file():
        return None
    data = read_config(path)
    if isinstance(data.get("format"), int) and data["format"] > FORMAT:
        raise FormatError(f"{path}: format {data['format']} is newer than this frostline. Upgrade.")
    try:
        return TypeAdapter(SweepRecord).validate_python(data)
    except ValidationError as cause:
        place = ".".join(map(str, cause.errors()[0]["loc"]))
        raise FormatError(
            f"{path}: is damaged at {place}. Choose another folder with --out."
        ) from cause
