"""Borrow the global random generators, and give them back as they were."""

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int, devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Seed Python's, NumPy's and PyTorch's generators, and those of the CUDA `devices`."""
    cuda = {torch.empty(0, device=device).device for device in devices if device.type == "cuda"}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=list(cuda)):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            for device in cuda:
                torch.cuda.default_generators[device.index].manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def without_draws() -> Iterator[None]:
    """Around a trace, which would fix whatever is drawn at its first value."""
    with seeded(0):
        before = _states()
        yield
        if _states() != before:
            raise RuntimeError("its path may depend on the random numbers that it draws")


def _states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
