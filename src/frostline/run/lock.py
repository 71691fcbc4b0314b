"""Give a run its folder to itself, so that it can overwrite nothing."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout, lock_descriptor

from frostline.codecs.weight_folders import RECORD
from frostline.errors import FormatError

LOCK = ".lock"
_TIMEOUT = 2.0  # A process that was just killed has this many seconds to release the lock.
_NOT_SUPPORTED = errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL


def require_usable(path: Path, resume: bool, record: str = RECORD) -> None:
    """Check that the folder is new, is empty, or has the `record` of what is being resumed."""
    nearest = next(p for p in (path, *path.absolute().parents) if os.path.exists(p))  # noqa: PTH110
    if not nearest.is_dir():
        raise FormatError(f"{nearest}: is a file, not a folder. Choose another place for the run.")
    if not os.access(nearest, os.W_OK):
        raise FormatError(f"{nearest}: may not be written to. Choose another place for the run.")
    if nearest != path:
        return
    if (path / record).exists():
        if not resume:
            raise FormatError(
                f"{path}: already holds a run. Go on with it by --resume (resume=True in Python), "
                "or choose another folder."
            )
    elif any(not is_leftover(entry) and entry.name != LOCK for entry in path.iterdir()):
        raise FormatError(f"{path}: is not empty. Choose another folder, or move this one away.")


def is_leftover(path: Path) -> bool:
    """Return whether this is a temporary file that an interrupted write has left behind."""
    name = path.name
    is_ours = name.startswith(".pending-") or (name.startswith(".") and name.endswith(".partial"))
    return path.is_file() and (is_ours or (name.startswith(".tmp") and len(name) == 10))


@contextmanager
def lock_folder(path: Path, resume: bool, record: str = RECORD) -> Iterator[None]:
    """Hold the folder's lock. It ends with its process, and forked workers do not inherit it.

    On a file system without locks the run goes ahead unlocked. A soft lock would outlive a killed
    run, and keep it from being resumed on another machine.
    """
    if not (path / LOCK).exists():
        require_usable(path, resume, record)
    lock = FileLock(path / LOCK, fallback_to_soft=False)
    try:
        lock.acquire(_TIMEOUT)
    except Timeout:
        raise FormatError(
            f"{path}: a run is training there now. Wait for it to end, or choose another folder."
        ) from None
    except OSError as cause:
        if cause.errno not in _NOT_SUPPORTED:
            raise FormatError(
                f"{path}: cannot write: {cause.strerror}. Free some space, or choose another "
                "place for the run."
            ) from cause
    try:
        require_usable(path, resume, record)
        yield
    finally:
        with suppress(OSError):
            (path / LOCK).unlink()
        lock.release()


def is_locked(path: Path) -> bool:
    """Return whether a run is training in this folder now. The folder may be read-only."""
    mode = "r+b" if os.access(path / LOCK, os.W_OK) else "rb"  # NFS locks only for writers.
    with suppress(OSError), (path / LOCK).open(mode) as file:
        return not lock_descriptor(file.fileno(), blocking=False)
    return False
