"""Read a run's saved tensors again, and check them against its plan and its ledger."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from frostline.codecs.base_record import BaseRecord
from frostline.codecs.tensor_files import open_model_tensors, read_header
from frostline.codecs.weight_folders import CHECKPOINTS, LEDGER, RECORD
from frostline.engine.managed import ManagedEngine
from frostline.errors import FormatError, some
from frostline.plan.optimizers import SGD
from frostline.plan.rows import look_up, split_key
from frostline.plan.rules import Freeze, Optimize
from frostline.proof import decisions, ledger
from frostline.proof.ledger import Entry
from frostline.proof.probe import changed_outputs
from frostline.run.lock import is_locked
from frostline.run.saved_run import METRICS, DamagedError, SavedRun, is_pending, read_lines
from frostline.tensors.digests import digest, file_digest

Reopen = Callable[[Path, Path], tuple[nn.Module | None, Mapping[str, Tensor], Any]]
"""Takes a network file and weights, and returns the model, the file's tensors and the probe."""
State = Literal["finished", "interrupted", "running", "unfinished", "not begun"]

_CAVEATS: dict[State, str] = {
    "finished": "",
    "interrupted": "the run was interrupted, and has not finished",
    "running": "the run is still running, and has not finished",
    "unfinished": "the run has not finished",
    "not begun": "the run has not begun",
}


@dataclass
class Verdict:
    breaches: list[str] = field(default_factory=list)
    """Each of these names something that has changed while it was frozen."""
    damage: list[str] = field(default_factory=list)
    """Each of these is missing or altered, and so keeps the run from being checked."""
    finished: bool = False
    state: State = "unfinished"
    first_step: int = 0
    last_step: int = 0
    frozen_throughout: int = 0
    frozen_for_a_time: int = 0
    moved: int = 0
    """This many tensors differ between the start and the last record."""
    files: list[str] = field(default_factory=list)
    probe: str = "not recorded"
    phases: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)
    """This and `phases` count updates, by skipped branch and by phase."""
    resumed: int = 0
    decisions: int = 0
    """The ledger has this many decisions of `FreezeSettled` or `SampleBlocks`."""
    not_stored: str = ""
    """This says which tensors were not read again, since an adapter's run has no copy of them."""

    @property
    def ok(self) -> bool:
        return not self.breaches and not self.damage

    @property
    def caveat(self) -> str:
        """Return why the verdict does not cover a whole run, or nothing if it does."""
        return _CAVEATS[self.state]


def verify(folder: Path, reopen: Reopen) -> Verdict:
    """Check a run, which may be training, and replacing its files, all the while."""
    if not (folder / RECORD).is_file() and not (folder / LEDGER).is_file():
        raise FormatError(f"{folder}: holds no run. Give the folder that was passed as --out.")
    verdict, is_running = Verdict(), is_locked(folder)
    if not _has_trained(folder) and not (folder / LEDGER).exists():
        return Verdict(state="not begun")
    try:
        history = SavedRun.read(folder)
        _check_ledger(history, verdict)
        _check_files(folder, history, reopen, verdict)
    except DamagedError as damage:
        verdict.damage.append(str(damage))
    if is_running and not verdict.finished:
        verdict.state = "running"
    verdict.breaches = list(dict.fromkeys(verdict.breaches))
    verdict.damage = list(dict.fromkeys(verdict.damage))
    return verdict


def _has_trained(folder: Path) -> bool:
    """Return whether the folder has anything that a run writes after its ledger."""
    results = ((folder / CHECKPOINTS).exists(), any(folder.glob("final.*")))
    return any(results) or any(read_lines(folder / METRICS))


def _check_ledger(history: SavedRun, verdict: Verdict) -> None:
    attempts = list(ledger.attempts(history.entries))
    for attempt in attempts:
        verdict.breaches += ledger.contradictions(attempt)
        if "trainer" in history.record:
            # A callback takes up a step's plan only when the update that follows begins.
            attempt = [entry for entry in attempt if entry["step"] < attempt[-1]["step"]]
        verdict.damage += _departures_from_plan(history.record["plan"], attempt)
        verdict.damage += _departures_from_decisions(history.record, attempt)
    _summarise(attempts[-1], verdict)
    verdict.decisions = len(decisions.decisions_in(attempts[-1]))
    verdict.resumed = sum(entry["event"] == "resume" for entry in history.entries)


