"""Read every sample once before training, and keep in memory what fits."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import Any

from frostline.codecs.error_list import ErrorList
from frostline.errors import FormatError

_KEYS_PER_TASK, _MOST_THREADS = 64, 16


class SampleCache:
    """Keeps decoded images and texts up to a budget of bytes. Several threads may use it."""

    def __init__(self, budget: int) -> None:
        self._samples: dict[int, Any] = {}
        self._room, self._lock = budget, Lock()

    def get(self, key: int, read: Callable[[int], Any]) -> Any:
        """Return the sample, reading it if it is not kept. It must not be written to."""
        if (sample := self._samples.get(key)) is None:
            sample = read(key)
            size = len(sample) if isinstance(sample, str) else sample.nbytes
            with self._lock:
                if size <= self._room and key not in self._samples:
                    self._samples[key], self._room = sample, self._room - size
        return sample


def check_samples(read: Callable[[int], object], keys: Sequence[int], errors: ErrorList) -> None:
    """Read the samples in several threads, and note what is wrong with them in their order."""

    def faults(start: int) -> list[str]:
        found = []
        for key in keys[start : start + _KEYS_PER_TASK]:
            try:
                read(key)
            except FormatError as error:
                found.append(str(error))
        return found

    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        for found in pool.map(faults, range(0, len(keys), _KEYS_PER_TASK)):
            for fault in found:
                errors.add(fault)
