"""A run's folder. The ledger has the digest of each file that holds tensors or the plan."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from frostline import __version__
from frostline.codecs.files import replacing
from frostline.codecs.tensor_files import write_safetensors
from frostline.engine.engine import Engine
from frostline.errors import FormatError
from frostline.proof.digests import file_digest
from frostline.run.job import Job

FORMAT = 1
RECORD, LEDGER, METRICS, CHECKPOINTS = "run.json", "ledger.jsonl", "metrics.jsonl", "checkpoints"
AVERAGE = "average.safetensors"
KEPT_CHECKPOINTS = 2


def require_free(path: Path) -> None:
    """A run gets a folder of its own, so that it can overwrite nothing."""
    nearest = next(p for p in (path, *path.absolute().parents) if os.path.exists(p))  # noqa: PTH110
    if not nearest.is_dir():
        raise FormatError(f"{nearest}: is a file, not a folder. Choose another place for the run.")
    if not os.access(nearest, os.W_OK):
        raise FormatError(f"{nearest}: may not be written to. Choose another place for the run.")
    if nearest == path and any(path.iterdir()):
        holds = "already holds a run" if (path / RECORD).exists() else "is not empty"
        raise FormatError(f"{path}: {holds}. Choose another folder, or move this one away.")


class RunFolder:
    def __init__(self, path: Path, job: Job, engine: Engine) -> None:
        require_free(path)
        self.path, self._job, self._engine = path, job, engine
        self._ledger = engine._witness.ledger
        self._checkpoints: list[str] = []
        files = {RECORD: json.dumps(self._record(), indent=1).encode()}
        files |= dict([job.network] if job.network else [])
        for name, content in files.items():
            with replacing(path / name) as partial:
                partial.write_bytes(content)
        self._ledger.add("files", engine.steps, {}, {}, files=self._digests(*files))
        for entry in self._ledger.entries:
            self._append(LEDGER, entry)
        self._ledger.listener = lambda entry: self._append(LEDGER, entry)

    def log(self, metrics: Mapping[str, Any]) -> None:
        self._append(METRICS, metrics)

    def checkpoint(self) -> None:
        name = f"{CHECKPOINTS}/step-{self._engine.steps:08d}.safetensors"
        if name in self._checkpoints:
            return
        survey = self._engine._write_checkpoint(self.path / name)
        names = [*self._checkpoints, name]
        old, self._checkpoints = names[:-KEPT_CHECKPOINTS], names[-KEPT_CHECKPOINTS:]
        self._ledger.add("checkpoint", **survey, files=self._digests(name), removed=old)
        for stale in old:
            (self.path / stale).unlink(missing_ok=True)

    def finish(self) -> Path:
        self.checkpoint()
        name, steps = self._job.final_name, self._engine.steps
        survey = self._engine._witness.survey(steps)
        self._job.write_final(self.path / name, steps)
        if self._engine._planner.averages:
            write_safetensors(self.path / AVERAGE, self._engine._averaged_tensors())
            self._ledger.add("files", steps, {}, {}, files=self._digests(AVERAGE))
        self._ledger.add("end", **survey, files=self._digests(name))
        return self.path / name

    def _record(self) -> dict[str, Any]:
        job, planner = self._job, self._engine._planner
        stored = planner.inventory.stored()
        return {
            "format": FORMAT,
            "frostline": __version__,
            "torch": torch.__version__,
            "seed": self._engine._clock.seed,
            "first_step": job.first_step,
            "last_step": job.last_step,
            "sources": dict(job.sources),
            "network": job.network and job.network[0],
            "final": job.final_name,
            "rules": [repr(rule) for rule in planner.rules],
            "phases": list(job.phases),
            "plan": [
                {"step": step, "frozen": [n for n in planner.certain(step).frozen if n in stored]}
                for step in planner.turning_points(job.first_step)
            ],
        }

    def _digests(self, *names: str) -> dict[str, str]:
        return {name: file_digest(self.path / name) for name in names}

    def _append(self, name: str, line: Mapping[str, Any]) -> None:
        try:
            with (self.path / name).open("a") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as cause:
            raise FormatError(
                f"{self.path / name}: cannot write: {cause.strerror}. Free some space; "
                "the last checkpoint is whole."
            ) from cause
