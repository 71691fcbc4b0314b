"""Watch the stored tensors of a model that may change in any way. Only checksums are kept."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from frostline._torch_compat import (
    entry_of,
    local_shard,
    non_persistent_buffers,
    own_buffers,
    own_parameters,
)
from frostline.plan.model_index import enclosing, join, parent_of
from frostline.tensors.changes import ChangeTracker
from frostline.tensors.raw_bytes import checksum
from frostline.tensors.shards import is_shard
from frostline.tensors.storage import address, extent, version_key

_SMALL = 2**16


def overlap(one: Tensor, other: Tensor) -> bool:
    if not address(one) or address(one) != address(other):
        return one is other
    (_, end), (start, _) = sorted(map(extent, (one, other)))
    return start < end


def held_id(tensor: Tensor) -> int:
    """Identify a tensor in an optimizer, which may hold a sharded one or only this rank's part."""
    return id(local_shard(tensor))


@dataclass(eq=False)
class WatchedTensor:
    """Follows one key of the `state_dict`. Of a sharded tensor it covers this rank's part."""

    name: str
    module: nn.Module
    attribute: str
    is_parameter: bool
    tensor: Tensor
    frozen: str | None = None
    """Why it was plainly frozen when it was last inspected, if it was."""
    was_frozen: bool = False

    def __post_init__(self) -> None:
        self._version = ChangeTracker[str](version_key)
        self._content = ChangeTracker[str](lambda t: (t.dtype, checksum(t), is_shard(t)))

    def current(self) -> Tensor:
        """Return the tensor that is in its place, unless that is lent, as by `functional_call`,
        or is the whole copy that FSDP has gathered of a shard."""
        table = own_parameters(self.module) if self.is_parameter else own_buffers(self.module)
        found = entry_of(table, self.attribute)
        if isinstance(found, nn.Parameter if self.is_parameter else Tensor) and _has_values(found):
            is_gathered = is_shard(self.tensor) and not is_shard(found)
            self.tensor = self.tensor if is_gathered else found
        return self.tensor

    @property
    def is_recorded(self) -> bool:
        return self.name in self._content

    def record(self) -> None:
        for tracker in (self._content, self._version):
            tracker.record([(self.name, self.current())])

    def is_written(self) -> bool:
        """Return whether PyTorch has tracked a write since the last record."""
        return bool(self._version.changed([(self.name, self.current())]))

    def moved(self, thorough: bool = True) -> bool:
        """Return whether it has changed since the last record, and record it again. PyTorch does
        not track writes through `.data` or by batch norm's kernels, so these are found only in
        small buffers or by a `thorough` check."""
        is_small = not self.is_parameter and self.tensor.numel() <= _SMALL
        if not (thorough or is_small or self.is_written()):
            return False
        before = self._content.signatures.get(self.name)
        self.record()
        if before is None or before == self._content.signatures[self.name]:
            return False
        if is_shard(self.tensor) and not before[2]:  # A part cannot be held against the whole.
            return False
        dtype, now = before[0], self.tensor.dtype
        if dtype == now:
            return True
        # A cast is no leak. After one that loses nothing, the old values can still be compared.
        return now.itemsize > dtype.itemsize and checksum(self.tensor.to(dtype)) != before[1]


class WatchedModel:
    """Follows a model's modules and tensors, which may be added or replaced while it is watched."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._signature: list[tuple[str, int]] | None = None
        self.tensors: dict[str, WatchedTensor] = {}
        self.follow()

    def follow(self) -> list[WatchedTensor]:
        """Catch up with the model, and return the tensors that have left it."""
        modules = dict(self._model.named_modules(remove_duplicate=False))
        places = list(_places(modules))
        signature = [(name, id(module)) for name, module, *_ in (*modules.items(), *places)]
        if signature == self._signature:
            return []
        self._signature, self.modules, before = signature, modules, self.tensors
        self.names = {id(module): name for name, module in reversed(modules.items())}
        self.tensors = {}
        for place in places:
            name, module = place[:2]
            stays = name in before and before[name].module is module
            self.tensors[name] = before.pop(name) if stays else WatchedTensor(*place)
        self.parameters = [w for w in self.tensors.values() if w.is_parameter]
        self.buffers = [w for w in self.tensors.values() if not w.is_parameter]
        self._inside: dict[str, list[WatchedTensor]] = defaultdict(list)
        for watched in (*self.parameters, *self.buffers):
            for outer in enclosing([parent_of(watched.name)]):
                self._inside[outer].append(watched)
        self._frozen_with: dict[str, list[WatchedTensor]] = {}
        return list(before.values())

    def inside(self, module: str) -> list[WatchedTensor]:
        """Return the tensors in a module and its submodules, parameters first."""
        return self._inside[module]

    def frozen_with(self, module: str) -> list[WatchedTensor]:
        """Return the parameters that a module is frozen with: all those in it or, if it has none,
        all in the nearest module around it that has some."""
        if module not in self._frozen_with:
            found = [watched for watched in self._inside[module] if watched.is_parameter]
            if module and not found:
                found = self.frozen_with(parent_of(module))
            self._frozen_with[module] = found
        return self._frozen_with[module]


def _has_values(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and not tensor.is_meta


def _places(modules: dict[str, nn.Module]) -> Iterator[tuple[str, nn.Module, str, bool, Tensor]]:
    for name, module in modules.items():
        for is_parameter, table in ((True, own_parameters(module)), (False, own_buffers(module))):
            for key, tensor in table.items():
                is_stored = key not in non_persistent_buffers(module)
                if is_stored and tensor is not None and _has_values(tensor):
                    yield join(name, key), module, key, is_parameter, tensor
