"""Sum up a run from its folder, for `compare`. Judging it is left to `verify`."""

import json
import math
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from frostline.codecs.text import decode_text
from frostline.codecs.toml import dotted_items
from frostline.codecs.weight_folders import CHECKPOINTS, is_run
from frostline.errors import FormatError
from frostline.plan.rng import derived
from frostline.plan.rows import look_up, split_key
from frostline.proof.ledger import Entry, attempts
from frostline.run.best_score import ScoreSelector
from frostline.run.lock import is_locked
from frostline.run.movement import layer_of
from frostline.run.report.run_data import RunData
from frostline.run.saved_run import METRICS, DamagedError, SavedRun, read_lines
from frostline.run.verify import verify

_RECIPE = "recipe.toml"
_ORIGIN = re.compile(r"(?<=\)) from [^()]*$")  # A rule may end with the file and line that gave it.


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """The fields are the keys of `compare --json`. What the run did not record is None."""

    run: str
    state: str
    steps: int
    seconds: float | None
    loss: float | None
    scores: dict[str, dict[str, Any]]
    """Each has `last` and `last_step`, and `best` and `best_step`."""
    trainable_tensors: int
    frozen_tensors: int
    trainable_parameters: int | None
    frozen_parameters: int | None
    """What was frozen throughout counts as frozen, and all else as trainable."""
    validation_data: dict[str, Any]
    """This has its `source`, and any checksum of it, of some `samples` or of `all_data`."""
    settings: dict[str, Any]


def summarise(folder: Path) -> RunSummary:
    if not is_run(folder):
        raise FormatError(f"{folder}: holds no run. Give the folder that was passed as --out.")
    try:
        saved = SavedRun.read(folder)
        return _summarise(RunData(folder), saved)
    except FormatError:
        raise
    except (DamagedError, OSError, LookupError, TypeError, ValueError, AttributeError) as cause:
        raise FormatError(
            f"{folder}: cannot be compared, as its records are damaged: {cause}. Put back a copy, "
            "or leave this run out."
        ) from cause


def _summarise(run: RunData, saved: SavedRun) -> RunSummary:
    entries, settings = run.entries, dict(_settings(run))
    frozen, free = ({name for entry in entries for name in entry[k]} for k in ("frozen", "free"))
    total, held = _parameters(run, frozen - free, free)
    return RunSummary(
        run=str(run.folder),
        state=_state(run.folder, saved.entries),
        steps=run.step_range[1],
        seconds=_seconds(run),
        loss=_finite(run.updates[-1]["loss"]) if run.updates else None,
        scores={name: _score(name, values, entries) for name, values in run.scores.items()},
        trainable_tensors=len(free),
        frozen_tensors=len(frozen - free),
        trainable_parameters=None if total is None or held is None else total - held,
        frozen_parameters=held,
        validation_data=_validation_data(run, settings),
        settings=settings,
    )


def _state(folder: Path, entries: list[Entry]) -> str:
    *_, latest = attempts(entries)
    if any(entry["event"] == "breach" for entry in entries):
        return "breach"
    if ends := [entry for entry in latest if entry["event"] == "end"]:
        if "interrupted" not in ends[-1]:  # An old ledger does not say, and `verify` works it out.
            return verify(folder, lambda *_: (None, {}, None)).state
        return "interrupted" if ends[-1]["interrupted"] else "finished"
    return "running" if is_locked(folder) else "unfinished"


def _seconds(run: RunData) -> float | None:
    spent = [seconds for line in run.stats for seconds in line.get("seconds", {}).values()]
    spent = spent or [line.get("seconds", 0) for line in read_lines(run.folder / METRICS)]
    return round(sum(spent), 3) if spent else None


