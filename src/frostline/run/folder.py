"""Write a run's folder. The ledger has the digest of each file that holds tensors or the plan."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from frostline import __version__
from frostline.codecs.files import replacing, writing
from frostline.codecs.tensor_files import write_safetensors
from frostline.codecs.weight_folders import LEDGER, RECORD
from frostline.engine.engine import Engine
from frostline.plan.outline import of_rule
from frostline.proof.digests import file_digest
from frostline.proof.ledger import Entry, Event
from frostline.run.board import Board
from frostline.run.history import AVERAGE, FORMAT, METRICS, pending
from frostline.run.job import Job
from frostline.run.shelf import Shelf, name_for


def layers_of(model: nn.Module) -> dict[str, str]:
    """What each module is, as far as it says."""
    return {
        name: of_rule(f"{type(module).__name__}({module.extra_repr()})")[1:-1]
        for name, module in model.named_modules()
        if name
    }


class RunFolder:
    """On rank 0."""

    def __init__(self, path: Path, job: Job, engine: Engine, shelf: Shelf) -> None:
        self.path, self._job, self._engine, self.shelf = path, job, engine, shelf
        self._ledger = engine._witness.ledger
        self.board: Board | None = None

    def begin(self) -> None:
        files = {RECORD: json.dumps(self._record(), indent=1).encode(), METRICS: b""}
        files |= dict([self._job.network] if self._job.network else []) | dict(self._job.files)
        for name, content in files.items():
            self.write(name, content)
        del files[METRICS]
        self._ledger.add("files", self._engine.steps, {}, {}, files=self._digests(*files))
        self.write(LEDGER, b"".join(map(as_line, self._ledger.entries)))
        self._ledger.listener = self.enter

    def enter(self, entry: Entry) -> None:
        """Append to the ledger, and then delete the files that it removes."""
        self.append(LEDGER, as_line(entry), sync="files" in entry or "removed" in entry)
        self.shelf.follow(entry)
        self.shelf.delete(entry.get("removed", ()))

    def log(self, metrics: Mapping[str, Any]) -> None:
        self.append(METRICS, as_line(metrics), sync=False)
        if self.board:
            self.board.log(metrics)

    def checkpoint(self, **facts: Any) -> None:
        if name_for(self._engine.steps) not in self.shelf.files:
            logged = self.append(METRICS, b"", sync=True)
            saved, survey = self._engine._checkpoint(**facts, metrics=logged)
            self._ledger.add("checkpoint", **survey, **self.shelf.put(saved, survey))

    def is_best(self, name: str, score: float) -> bool:
        """`name` has a `-` before it if lower is better."""
        sign, best = -1 if name.startswith("-") else 1, self.shelf.best
        before = best[1].get(name) if best else None
        return not math.isnan(score) and (before is None or sign * score >= sign * before)

    def mark_best(self, name: str, score: float) -> None:
        """This update's checkpoint."""
        step = self._engine.steps
        removed = self.shelf.outranked_by(name_for(step))
        self._ledger.add("files", step, {}, {}, best={name: score}, removed=removed)

    def finish(self) -> None:
        name, steps = self._job.final_name, self._engine.steps
        survey = self._engine._witness.survey(steps)
        if self._engine._planner.averages:
            write_safetensors(pending(self.path / AVERAGE), self._engine._averaged_tensors())
            self._publish(AVERAGE, "files", step=steps, frozen={}, free={})
        self._job.write_final(pending(self.path / name), steps)
        self._publish(name, "end", **survey)

    def _publish(self, name: str, event: Event, **entry: Any) -> None:
        waiting = pending(self.path / name)
        self._ledger.add(event, **entry, files={name: file_digest(waiting)})
        with writing(self.path / name):
            waiting.replace(self.path / name)

    def _record(self) -> dict[str, Any]:
        job, planner = self._job, self._engine._planner
        stored = planner.inventory.stored()
        return {
            "format": FORMAT,
            "frostline": __version__,
            "torch": torch.__version__,
            "seed": self._engine._clock.seed,
            "first_step": job.first_step,
            "last_step": job.expected_step,
            "processes": self._engine._replicas.world,
            "sources": dict(job.sources),
            "network": job.network and job.network[0],
            "final": job.final_name,
            "rules": [repr(rule) for rule in planner.rules],
            "phases": list(job.phases),
            "layers": layers_of(job.model),
            "plan": [
                {"step": step, "frozen": [n for n in planner.certain(step).frozen if n in stored]}
                for step in planner.turning_points(job.first_step)
            ],
        }

    def _digests(self, *names: str) -> dict[str, str]:
        return {name: file_digest(self.path / name) for name in names}

    def write(self, name: str, content: bytes) -> None:
        with replacing(self.path / name) as partial:
            partial.write_bytes(content)

    def append(self, name: str, content: bytes, sync: bool) -> int:
        """Returns the file's length."""
        with writing(self.path / name), (self.path / name).open("ab") as file:
            file.write(content)
            file.flush()
            if sync:
                os.fsync(file.fileno())
            return file.tell()


def as_line(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value).encode() + b"\n"
