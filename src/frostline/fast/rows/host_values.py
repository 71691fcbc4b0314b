"""Know on the host the masks, ids and labels that a pass has on an accelerator.

Choosing rows needs their values, and reading one from the device would wait for all of its work.
But they follow from the batch by a few exact operations. So those calls are noted while the model
makes them, and are repeated on the host's copy of the batch if their result is asked for.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline._torch_compat import (
    OPERATOR_TYPES,
    is_transformed,
    tree_map,
    version_of,
    without_interception,
)
from frostline.tensors.parts import tensors_in
from frostline.tensors.storage import address
from frostline.tensors.transfers import host_copy, is_dense, on_host

_EXACT = frozenset(
    """arange ones zeros full tensor eye ones_like zeros_like full_like new_ones new_zeros new_full
    to type_as bool int long float half clone contiguous reshape flatten repeat getitem gather cat
    stack pad flip roll tril triu where masked_fill eq ne lt le gt ge and or xor invert
    logical_and logical_or logical_not add radd sub rsub mul rmul neg abs clamp diff sum cumsum any
    all max min amax amin argmax""".split()  # noqa: SIM905
)
_READS = frozenset((Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.item, Tensor.tolist))
# A custom kernel may write through what these give, and a custom operator to any argument.
_POINTERS = frozenset(("data_ptr", "untyped_storage", "storage", "dlpack"))
_MOST_TO_READ = 2**20

Lazy = Callable[[], Tensor]


class _Memory(NamedTuple):
    tensor: Tensor
    """It covers the memory, and keeps another tensor from getting its address."""
    version: int
    values: Lazy


class HostValues:
    def __init__(self, device: torch.device, inputs: Iterable[Tensor]) -> None:
        """Those `inputs` that did not come from the host are read together, if any is needed."""
        self.is_idle = device.type == "cpu"
        self._memory: dict[int, _Memory | None] = {}
        """By its address. It is None after a write."""
        unread = {address(t): t for t in inputs if _is_followed(t) and not t.is_floating_point()}
        whole = {key: _whole(t) for key, t in unread.items() if host_copy(t) is None}
        self._unread = {key: t for key, t in whole.items() if t.numel() <= _MOST_TO_READ}
        self._read_inputs = read = cache(partial(_read_all, self._unread))
        for key, tensor in self._unread.items():
            self._keep(tensor, partial(lambda own: read()[own], key))

    def best(self, tensor: Tensor) -> Tensor:
        """Return the tensor on the host if it is known there, and otherwise as it is."""
        if not self.is_idle and (lazy := self._find(tensor)):
            with suppress(RuntimeError, IndexError), without_interception():
                return lazy()
        return tensor

    def call(self, run: Callable[..., Any], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make one of the model's calls through `run`. One that reads a known value, as
        `if mask.all()` does, gets that from the host."""
        if func in _READS:
            return run(func, (self.best(args[0]),), kwargs)
        name = getattr(func, "__name__", "")
        name = name[2:-2] if name.startswith("__") else name
        if name in _POINTERS or isinstance(func, OPERATOR_TYPES):
            for tensor in tensors_in((*args, *kwargs.values())):
                self.before_write(address(tensor))
        result = run(func, args, kwargs)
        if name in _EXACT and "out" not in kwargs:
            self._note(func, args, kwargs, result)
        return result

    def apply(self, exact: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Return `exact(*tensors)`, and follow that call."""
        result = exact(*tensors)
        if not self.is_idle:
            self._note(exact, tensors, {}, result)
        return result

    def before_write(self, memory: int) -> None:
        if memory in self._unread:  # What was computed from it needs its old values.
            self._read_inputs()
        self._memory[memory] = None

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if not _is_followed(result) or result.untyped_storage().nbytes() != result.nbytes:
            return
        given = {id(t): t for t in tensors_in((*args, *kwargs.values()))}
        if address(result) in map(address, given.values()) or is_transformed():
            return
        found = {key: t.clone().detach if t.is_cpu else self._find(t) for key, t in given.items()}
        if all(found.values()):
            call = tree_map(partial(_for_host, found), (args, kwargs))
            self._keep(result, cache(partial(_repeat, func, call, result)))

    def _keep(self, tensor: Tensor, values: Lazy) -> None:
        self._memory[address(tensor)] = _Memory(tensor, version_of(tensor), values)

    def _find(self, tensor: Tensor) -> Lazy | None:
        if not _is_followed(tensor):
            return None
        if (key := address(tensor)) not in self._memory:
            return None if (origin := host_copy(tensor)) is None else origin.detach
        known = self._memory[key]
        if not known or (known.tensor.dtype, known.version) != (tensor.dtype, version_of(tensor)):
            return None
        place = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: known.values().as_strided(*place)


class _Operand(partial[Tensor]):
    """Stands for a tensor in a call that is kept."""


def _is_followed(value: Any) -> bool:
    return is_dense(value) and not (value.is_cpu or value.requires_grad or value.is_inference())


def _whole(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def _read_all(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
    return dict(zip(tensors, map(Tensor.clone, on_host(list(tensors.values()))), strict=True))


def _for_host(tensors: dict[int, Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Operand(tensors[id(value)])
    return torch.device("cpu") if isinstance(value, torch.device) else copy(value)


def _repeat(func: Any, call: Any, like: Tensor) -> Tensor:
    """Return the call's result in the layout that it has on the device."""
    args, kwargs = tree_map(lambda value: value() if type(value) is _Operand else value, call)
    kept = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
    return kept.copy_(func(*args, **kwargs))
