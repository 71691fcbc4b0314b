"""The stored tensors of a model that may change in any way. Of their values, only checksums are
kept."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from frostline.codecs.tensor_bytes import checksum
from frostline.plan.inventory import address, extent, join, lineage, parent_of, trace_of

_SMALL = 2**16


def fingerprint(tensor: Tensor) -> str:
    """Of a sharded tensor, it covers this rank's part."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return checksum(tensor.int_repr() if tensor.is_quantized else tensor)


def overlap(one: Tensor, other: Tensor) -> bool:
    if not address(one) or address(one) != address(other):
        return one is other
    (_, end), (start, _) = sorted(map(extent, (one, other)))
    return start < end


@dataclass(eq=False)
class Watched:
    """One key of the `state_dict`."""

    name: str
    module: nn.Module
    attribute: str
    is_parameter: bool
    tensor: Tensor
    frozen: str | None = None
    """Why it is plainly frozen, if it was at the last look."""
    was_frozen: bool = False
    _seen: tuple[torch.dtype, str] | None = None
    _trace: object = None

    def current(self) -> Tensor:
        """The tensor in its place now, unless that is only lent, as by `functional_call`."""
        table: Any = self.module._parameters if self.is_parameter else self.module._buffers
        found = table[self.attribute] if self.attribute in table else None  # noqa: SIM401 (TorchScript)
        if isinstance(found, nn.Parameter if self.is_parameter else Tensor) and _has_values(found):
            self.tensor = found
        return self.tensor

    @property
    def is_noted(self) -> bool:
        return self._seen is not None

    def note(self) -> None:
        tensor = self.current()
        self._seen, self._trace = (tensor.dtype, fingerprint(tensor)), trace_of(tensor)

    def is_written(self) -> bool:
        """Whether PyTorch has tracked a write since the last note."""
        return trace_of(self.current()) != self._trace

    def moved(self, thorough: bool = True) -> bool:
        """Since the last note, which this replaces. Writes through `.data` and by batch norm's
        kernels leave no trace, so only a thorough look finds those, but for small buffers."""
        is_small = not self.is_parameter and self.tensor.numel() <= _SMALL
        if not (thorough or is_small or self.is_written()):
            return False
        before = self._seen
        self.note()
        if before is None or before == self._seen:
            return False
        dtype, now = before[0], self.tensor.dtype
        if dtype == now:
            return True
        # A cast is no leak. After one that loses nothing, the old values can still be compared.
        return now.itemsize > dtype.itemsize and fingerprint(self.tensor.to(dtype)) != before[1]


class Members:
    """A model's modules and tensors, which may be added or replaced while it is watched."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._outline: list[tuple[str, int]] | None = None
        self.tensors: dict[str, Watched] = {}
        self.follow()

    def follow(self) -> list[Watched]:
        """Catch up with the model. Returns the tensors that have left it."""
        modules = dict(self._model.named_modules(remove_duplicate=False))
        places = list(_places(modules))
        outline = [(name, id(module)) for name, module, *_ in (*modules.items(), *places)]
        if outline == self._outline:
            return []
        self._outline, self.modules, before = outline, modules, self.tensors
        self.names = {id(module): name for name, module in reversed(modules.items())}
        self.tensors = {}
        for place in places:
            name, module = place[:2]
            stays = name in before and before[name].module is module
            self.tensors[name] = before.pop(name) if stays else Watched(*place)
        self.parameters = [w for w in self.tensors.values() if w.is_parameter]
        self.buffers = [w for w in self.tensors.values() if not w.is_parameter]
        self._inside: dict[str, list[Watched]] = defaultdict(list)
        for watched in (*self.parameters, *self.buffers):
            for outer in (*lineage(parent_of(watched.name)), ""):
                self._inside[outer].append(watched)
        self._deciders: dict[str, list[Watched]] = {}
        return list(before.values())

    def inside(self, module: str) -> list[Watched]:
        """Parameters first."""
        return self._inside[module]

    def deciders(self, module: str) -> list[Watched]:
        """The parameters that a module is frozen with: all those in it, or if it has none, all in
        the nearest module around it that has some."""
        if module not in self._deciders:
            found = [watched for watched in self._inside[module] if watched.is_parameter]
            self._deciders[module] = (
                self.deciders(parent_of(module)) if module and not found else found
            )
        return self._deciders[module]


def _has_values(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and not tensor.is_meta


def _places(modules: dict[str, nn.Module]) -> Iterator[tuple[str, nn.Module, str, bool, Tensor]]:
    for name, module in modules.items():
        for is_parameter, table in ((True, module._parameters), (False, module._buffers)):
            for key, tensor in table.items():
                is_stored = key not in module._non_persistent_buffers_set
                if is_stored and tensor is not None and _has_values(tensor):
                    yield join(name, key), module, key, is_parameter, tensor