def _check_files(folder: Path, history: SavedRun, reopen: Reopen, verdict: Verdict) -> None:
    record, files = history.record, history.files()
    *_, attempt = ledger.attempts(history.entries)
    if attempt[-1]["event"] != "breach" and (end := _last(attempt, "end")):
        is_cut_short = end.get("interrupted", _looks_interrupted(folder, record, attempt, end))
        verdict.state = "interrupted" if is_cut_short else "finished"
    for name, entry in files.items():
        if is_pending(folder, name, entry):
            # A kill came between the entry and the renaming, so people would load an older file.
            verdict.state = "unfinished"
            older = [e for e in history.entries if name in e.get("files", ()) and e is not entry]
            if not (folder / name).exists():
                continue
            entry = next((e for e in older if _is_as_recorded(folder, name, e)), entry)
        found = _check_file(folder, name, entry, record, reopen)
        if not found.ok and SavedRun.read(folder).files().get(name) != files[name]:
            continue  # The run has moved on, and has removed or replaced the file.
        if not found.ok:  # It may have just been renamed.
            found = _check_file(folder, name, entry, record, reopen)
        if found.ok and "adaptive" in record and name.startswith(f"{CHECKPOINTS}/"):
            found.damage += _other_decisions(folder / name, entry["step"], record, attempt)
        verdict.files.append(name)
        verdict.breaches += found.breaches
        verdict.damage += found.damage
        verdict.probe = found.probe or verdict.probe
        verdict.not_stored = found.not_stored or verdict.not_stored
    verdict.finished = verdict.state == "finished"
    final = record["final"]
    if final and final not in files and (folder / final).exists():
        latest = SavedRun.read(folder)
        if final not in latest.files():
            is_cut = latest.length < (folder / LEDGER).stat().st_size
            why = ": its last line cannot be read" if is_cut else ""
            verdict.damage.append(f"{final} is there, but the ledger has no record of it{why}")


def _last(entries: Sequence[Entry], event: str) -> Entry | None:
    return next((entry for entry in reversed(entries) if entry["event"] == event), None)


def _looks_interrupted(
    folder: Path, record: dict[str, Any], attempt: Sequence[Entry], end: Entry
) -> bool:
    """Guess for an old ledger, which does not say. A run that stops early has just validated."""
    planned = (_last(attempt, "resume") or record).get("last_step")
    scored = {line["step"] for line in read_lines(folder / METRICS) if "scores" in line}
    return planned is not None and end["step"] < planned and end["step"] not in scored


def _is_as_recorded(folder: Path, name: str, entry: Entry) -> bool:
    return file_digest(folder / name) == entry["files"][name]


def _departures_from_decisions(record: dict[str, Any], entries: list[Entry]) -> list[str]:
    try:
        found = list(decisions.faults(record, entries))
        if "adaptive" not in record:
            return found
        plan = decisions.decided_plan(record, decisions.decisions_in(entries))
        if decisions.is_awaiting_draw(record, entries):
            entries = [entry for entry in entries if entry["step"] < entries[-1]["step"]]
    except (LookupError, TypeError) as cause:
        return [f"a decision in {LEDGER} cannot be read: {cause!r}"]
    return [*found, *_departures_from_plan(plan, entries, "a decision")]


def _other_decisions(
    path: Path, step: int, record: dict[str, Any], entries: list[Entry]
) -> Iterator[str]:
    with suppress(FormatError, OSError, LookupError, TypeError):  # Those are found elsewhere.
        recorded = decisions.in_force(record, decisions.decisions_in(entries), step)
        if read_header(path).get("decisions", {}).get("made") != recorded:
            yield f"{CHECKPOINTS}/{path.name} has other decisions than the ledger"


