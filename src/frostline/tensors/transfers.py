"""Move values between the host and a device.

A read from an accelerator waits until all of its queued work is done, and leaves it idle until the
host has queued more. So single values are collected, and read together. A copy to the device waits
in the same way, unless it is queued.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from copy import copy
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from frostline._torch_compat import foreach_copy, tree_map, version_of
from frostline.tensors.storage import address

Key = TypeVar("Key")
QUEUEING_DEVICES = {"cuda", "xpu"}
"""These have read pageable memory when a copy with `non_blocking` returns. Apple's have not."""
_LEAST_TO_COPY = 8
_MOST_KEPT = 2**18
_HOST_COPIES: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()


def is_dense(value: Any) -> bool:
    """Return whether this is a plain tensor whose elements lie in memory of their own."""
    return type(value) is Tensor and not value.is_nested and bool(address(value))


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on the device. A plain `to` would wait for the device's queued work."""
    if not tensor.is_cpu or device.type not in QUEUEING_DEVICES:
        return tensor.to(device)
    if is_dense(tensor) and tensor.is_pinned():
        # The device reads pinned memory later, when its owner may have filled it again.
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


def constant(values: Any, like: Tensor) -> Tensor:
    """Return `like.new_tensor(values)`, without a wait."""
    return send(torch.tensor(values, dtype=like.dtype, device="cpu"), like.device)


def has_float64(device: torch.device) -> bool:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def host_copy(tensor: Tensor) -> Tensor | None:
    """Return the tensor's values if they are known without a wait: it is on the host, or it is a
    small one that `to_device` has moved, or a view of that, and was not written to since."""
    if tensor.is_cpu:
        return tensor
    if not is_dense(tensor) or tensor.is_inference():
        return None
    kept = _HOST_COPIES.get(tensor.untyped_storage())
    if kept is None or kept.dtype != tensor.dtype or version_of(tensor):
        return None
    return kept.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    try:
        moved = send(tensor, device)
    except TypeError:  # Apple's devices have no float64.
        if tensor.dtype != torch.float64:
            raise
        return _moved(tensor.float(), device)
    is_small = tensor.is_cpu and tensor.ndim <= 2 and tensor.numel() <= _MOST_KEPT
    if is_small and not moved.is_cpu and is_dense(moved):
        kept = torch.empty_strided(moved.shape, moved.stride(), dtype=moved.dtype, device="cpu")
        _HOST_COPIES[moved.untyped_storage()] = kept.copy_(tensor.detach())
    return moved


def to_device(value: Any, device: torch.device | None) -> Any:
    """Return the value with its tensors on the device, however they are nested."""
    if device is None:
        return value

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return _moved(leaf, device)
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
    """Return the tensors on the host, in one transfer from each device."""
    found = list(tensors)
    for places in places_by_device(tensors):
        order = [n for n in places if not tensors[n].is_cpu and address(tensors[n])]
        if order:
            # With the widest types first, each tensor's bytes are aligned for its type.
            order.sort(key=lambda place: -tensors[place].itemsize)
            flat = [_as_bytes(tensors[place]) for place in order]
            parts = torch.cat(flat).cpu().split(list(map(len, flat)))
            for place, part in zip(order, parts, strict=True):
                found[place] = part.view(tensors[place].dtype).view(tensors[place].shape)
    return [tensor.cpu() for tensor in found]  # These may be empty, sparse or wrapped.


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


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
