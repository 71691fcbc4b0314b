"""A table: named columns, and rows that can be read in any order without being held in memory."""

import marshal
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from threading import Lock
from typing import Any

from frostline.codecs.tables.values import Kind, kind_of
from frostline.errors import FormatError

Row = list[Any] | tuple[Any, ...]
"""Values in the order of the columns. A row may end early."""

MOST_ROW_BYTES = 16 * 2**20
_ROWS_AT_ONCE, _SAMPLED_ROWS, _TRIAL_ROWS = 64, 1000, 50


@dataclass(frozen=True, kw_only=True)
class DataTable:
    """Values are None, booleans, numbers, strings, bytes, lists and dicts. CSV has only strings."""

    source: str
    folder: Path
    """Paths in the cells start here."""
    columns: Sequence[str]
    length: int
    read: Callable[[int, int], Sequence[Row]]
    """This returns the rows from a start up to a stop. Several threads may call it."""
    place: Callable[[int], str]
    """This names a row in messages, by its file and its line or number."""
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The file itself gives these names to the numbers in a column."""
    delimiter: str | None = None
    """If there is one, a value is None only where its row has too few cells."""

    def __len__(self) -> int:
        return self.length

    def row(self, number: int, columns: Sequence[str]) -> list[Any]:
        return _picked(self.read(number, number + 1)[0], map(self.columns.index, columns))

    def rows(self, columns: Sequence[str]) -> Iterator[list[Any]]:
        """Yield these columns of every row, in order."""
        places = [self.columns.index(name) for name in columns]
        for start in range(0, self.length, _ROWS_AT_ONCE):
            for row in self.read(start, min(self.length, start + _ROWS_AT_ONCE)):
                yield _picked(row, places)

    def subset(self, numbers: Sequence[int], columns: Sequence[str], source: str) -> "DataTable":
        return replace(
            self,
            source=source,
            columns=columns,
            length=len(numbers),
            read=lambda start, stop: [self.row(at, columns) for at in numbers[start:stop]],
            place=lambda number: self.place(numbers[number]),
        )

    def trial_rows(self, columns: Sequence[str]) -> list[list[Any]]:
        """Return these columns of a few rows from all over the table, with nothing shortened."""
        numbers = range(0, self.length, self.length // _TRIAL_ROWS or 1)
        return [self.row(number, columns) for number in numbers]

    def sample(self, column: str) -> list[Any]:
        """Return values from all over the column. Long ones are shortened, and blanks left out."""
        at = self.columns.index(column)
        return [row[at] for row in self._sample if at < len(row) and row[at] not in (None, "")]

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        """What each column holds, as far as its sample shows."""
        return {name: kind_of(self.sample(name)) for name in self.columns}

    @cached_property
    def _sample(self) -> list[Row]:
        count = min(self.length, _SAMPLED_ROWS)
        numbers = (self.length * step // count for step in range(count))
        return [[*map(_shortened, self.read(at, at + 1)[0])] for at in numbers]


class RowStore:
    """Keeps rows in a temporary file without a name, and 16 bytes for each of them in memory."""

    def __init__(self) -> None:
        self.columns: list[str] = []
        self._file, self._lock = tempfile.TemporaryFile(), Lock()  # noqa: SIM115
        self._ends, self._lines = array("q", [0]), array("q")
        self._starts: list[int] = []
        self._prefixes: list[str] = []
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, prefix: str, rows: Iterable[tuple[int, Row]]) -> None:
        """Add one file's rows. Each comes with the number that follows `prefix` in its name."""
        self._starts.append(len(self))
        self._prefixes.append(prefix)
        for line, row in rows:
            if len(stored := marshal.dumps(row)) > MOST_ROW_BYTES:
                raise too_long(f"{prefix}{line}")
            try:
                self._ends.append(self._ends[-1] + self._file.write(stored))
            except OSError as cause:
                raise FormatError(
                    f"{prefix}{line}: the table's working copy in {tempfile.gettempdir()} cannot "
                    f"be written: {cause.strerror}. Set TMPDIR to a folder that has room for it."
                ) from cause
            self._lines.append(line)

    def use_columns(self, columns: Sequence[str], path: Path) -> None:
        """Take the first file's columns, and require the same of the others."""
        if self.columns and self.columns != list(columns):
            raise FormatError(
                f"{path}: has the columns {', '.join(columns)}, but the files before it have "
                f"{', '.join(self.columns)}. Give all parts of a table the same columns."
            )
        self.columns = list(columns)

    def as_table(self, source: str, folder: Path) -> DataTable:
        return DataTable(
            source=source,
            folder=folder,
            columns=self.columns,
            length=len(self),
            read=self.read,
            place=self.place,
        )

    def read(self, start: int, stop: int) -> list[Row]:
        ends = self._ends[start : stop + 1]
        with self._lock:
            self._file.seek(first := ends[0])
            stored = self._file.read(ends[-1] - first)
        return [marshal.loads(stored[a - first : b - first]) for a, b in pairwise(ends)]

    def place(self, number: int) -> str:
        return f"{self._prefixes[bisect_right(self._starts, number) - 1]}{self._lines[number]}"


def too_long(place: str) -> FormatError:
    return FormatError(
        f"{place}: this row has more than {MOST_ROW_BYTES >> 20} MB, which is the limit. Shorten "
        "it, or close the quote that it leaves open."
    )


def _picked(row: Row, places: Iterable[int]) -> list[Any]:
    return [row[at] if at < len(row) else None for at in places]


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: inner[:16] if isinstance(inner, bytes) else inner for key, inner in value.items()
        }
    if isinstance(value, str):
        return value.strip()[:1024]
    return value[:16] if isinstance(value, bytes | list) else value
