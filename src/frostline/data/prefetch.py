"""Prepare batches ahead of their use. OpenCV and NumPy release the GIL, so threads are enough."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def prefetched(make: Callable[[K], V], keys: Iterable[K]) -> Generator[V, None, None]:
    """`map(make, keys)`, in order. `make` must depend on its key alone."""
    workers = max(1, min(8, (os.cpu_count() or 1) // 2))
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
