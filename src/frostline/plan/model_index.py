"""Index a model's modules and tensors, under every name that they have."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from frostline._torch_compat import (
    is_fsdp,
    local_shard,
    non_persistent_buffers,
    own_buffers,
    own_parameters,
    submodules,
)
from frostline.errors import PlanError
from frostline.plan.members import Members
from frostline.plan.packed import can_train, find_packed, require_whole
from frostline.plan.roles import Role, buffer_role, is_norm, parameter_role
from frostline.tensors.shards import is_shard
from frostline.tensors.storage import address, extent, storage_of

_EMPTY = torch.empty(0, device="cpu")


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def lineage(name: str) -> Iterator[str]:
    """Yield the name itself, then the modules around it, without the root."""
    while name:
        yield name
        name = parent_of(name)


def enclosing(modules: Iterable[str]) -> set[str]:
    """Return these modules and all those around them, the root included."""
    return {outer for name in modules for outer in (*lineage(name), "")}


@dataclass(frozen=True)
class TensorRef:
    """Refers to a tensor's place in a module. Buffers may be replaced, so each use reads it."""

    module: nn.Module
    attribute: str
    role: Role
    is_parameter: bool

    @property
    def table(self) -> dict[str, Tensor | None]:
        owner = self.module
        return own_parameters(owner) if self.is_parameter else own_buffers(owner)

    @property
    def tensor(self) -> Tensor:
        """Return the tensor, or an empty one while a buffer is None."""
        tensor = (own_parameters if self.is_parameter else own_buffers)(self.module)[self.attribute]
        return _EMPTY if tensor is None else tensor

    @property
    def is_stored(self) -> bool:
        """Return whether the tensor is part of the `state_dict`."""
        is_cache = self.attribute in non_persistent_buffers(self.module)
        return not is_cache and self.tensor is not _EMPTY

    @property
    def is_plain(self) -> bool:
        """Return whether the tensor is stored as it is. A quantised one is stored as its parts."""
        return self.is_stored and not storage_of(local_shard(self.tensor)).has_parts


@dataclass(frozen=True)
class ShardRef(TensorRef):
    """Refers to a sharded parameter, also while FSDP has put the gathered one in its place."""

    held: dict[str, Any] = field(compare=False)

    @property
    def table(self) -> dict[str, Tensor | None]:
        return self.held

    @property
    def tensor(self) -> Tensor:
        return self.held[self.attribute]


class NoModelError(PlanError):
    """A selector needs more than the names of a state dict."""


@dataclass(frozen=True)
class NameIndex:
    """Holds the names for selectors. Modules come before their contents; the root is left out."""

    modules: tuple[str, ...]
    roles: dict[str, Role]
    model: nn.Module | None = None
    resolved: dict[object, frozenset[str]] = field(default_factory=dict)
    """The names that each selector has chosen."""
    ties: Sequence[tuple[str, ...]] = ()
    derived: dict[str, Any] = field(default_factory=dict)
    """What has been worked out from the model's structure, for several selectors to share."""

    @cached_property
    def names(self) -> dict[str, int]:
        """Return every name, with its position in the model's order."""
        return {name: place for place, name in enumerate((*self.modules, *self.roles))}

    @cached_property
    def children(self) -> dict[str, list[str]]:
        """Return the modules and tensors directly inside each module."""
        found: dict[str, list[str]] = {}
        for name in self.names:
            found.setdefault(parent_of(name), []).append(name)
        return found

    def require_model(self, caller: object) -> nn.Module:
        if self.model is None:
            raise NoModelError(f"{caller} needs a model, not only its tensors. Name the modules.")
        return self.model

    @classmethod
    def of_keys(cls, keys: Iterable[str]) -> "NameIndex":
        """Index a state dict that comes without its model, so that roles cannot be known."""
        roles: dict[str, Role] = dict.fromkeys(keys, "other")
        modules = (name for key in roles for name in reversed(list(lineage(parent_of(key)))))
        return cls(tuple(dict.fromkeys(modules)), roles)


