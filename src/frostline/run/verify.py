"""Read a run's saved tensors again, and hold them against its plan and its ledger."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from frostline.codecs.tensor_files import read_model_tensors
from frostline.codecs.weight_folders import LEDGER, RECORD
from frostline.engine.engine import Engine
from frostline.errors import FormatError, some
from frostline.plan.optimizers import SGD
from frostline.plan.rows import look_up
from frostline.plan.rules import Freeze, Optimize
from frostline.proof import ledger
from frostline.proof.digests import digest, file_digest
from frostline.proof.ledger import Entry
from frostline.proof.probe import departures
from frostline.run.history import DamagedError, History, place_of

Reopen = Callable[[Path, Path], tuple[nn.Module, Mapping[str, Tensor], Any]]
"""From a network file and weights: the loaded model, the tensors in the file, and the probe."""


@dataclass
class Verdict:
    breaches: list[str] = field(default_factory=list)
    finished: bool = False
    first_step: int = 0
    last_step: int = 0
    frozen_throughout: int = 0
    frozen_for_a_time: int = 0
    moved: int = 0
    """Tensors that differ between the start and the last record."""
    files: list[str] = field(default_factory=list)
    probe: str = "not recorded"
    phases: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)
    """Counts of updates, by phase and by skipped branch."""
    resumed: int = 0

    @property
    def ok(self) -> bool:
        return not self.breaches


def verify(folder: Path, reopen: Reopen) -> Verdict:
    if not (folder / RECORD).is_file() and not (folder / LEDGER).is_file():
        raise FormatError(f"{folder}: holds no run. Give the folder that was passed as --out.")
    verdict = Verdict()
    try:
        history = History.read(folder)
    except DamagedError as damage:
        verdict.breaches.append(str(damage))
        return verdict
    record, files, course = history.record, history.files(), history.entries
    for course in ledger.courses(history.entries):
        verdict.breaches += ledger.contradictions(course)
        verdict.breaches += _departures_from_plan(record["plan"], course)
    _summarise(course, verdict)
    verdict.resumed = sum(entry["event"] == "resume" for entry in history.entries)
    verdict.files = list(files)
    for name, entry in files.items():
        verdict.breaches += _check_file(folder, name, entry, record, reopen, verdict)
    if record["final"] not in files and (folder / record["final"]).exists():
        is_cut = history.length < (folder / LEDGER).stat().st_size
        why = ": its last line cannot be read" if is_cut else ""
        verdict.breaches.append(
            f"{record['final']} is there, but the ledger has no record of it{why}"
        )
    verdict.breaches = list(dict.fromkeys(verdict.breaches))
    return verdict


def _departures_from_plan(plan: Sequence[dict[str, Any]], entries: list[Entry]) -> Iterator[str]:
    frozen: set[str] = set()
    after_step = {}
    for entry in entries:
        frozen = (frozen | entry["frozen"].keys()) - entry["free"].keys()
        after_step[entry["step"]] = frozen
    for step, held in after_step.items():
        planned = next(stage["frozen"] for stage in reversed(plan) if stage["step"] <= step)
        if loose := [name for name in planned if name not in held]:
            yield f"the plan has {some(loose)} frozen at step {step}, but the ledger does not"


def _summarise(entries: list[Entry], verdict: Verdict) -> None:
    ever_frozen = {name for entry in entries for name in entry["frozen"]}
    ever_free = {name for entry in entries for name in entry["free"]}
    start = entries[0]["frozen"] | entries[0]["free"]
    last = {n: d for entry in entries for n, d in (entry["frozen"] | entry["free"]).items()}
    verdict.finished = any(entry["event"] == "end" for entry in entries)
    verdict.first_step, verdict.last_step = entries[0]["step"], entries[-1]["step"]
    verdict.frozen_throughout = len(ever_frozen - ever_free)
    verdict.frozen_for_a_time = len(ever_frozen & ever_free)
    verdict.moved = sum(last[name] != sha256 for name, sha256 in start.items())
    for entry in entries:
        verdict.phases |= entry.get("phases", {})
        verdict.skipped |= entry.get("skipped", {})
    if any(entry.get("probe") for entry in entries):
        verdict.probe = "held during the run"


def _check_file(
    folder: Path, name: str, entry: Entry, record: dict[str, Any], reopen: Reopen, verdict: Verdict
) -> Iterator[str]:
    path = place_of(folder, name, entry)
    if not path.is_file():
        yield f"{name} is missing"
        return
    if file_digest(path) != entry["files"][name]:
        yield f"{name} is not the file that the run wrote"
    if entry["event"] == "files":
        return
    model = probe = None
    try:
        if entry["event"] == "end" and record["network"]:
            model, tensors, probe = reopen(folder / record["network"], path)
        else:
            tensors = read_model_tensors(path)
    except FormatError as cause:
        yield f"{name} cannot be read: {cause}"
        return
    for state in ("frozen", "free"):
        for key, sha256 in entry[state].items():
            if (tensor := look_up(key, tensors)) is not None and digest(tensor) != sha256:
                kind = "frozen tensor" if state == "frozen" else "tensor"
                yield f"{name}: {kind} {key} differs from the ledger"
    if model is not None and (recorded := entry.get("probe")):
        rules = Freeze(*(module.rstrip("'") for module in recorded)), Optimize("*", SGD())
        again = Engine(model, rules, probe=probe, parallel=False)._witness.ledger.entries[0][
            "probe"
        ]
        if moved := departures(recorded, again):
            yield f"{name}: frozen module {some(moved)} answers the probe differently"
        verdict.probe = "differs" if moved else "reproduced within rounding"
        if again == recorded:
            verdict.probe = "reproduced bit for bit"
