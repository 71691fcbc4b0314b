"""Seed, save and restore the global random generators of Python, NumPy and PyTorch."""

import base64
import hashlib
import pickle
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

Generators = dict[str, Any]
"""Holds generator states as plain data, under `python`, `numpy` and PyTorch's device names."""


def derived(*key: object) -> int:
    """Return a seed that depends on every part of the key."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


def seed_all(seed: int, devices: Iterable[torch.device] = ()) -> None:
    """Seed Python's, NumPy's and PyTorch's generators, and those of the `devices`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    for device, module in _accelerators(devices).items():
        generators = getattr(module, "default_generators", None)
        (generators[device.index] if generators else module).manual_seed(seed)


@contextmanager
def seeded(seed: int, devices: Iterable[torch.device] = ()) -> Iterator[None]:
    modules, before = _accelerators(devices), _get_states()
    on_devices = {device: module.get_rng_state(device) for device, module in modules.items()}
    try:
        seed_all(seed, modules)
        yield
    finally:
        for device, state in on_devices.items():
            modules[device].set_rng_state(state, device)
        _set_states(before)


class Stream:
    """A private state of the CPU's generators. Each `drawing` goes on where the last stopped."""

    def __init__(self, seed: int) -> None:
        with seeded(seed):
            self._states = _get_states()

    @contextmanager
    def drawing(self) -> Iterator[None]:
        outer = _get_states()
        _set_states(self._states)
        try:
            yield
        finally:
            self._states = _get_states()
            _set_states(outer)


@contextmanager
def preserved_rng() -> Iterator[None]:
    """Raise if the block draws random numbers, which a trace would fix at their first values."""
    with seeded(0):
        before = _states_as_bytes()
        yield
        if _states_as_bytes() != before:
            raise RuntimeError("its path may depend on the random numbers that it draws")


def capture(devices: Iterable[torch.device]) -> Generators:
    (version, words, gauss), (kind, keys, *rest), cpu = _get_states()
    return {
        "python": [version, _words_as_text(words), gauss],
        "numpy": [kind, _words_as_text(keys), *rest],
        "cpu": as_text(cpu),
    } | {str(d): as_text(module.get_rng_state(d)) for d, module in _accelerators(devices).items()}


def restore(saved: Mapping[str, Any], devices: Iterable[torch.device]) -> None:
    if "python" in saved:
        (version, words, gauss), (kind, keys, at, has, spare) = saved["python"], saved["numpy"]
        random.setstate((version, tuple(_words_from_text(words).tolist()), gauss))
        np.random.set_state((kind, _words_from_text(keys), at, has, spare))
    torch.set_rng_state(as_tensor(saved["cpu"]))
    for device, module in _accelerators(devices).items():
        if str(device) in saved:
            module.set_rng_state(as_tensor(saved[str(device)]), device)


def as_text(state: Tensor) -> str:
    return base64.b64encode(state.numpy().tobytes()).decode()


def as_tensor(text: str) -> Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)


def _words_as_text(words: Any) -> str:
    return base64.b64encode(np.array(words, dtype="<u4").tobytes()).decode()


def _words_from_text(text: str) -> np.ndarray[Any, Any]:
    return np.frombuffer(base64.b64decode(text), dtype="<u4")


def _accelerators(devices: Iterable[torch.device]) -> dict[torch.device, Any]:
    """Return the devices that have generators of their own, numbered, each with its module."""
    others = (d for d in set(devices) if d.type not in ("cpu", "meta"))
    modules = {torch.empty(0, device=d).device: torch.get_device_module(d.type) for d in others}
    return {d: module for d, module in modules.items() if hasattr(module, "get_rng_state")}


def _get_states() -> tuple[Any, Any, Tensor]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_states(states: tuple[Any, Any, Tensor]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def _states_as_bytes() -> bytes:
    python, numpy, cpu = _get_states()
    return pickle.dumps((python, numpy, cpu.numpy()))
