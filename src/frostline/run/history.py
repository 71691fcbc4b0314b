"""Read a run's own account of itself: its record and its ledger."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from frostline.codecs.weight_folders import LEDGER, RECORD
from frostline.errors import FormatError
from frostline.proof import ledger
from frostline.proof.digests import file_digest
from frostline.proof.ledger import Entry

FORMAT = 2
METRICS, FROZEN, AVERAGE = "metrics.jsonl", "frozen", "average.safetensors"


class DamagedError(Exception):
    """The account cannot be trusted."""


@dataclass(frozen=True)
class History:
    record: dict[str, Any]
    entries: list[Entry]
    length: int
    """Of the ledger in bytes, without a last line that a kill or a full disk has cut short."""

    @classmethod
    def read(cls, folder: Path) -> "History":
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
        if line := ledger.first_broken_link(entries):
            raise DamagedError(f"{LEDGER} was edited, or has lost lines, at line {line}")
        vouched = [entry["files"][RECORD] for entry in entries if RECORD in entry.get("files", ())]
        if vouched != [file_digest(folder / RECORD)]:
            raise DamagedError(f"{RECORD} is not the plan that the ledger recorded")
        return cls(record, entries, len(whole))

    def files(self) -> dict[str, Entry]:
        """Those that should be there, each with the entry that wrote it."""
        found: dict[str, Entry] = {}
        for entry in self.entries:
            note_files(found, entry)
        return found


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Of a file that the proof does not rest on: those lines that are whole and have a step."""
    with suppress(OSError), path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                continue
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line


def note_files(files: dict[str, Entry], entry: Entry) -> None:
    for name in entry.get("removed", ()):
        files.pop(name, None)
    files.update(dict.fromkeys(entry.get("files", ()), entry))


def pending(path: Path) -> Path:
    """Where a result waits, whole, until the ledger has it. So a kill spoils neither it nor the
    result that it replaces."""
    return path.with_name(f".pending-{path.name}")


def place_of(folder: Path, name: str, entry: Entry) -> Path:
    waiting = pending(folder / name)
    is_it = waiting.is_file() and file_digest(waiting) == entry["files"][name]
    return waiting if is_it else folder / name
