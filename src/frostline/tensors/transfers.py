"""Move values between the host and a device.

A read from an accelerator waits until all of its queued work is done, and leaves it idle until the
host has queued more. So single values are collected, and read together.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from copy import copy
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from frostline._torch_compat import foreach_copy, tree_map

Key = TypeVar("Key")
_LEAST_TO_COPY = 8


def to_device(value: Any, device: torch.device | None) -> Any:
    """Return the value with its tensors on the device, however they are nested."""
    if device is None:
        return value

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            # CUDA has read pageable memory when the call returns, so the copy need not wait.
            is_staged = device.type == "cuda" and leaf.is_cpu and not leaf.is_pinned()
            try:
                return leaf.to(device, non_blocking=is_staged)
            except TypeError:  # Apple's devices have no float64.
                if leaf.dtype != torch.float64:
                    raise
                return leaf.float().to(device)
        if isinstance(leaf, PackedSequence):  # Its `batch_sizes` must stay on the host.
            return leaf.to(device)  # type: ignore[arg-type]
        if isinstance(leaf, MutableMapping):
            return _moved_mapping(leaf, device)
        return leaf

    return move(value) if type(value) is Tensor else tree_map(move, value, is_leaf=is_packed)


def is_packed(value: object) -> bool:
    return isinstance(value, PackedSequence)


def _moved_mapping(mapping: MutableMapping[Any, Any], device: torch.device) -> Any:
    """Move a mapping of a class of its own, such as a `BatchEncoding`, and leave the original."""
    moved = {key: to_device(value, device) for key, value in mapping.items()}
    if all(value is mapping[key] for key, value in moved.items()):
        return mapping
    twin = copy(mapping)
    twin.update(moved)
    return twin


def places_by_device(tensors: Sequence[Tensor]) -> list[Sequence[int]]:
    """Return the positions of the tensors on each device."""
    devices = list(map(Tensor.get_device, tensors))
    if len(distinct := dict.fromkeys(devices)) == 1:
        return [range(len(tensors))]
    return [[place for place, own in enumerate(devices) if own == device] for device in distinct]


def to_host(scalars: Sequence[Tensor]) -> list[Any]:
    """Return the values of scalars that may be on several devices, in one transfer from each."""
    if len(places := places_by_device(scalars)) == 1:
        return _stacked(list(scalars)).tolist()
    values: dict[int, Any] = {}
    for own in places:
        values.update(zip(own, to_host([scalars[place] for place in own]), strict=True))
    return [values[place] for place in range(len(scalars))]


def _stacked(scalars: list[Tensor]) -> Tensor:
    """Return a vector to be read at once. `torch.stack` makes a new view of every scalar, which
    takes longer than copying many of them into views that are kept."""
    is_few = len(scalars) < _LEAST_TO_COPY or scalars[0].is_cpu
    if is_few or {scalar.dtype for scalar in scalars} != {torch.float32}:
        return torch.stack(scalars)
    vector, views = _kept_vector(len(scalars), scalars[0].device, threading.get_ident())
    with torch.no_grad():
        foreach_copy(views, scalars)
    return vector


@lru_cache(maxsize=8)
def _kept_vector(size: int, device: torch.device, thread: int) -> tuple[Tensor, Sequence[Tensor]]:
    with torch.inference_mode(False):
        vector = torch.empty(size, dtype=torch.float32, device=device)
        return vector, vector.unbind()


def on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors on the host, in one transfer for each device and type."""
    found, places = list(tensors), dict[object, list[int]]()
    for place, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            places.setdefault((tensor.device, tensor.dtype), []).append(place)
    for own in places.values():
        flat = torch.cat([tensors[place].flatten() for place in own]).cpu()
        for place, part in zip(own, flat.split([tensors[p].numel() for p in own]), strict=True):
            found[place] = part.view(tensors[place].shape)
    return found


class DeferredReads:
    """Collects scalars, and brings them all to the host when the first is needed."""

    def __init__(self) -> None:
        self._waiting: list[Tensor] = []
        self._values: list[float] = []

    def add(self, scalars: Iterable[Tensor]) -> Callable[[], list[float]]:
        """Return a function that gives the values of these scalars."""
        start = len(self._values) + len(self._waiting)
        self._waiting += scalars
        stop = len(self._values) + len(self._waiting)

        def read() -> list[float]:
            if stop > len(self._values):
                self._values += to_host(self._waiting)
                self._waiting.clear()
            return self._values[start:stop]

        return read

    def add_named(self, scalars: Mapping[Key, Tensor]) -> Callable[[], dict[Key, float]]:
        read = self.add(scalars.values())
        return lambda: dict(zip(scalars, read(), strict=True))
