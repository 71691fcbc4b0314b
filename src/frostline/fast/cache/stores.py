"""Store bytes by group and key, under a budget. A group holds the results of one computation.

Epochs are cycles, and evicting the least recently used would then throw out every entry just before
its next use. So a full store keeps what it has. It evicts only groups that have not been used since
the plan changed, and makes room for one new entry in many, so that it follows data that drifts.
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
_ADMIT_ONE_IN = 64
_NAME = re.compile(r"[0-9a-f]{32}")
_CHECKSUM_BYTES = 16
_SPARE_BYTES = 2**28  # This is left free on the disk, for the run's checkpoints.
_SECONDS_TO_WRITE = 600


class EntryStore(ABC):
    """Decides which entries are admitted and which are evicted."""

    def __init__(self, budget: int) -> None:
        self.budget, self._refused = budget, 0
        self._in_use: set[str] = set()

    def mark_all_idle(self) -> None:
        """Count every group as idle until it is used again."""
        self._in_use.clear()

    def get(self, group: str, key: str) -> Any:
        """Return the entry as a buffer, or None if there is none."""
        self._in_use.add(group)
        return self._read(group, key)

    def put(self, group: str, key: str, data: bytearray) -> None:
        if not self._make_room(len(data), self._evict_idle):
            self._refused += 1
            if self._refused % _ADMIT_ONE_IN or not self._make_room(len(data), self._evict_any):
                return
        self._write(group, key, data)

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
    def _read(self, group: str, key: str) -> Any: ...

    @abstractmethod
    def _write(self, group: str, key: str, data: bytearray) -> None: ...

    @abstractmethod
    def _evict_idle(self) -> bool: ...

    @abstractmethod
    def _evict_any(self) -> bool: ...


class MemoryStore(EntryStore):
    _OVERHEAD = 250  # Python needs about so many bytes for each entry.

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

    def _read(self, group: str, key: str) -> Any:
        if (data := self._entries.get((group, key))) is not None:
            self._entries.move_to_end((group, key))
        return data

    def _write(self, group: str, key: str, data: bytearray) -> None:
        self._entries[group, key] = data

    def _evict_idle(self) -> bool:
        oldest = next(iter(self._entries), None)
        return oldest is not None and oldest[0] not in self._in_use and self._evict_any()

    def _evict_any(self) -> bool:
        if not self._entries:
            return False
        self._used -= len(self._entries.popitem(last=False)[1]) + self._OVERHEAD
        return True


class FolderStore(EntryStore):
    """Keeps each entry in a file that ends with a checksum of its name and content.

    A file gets its name only when it is whole, so processes need a lock only to count bytes.
    """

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

    def mark_all_idle(self) -> None:
        super().mark_all_idle()
        self._has_idle = True

    def put(self, group: str, key: str, data: bytearray) -> None:
        if not self._is_writable:
            return
        try:
            super().put(group, key, data + _checksum(group, key, data))
        except OSError as cause:
            self._is_writable = False
            warn(f"{self._root}: cannot write: {cause.strerror}. The cache takes no more entries.")

    def _reserve(self, size: int) -> bool:
        with self._count() as count:
            fits = count[0] + size <= self.budget
            count[0] += fits * size
        return fits

    def _read(self, group: str, key: str) -> Any:
        path = self._root / group / key
        try:
            with path.open("rb") as file:
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        except (OSError, ValueError):  # The file is missing or empty.
            return None
        return (
            data[:-_CHECKSUM_BYTES]
            if data[-_CHECKSUM_BYTES:] == _checksum(group, key, data[:-_CHECKSUM_BYTES])
            else None
        )

    def _write(self, group: str, key: str, data: bytearray) -> None:
        path, partial = self._root / group / key, self._root / f"{uuid.uuid4().hex}.partial"
        try:
            if shutil.disk_usage(self._root).free < _SPARE_BYTES:
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            partial.write_bytes(data)
            self._remove(path)  # One that is there is damaged, or another process just wrote it.
            with suppress(FileNotFoundError):  # Another process has just removed the group.
                path.parent.mkdir(exist_ok=True)
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _evict_idle(self) -> bool:
        idle = (group for group in self._groups() if group.name not in self._in_use)
        self._has_idle = self._has_idle and any(map(self._evict_from, idle))
        return self._has_idle

    def _evict_any(self) -> bool:
        return any(map(self._evict_from, self._groups()))

    def _evict_from(self, group: Path) -> bool:
        with suppress(FileNotFoundError), os.scandir(group) as entries:
            for entry in entries:
                if _NAME.fullmatch(entry.name):
                    self._remove(Path(entry))
                    return True
        with suppress(OSError):
            group.rmdir()
        return False

    def _groups(self) -> Iterator[Path]:
        yield from (path for path in self._root.iterdir() if _NAME.fullmatch(path.name))

    def _remove(self, path: Path) -> None:
        with self._count() as count, suppress(FileNotFoundError):
            size = path.stat().st_size
            path.unlink()
            count[0] = max(0, count[0] - size)

    def _recount(self) -> None:
        """Count the bytes anew. A killed process leaves the count too high, and partial files."""
        with self._count() as count:
            count[0] = 0
            for group in self._groups():
                with suppress(OSError), os.scandir(group) as entries:
                    count[0] += sum(entry.stat().st_size for entry in entries)
            for path in self._root.glob("*.partial"):
                with suppress(FileNotFoundError):
                    if time.time() - path.stat().st_mtime > _SECONDS_TO_WRITE:
                        path.unlink()

    @contextmanager
    def _count(self) -> Iterator[list[int]]:
        """Lock the count of used bytes, yield it as a list's only item, and write it back."""
        handle = os.open(self._root / "used", os.O_RDWR | os.O_CREAT, 0o666)
        with os.fdopen(handle, "r+b", 0) as file:
            with suppress(OSError, AttributeError):
                os.lockf(file.fileno(), os.F_LOCK, 0)
            count = [int.from_bytes(file.read(8))]
            yield count
            file.seek(0)
            file.write(count[0].to_bytes(8))


def _checksum(group: str, key: str, data: Any) -> bytes:
    return xxhash.xxh3_128_digest(data, seed=xxhash.xxh3_64_intdigest(f"{group}{key}".encode()))
