"""Remember which run of an experiment tracker a run's folder belongs to, for when it resumes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from frostline.codecs.files import replacing
from frostline.errors import FormatError

TRACKING, FORMAT = "tracking.json", 1


def resumed_id(settings: Mapping[str, Any], tracker: str) -> str | None:
    """Return the tracker's id of this run, if the run goes on from a checkpoint and has one."""
    return _read(settings).get(tracker) if settings["step"] > settings["first_step"] else None


def remember_id(settings: Mapping[str, Any], tracker: str, run_id: str) -> None:
    if settings["out"]:
        ids = {"format": FORMAT} | _read(settings) | {tracker: run_id}
        with replacing(Path(settings["out"], TRACKING)) as partial:
            partial.write_text(json.dumps(ids))


def default_name(settings: Mapping[str, Any]) -> str | None:
    return Path(settings["out"]).resolve().name if settings["out"] else None


def _read(settings: Mapping[str, Any]) -> dict[str, Any]:
    if not (path := Path(settings["out"], TRACKING)).is_file():
        return {}
    if (ids := json.loads(path.read_bytes()))["format"] > FORMAT:
        raise FormatError(f"{path}: is in format {ids['format']}. Upgrade frostline.")
    return ids
