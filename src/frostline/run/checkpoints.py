"""Keep a run's latest few checkpoints and its best. Frozen tensors are stored once, beside them.

The ledger alone says what is here. A file is written before the entry that names it, and deleted
after the one that removes it, so a kill can leave a file too many, and never one too few.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from frostline.codecs.base_record import BaseRecord
from frostline.codecs.tensor_files import write_safetensors
from frostline.codecs.weight_folders import CHECKPOINTS
from frostline.engine.checkpoint import Checkpoint
from frostline.proof.ledger import Entry
from frostline.run.saved_run import FROZEN, update_files
from frostline.tensors.digests import digest, file_digest


def checkpoint_name(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step:08d}.safetensors"


class CheckpointManager:
    def __init__(self, folder: Path, keep: int, entries: Iterable[Entry] = ()) -> None:
        self._folder, self._keep = folder, keep
        self.files: dict[str, Entry] = {}
        self._best: list[Entry] = []
        self.trouble_since: int | None = None
        """While a run may be diverging, the last checkpoint up to this update is kept too."""
        for entry in entries:
            self.apply(entry)

    def apply(self, entry: Entry) -> None:
        update_files(self.files, entry)
        self._best += [entry] if "best" in entry else []
        self._best = [e for e in self._best if checkpoint_name(e["step"]) in self.files]

    @property
    def names(self) -> list[str]:
        """Return the checkpoints' names, oldest first."""
        names = (name for name in self.files if name.startswith(f"{CHECKPOINTS}/"))
        return sorted(names, key=lambda name: self.files[name]["step"])

    @property
    def best(self) -> tuple[str, dict[str, float]] | None:
        """Return the best checkpoint, and the score that it was picked by."""
        entry = self._best[-1] if self._best else None
        return (checkpoint_name(entry["step"]), entry["best"]) if entry else None

    @property
    def last_healthy(self) -> str | None:
        """Return the latest checkpoint from before any sign that the run is diverging."""
        since = math.inf if self.trouble_since is None else self.trouble_since
        return next((n for n in self.names[::-1] if self.files[n]["step"] <= since), None)

    def save(
        self, saved: Checkpoint, state: Mapping[str, Any], base: BaseRecord | None = None
    ) -> dict[str, Any]:
        """Write a checkpoint and its newly frozen tensors. Return the rest of its ledger entry."""
        name, digests = checkpoint_name(saved.steps), state["frozen"] | state["free"]
        if base:
            rest = {k: t for k, t in saved.model.items() if not base.supplies(k, digests[k])}
            saved = replace(saved, model=rest, base=base.as_data())
        stored_in = {
            (key, entry["frozen"][key]): file
            for file, entry in self.files.items()
            for key in entry.get("holds", {}).get(file, ())
        }
        found: dict[str, list[str]] = {}
        for key in saved.model:
            if file := stored_in.get((key, digests[key])):
                found.setdefault(file, []).append(key)
        stored = (key for key in saved.frozen + saved.packed if key in saved.model)
        frozen = [key for key in stored if key in state["frozen"]]
        fresh = {key: digests[key] for key in frozen if (key, digests[key]) not in stored_in}
        holds = {}
        if fresh:
            label = hashlib.sha256(json.dumps(fresh).encode()).hexdigest()[:16]
            holds[file := f"{FROZEN}/{label}.safetensors"] = list(fresh)
            write_safetensors(self._folder / file, {key: saved.model[key] for key in fresh})
        found |= holds
        saved.write(self._folder / name, digests, {f"../{p}": keys for p, keys in found.items()})
        files = {file: file_digest(self._folder / file) for file in (*holds, name)}
        kept = [*self.names, name][-self._keep :]
        removed = self._unneeded([*kept, *(self.best or ())[:1]], found)
        return {"files": files, "holds": holds, "needs": list(found), "removed": removed}

    def unneeded_if_best(self, name: str) -> list[str]:
        """Return the files that are no longer needed once this checkpoint is the best."""
        return self._unneeded([*self.names[-self._keep :], name], ())

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self._folder / name).unlink(missing_ok=True)

    def check_file(self, name: str) -> str | None:
        """Return what is wrong with a file, judged by its digest in the ledger."""
        if not (self._folder / name).is_file():
            return f"{name} is missing"
        is_whole = file_digest(self._folder / name) == self.files[name]["files"][name]
        return None if is_whole else f"{name} is damaged"

    def repair(self, file: str, model: Mapping[str, Tensor]) -> bool:
        """Write frozen tensors again, if the model still has their very bytes."""
        entry = self.files[file]
        keys = entry["holds"][file]
        if not all(key in model and digest(model[key]) == entry["frozen"][key] for key in keys):
            return False
        write_safetensors(self._folder / file, {key: model[key] for key in keys})
        return self.check_file(file) is None

    def _unneeded(self, kept: Iterable[Any], needed: Iterable[str]) -> list[str]:
        keeping = {*kept, *needed}
        if self.trouble_since is not None and self.last_healthy:
            keeping.add(self.last_healthy)
        keeping |= {file for n in keeping for file in self.files.get(n, {}).get("needs", ())}
        ours = (name for name in self.files if name.startswith((f"{CHECKPOINTS}/", f"{FROZEN}/")))
        return [name for name in ours if name not in keeping]
