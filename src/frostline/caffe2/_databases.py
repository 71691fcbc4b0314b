"""Read and write the two kinds of database: an LMDB folder, and Caffe2's own `minidb` file.

A minidb is a row of records, each of which is the lengths of its key and its value, as 32-bit
integers, and then the two. It keeps the order of writing, and its keys may repeat.
"""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import lmdb

from frostline.caffe2._errors import DatabaseError
from frostline.codecs.files import PathLike, replacing, require_file, writing
from frostline.codecs.records import CyclingReader, IndexedReader, Record

Entry = tuple[bytes, bytes]
"""This is a key and its value."""

_LENGTHS = struct.Struct("<ii")


def database_kind(db_type: str) -> str:
    if db_type.lower() not in ("lmdb", "minidb"):
        raise DatabaseError(
            f'db_type "{db_type}" is not supported. Convert the database, and give "lmdb" or '
            '"minidb".'
        )
    return db_type.lower()


class Reader:
    """The blob that `CreateDB` makes. It reads one shard of a database's records, endlessly."""

    def __init__(self, kind: str, path: PathLike, shards: int = 1, shard: int = 0) -> None:
        self.kind, self.path = kind, Path(path).absolute()
        self.read = (CyclingReader if kind == "lmdb" else _MiniReader)(path, shards, shard).read


class _MiniReader:
    def __init__(self, path: PathLike, shards: int, shard: int) -> None:
        self._path = Path(path).absolute()
        if not 0 <= shard < shards:
            raise DatabaseError(
                f"{path}: there is no shard {shard} of {shards}. Number the shards from 0."
            )
        self._offsets = list(islice(_mini_offsets(self._path), shard, None, shards))
        if not self._offsets:
            raise DatabaseError(
                f"{path}: shard {shard} has no record. Add records, or use fewer shards."
            )
        self._position = 0

    def read(self, count: int) -> list[Record]:
        start, total = self._position, len(self._offsets)
        self._position = (start + count) % total
        return _mini_records(self._path, (self._offsets[(start + n) % total] for n in range(count)))


def read_all(kind: str, path: Path) -> list[Record]:
    if kind == "minidb":
        return _mini_records(path, list(_mini_offsets(path)))
    require_file(path / "data.mdb", "LMDB file")
    reader = IndexedReader(path)
    return reader.read(range(len(reader)))


def write_new(kind: str, path: Path, entries: Sequence[Entry]) -> None:
    """Write a database whole or not at all. As in Caffe2, an LMDB is never overwritten."""
    if kind == "minidb":
        with replacing(path) as partial:
            _append_mini(partial, entries, "wb")
    elif (path / "data.mdb").exists():
        raise DatabaseError(f"{path}: this LMDB exists already. Delete it, or give another name.")
    else:
        with replacing(path / "data.mdb") as partial:
            _append_lmdb(partial, entries)


def append(kind: str, path: Path, entries: Sequence[Entry]) -> None:
    """Add records to a database, which is made if it does not exist."""
    file = path if kind == "minidb" else path / "data.mdb"
    with writing(path):
        file.parent.mkdir(parents=True, exist_ok=True)
        if kind == "minidb":
            _append_mini(file, entries, "ab")
        else:
            _append_lmdb(file, entries)


def _append_mini(path: Path, entries: Iterable[Entry], mode: str) -> None:
    with path.open(mode) as file:
        for key, value in entries:
            file.writelines([_LENGTHS.pack(len(key), len(value)), key, value])


def _append_lmdb(file: Path, entries: Sequence[Entry]) -> None:
    # A write may copy every page that there is, and pages may be far from full.
    present = file.stat().st_size if file.exists() else 0
    room = 2**20 + 3 * present + 4 * sum(len(key) + len(value) + 16 for key, value in entries)
    try:
        with (
            lmdb.open(str(file), map_size=room, subdir=False, lock=False) as database,
            database.begin(write=True) as transaction,
        ):
            for key, value in entries:
                transaction.put(key, value)
    except lmdb.Error as cause:
        raise DatabaseError(
            f"{file.parent}: cannot be written as an LMDB: {cause}. Close it if this process has "
            "it open, or choose another place."
        ) from cause


def _mini_offsets(path: Path) -> Iterator[int]:
    """Yield where each record starts, once it is known to be whole."""
    size, offset = require_file(path, "minidb file").stat().st_size, 0
    with path.open("rb") as file:
        while offset < size:
            lengths = _LENGTHS.unpack(file.read(_LENGTHS.size).ljust(_LENGTHS.size, b"\0"))
            if min(lengths) < 1 or (end := file.seek(sum(lengths), os.SEEK_CUR)) > size:
                raise DatabaseError(
                    f"{path}: there is no whole record at byte {offset}. The file is cut short or "
                    "is not a minidb; check db_type, or write it again."
                )
            yield offset
            offset = end


def _mini_records(path: Path, offsets: Iterable[int]) -> list[Record]:
    found = []
    with require_file(path, "minidb file").open("rb") as file:
        for offset in offsets:
            file.seek(offset)
            header = file.read(_LENGTHS.size).ljust(_LENGTHS.size, b"\0")
            key, value = (file.read(max(length, 0)) for length in _LENGTHS.unpack(header))
            found.append(Record(value, f"{path}, key {key!r}"))
    return found
