"""Keep freed memory in the process.

glibc hands each large block back to the system, so every update faults its activations in again,
page by page. This is a setting of the whole process, and it lasts.
"""

import ctypes
import os
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_TUNING = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")


@cache
def keep_freed_memory() -> None:
    """Raise glibc's thresholds, unless the user has tuned the allocator."""
    if platform.libc_ver()[0] == "glibc" and not any(name in os.environ for name in _TUNING):
        tune = ctypes.CDLL(None).mallopt
        tune(_MMAP_THRESHOLD, 32 * 2**20)
        tune(_TRIM_THRESHOLD, 2**30)
