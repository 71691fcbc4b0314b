"""Read an LMDB's records in the order of their keys, endlessly.

The database is open only during a read, and without locks: it may be in a read-only place, and
LMDB does not let a process open one twice.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import lmdb

from frostline.codecs.files import PathLike, require_file
from frostline.errors import FormatError


class Record(NamedTuple):
    value: bytes
    origin: str
    """The database and key, for messages."""


class Records:
    """Records `shard`, `shard + shards`, ... and, past the end, `shard` again."""

    def __init__(self, path: PathLike, shards: int = 1, shard: int = 0) -> None:
        self._path, self._shards, self._shard = Path(path).absolute(), shards, shard
        if not 0 <= shard < shards:
            raise FormatError(
                f"{path}: there is no shard {shard} of {shards}. Number the shards from 0."
            )
        require_file(self._path / "data.mdb", "LMDB file")
        with self._cursor() as cursor:
            self._rewind(cursor)
            self._next: bytes = cursor.key()

    def read(self, count: int) -> list[Record]:
        found = []
        with self._cursor() as cursor:
            if not cursor.set_range(self._next):
                self._rewind(cursor)
            for _ in range(count):
                found.append(Record(cursor.value(), f"{self._path}, key {cursor.key()!r}"))
                if not _advance(cursor, self._shards):
                    self._rewind(cursor)
            self._next = cursor.key()
        return found

    def _rewind(self, cursor: Any) -> None:
        if not (cursor.first() and _advance(cursor, self._shard)):
            raise FormatError(
                f"{self._path}: shard {self._shard} has no record. Add records, or use fewer "
                "shards."
            )

    def _require_whole(self, size: int) -> None:
        """The file is mapped into memory, so reading past its end would kill the process."""
        if (found := (self._path / "data.mdb").stat().st_size) < size:
            raise FormatError(
                f"{self._path}: data.mdb is cut short, at {found} of {size} bytes. Copy it again."
            )

    @contextmanager
    def _cursor(self) -> Iterator[Any]:
        try:
            with (
                lmdb.open(str(self._path), readonly=True, lock=False) as database,
                database.begin() as transaction,
            ):
                self._require_whole((database.info()["last_pgno"] + 1) * database.stat()["psize"])
                yield transaction.cursor()
        except lmdb.Error as cause:
            raise FormatError(
                f"{self._path}: cannot be read as an LMDB: {cause}. Close it if this process has "
                "it open, or else write it again."
            ) from cause


def _advance(cursor: Any, count: int) -> bool:
    return all(cursor.next() for _ in range(count))
