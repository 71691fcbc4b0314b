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
from frostline._torch_compat import class_of
from frostline.codecs.base_record import BASE
from frostline.codecs.files import replacing, writing
from frostline.codecs.tensor_files import write_safetensors
from frostline.codecs.weight_folders import LEDGER, RECORD
from frostline.engine.managed import ManagedEngine
from frostline.plan.descriptions import describe_rule
from frostline.plan.planner import Planner
from frostline.proof.ledger import Entry, Event
from frostline.run.best_score import Score
from frostline.run.checkpoints import CheckpointManager, checkpoint_name
from frostline.run.job import Job
from frostline.run.saved_run import AVERAGE, FORMAT, METRICS, pending_path
from frostline.tensors.digests import file_digest


def describe_modules(model: nn.Module) -> dict[str, str]:
    """Return each module's class and `extra_repr`, by name."""
    return {
        name: describe_rule(f"{class_of(module).__name__}({module.extra_repr()})")[1:-1]
        for name, module in model.named_modules()
        if name
    }


def describe_plan(planner: Planner, first_step: int) -> dict[str, Any]:
    """Return the part of a run's record that follows from the model and the rules."""
    index = planner.model_index
    stored = index.stored()
    return {
        "layers": describe_modules(index.model),
        "shapes": {name: list(tensor.shape) for name, tensor in index.parameters.items()},
        "plan": [
            {"step": step, "frozen": [n for n in plan.frozen | plan.packed if n in stored]}
            for step in planner.turning_points(first_step)
            for plan in [planner.steady(step)]
        ],
    } | ({"adaptive": planner.decisions.describe(stored)} if planner.decisions else {})


def describe_settings(job: Job, engine: ManagedEngine) -> dict[str, Any]:
    """Return the part of a run's record that observers are told too."""
    return {
        "frostline": __version__,
        "torch": str(torch.__version__),
        "seed": engine.clock.seed,
        "first_step": job.first_step,
        "last_step": job.expected_step,
        "processes": engine.communicator.world_size,
        "sources": dict(job.sources),
        "rules": [repr(rule) for rule in engine.planner.rules],
        "phases": list(job.phases),
    }


class RunFolder:
    """Writes the files of a run. Only rank 0 has one."""

    def __init__(
        self, path: Path, job: Job, engine: ManagedEngine, checkpoints: CheckpointManager
    ) -> None:
        self.path, self._job, self._engine, self.checkpoints = path, job, engine, checkpoints
        self._ledger = engine.integrity.ledger

    def begin(self) -> None:
        files = {RECORD: json.dumps(self._record(), indent=1).encode(), METRICS: b""}
        files |= dict([self._job.network] if self._job.network else []) | dict(self._job.files)
        files |= {BASE: self._job.base.as_text()} if self._job.base else {}
        for name, content in files.items():
            self.write(name, content)
        digests = {name: file_digest(self.path / name) for name in files if name != METRICS}
        self._ledger.add("files", self._engine.steps, {}, {}, files=digests)
        self.write(LEDGER, b"".join(map(as_line, self._ledger.entries)))
        self._ledger.listener = self.add_entry

    def add_entry(self, entry: Entry) -> None:
        """Append to the ledger, and then delete the files that it removes."""
        self.append(LEDGER, as_line(entry), sync="files" in entry or "removed" in entry)
        self.checkpoints.apply(entry)
        self.checkpoints.delete(entry.get("removed", ()))

    def log(self, metrics: Mapping[str, Any]) -> None:
        self.append(METRICS, as_line(metrics), sync=False)

    def save_checkpoint(self, **run_state: Any) -> None:
        if checkpoint_name(self._engine.steps) not in self.checkpoints.files:
            logged = self.append(METRICS, b"", sync=True)
            saved, entry = self._engine.checkpoint(**run_state, metrics=logged)
            stored = self.checkpoints.save(saved, entry, self._job.base)
            self._ledger.add("checkpoint", **entry, **stored)

    def is_best(self, score: Score) -> bool:
        best = self.checkpoints.best
        before = Score(score.key, best[1][score.key]) if best and score.key in best[1] else None
        return not math.isnan(score.value) and (before is None or score.merit >= before.merit)

    def mark_best(self, score: Score) -> None:
        """Record this update's checkpoint as the best."""
        step = self._engine.steps
        removed = self.checkpoints.unneeded_if_best(checkpoint_name(step))
        self._ledger.add("files", step, {}, {}, best={score.key: score.value}, removed=removed)

    def finish(self, is_interrupted: bool) -> None:
        name, steps = self._job.final_name, self._engine.steps
        entry = self._engine.integrity.full_entry(steps)
        if self._engine.planner.averages:
            write = self._job.base.write_rest if self._job.base else write_safetensors
            write(pending_path(self.path / AVERAGE), self._engine.averaged_tensors())
            self._publish(AVERAGE, "files", step=steps, frozen={}, free={})
        self._job.write_final(pending_path(self.path / name), steps)
        self._publish(name, "end", **entry, interrupted=is_interrupted)

    def _publish(self, name: str, event: Event, **entry: Any) -> None:
        pending = pending_path(self.path / name)
        self._ledger.add(event, **entry, files={name: file_digest(pending)})
        with writing(self.path / name):
            pending.replace(self.path / name)

    def _record(self) -> dict[str, Any]:
        job = self._job
        return {
            "format": FORMAT,
            **describe_settings(job, self._engine),
            "network": job.network and job.network[0],
            "final": job.final_name,
            **describe_plan(self._engine.planner, job.first_step),
        }

    def write(self, name: str, content: bytes) -> None:
        with replacing(self.path / name) as partial:
            partial.write_bytes(content)

    def append(self, name: str, content: bytes, sync: bool) -> int:
        return append_to(self.path / name, content, sync)


def append_to(path: Path, content: bytes, sync: bool) -> int:
    """Append to a file, and return its new length."""
    with writing(path), path.open("ab") as file:
        file.write(content)
        file.flush()
        if sync:
            os.fsync(file.fileno())
        return file.tell()


def as_line(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value).encode() + b"\n"
