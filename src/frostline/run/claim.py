"""A run gets a folder to itself, so that it can overwrite nothing."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from frostline.codecs.weight_folders import RECORD
from frostline.errors import FormatError

LOCK = ".lock"
_PATIENCE = 2.0  # Seconds for a process that was just killed to let go.

_held: set[Path] = set()
"""The system's locks do not keep a process from itself."""


def require_usable(path: Path, resume: bool) -> None:
    nearest = next(p for p in (path, *path.absolute().parents) if os.path.exists(p))  # noqa: PTH110
    if not nearest.is_dir():
        raise FormatError(f"{nearest}: is a file, not a folder. Choose another place for the run.")
    if not os.access(nearest, os.W_OK):
        raise FormatError(f"{nearest}: may not be written to. Choose another place for the run.")
    if nearest != path:
        return
    if (path / RECORD).exists():
        if not resume:
            raise FormatError(
                f"{path}: already holds a run. Go on with it by --resume (resume=True in Python), "
                "or choose another folder."
            )
    elif any(not is_scrap(entry) and entry.name != LOCK for entry in path.iterdir()):
        raise FormatError(f"{path}: is not empty. Choose another folder, or move this one away.")


def is_scrap(path: Path) -> bool:
    """Left by a write that was cut short."""
    name = path.name
    is_ours = name.startswith(".pending-") or (name.startswith(".") and name.endswith(".partial"))
    return path.is_file() and (is_ours or (name.startswith(".tmp") and len(name) == 10))


@contextmanager
def claiming(path: Path, resume: bool) -> Iterator[None]:
    """The lock ends with its process, however that ends, and forked workers do not inherit it."""
    if not (path / LOCK).exists():
        require_usable(path, resume)
    place = path.resolve()
    handle = None if place in _held else _lock(path)
    if handle is None:
        raise FormatError(
            f"{path}: a run is training there now. Wait for it to end, or choose another folder."
        )
    _held.add(place)
    try:
        require_usable(path, resume)
        yield
    finally:
        _held.discard(place)
        with suppress(OSError):
            (path / LOCK).unlink()
        os.close(handle)


def _lock(folder: Path) -> int | None:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            handle = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as cause:
            raise FormatError(
                f"{folder}: cannot write: {cause.strerror}. Free some space, or choose another "
                "place for the run."
            ) from cause
        with suppress(BlockingIOError, PermissionError, FileNotFoundError):
            _try_lock(handle)
            # Its last holder may have removed the file that we opened.
            if os.path.samestat(os.fstat(handle), (folder / LOCK).stat()):
                return handle
        os.close(handle)
        time.sleep(0.05)
    return None


def _try_lock(handle: int) -> None:
    try:
        os.lockf(handle, os.F_TLOCK, 0)
    except (BlockingIOError, PermissionError):
        raise
    except (OSError, AttributeError):  # This system, or this file system, has no such locks.
        return