class ModelIndex:
    """Holds everything in a model that rules can name."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        for name, module in self.modules.items():
            require_whole(name, module)
            if is_fsdp(module):
                module.reshard()  # type: ignore[operator]
        self.refs = dict(self._find_slots())
        self.packed = {
            join(name, part.key): part
            for name, module in self.modules.items()
            for part in find_packed(module)
        }
        self.ties = self._find_ties()
        for tie in self.ties:
            # An embedding tied to an output layer has one role, whichever was registered first.
            roles = [self.refs[name].role for name in tie]
            role = "embedding" if "embedding" in roles else roles[0]
            self.refs.update({name: replace(self.refs[name], role=role) for name in tie})
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.untrainable = frozenset(
            name for name, s in self.refs.items() if s.is_parameter and not can_train(s.tensor)
        )
        self.buffers: dict[nn.Module, list[TensorRef]] = {}
        for ref in self.refs.values():
            if not ref.is_parameter:
                self.buffers.setdefault(ref.module, []).append(ref)
        self.name_index = NameIndex(
            tuple(name for name in self.modules if name),
            {name: ref.role for name, ref in self.refs.items()},
            model,
            ties=self.ties,
        )
        self._members, self._as_found = self._list_members(), Members(self.modules.values())

    def stored(self) -> dict[str, Tensor]:
        """Return the plain tensors of the `state_dict` by key, with packed weights as parts."""
        plain = {name: ref.tensor for name, ref in self.refs.items() if ref.is_plain}
        return plain | {key: part.read() for key, part in self.packed.items()}

    def tensors(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield each name with the parameter or buffer that is in its place now."""
        return ((name, self.refs[name].tensor) for name in names)

    def devices(self) -> set[torch.device]:
        return {tensor.device for tensor in self.parameters.values()}

    def holder_of(self, key: str) -> str:
        """Return the name of the tensor, or else the module, that a packed weight belongs to."""
        part = self.packed[key]
        module = key.removesuffix(part.key).removesuffix(".")
        return join(module, part.owner) if part.owner else module

    def require_unchanged(self) -> None:
        """Refuse a replaced module or parameter, since rules and optimizers keep the old one."""
        if self._as_found.are_unchanged():
            return
        members = self._list_members()
        before, after = ({entry[:2]: entry[2] for entry in m} for m in (self._members, members))
        changed = [join(*key) for key in before | after if before.get(key) != after.get(key)]
        if changed:
            raise PlanError(
                f"{changed[0]} was added, removed or replaced by another object after the Engine "
                "was made. Load weights in place (load_state_dict without assign=True), or make "
                "a new Engine after changing the model. If its own first call does that, call it "
                "once before."
            )
        self._as_found = Members(self.modules.values())

    def _list_members(self) -> list[tuple[str, str, int]]:
        members = []
        shards = {n: ref.tensor for n, ref in self.refs.items() if isinstance(ref, ShardRef)}
        for name, module in self.modules.items():
            for table in (submodules(module), own_parameters(module)):
                for key, member in table.items():
                    is_gathered = shards and join(name, key) in shards and not is_shard(member)
                    members.append(
                        (name, key, id(shards[join(name, key)] if is_gathered else member))
                    )
            caches = non_persistent_buffers(module)
            members += [
                (name, key, 0) for key, _ in own_buffers(module).items() if key not in caches
            ]
        return members

    def _find_slots(self) -> Iterator[tuple[str, TensorRef]]:
        for name, module in self.modules.items():
            grandparent = self.modules[parent_of(parent_of(name))] if name else None
            for key, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
                if tensor is None:
                    # A module may fill such a buffer later. A norm's None means "not kept".
                    if key in own_buffers(module) and not is_norm(module):
                        yield join(name, key), TensorRef(module, key, "other", is_parameter=False)
                    continue
                if is_lazy(tensor) or tensor.is_meta:
                    raise PlanError(
                        f"{join(name, key)} has no values yet. Run a lazy model once, or load "
                        "its weights, before giving it to frostline."
                    )
                if is_parameter := key in own_parameters(module):
                    role = parameter_role(module, tensor, grandparent)
                else:
                    role = buffer_role(module)
                if is_parameter and is_shard(tensor):
                    yield join(name, key), ShardRef(module, key, role, True, {key: tensor})
                else:
                    yield join(name, key), TensorRef(module, key, role, is_parameter)

    def _find_ties(self) -> list[tuple[str, ...]]:
        """Return the groups of names for the same memory: one object, or overlapping views."""
        extents: dict[object, list[tuple[int, int, str]]] = defaultdict(list)
        for name, ref in self.refs.items():
            tensor = ref.tensor
            if tensor.numel() and not is_shard(tensor) and (memory := address(tensor)):
                extents[memory].append((*extent(tensor), name))
            elif tensor is not _EMPTY:
                extents["object", id(tensor)].append((0, 1, name))
        groups: list[list[str]] = []
        for spans in extents.values():
            group_end = -1
            for start, end, name in sorted(spans, key=lambda span: span[0]):
                if start >= group_end:
                    groups.append([])
                groups[-1].append(name)
                group_end = max(group_end, end)
        return [tuple(group) for group in groups if len(group) > 1]


def as_module(model: Any, caller: str = "Engine") -> nn.Module:
    """Return the model as an `nn.Module`. One in another framework's style supplies its own."""
    model = model.as_torch_module() if hasattr(type(model), "as_torch_module") else model
    if not isinstance(model, nn.Module):
        raise PlanError(f"{caller} needs a torch.nn.Module, got a {type(model).__name__}.")
    return model