def _score(name: str, values: Mapping[int, float], entries: list[Entry]) -> dict[str, Any]:
    """The run's own choice says which way is better, or else the score's name does."""
    chosen = [k for e in entries for k in e.get("best", ()) if k.removeprefix("-") == name]
    guess = ScoreSelector(None, (), print).select({name: 0}, is_compared=False).key
    sign = -1 if (chosen or [guess])[-1].startswith("-") else 1
    steps = [step for step, value in values.items() if math.isfinite(value)]
    best, last = max(steps, key=lambda step: (sign * values[step], step), default=None), max(values)
    found = {"last": _finite(values[last]), "last_step": last}
    return found | {"best": None if best is None else values[best], "best_step": best}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _parameters(run: RunData, frozen: set[str], free: set[str]) -> tuple[int | None, int | None]:
    """Return the count of all parameters, and that of those which were frozen throughout."""
    if shapes := run.record.get("shapes"):
        tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        held = [look_up(key, tensors) for key in frozen]
        # A quantised parameter is in the ledger as its parts, and never trains.
        held += [t for name, t in tensors.items() if name not in frozen and name not in free]
        return sum(t.numel() for t in tensors.values()), sum(
            t.numel() for t in held if t is not None
        )
    if not run.stats:
        return None, None
    # An older run has the count of each layer, which serves unless a layer was partly frozen.
    header = run.stats[0]
    counts = {layer["name"]: layer["parameters"] for layer in header["layers"]}
    still, moving = ({layer_of(key, header["graph"]) for key in keys} for keys in (frozen, free))
    return sum(counts.values()), None if still & moving else sum(counts.get(n, 0) for n in still)


def _validation_data(run: RunData, settings: Mapping[str, Any]) -> dict[str, Any]:
    logged = [line.get("valid") for line in read_lines(run.folder / METRICS) if "scores" in line]
    found = {
        "fingerprint": settings.get("valid_fingerprint") or (logged[-1] if logged else None),
        "all_data": settings.get("data.fingerprint"),
        "source": settings.get("data.valid") or settings.get("data.train") or settings.get("data"),
        "is_own_set": "data.valid" in settings or None,
        "limit": settings.get("data.valid_limit"),
    }
    if run.record["network"] and run.samples:  # The report's samples are from all over that set.
        shown = [(sample.get("source"), sample["truth"]) for sample in run.samples["samples"]]
        found["samples"] = f"{derived(shown):014x}"
    return {key: value for key, value in found.items() if value is not None}


def _settings(run: RunData) -> Iterator[tuple[str, Any]]:
    """Yield all that was chosen for the run, by names that stay the same from run to run."""
    record, start = run.record, run.entries[0]
    has_recipe = run.has(_RECIPE)
    made_by = "train" if has_recipe or record["network"] else "fit"
    yield "trainer", record.get("trainer", made_by)
    said_again = ("model", "data", "recipe", "net") if has_recipe else ()
    yield from ((key, value) for key, value in record["sources"].items() if key not in said_again)
    if layers := record.get("layers"):
        yield "layers", f"{len(layers)} modules, {derived(layers):014x}"
    digests = sorted((start["frozen"] | start["free"]).items())
    whole = [pair for pair in digests if not split_key(pair[0])]  # Frozen rows have keys too.
    yield "starting weights", f"{derived(whole):014x}"
    yield from _first_batch(run.folder)
    plain = ("seed", "first_step", "last_step", "processes", "phases", "frostline", "torch")
    yield from ((key, record[key]) for key in plain if record.get(key) not in (None, []))
    yield "rules", [_ORIGIN.sub("", rule) for rule in record["rules"]]
    yield from record.get("settings", {}).items()
    if has_recipe:
        recipe = tomllib.loads((run.folder / _RECIPE).read_text(encoding="utf-8"))
        yield from (
            (k, v) for k, v in dotted_items(recipe) if k not in ("format", "root", "train.seed")
        )
    if record["network"]:
        yield from _network_keys(decode_text((run.folder / record["network"]).read_bytes()))


def _first_batch(folder: Path) -> Iterator[tuple[str, Any]]:
    """Yield what a checkpoint's header says of the data. A live run may remove the file."""
    for path in sorted(folder.glob(f"{CHECKPOINTS}/*.safetensors"))[-1:]:
        with suppress(OSError, SafetensorError, LookupError), safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["frostline"])["run"]
            yield "first batch", f"{about['batch']} samples, {about['data']}"


def _network_keys(text: str) -> Iterator[tuple[str, str]]:
    """Yield a Darknet network's keys, such as `layer 3.size`, or a checksum of any other's text."""
    lines = ["".join(line.partition("#")[0].split()) for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith(";")]
    if not lines or not lines[0].startswith("["):
        yield "network", f"{derived(''.join(lines)):014x}"
        return
    layer, found = -2, dict[str, str]()
    for line in lines:
        layer += line.startswith("[")
        key, _, value = (f"type={line[1:-1]}" if line[0] == "[" else line).partition("=")
        found.setdefault(f"{'net' if layer < 0 else f'layer {layer}'}.{key}", value)
    yield from found.items()
