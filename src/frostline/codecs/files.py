"""Open and write files, with errors that say what to do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from frostline.errors import FormatError

PathLike = str | os.PathLike[str]


def require_file(path: PathLike, what: str = "file") -> Path:
    path = Path(path)
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long.
        cause = "is a folder" if os.path.isdir(path) else "does not exist"  # noqa: PTH112
        raise FormatError(f"{path}: this {what} {cause}. Check the path.")
    if not os.access(path, os.R_OK):
        raise FormatError(f"{path}: this {what} may not be read. Check its permissions.")
    return path


def locate(entry: str, holder: Path) -> Path | None:
    """Find a path named inside `holder`: from the working directory, then from its own folder."""
    for spelling in dict.fromkeys((entry, entry.replace("\\", "/"))):
        for candidate in (Path(spelling), holder.parent / spelling):
            if os.path.isfile(candidate):  # noqa: PTH113
                return candidate
    return None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise FormatError(
            f"{path}: cannot write: {cause.strerror or cause}. What was saved before is whole. "
            "Free some space, or choose a place that you may write to."
        ) from cause


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `path` once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        sync_folder(path.parent)
    finally:
        if os.path.isfile(partial):  # noqa: PTH113
            partial.unlink()


def sync_folder(folder: Path) -> None:
    """Flush the folder, where the system allows it, so that a new name survives a power cut."""
    with suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
