"""Read the images of a table's column: paths, or the bytes that Parquet and `datasets` hold."""

import io
import os
import re
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from frostline.codecs.tables.table import DataTable
from frostline.data.datasets.image_list import spellings
from frostline.data.decoding import decode
from frostline.data.images import Pixels, read_image
from frostline.errors import FormatError, some, warn

_ADDED_ENDINGS = (".jpg", ".png", ".jpeg", ".tif", ".JPG", ".JPEG")
_TRIALS, _MOST_FOLDERS = 8, 200


def holds_images(table: DataTable, column: str) -> bool:
    """A column of names counts too, if images near the table have them before their endings."""
    if table.kinds[column] == "image":
        return True
    names = _trials(table, column)
    are_names = bool(names) and all(re.fullmatch(r"[\w./\\-]{1,200}", name) for name in names)
    is_distinct = len({*map(str, values := table.sample(column))}) > len(values) / 2
    return are_names and is_distinct and bool(_folders(table, names, len(names)))


class ImageColumn:
    """Paths start from the table's folder, the working directory, or a folder near the table."""

    def __init__(self, table: DataTable, column: str) -> None:
        self._table, self._column = table, column
        trials, self._old = _trials(table, column), ""
        if not (found := _folders(table, trials, 1)) and (move := _moved(table, trials)):
            self._old, found = move[0], [move[1]]
            warn(
                f"{table.source}: {self._old} is not there, so its images are read from {move[1]}."
            )
        named = [one for one in found if Path(table.source).stem.lower() in one.name.lower()]
        if len(found) > 1 and len(named) != 1 and found[0] not in (table.folder, Path()):
            raise FormatError(
                f'{table.source}: the images of "{column}" could be those in '
                f"{some(map(str, found))}. Put the folder's name before each."
            )
        is_direct = found and found[0] in (table.folder, Path())
        self._folders = [*(found if is_direct else named or found)[:1], table.folder, Path()]

    def read(self, number: int) -> Pixels:
        (value,), place = self._table.row(number, [self._column]), self._table.place(number)
        if (stored := _bytes(value)) is not None:
            if (image := decode(io.BytesIO(stored), 3, place)) is None:
                raise FormatError(
                    f'{place}: "{self._column}" cannot be read as an image: it is damaged or of an '
                    "unknown kind. Replace it, or remove the row."
                )
            return np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), np.uint8)
        path = self.path(number)
        assert path
        try:
            return read_image(path)
        except FormatError as cause:
            raise FormatError(f"{place}: {cause}") from cause

    def path(self, number: int) -> Path | None:
        """Return the row's file, or None if the table holds the image itself."""
        (value,), place = self._table.row(number, [self._column]), self._table.place(number)
        if _bytes(value) is not None:
            return None
        if not (entry := _entry(value)):
            raise FormatError(
                f'{place}: "{self._column}" is empty. Name an image, or remove the row.'
            )
        if re.match(r"\w\w+://", entry):
            raise FormatError(f"{place}: {entry[:200]} is a link. Download it, and give its path.")
        inner = entry.replace("\\", "/").removeprefix(self._old) if self._old else entry
        if path := next(filter(None, (_file(folder, inner) for folder in self._folders)), None):
            return path
        raise FormatError(
            f"{place}: image {entry[:200]} is found neither from {self._folders[0]} nor from the "
            "working directory. Correct the path, or remove the row."
        )

    def identity(self, number: int) -> str | bytes:
        (value,) = self._table.row(number, [self._column])
        return _bytes(value) or _entry(value)


def _bytes(value: Any) -> bytes | None:
    inner = value.get("bytes") if isinstance(value, dict) else value
    return inner if isinstance(inner, bytes) else None


def _entry(value: Any) -> str:
    inner = value.get("path") if isinstance(value, dict) else value
    return "" if inner is None else str(inner).strip()


def _trials(table: DataTable, column: str) -> list[str]:
    values = [value for value in table.sample(column) if _bytes(value) is None]
    return [_entry(value) for value in values[:: len(values) // _TRIALS or 1]]


def _file(folder: Path, entry: str) -> Path | None:
    for spelling in (
        entry,
        *spellings(entry.replace("\\", "/")),
        *(entry + e for e in _ADDED_ENDINGS),
    ):
        if os.path.isfile(path := folder / spelling):  # noqa: PTH113 - Path's raises on long names.
            return path
    return None


def _folders(table: DataTable, entries: list[str], least: int) -> list[Path]:
    """Return the folders that have the most of these images, if that is at least `least`."""
    if not entries:
        return []
    inner = _inner(table.folder)
    nearby = [table.folder, Path(), *inner, *(deep for one in inner for deep in _inner(one))]
    tried = entries[:1] if least > 1 else entries
    counts = {
        folder: sum(_file(folder, entry) is not None for entry in entries)
        for folder in (*nearby[:_MOST_FOLDERS], table.folder / "..")
        if any(_file(folder, entry) for entry in tried)
    }
    most = max([least, *counts.values()])
    return [folder for folder, count in counts.items() if count == most]


def _moved(table: DataTable, entries: list[str]) -> tuple[str, Path] | None:
    """Of paths from another place or machine, return the shortest start that a folder near the
    table can stand for, and that folder."""
    paths = [entry.replace("\\", "/") for entry in entries]
    if not all(re.match(r"([A-Za-z]:|~|\.\.)?/", path) for path in paths):
        return None
    for end in (match.end() for path in paths[:1] for match in re.finditer("/+", path[:1024])):
        if any(path[:end] != paths[0][:end] for path in paths):
            break
        found = _folders(table, [path[end:] for path in paths], len(paths))
        if len(found) == 1 or found[:1] == [table.folder]:
            return paths[0][:end], found[0]
    return None


def _inner(folder: Path) -> list[Path]:
    _, names, _ = next(os.walk(folder), ("", list[str](), None))
    return [folder / name for name in sorted(names) if name[0] not in "._"][:_MOST_FOLDERS]
