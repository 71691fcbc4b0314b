"""Resume a run from its last whole checkpoint. Its folder stays as it was until all checks pass."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NoReturn

from frostline.codecs.files import writing
from frostline.codecs.text import decode_text
from frostline.codecs.weight_folders import CHECKPOINTS, LEDGER
from frostline.engine.checkpoint import Checkpoint
from frostline.engine.managed import ManagedEngine
from frostline.errors import FormatError, some, warn
from frostline.proof.probe import changed_outputs
from frostline.run.checkpoints import CheckpointManager
from frostline.run.folder import RunFolder, describe_modules
from frostline.run.job import Job
from frostline.run.lock import is_leftover
from frostline.run.saved_run import (
    FROZEN,
    METRICS,
    DamagedError,
    SavedRun,
    is_pending,
    pending_path,
)

_START_ANEW = "or start a new run, in another folder, from the weights of one of its checkpoints"


def read_saved_run(folder: Path) -> SavedRun | None:
    """Return the history, or None if the folder has no run or one that stopped during set-up."""
    if not (folder / LEDGER).exists() and not (folder / CHECKPOINTS).exists():
        return None
    try:
        return SavedRun.read(folder)
    except DamagedError as damage:
        raise FormatError(
            f"{folder}: cannot resume: {damage}. Put back a copy of that file, {_START_ANEW}."
        ) from damage


@dataclass(frozen=True)
class ResumePoint:
    """Holds the checkpoint to resume from, and the later ones that are damaged. Rank 0 uses it."""

    folder: Path
    history: SavedRun
    checkpoints: CheckpointManager
    checkpoint: str
    rejected: list[str]

    @classmethod
    def find(cls, folder: Path, engine: ManagedEngine, keep: int) -> "ResumePoint | None":
        """Find the latest whole checkpoint, or return None if the run never saved one."""
        history = read_saved_run(folder)
        checkpoints = CheckpointManager(folder, keep, history.entries if history else ())
        if history is None or not checkpoints.names:
            return None
        faults: dict[str, str] = {}
        for name in reversed(checkpoints.names):
            for part in (*checkpoints.files[name].get("needs", ()), name):
                if not (fault := checkpoints.check_file(part)):
                    continue
                if part != name and checkpoints.repair(part, engine.model_index.stored()):
                    warn(f"{folder}: {fault}, and was written again from the model's own tensors.")
                else:
                    faults[name] = fault
            if name not in faults:
                for fault in dict.fromkeys(faults.values()):
                    warn(f"{folder}: {fault}, so the run goes back to {name}.")
                return cls(folder, history, checkpoints, name, list(faults))
        raise FormatError(
            f"{folder}: cannot resume: no checkpoint is whole: "
            f"{some(dict.fromkeys(faults.values()))}. Put back a copy, or start a new run in "
            "another folder."
        )

    def require_same_run(self, job: Job, engine: ManagedEngine, saved: Checkpoint) -> None:
        record, layers = self.history.record, describe_modules(job.model)
        before = record.get("layers", layers)
        found = [
            f"layer {name} was {before.get(name, 'absent')} and is {layers.get(name, 'absent')}"
            for name in before | layers
            if before.get(name) != layers.get(name)
        ]
        given = {"seed": engine.clock.seed, "phases": list(job.phases)}
        found += [
            f"{key} was {record.get(key, value)} and is {value}"
            for key, value in given.items()
            if record.get(key, value) != value
        ]
        if found := [*self._network_edits(job), *saved.changes(engine.planner), *found]:
            self._refuse(found)
        saved.warn_of_other_answers(engine.planner)
        if saved.rules is None:
            name = self.checkpoint
            warn(f"{name} is in format 1, so only its optimizers and freezes can be compared.")
        ours, theirs = (s.get("weights_sha256") for s in (job.sources, record["sources"]))
        if ours and ours != theirs:
            warn(f"{job.sources['weights']} is not what the run started from, and is not used.")

    def resume(self, job: Job, engine: ManagedEngine, saved: Checkpoint, data: str) -> RunFolder:
        """Restore the engine and reopen the folder. `data` is the fingerprint of the first batch,
        which is the probe of a job that has none."""
        ledger, files = engine.integrity.ledger, self.checkpoints.files
        entry, names = files[self.checkpoint], self.checkpoints.names
        broken = [n for n in files if n.startswith(f"{FROZEN}/") and self.checkpoints.check_file(n)]
        dependent = [name for name in names if set(files[name].get("needs", ())) & set(broken)]
        removed = self.rejected + dependent + broken
        ledger.entries.append(self.history.entries[-1])
        facts: dict[str, Any] = {"after": entry["link"], "removed": list(dict.fromkeys(removed))}
        facts |= {"last_step": job.expected_step, "processes": engine.communicator.world_size}
        engine.restore(saved, "resume", **facts)
        moved = changed_outputs(entry.get("probe", {}), ledger.entries[-1].get("probe", {}))
        if moved and (job.probe is not None or saved.run.get("data") == data):
            self._refuse([f"frozen module {name} computes something else" for name in moved])
        self._roll_back(saved, removed)
        folder = RunFolder(self.folder, job, engine, self.checkpoints)
        folder.add_entry(ledger.entries[-1])
        ledger.listener = folder.add_entry
        return folder

    def _roll_back(self, saved: Checkpoint, damaged: list[str]) -> None:
        """Remove all that was written after the checkpoint, except whole lines of the ledger."""
        folder = self.folder
        with writing(folder):
            os.truncate(folder / LEDGER, self.history.length)
            if (metrics := folder / METRICS).exists() and "metrics" in saved.run:
                with metrics.open("r+b") as file:
                    file.truncate(file.read(saved.run["metrics"]).rfind(b"\n") + 1)
            for name in damaged:
                if (folder / name).is_file():
                    (folder / name).replace(folder / f"{name}.damaged")
            for name, entry in self.checkpoints.files.items():
                if is_pending(folder, name, entry):
                    pending_path(folder / name).replace(folder / name)
            remove_leftovers(folder, self.checkpoints)

    def _network_edits(self, job: Job) -> Iterator[str]:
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
            f"Undo the change, {_START_ANEW}."
        )


def remove_leftovers(folder: Path, checkpoints: CheckpointManager) -> None:
    """Delete the files of interrupted writes, and those of ours that the ledger does not have."""
    patterns = {"": "", CHECKPOINTS: r"step-\d{8,}\.safetensors", FROZEN: r"\w{16}\.safetensors"}
    for part, pattern in patterns.items():
        for path in (folder / part).iterdir() if (folder / part).is_dir() else ():
            is_recorded = f"{part}/{path.name}" in checkpoints.files
            if (re.fullmatch(pattern, path.name) and not is_recorded) or is_leftover(path):
                path.unlink()


def _settings(text: bytes, job: Job) -> list[tuple[int, str]]:
    """Return a network's numbered lines, without spaces, comments, or keys that may change."""
    lines = decode_text(text).split("\n")
    bare = ("".join(line.partition("#")[0].split()) for line in lines)
    return [
        (number, line)
        for number, line in enumerate(bare, 1)
        if line and not line.startswith(";") and re.split("[=:]", line)[0] not in job.may_change
    ]
