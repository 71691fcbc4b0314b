"""Read a run's record and its ledger from its folder, and check that they belong together."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from frostline.codecs.weight_folders import LEDGER, RECORD
from frostline.errors import FormatError
from frostline.plan.decisions import require_known_format
from frostline.proof import ledger
from frostline.proof.ledger import Entry
from frostline.tensors.digests import file_digest

FORMAT = 2
METRICS, FROZEN, AVERAGE = "metrics.jsonl", "frozen", "average.safetensors"


class DamagedError(Exception):
    """The record or the ledger cannot be trusted."""


@dataclass(frozen=True)
class SavedRun:
    record: dict[str, Any]
    entries: list[Entry]
    length: int
    """This is the ledger's size in bytes, without a last line that was cut short."""

    @classmethod
    def read(cls, folder: Path) -> "SavedRun":
        name = RECORD
        try:
            record = dict(json.loads((folder / name).read_bytes()))
            name = LEDGER
            text = (folder / name).read_bytes()
            whole = text[: text.rfind(b"\n") + 1]
            entries = [dict(json.loads(line)) for line in whole.splitlines()]
        except (OSError, ValueError, TypeError) as cause:
            raise DamagedError(f"{name} is missing or cannot be read: {cause}") from cause
        for part, known in ((record, FORMAT), *((entry, ledger.FORMAT) for entry in entries)):
            if isinstance(part.get("format"), int) and part["format"] > known:
                raise FormatError(
                    f"{folder}: written in format {part['format']}, which is newer than this "
                    "frostline. Upgrade frostline."
                )
        for stored in (record.get("adaptive"), *(entry.get("decision") for entry in entries)):
            require_known_format(stored, folder)
        if line := ledger.first_broken_link(entries):
            raise DamagedError(f"{LEDGER} was edited, or has lost lines, at line {line}")
        recorded = [entry["files"][RECORD] for entry in entries if RECORD in entry.get("files", ())]
        if recorded != [file_digest(folder / RECORD)]:
            raise DamagedError(f"{RECORD} is not the plan that the ledger recorded")
        return cls(record, entries, len(whole))

    def files(self) -> dict[str, Entry]:
        """Return the files that should be there, each with the entry that wrote it."""
        found: dict[str, Entry] = {}
        for entry in self.entries:
            update_files(found, entry)
        return found


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines that are whole and have a step. Nothing that is proved may rest on this."""
    with suppress(OSError), path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                continue
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line


def update_files(files: dict[str, Entry], entry: Entry) -> None:
    for name in entry.get("removed", ()):
        files.pop(name, None)
    files.update(dict.fromkeys(entry.get("files", ()), entry))


def pending_path(path: Path) -> Path:
    """Return the temporary name that a result keeps until the ledger has it, so that a kill damages
    neither it nor the result that it replaces."""
    return path.with_name(f".pending-{path.name}")


def is_pending(folder: Path, name: str, entry: Entry) -> bool:
    """Return whether the file that the entry records is still under its pending name only."""
    sha256, paths = entry["files"][name], (pending_path(folder / name), folder / name)
    with suppress(FileNotFoundError):
        if file_digest(paths[0]) == sha256:
            return not paths[1].is_file() or file_digest(paths[1]) != sha256
    return False
