"""Undo what a pass writes to frozen tensors.

Some modules write to themselves in any mode: `Embedding(max_norm=...)` rescales its rows, and
others clamp weights or count calls. The write goes ahead, so that the output is the module's own,
and the old bytes are put back afterwards. Copies are made only of what is about to be written,
and of buffers that unknown code might reach.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_map_only

from frostline.nn.operands import tensors_in
from frostline.plan.inventory import Inventory, Slot, address
from frostline.plan.rows import Rows


class Copy(NamedTuple):
    """A tensor's identity, memory and values, to be put back."""

    slot: Slot
    tensor: Tensor | None
    memory: Tensor
    values: Tensor
    attributes: dict[str, Any]
    rows: Rows | None
    """If only these are kept."""

    @classmethod
    def of(cls, slot: Slot, rows: Rows | None = None) -> "Copy":
        memory = slot.tensor.data
        values = memory.clone() if rows is None else rows.read(memory)
        return cls(slot, slot.table[slot.attribute], memory, values, dict(vars(slot.module)), rows)

    def put_back(self) -> None:
        if self.slot.table.get(self.slot.attribute) is not self.tensor:
            self.slot.table[self.slot.attribute] = self.tensor
            # A module that replaces a buffer may note that beside it, as a cache does its length.
            vars(self.slot.module).update(
                (key, value)
                for key, value in self.attributes.items()
                if key != "training" and isinstance(value, int | float | Tensor | None)
            )
        if self.rows is not None:
            self.rows.write(self.slot.tensor, self.values)
        elif self.tensor is not None:
            # Through `.data`, so that autograd does not take this for a change to what it saved.
            self.tensor.data = self.memory
            if self.memory.layout != torch.strided or not _is_expanded(self.memory):
                self.memory.copy_(self.values)


def _is_expanded(tensor: Tensor) -> bool:
    return any(n > 1 and s == 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True))


class Guard:
    def __init__(
        self, inventory: Inventory, names: Mapping[str, Rows | None], resting: set[int]
    ) -> None:
        """`names` has the rows to keep of each tensor, or None for all. `resting` has the `id` of
        each module that is sure to run in evaluation mode."""
        self._slots, self._rows = inventory.slots, names
        self.is_idle = not names
        self._by_memory: dict[int, list[str]] = defaultdict(list)
        self.suspects: set[str] = set()
        for name in names:
            slot = self._slots[name]
            if memory := address(slot.tensor):
                self._by_memory[memory].append(name)
            stock_norm = isinstance(slot.module, _NormBase) and slot.role == "statistic"
            quiet = stock_norm and id(slot.module) in resting and not slot.module._forward_hooks
            if not slot.is_parameter and not quiet:
                self.suspects.add(name)
        self._copies: dict[str, Copy] = {}
        self._written: set[int] = set()

    @contextmanager
    def protecting(self) -> Iterator[None]:
        self._copies = {name: self._copy(name) for name in self.suspects}
        try:
            yield
        finally:
            # Activation checkpointing repeats the writes in the backward pass, out of our sight.
            self.suspects.update(self._copies)
            for copy in reversed(self._copies.values()):
                copy.put_back()
            self._copies, self._written = {}, set()

    def before_write(self, memory: int) -> bool:
        """Copy what is about to be written. Returns whether it is frozen."""
        names = self._by_memory.get(memory, ())
        for name in names:
            self._written.add(memory)
            if name not in self._copies:
                self._copies[name] = self._copy(name)
        return bool(names)

    def for_autograd(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The backward pass must see the values that were used, not the ones put back."""
        if not self._written:
            return args, kwargs
        tensors = list(tensors_in((*args, *kwargs.values())))
        if not any(t.requires_grad for t in tensors) or not any(map(self._is_written, tensors)):
            return args, kwargs
        return tree_map_only(
            Tensor, lambda t: t.clone() if self._is_written(t) else t, (args, kwargs)
        )

    def _copy(self, name: str) -> Copy:
        return Copy.of(self._slots[name], self._rows[name])

    def _is_written(self, tensor: Tensor) -> bool:
        return address(tensor) in self._written
