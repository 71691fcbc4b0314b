"""Find how much memory this process may use, so that a file is refused before it is loaded."""

import ctypes
import math
import os
import sys
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def machine_memory() -> float:
    """Return the bytes that the machine and the container have for all of their processes."""
    if sys.platform == "win32":
        return math.inf
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *filter(None, map(_read_number, _CONTAINER_LIMITS))])


def memory_limit() -> float:
    """Return the bytes that the machine, the container and `ulimit` all allow."""
    if sys.platform == "win32":
        return math.inf
    import resource

    page, limits = os.sysconf("SC_PAGE_SIZE"), [machine_memory()]
    for kind, column in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(cap - page * _read_number("/proc/self/statm", column))
    return min(limits)


def processes_here() -> int:
    """Return how many of a run's processes share this machine's memory and cores."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def release_freed_memory() -> None:
    """Have glibc return the holes in its heap. It does not reuse one for an aligned tensor of the
    same size, so every block that FSDP gathers and frees would leave some behind."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def too_much(needed: float, limit: float) -> str:
    """Word the two amounts for a message."""
    return f"{needed / 2**30:,.1f} GiB, more than this machine's {limit / 2**30:.1f} GiB"


def _read_number(path: str, column: int = 0) -> int:
    """Return a number from a system file, or 0 if the file is missing or has a word there."""
    with suppress(OSError, ValueError, IndexError):
        return int(Path(path).read_text().split()[column])
    return 0
