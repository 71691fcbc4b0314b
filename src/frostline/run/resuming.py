"""Take a run up again from its last whole checkpoint. Until all checks pass, it stays as it was."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NoReturn

from frostline.codecs.files import writing
from frostline.codecs.weight_folders import CHECKPOINTS, LEDGER
from frostline.engine.checkpoint import Checkpoint
from frostline.engine.engine import Engine
from frostline.errors import FormatError, some, warn
from frostline.proof.probe import departures
from frostline.run.claim import is_scrap
from frostline.run.folder import RunFolder, layers_of
from frostline.run.history import FROZEN, METRICS, DamagedError, History, place_of
from frostline.run.job import Job
from frostline.run.shelf import Shelf

_ANEW = "or start a new run, in another folder, from the weights of one of its checkpoints"


def read_history(folder: Path) -> History | None:
    """None if the folder has no run, or one that was cut short while it was being set up."""
    if not (folder / LEDGER).exists() and not (folder / CHECKPOINTS).exists():
        return None
    try:
        return History.read(folder)
    except DamagedError as damage:
        raise FormatError(
            f"{folder}: cannot resume: {damage}. Put back a copy of that file, {_ANEW}."
        ) from damage


@dataclass(frozen=True)
class Resumption:
    """On rank 0."""

    folder: Path
    history: History
    shelf: Shelf
    name: str
    """Of the checkpoint."""
    rejected: list[str]

    @classmethod
    def find(cls, folder: Path, engine: Engine, keep: int) -> "Resumption | None":
        """None if the run never got as far as a checkpoint."""
        history = read_history(folder)
        shelf = Shelf(folder, keep, history.entries if history else ())
        if history is None or not shelf.checkpoints:
            return None
        faults: dict[str, str] = {}
        for name in reversed(shelf.checkpoints):
            for part in (*shelf.files[name].get("needs", ()), name):
                if not (fault := shelf.fault_in(part)):
                    continue
                if part != name and shelf.mend(part, engine._inventory.stored()):
                    warn(f"{folder}: {fault}, and was written again from the model's own tensors.")
                else:
                    faults[name] = fault
            if name not in faults:
                for fault in dict.fromkeys(faults.values()):
                    warn(f"{folder}: {fault}, so the run goes back to {name}.")
                return cls(folder, history, shelf, name, list(faults))
        raise FormatError(
            f"{folder}: cannot resume: no checkpoint is whole: "
            f"{some(dict.fromkeys(faults.values()))}. Put back a copy, or start a new run in "
            "another folder."
        )

    def require_same(self, job: Job, engine: Engine, saved: Checkpoint) -> None:
        record, layers = self.history.record, layers_of(job.model)
        before = record.get("layers", layers)
        found = [
            f"layer {name} was {before.get(name, 'absent')} and is {layers.get(name, 'absent')}"
            for name in before | layers
            if before.get(name) != layers.get(name)
        ]
        given = {"seed": engine._clock.seed, "phases": list(job.phases)}
        found += [
            f"{key} was {record.get(key, value)} and is {value}"
            for key, value in given.items()
            if record.get(key, value) != value
        ]
        if found := [*self._edits(job), *saved.changes(engine._planner), *found]:
            self._refuse(found)
        saved.warn_of_other_answers(engine._planner)
        if saved.rules is None:
            warn(f"{self.name} is in format 1, so only its optimizers and freezes can be compared.")
        ours, theirs = (s.get("weights_sha256") for s in (job.sources, record["sources"]))
        if ours and ours != theirs:
            warn(f"{job.sources['weights']} is not what the run started from, and is not used.")

    def go_on(self, job: Job, engine: Engine, saved: Checkpoint, data: str) -> RunFolder:
        """`data` marks the first batch, which is the probe of a job that has none."""
        ledger, entry = engine._witness.ledger, self.shelf.files[self.name]
        gone = self.shelf.files.keys() - self.shelf.checkpoints
        broken = [n for n in gone if n.startswith(f"{FROZEN}/") and self.shelf.fault_in(n)]
        removed = self.rejected + self._resting_on(broken) + broken
        ledger.entries.append(self.history.entries[-1])
        facts: dict[str, Any] = {"after": entry["link"], "removed": list(dict.fromkeys(removed))}
        facts |= {"last_step": job.expected_step, "processes": engine._replicas.world}
        engine._restore(saved, "resume", **facts)
        moved = departures(entry.get("probe", {}), ledger.entries[-1].get("probe", {}))
        if moved and (job.probe is not None or saved.run.get("data") == data):
            self._refuse([f"frozen module {name} computes something else" for name in moved])
        self._tidy(saved, removed)
        folder = RunFolder(self.folder, job, engine, self.shelf)
        folder.enter(ledger.entries[-1])
        ledger.listener = folder.enter
        return folder

    def _resting_on(self, packs: list[str]) -> list[str]:
        files = self.shelf.files
        return [n for n in self.shelf.checkpoints if set(files[n].get("needs", ())) & set(packs)]

    def _tidy(self, saved: Checkpoint, damaged: list[str]) -> None:
        """Cut off what followed the checkpoint, but for whole lines of the ledger."""
        folder = self.folder
        with writing(folder):
            os.truncate(folder / LEDGER, self.history.length)
            if (metrics := folder / METRICS).exists() and "metrics" in saved.run:
                with metrics.open("r+b") as file:
                    file.truncate(file.read(saved.run["metrics"]).rfind(b"\n") + 1)
            for name in damaged:
                if (folder / name).is_file():
                    (folder / name).replace(folder / f"{name}.damaged")
            for name, entry in self.shelf.files.items():
                if (path := place_of(folder, name, entry)) != folder / name:
                    path.replace(folder / name)
            remove_scraps(folder, self.shelf)

    def _edits(self, job: Job) -> Iterator[str]:
        if not job.network or not (kept := self.folder / job.network[0]).is_file():
            return
        before, now = (_settings(text, job) for text in (kept.read_bytes(), job.network[1]))
        was, words = ([line for _, line in side] for side in (before, now))
        for kind, i, j, k, m in SequenceMatcher(None, was, words, autojunk=False).get_opcodes():
            if kind != "equal":
                old, new = (" ".join(line for _, line in part) for part in (before[i:j], now[k:m]))
                where = now[min(k, len(now) - 1)][0]
                yield f"line {where} of the network was {old or 'absent'} and is {new or 'absent'}"

    def _refuse(self, changes: list[str]) -> NoReturn:
        raise FormatError(
            f"{self.folder}: cannot resume, because this is not the run that it holds: "
            f"{'; '.join(changes[:5])}{'; and more' * (len(changes) > 5)}. "
            f"Undo the change, {_ANEW}."
        )


def remove_scraps(folder: Path, shelf: Shelf) -> None:
    """Writes that were cut short, and files of ours that the ledger does not have."""
    patterns = {"": "", CHECKPOINTS: r"step-\d{8,}\.safetensors", FROZEN: r"\w{16}\.safetensors"}
    for part, pattern in patterns.items():
        for path in (folder / part).iterdir() if (folder / part).is_dir() else ():
            is_stray = re.fullmatch(pattern, path.name) and f"{part}/{path.name}" not in shelf.files
            if is_stray or is_scrap(path):
                path.unlink()


def _settings(text: bytes, job: Job) -> list[tuple[int, str]]:
    """Numbered lines, without spaces, comments, or keys that may change."""
    lines = text.replace(b"\0", b"").decode("ascii", "ignore").splitlines()
    bare = ("".join(line.partition("#")[0].split()) for line in lines)
    return [
        (number, line)
        for number, line in enumerate(bare, 1)
        if line and not line.startswith(";") and re.split("[=:]", line)[0] not in job.may_change
    ]
