"""Prepare batches ahead of their use. OpenCV and NumPy release the GIL, so threads are enough."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

_MOST_WORKERS = 8

K = TypeVar("K")
V = TypeVar("V")


def spare_cores(device: torch.device, processes: int = 1) -> int:
    """Count the cores that training leaves free. A loader thread on a busy core stalls all of
    PyTorch's threads at their next barrier, which costs more than loading in turn."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    busy = torch.get_num_threads() if device.type == "cpu" else 1
    return max(0, min(_MOST_WORKERS, (cores or 1) // processes - busy))


def prefetched(make: Callable[[K], V], keys: Iterable[K], workers: int) -> Generator[V, None, None]:
    """Yield `map(make, keys)`, in order. `make` must depend on its key alone."""
    if not workers:
        yield from map(make, keys)
        return
    waiting: deque[Future[V]] = deque()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="frostline-loader")
    try:
        for key in keys:
            waiting.append(pool.submit(make, key))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
