"""The part of Caffe2's C++ module, `core.C`, through which scripts write databases."""

import weakref
from enum import Enum
from pathlib import Path

from frostline.caffe2._databases import Entry, append, database_kind, write_new
from frostline.caffe2._errors import DatabaseError
from frostline.codecs.files import PathLike

_MOST_PENDING_BYTES = 2**26


class Mode(Enum):
    read = 0
    write = 1
    new = 2


class Transaction:
    """Collects records. They are written by `commit`, or when the transaction is deleted."""

    def __init__(self, kind: str, path: Path) -> None:
        self._pending: list[Entry] = []
        self._arguments, self._size = (kind, path, self._pending), 0
        weakref.finalize(self, _flush, *self._arguments)

    def put(self, key: str | bytes, value: str | bytes) -> None:
        key, value = (part.encode() if isinstance(part, str) else part for part in (key, value))
        if not (key and value):
            raise DatabaseError(f"The record {key!r} has an empty key or value. Give it both.")
        self._pending.append((key, value))
        self._size += len(value)
        if self._size > _MOST_PENDING_BYTES:
            self.commit()

    def commit(self) -> None:
        _flush(*self._arguments)
        self._size = 0


class DB:
    def __init__(self, kind: str, path: Path) -> None:
        self._kind, self._path = kind, path
        self._transactions: weakref.WeakSet[Transaction] = weakref.WeakSet()

    def new_transaction(self) -> Transaction:
        self._transactions.add(transaction := Transaction(self._kind, self._path))
        return transaction

    def close(self) -> None:
        for transaction in self._transactions:
            transaction.commit()


def create_db(db_type: str, source: PathLike, mode: Mode) -> DB:
    """Open a database for writing. `Mode.write` adds to it, and `Mode.new` starts it afresh."""
    kind, path = database_kind(db_type), Path(source).absolute()
    if mode is Mode.read:
        raise DatabaseError(f"{source}: Mode.read is not supported. Read it with CreateDB.")
    (write_new if mode is Mode.new else append)(kind, path, [])
    return DB(kind, path)


def _flush(kind: str, path: Path, pending: list[Entry]) -> None:
    entries = pending.copy()
    pending.clear()
    if entries:
        append(kind, path, entries)
