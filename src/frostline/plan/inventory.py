"""A model's modules and tensors, under every name that they have."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter, methodcaller

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from frostline.errors import PlanError
from frostline.plan.roles import Role, buffer_role, is_norm, parameter_role

_NOTHING = torch.empty(0, device="cpu")
_TABLES = attrgetter("_modules", "_parameters", "_buffers")


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def lineage(name: str) -> Iterator[str]:
    """The name itself, then the modules around it, short of the root."""
    while name:
        yield name
        name = parent_of(name)


def address(tensor: Tensor) -> int:
    """Identifies the memory that a tensor and its views share; 0 if it has none of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # Sparse and wrapper tensors.
        return 0


def extent(tensor: Tensor) -> tuple[int, int]:
    """Where its values start and end in memory."""
    last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def trace_of(tensor: Tensor) -> tuple[int, int, int]:
    """What changes when a tensor is replaced, moved, or written to in a way that is tracked."""
    return id(tensor), address(tensor), 0 if tensor.is_inference() else tensor._version


@dataclass(frozen=True)
class Slot:
    """The place of a tensor in a module. Buffers may be replaced, so it is read on each use."""

    module: nn.Module
    attribute: str
    role: Role
    is_parameter: bool

    @property
    def table(self) -> dict[str, Tensor | None]:
        owner = self.module
        return owner._parameters if self.is_parameter else owner._buffers  # type: ignore[return-value]

    @property
    def tensor(self) -> Tensor:
        """Empty while a buffer is None."""
        tensor = self.table[self.attribute]
        return _NOTHING if tensor is None else tensor

    @property
    def is_stored(self) -> bool:
        """Whether it is part of the `state_dict`."""
        is_cache = self.attribute in self.module._non_persistent_buffers_set
        return not is_cache and self.tensor is not _NOTHING


@dataclass(frozen=True)
class Catalog:
    """What selectors choose from. Modules come before their contents; the root is left out."""

    modules: tuple[str, ...]
    roles: dict[str, Role]
    model: nn.Module | None = None
    resolved: dict[object, frozenset[str]] = field(default_factory=dict)
    """What each selector chose."""

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.modules, *self.roles)

    @classmethod
    def of_keys(cls, keys: Iterable[str]) -> "Catalog":
        """For a state dict without its model, whose roles cannot be known."""
        roles: dict[str, Role] = dict.fromkeys(keys, "other")
        modules = (name for key in roles for name in reversed(list(lineage(parent_of(key)))))
        return cls(tuple(dict.fromkeys(modules)), roles)


class Inventory:
    """Everything in a model that rules can name."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self.slots = dict(self._find_slots())
        self.ties = self._find_ties()
        for tie in self.ties:
            # An embedding tied to an output layer has one role, whichever was registered first.
            roles = [self.slots[name].role for name in tie]
            role = "embedding" if "embedding" in roles else roles[0]
            self.slots.update({name: replace(self.slots[name], role=role) for name in tie})
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.buffers: dict[nn.Module, list[Slot]] = {}
        for slot in self.slots.values():
            if not slot.is_parameter:
                self.buffers.setdefault(slot.module, []).append(slot)
        self.catalog = Catalog(
            tuple(name for name in self.modules if name),
            {name: slot.role for name, slot in self.slots.items()},
            model,
        )
        self._members, self._last_outline = self._list_members(), self._outline()

    def stored(self) -> dict[str, Tensor]:
        """The tensors of the `state_dict`, by key."""
        return {name: slot.tensor for name, slot in self.slots.items() if slot.is_stored}

    def require_unchanged(self) -> None:
        """Rules and optimizers hold on to objects, so a replaced one would be ignored."""
        if self._outline() == self._last_outline:
            return
        members = self._list_members()
        before, after = ({entry[:2]: entry[2] for entry in m} for m in (self._members, members))
        changed = [join(*key) for key in before | after if before.get(key) != after.get(key)]
        if changed:
            raise PlanError(
                f"{changed[0]} was added, removed or replaced by another object after the Engine "
                "was made. Load weights in place (load_state_dict without assign=True), or make "
                "a new Engine after changing the model."
            )
        self._last_outline = self._outline()

    def _outline(self) -> tuple[list[str], list[int]]:
        """Changes whenever the members do, and is quicker to take."""
        tables = list(chain.from_iterable(map(_TABLES, self.modules.values())))
        objects = tables[::3] + tables[1::3]  # Buffers may be replaced.
        values = chain.from_iterable(map(methodcaller("values"), objects))
        return list(chain.from_iterable(map(methodcaller("keys"), tables))), list(map(id, values))

    def _list_members(self) -> list[tuple[str, str, int]]:
        members = []
        for name, module in self.modules.items():
            for table in (module._modules, module._parameters):
                members += [(name, key, id(member)) for key, member in table.items()]
            caches = module._non_persistent_buffers_set
            members += [(name, key, 0) for key in module._buffers if key not in caches]
        return members

    def _find_slots(self) -> Iterator[tuple[str, Slot]]:
        for name, module in self.modules.items():
            grandparent = self.modules[parent_of(parent_of(name))] if name else None
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is None:
                    # A buffer that its module may fill later. A norm's None means "not kept".
                    if key in module._buffers and not is_norm(module):
                        yield join(name, key), Slot(module, key, "other", is_parameter=False)
                    continue
                if is_lazy(tensor) or tensor.is_meta:
                    raise PlanError(
                        f"{join(name, key)} has no values yet. Run a lazy model once, or load "
                        "its weights, before giving it to frostline."
                    )
                if is_parameter := key in module._parameters:
                    role = parameter_role(module, tensor, grandparent)
                else:
                    role = buffer_role(module)
                yield join(name, key), Slot(module, key, role, is_parameter)

    def _find_ties(self) -> list[tuple[str, ...]]:
        """Groups of names for the same memory: one object, or overlapping views."""
        extents: dict[object, list[tuple[int, int, str]]] = defaultdict(list)
        for name, slot in self.slots.items():
            tensor = slot.tensor
            if tensor.numel() and (memory := address(tensor)):
                extents[memory].append((*extent(tensor), name))
            elif tensor is not _NOTHING:
                extents["object", id(tensor)].append((0, 1, name))
        groups: list[list[str]] = []
        for spans in extents.values():
            reach = -1
            for start, end, name in sorted(spans, key=lambda span: span[0]):
                if start >= reach:
                    groups.append([])
                groups[-1].append(name)
                reach = max(reach, end)
        return [tuple(group) for group in groups if len(group) > 1]
