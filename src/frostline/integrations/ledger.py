"""Write the ledger of a run that another library's trainer makes.

The folder has a run's record, ledger and metrics, and no weights: those stay the trainer's. Its
checkpoints are known by their digests, so a resumed run goes on from the entry that fits the model.

The folder is locked only while it is opened. The Trainer of transformers tells no callback of an
error, so a lasting lock would have a dead run called running.
"""

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from frostline import __version__
from frostline.codecs.files import replacing, writing
from frostline.codecs.weight_folders import LEDGER, RECORD
from frostline.errors import FormatError, TrainingError, some
from frostline.plan.planner import Planner
from frostline.proof.ledger import Entry, Event, Ledger, attempts
from frostline.run.folder import append_to, as_line, describe_plan
from frostline.run.lock import lock_folder
from frostline.run.saved_run import FORMAT, METRICS, DamagedError, SavedRun, read_lines
from frostline.tensors.digests import digest, file_digest
from frostline.tensors.shards import is_shard

_ELSEWHERE = "give FreezeCallback another folder as ledger="


class CallbackLedger:
    """Serves one call of the trainer, on rank 0. Its enforcer checks before each entry."""

    def __init__(self, folder: Path, planner: Planner, of_shards: Mapping[str, str]) -> None:
        """`of_shards` has the digests of sharded tensors, which all ranks compute beforehand."""
        self._folder, self._planner, self._of_shards = folder, planner, of_shards
        self._ledger, self._length = Ledger(), 0
        self._held: dict[str, tuple[str, int]] = {}
        """Each frozen tensor has its digest here, and the step since which it has been frozen."""
        self._logged_at = time.perf_counter()

    def open(
        self, step: int, frozen: Sequence[str], facts: Mapping[str, Any], is_retry: bool
    ) -> None:
        """Begin a ledger, or go on with the one that has the model's state at this step. `facts`
        are for the record. A retry may go on from the start, and not only from a checkpoint."""
        digests = self._digests()
        with lock_folder(self._folder, resume=True):
            if not (self._folder / RECORD).exists():
                self._begin(step, {name: digests[name] for name in frozen}, digests, facts)
            elif step or is_retry:
                self._resume(step, digests, facts)
            else:
                raise FormatError(
                    f"{self._folder}: already holds a run. Go on with it from one of the trainer's "
                    f"checkpoints, or {_ELSEWHERE}."
                )

    def follow(self, step: int, frozen: Sequence[str]) -> None:
        """Record that these tensors, and no others, are frozen from now on."""
        new = self._digests([name for name in frozen if name not in self._held])
        thawed = {name: self._held[name][0] for name in sorted(self._held.keys() - set(frozen))}
        # The record's plan does not show what the user thaws by requires_grad.
        by_hand = [name for name in thawed if self._planner.flags]
        if new or thawed:
            self._add("change", step, new, thawed, **({"unfrozen": by_hand} if by_hand else {}))

    def breach(self, step: int, names: Sequence[str]) -> None:
        self._add("breach", step, self._digests(names), {})

    def checkpoint(self, step: int) -> None:
        """Record the state that the trainer may later resume from."""
        frozen = {name: sha256 for name, (sha256, _) in self._held.items()}
        free = self._digests([name for name in self._stored() if name not in frozen])
        last = self._ledger.entries[-1]
        if (last["event"], last["step"], last["free"]) != ("checkpoint", step, free):
            self._add("checkpoint", step, frozen, free)

    def let_go(self, step: int, since: int) -> list[str]:
        """Stop holding what was frozen after `since`, and return those names."""
        late = [name for name, (_, first) in self._held.items() if first > since]
        if late:
            self._add("change", step, {}, {name: self._held[name][0] for name in late})
        return late

    def end(self, step: int, is_interrupted: bool) -> None:
        digests = self._digests()
        frozen = {name: digests.pop(name) for name in self._held}
        self.log(step)
        self._add("end", step, frozen, digests, interrupted=is_interrupted)

    def log(self, step: int, **values: Any) -> None:
        """Add a line of metrics, with the time since the last."""
        before, self._logged_at = self._logged_at, time.perf_counter()
        line = {"step": step, **values, "seconds": round(self._logged_at - before, 4)}
        append_to(self._folder / METRICS, as_line(line), sync=False)

    def _begin(
        self, step: int, frozen: dict[str, str], digests: dict[str, str], facts: Mapping[str, Any]
    ) -> None:
        record = {"format": FORMAT, "frostline": __version__, "torch": torch.__version__}
        record |= {"first_step": step, **facts, "phases": [], "network": None, "final": None}
        record |= describe_plan(self._planner, step)
        self._write(RECORD, json.dumps(record, indent=1).encode())
        self._write(METRICS, b"")
        free = {name: sha256 for name, sha256 in digests.items() if name not in frozen}
        self._hold(self._ledger.add("start", step, frozen, free))
        self._ledger.add("files", step, {}, {}, files={RECORD: file_digest(self._folder / RECORD)})
        self._length = self._write(LEDGER, b"".join(map(as_line, self._ledger.entries)))

    def _resume(self, step: int, digests: dict[str, str], facts: Mapping[str, Any]) -> None:
        try:
            saved = SavedRun.read(self._folder)
        except DamagedError as damage:
            self._refuse(str(damage), "Put back a copy of that file")
        record = saved.record
        if record.get("trainer") != facts["trainer"]:
            self._refuse("another trainer made the run that it holds", "Use that one")
        if record["plan"] != describe_plan(self._planner, record["first_step"])["plan"]:
            was = ", ".join(record["rules"]) or "no rules"
            self._refuse(f"the run began with other tensors frozen, and {was}", "Undo the change")
        history = self._history_of(saved.entries, step, digests)
        *_, latest = attempts(saved.entries)
        shared = [entry for entry in history if entry in latest]
        with writing(self._folder), (self._folder / LEDGER).open("r+b") as file:
            self._length = file.truncate(saved.length)
        kept = (line for line in read_lines(self._folder / METRICS) if line["step"] <= step)
        self._write(METRICS, b"".join(map(as_line, kept)))
        self._ledger.entries.append(saved.entries[-1])
        for entry in shared:
            self._hold(entry)
        now = {key: facts[key] for key in ("last_step", "processes")}
        self._add("resume", shared[-1]["step"], {}, {}, after=shared[-1]["link"], **now)
        # The checkpoint may be from an attempt that the latest one had abandoned.
        for entry in history[len(shared) :]:
            if entry["event"] in ("change", "checkpoint"):
                more = {key: entry[key] for key in ("unfrozen",) if key in entry}
                self._add(entry["event"], entry["step"], entry["frozen"], entry["free"], **more)

    def _history_of(self, entries: list[Entry], step: int, digests: dict[str, str]) -> list[Entry]:
        """Return the entries that led to the model's present state."""
        cause = f"it has no checkpoint of update {step}"
        for attempt in reversed(list(attempts(entries))):
            for place, entry in reversed(list(enumerate(attempt))):
                if entry["event"] in ("start", "checkpoint") and entry["step"] == step:
                    recorded = entry["frozen"] | entry["free"]
                    if recorded == digests:
                        return attempt[: place + 1]
                    other = (n for n in recorded | digests if recorded.get(n) != digests.get(n))
                    cause = f"{some(other, 3)} is not what it recorded after update {step}"
        self._refuse(cause, "Resume from a checkpoint of this run, with the same base model")

    def _refuse(self, cause: str, remedy: str) -> NoReturn:
        raise FormatError(
            f"{self._folder}: cannot go on with this ledger: {cause}. {remedy}, or {_ELSEWHERE}."
        )

    def _add(
        self, event: Event, step: int, frozen: dict[str, str], free: dict[str, str], **more: Any
    ) -> None:
        path = self._folder / LEDGER
        if not path.is_file() or path.stat().st_size != self._length:
            raise TrainingError(
                f"{path}: was changed or removed while this run was writing it. Give each run a "
                "folder of its own."
            )
        self._hold(entry := self._ledger.add(event, step, frozen, free, **more))
        self._length = append_to(path, as_line(entry), sync=True)

    def _hold(self, entry: Entry) -> None:
        for name, sha256 in entry["frozen"].items():
            self._held.setdefault(name, (sha256, entry["step"]))
        for name in entry["free"]:
            self._held.pop(name, None)

    def _stored(self) -> dict[str, torch.Tensor]:
        return self._planner.model_index.stored()

    def _digests(self, names: Sequence[str] | None = None) -> dict[str, str]:
        stored = self._stored()
        wanted = stored if names is None else names
        return {n: self._of_shards[n] if is_shard(stored[n]) else digest(stored[n]) for n in wanted}

    def _write(self, name: str, content: bytes) -> int:
        with replacing(self._folder / name) as partial:
            return partial.write_bytes(content)
