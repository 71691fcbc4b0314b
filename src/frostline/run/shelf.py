"""A run's checkpoints: the latest few and the best. What is frozen is stored once, beside them.

The ledger alone says what is here. A file is written before the entry that names it, and deleted
after the one that removes it, so a kill can leave a file too many, and never one too few.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from frostline.codecs.tensor_files import write_safetensors
from frostline.codecs.weight_folders import CHECKPOINTS
from frostline.engine.checkpoint import Checkpoint
from frostline.proof.digests import digest, file_digest
from frostline.proof.ledger import Entry
from frostline.run.history import FROZEN, note_files


def name_for(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step:08d}.safetensors"


class Shelf:
    def __init__(self, folder: Path, keep: int, entries: Iterable[Entry] = ()) -> None:
        self._folder, self._keep = folder, keep
        self.files: dict[str, Entry] = {}
        self._best: list[Entry] = []
        for entry in entries:
            self.follow(entry)

    def follow(self, entry: Entry) -> None:
        note_files(self.files, entry)
        self._best += [entry] if "best" in entry else []
        self._best = [e for e in self._best if name_for(e["step"]) in self.files]

    @property
    def checkpoints(self) -> list[str]:
        """Oldest first."""
        names = (name for name in self.files if name.startswith(f"{CHECKPOINTS}/"))
        return sorted(names, key=lambda name: self.files[name]["step"])

    @property
    def best(self) -> tuple[str, dict[str, float]] | None:
        """The checkpoint, and the score that it was picked by."""
        return (name_for(self._best[-1]["step"]), self._best[-1]["best"]) if self._best else None

    def put(self, saved: Checkpoint, survey: Mapping[str, Any]) -> dict[str, Any]:
        """Write it. Returns the rest of its entry."""
        name, digests = name_for(saved.steps), survey["frozen"] | survey["free"]
        homes = {
            (key, entry["frozen"][key]): pack
            for pack, entry in self.files.items()
            for key in entry.get("holds", {}).get(pack, ())
        }
        found: dict[str, list[str]] = {}
        for key in saved.model:
            if pack := homes.get((key, digests[key])):
                found.setdefault(pack, []).append(key)
        frozen = [key for key in saved.frozen if key in saved.model and key in survey["frozen"]]
        fresh = {key: digests[key] for key in frozen if (key, digests[key]) not in homes}
        holds = {}
        if fresh:
            label = hashlib.sha256(json.dumps(fresh).encode()).hexdigest()[:16]
            holds[pack := f"{FROZEN}/{label}.safetensors"] = list(fresh)
            write_safetensors(self._folder / pack, {key: saved.model[key] for key in fresh})
        found |= holds
        saved.write(self._folder / name, digests, {f"../{p}": keys for p, keys in found.items()})
        files = {file: file_digest(self._folder / file) for file in (*holds, name)}
        kept = [*self.checkpoints, name][-self._keep :]
        removed = self._spare([*kept, *(self.best or ())[:1]], found)
        return {"files": files, "holds": holds, "needs": list(found), "removed": removed}

    def outranked_by(self, name: str) -> list[str]:
        """What is no longer needed once this is the best."""
        return self._spare([*self.checkpoints[-self._keep :], name], ())

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self._folder / name).unlink(missing_ok=True)

    def fault_in(self, name: str) -> str | None:
        """Of a file, by its digest in the ledger."""
        if not (self._folder / name).is_file():
            return f"{name} is missing"
        is_whole = file_digest(self._folder / name) == self.files[name]["files"][name]
        return None if is_whole else f"{name} is damaged"

    def mend(self, pack: str, model: Mapping[str, Tensor]) -> bool:
        """Write frozen tensors again, if the model still has their very bytes."""
        entry = self.files[pack]
        keys = entry["holds"][pack]
        if not all(key in model and digest(model[key]) == entry["frozen"][key] for key in keys):
            return False
        write_safetensors(self._folder / pack, {key: model[key] for key in keys})
        return self.fault_in(pack) is None

    def _spare(self, kept: Iterable[Any], needed: Iterable[str]) -> list[str]:
        keeping = {*kept, *needed}
        keeping |= {pack for n in keeping for pack in self.files.get(n, {}).get("needs", ())}
        ours = (name for name in self.files if name.startswith((f"{CHECKPOINTS}/", f"{FROZEN}/")))
        return [name for name in ours if name not in keeping]
