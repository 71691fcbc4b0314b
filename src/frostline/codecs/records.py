"""Read an LMDB's records: in the order of their keys, endlessly, or by their positions.

The database is open only during a read, and without locks: it may be in a read-only place, and
LMDB does not let a process open one twice.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import lmdb

from frostline.codecs.files import PathLike, require_file
from frostline.errors import FormatError

_OPEN_LOCK = threading.Lock()


class Record(NamedTuple):
    value: bytes
    origin: str
    """This names the database and the key, for messages."""


class CyclingReader:
    """Reads records `shard`, `shard + shards` and so on, and starts again after the last."""

    def __init__(self, path: PathLike, shards: int = 1, shard: int = 0) -> None:
        self._path, self._shards, self._shard = Path(path).absolute(), shards, shard
        if not 0 <= shard < shards:
            raise FormatError(
                f"{path}: there is no shard {shard} of {shards}. Number the shards from 0."
            )
        require_file(self._path / "data.mdb", "LMDB file")
        with _opened(self._path) as transaction, transaction.cursor() as cursor:
            self._rewind(cursor)
            self._next: bytes = cursor.key()

    def read(self, count: int) -> list[Record]:
        found = []
        with _opened(self._path) as transaction, transaction.cursor() as cursor:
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


class IndexedReader:
    """Reads records by their position in the order of the keys. Any thread may read."""

    def __init__(self, path: Path) -> None:
        self.path, self._keys = path, list[bytes]()
        self._folder = path.absolute()
        with _opened(self._folder) as transaction:
            self._count: int = transaction.stat()["entries"]
        if not 0 < self._count < 2**32:
            raise FormatError(f"{path}: this LMDB has {self._count} records. Write it again.")

    def __len__(self) -> int:
        return self._count

    def read(self, positions: Sequence[int]) -> list[Record]:
        with _opened(self._folder) as transaction, transaction.cursor() as cursor:
            self._list_keys(cursor, max(positions, default=0) + 1)
            keys = [self._keys[position] for position in positions]
            return [Record(cursor.get(key, b""), f"{self.path}, key {key!r}") for key in keys]

    def _list_keys(self, cursor: Any, count: int) -> None:
        """List keys only as far as needed, so that a large database is quick to start on."""
        keys = self._keys
        if count > len(keys) and (not keys or (cursor.set_key(keys[-1]) and cursor.next())):
            keys += islice(cursor.iternext(values=False), count - len(keys))
        if count > len(keys):
            raise FormatError(
                f"{self.path}: has {len(keys):,} of the {self._count:,} records that it claims. It "
                "is damaged, or was changed while in use; write it again."
            )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open the database, and yield a read transaction."""
    try:
        with _OPEN_LOCK, lmdb.open(str(path), readonly=True, lock=False) as database:
            # The file is mapped into memory, so reading past its end would kill the process.
            size = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
            if (found := (path / "data.mdb").stat().st_size) < size:
                raise FormatError(
                    f"{path}: data.mdb is cut short, at {found} of {size} bytes. Copy it again."
                )
            with database.begin() as transaction:
                yield transaction
    except lmdb.Error as cause:
        raise FormatError(
            f"{path}: cannot be read as an LMDB: {cause}. Close it if this process has it open, or "
            "else write it again."
        ) from cause


def _advance(cursor: Any, count: int) -> bool:
    return all(cursor.next() for _ in range(count))
