"""Bytes by shelf and key, under a budget. A shelf holds the results of one computation.

Epochs are cycles, and evicting the least recently used would then throw out every entry just before
its next use. So a full store keeps what it has. It makes room only from shelves that have not been
used since the plan changed, and for one newcomer in many, so that it follows data that drifts.
"""

import errno
import mmap
import os
import re
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from frostline.codecs.files import writing
from frostline.errors import warn

FORMAT = 1
_ONE_IN = 64
_NAME = re.compile(r"[0-9a-f]{32}")
_SEAL = 16
_SPARE = 2**28  # Left free on the disk, for the run's checkpoints.
_SECONDS_TO_WRITE = 600


class Store(ABC):
    def __init__(self, budget: int) -> None:
        self.budget, self._refused = budget, 0
        self._current: set[str] = set()

    def turn_over(self) -> None:
        """All shelves are idle until they are used again."""
        self._current.clear()

    def get(self, shelf: str, key: str) -> Any:
        """A buffer, or None."""
        self._current.add(shelf)
        return self._read(shelf, key)

    def put(self, shelf: str, key: str, data: bytearray) -> None:
        if not self._make_room(len(data), self._evict_idle):
            self._refused += 1
            if self._refused % _ONE_IN or not self._make_room(len(data), self._evict_any):
                return
        self._write(shelf, key, data)

    def _make_room(self, size: int, evict: Any) -> bool:
        while not self._reserve(size):
            if size > self.budget or not evict():
                return False
        return True

    @property
    @abstractmethod
    def used(self) -> int: ...

    @abstractmethod
    def _reserve(self, size: int) -> bool: ...

    @abstractmethod
    def _read(self, shelf: str, key: str) -> Any: ...

    @abstractmethod
    def _write(self, shelf: str, key: str, data: bytearray) -> None: ...

    @abstractmethod
    def _evict_idle(self) -> bool: ...

    @abstractmethod
    def _evict_any(self) -> bool: ...


class MemoryStore(Store):
    _OVERHEAD = 250  # Python's own, for each entry.

    def __init__(self, budget: int) -> None:
        super().__init__(budget)
        self._entries: OrderedDict[tuple[str, str], bytearray] = OrderedDict()
        self._used = 0

    @property
    def used(self) -> int:
        return self._used

    def _reserve(self, size: int) -> bool:
        fits = self._used + size + self._OVERHEAD <= self.budget
        self._used += fits * (size + self._OVERHEAD)
        return fits

    def _read(self, shelf: str, key: str) -> Any:
        if (data := self._entries.get((shelf, key))) is not None:
            self._entries.move_to_end((shelf, key))
        return data

    def _write(self, shelf: str, key: str, data: bytearray) -> None:
        self._entries[shelf, key] = data

    def _evict_idle(self) -> bool:
        oldest = next(iter(self._entries), None)
        return oldest is not None and oldest[0] not in self._current and self._evict_any()

    def _evict_any(self) -> bool:
        if not self._entries:
            return False
        self._used -= len(self._entries.popitem(last=False)[1]) + self._OVERHEAD
        return True


class FolderStore(Store):
    """One file an entry, which ends with a checksum of its name and content. It gets its name only
    when it is whole, so processes need no lock but for the count of bytes."""

    def __init__(self, folder: Path, budget: int) -> None:
        super().__init__(budget)
        self._root = folder.absolute() / f"features-{FORMAT}"
        self._has_idle = self._is_writable = True
        with writing(folder):
            self._root.mkdir(parents=True, exist_ok=True)
            self._recount()
            while self.used > budget and self._evict_any():
                pass

    @property
    def used(self) -> int:
        with suppress(OSError), self._count() as count:
            return count[0]
        return 0

    def turn_over(self) -> None:
        super().turn_over()
        self._has_idle = True

    def put(self, shelf: str, key: str, data: bytearray) -> None:
        if not self._is_writable:
            return
        try:
            super().put(shelf, key, data + _seal(shelf, key, data))
        except OSError as cause:
            self._is_writable = False
            warn(f"{self._root}: cannot write: {cause.strerror}. The cache takes no more entries.")

    def _reserve(self, size: int) -> bool:
        with self._count() as count:
            fits = count[0] + size <= self.budget
            count[0] += fits * size
        return fits

    def _read(self, shelf: str, key: str) -> Any:
        path = self._root / shelf / key
        try:
            with path.open("rb") as file:
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        except (OSError, ValueError):  # Missing, or empty.
            return None
        return data[:-_SEAL] if data[-_SEAL:] == _seal(shelf, key, data[:-_SEAL]) else None

    def _write(self, shelf: str, key: str, data: bytearray) -> None:
        path, partial = self._root / shelf / key, self._root / f"{uuid.uuid4().hex}.partial"
        try:
            if shutil.disk_usage(self._root).free < _SPARE:
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            partial.write_bytes(data)
            self._remove(path)  # Damaged, or from another process a moment ago.
            with suppress(FileNotFoundError):  # Another has just cleared this shelf away.
                path.parent.mkdir(exist_ok=True)
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _evict_idle(self) -> bool:
        idle = (shelf for shelf in self._shelves() if shelf.name not in self._current)
        self._has_idle = self._has_idle and any(map(self._evict_from, idle))
        return self._has_idle

    def _evict_any(self) -> bool:
        return any(map(self._evict_from, self._shelves()))

    def _evict_from(self, shelf: Path) -> bool:
        with suppress(FileNotFoundError), os.scandir(shelf) as entries:
            for entry in entries:
                if _NAME.fullmatch(entry.name):
                    self._remove(Path(entry))
                    return True
        with suppress(OSError):
            shelf.rmdir()
        return False

    def _shelves(self) -> Iterator[Path]:
        yield from (path for path in self._root.iterdir() if _NAME.fullmatch(path.name))

    def _remove(self, path: Path) -> None:
        with self._count() as count, suppress(FileNotFoundError):
            size = path.stat().st_size
            path.unlink()
            count[0] = max(0, count[0] - size)

    def _recount(self) -> None:
        """A kill leaves the count too high, and perhaps a file without a name."""
        with self._count() as count:
            count[0] = 0
            for shelf in self._shelves():
                with suppress(OSError), os.scandir(shelf) as entries:
                    count[0] += sum(entry.stat().st_size for entry in entries)
            for path in self._root.glob("*.partial"):
                with suppress(FileNotFoundError):
                    if time.time() - path.stat().st_mtime > _SECONDS_TO_WRITE:
                        path.unlink()

    @contextmanager
    def _count(self) -> Iterator[list[int]]:
        handle = os.open(self._root / "used", os.O_RDWR | os.O_CREAT, 0o666)
        with os.fdopen(handle, "r+b", 0) as file:
            with suppress(OSError, AttributeError):
                os.lockf(file.fileno(), os.F_LOCK, 0)
            count = [int.from_bytes(file.read(8))]
            yield count
            file.seek(0)
            file.write(count[0].to_bytes(8))


def _seal(shelf: str, key: str, data: Any) -> bytes:
    return xxhash.xxh3_128_digest(data, seed=xxhash.xxh3_64_intdigest(f"{shelf}{key}".encode()))