def _departures_from_plan(
    plan: Sequence[dict[str, Any]], entries: list[Entry], source: str = "the plan"
) -> Iterator[str]:
    frozen, by_hand, after_step = set[str](), set[str](), {}
    for entry in entries:
        frozen = (frozen | entry["frozen"].keys()) - entry["free"].keys()
        by_hand.update(entry.get("unfrozen", ()))
        after_step[entry["step"]] = frozen | by_hand
    for step, held in after_step.items():
        planned = plan[bisect_right(plan, step, key=itemgetter("step")) - 1]["frozen"]
        if missing := [name for name in planned if name not in held]:
            yield f"{source} has {some(missing)} frozen at step {step}, but the ledger does not"


def _summarise(entries: list[Entry], verdict: Verdict) -> None:
    ever_frozen = {name for entry in entries for name in entry["frozen"]}
    ever_free = {name for entry in entries for name in entry["free"]}
    start = entries[0]["frozen"] | entries[0]["free"]
    last = {n: d for entry in entries for n, d in (entry["frozen"] | entry["free"]).items()}
    verdict.first_step, verdict.last_step = entries[0]["step"], entries[-1]["step"]
    verdict.frozen_throughout = len(ever_frozen - ever_free)
    verdict.frozen_for_a_time = len(ever_frozen & ever_free)
    verdict.moved = sum(last[name] != sha256 for name, sha256 in start.items())
    for entry in entries:
        verdict.phases |= entry.get("phases", {})
        verdict.skipped |= entry.get("skipped", {})
    if any(entry.get("probe") for entry in entries):
        verdict.probe = "held during the run"


def _check_left_out(
    name: str, entry: Entry, base: BaseRecord, tensors: Mapping[str, Tensor], found: Verdict
) -> None:
    """A file may lack only the tensors for which the ledger has the base's own digests."""
    digests = entry["frozen"] | entry["free"]
    absent = [key for key in digests if key not in tensors and not split_key(key)]
    if lost := [key for key in absent if not base.supplies(key, digests[key])]:
        found.damage.append(f"{name} lacks {some(lost)}, which the base does not supply")
    if absent:
        found.not_stored = f"{len(absent)} tensors of {base}"


def _differs(key: str, tensors: Mapping[str, Tensor], sha256: str) -> bool:
    return (tensor := look_up(key, tensors)) is not None and digest(tensor) != sha256


def _check_file(
    folder: Path, name: str, entry: Entry, record: dict[str, Any], reopen: Reopen
) -> Verdict:
    """Check one file against its entry, and return the verdict on that file alone."""
    found, path = Verdict(probe=""), folder / name
    model = probe = None
    try:
        if not _is_as_recorded(folder, name, entry):
            found.damage.append(f"{name} is not the file that the run wrote")
        if entry["event"] == "files":
            return found
        if entry["event"] == "end" and record["network"]:
            model, tensors, probe = reopen(folder / record["network"], path)
        else:
            tensors = open_model_tensors(path)
            if base := BaseRecord.in_weights(path):
                _check_left_out(name, entry, base, tensors, found)
        differing = {
            state: [key for key, sha256 in entry[state].items() if _differs(key, tensors, sha256)]
            for state in ("frozen", "free")
        }
    except (FormatError, OSError) as cause:
        found.damage.append(
            f"{name} cannot be read: {cause}" if path.exists() else f"{name} is missing"
        )
        return found
    for state, problems in (("frozen", found.breaches), ("free", found.damage)):
        kind = "frozen tensor" if state == "frozen" else "tensor"
        problems += [f"{name}: {kind} {key} differs from the ledger" for key in differing[state]]
    if model is not None and (recorded := entry.get("probe")):
        rules = Freeze(*(module.rstrip("'") for module in recorded)), Optimize("*", SGD())
        engine = ManagedEngine(model, rules, probe=probe, parallel=False)
        again = engine.integrity.ledger.entries[0]["probe"]
        if moved := changed_outputs(recorded, again):
            found.breaches.append(
                f"{name}: frozen module {some(moved)} answers the probe differently"
            )
        found.probe = "differs" if moved else "reproduced within rounding"
        if again == recorded:
            found.probe = "reproduced bit for bit"
    return found
