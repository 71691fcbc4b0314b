"""How much memory this process may have, so that a file can be refused before it is allocated."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> float:
    """In bytes: the least of the machine's memory, the container's, and what `ulimit` leaves."""
    if sys.platform == "win32":
        return math.inf
    import resource

    page = os.sysconf("SC_PAGE_SIZE")
    limits = [page * os.sysconf("SC_PHYS_PAGES")]
    limits += filter(None, map(_field, _CONTAINER_LIMITS))
    for kind, column in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(cap - page * _field("/proc/self/statm", column))
    return min(limits)


def processes_here() -> int:
    """How many of a run's processes share this machine's memory and cores."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def too_much(needed: float, limit: float) -> str:
    """The two amounts, for a message."""
    return f"{needed / 2**30:,.1f} GiB, more than this machine's {limit / 2**30:.1f} GiB"


def _field(path: str, column: int = 0) -> int:
    """0 where the system has no such file, or has a word there."""
    with suppress(OSError, ValueError, IndexError):
        return int(Path(path).read_text().split()[column])
    return 0
