"""Undo what a pass writes to frozen tensors.

Some modules write to themselves in any mode: `Embedding(max_norm=...)` rescales its rows, and
others clamp weights or count calls. The write goes ahead, so that the output is the module's own,
and the old bytes are put back afterwards, together with the flags that recorded the write. Copies
are made only of what is about to be written, and of buffers that unknown code might reach.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from operator import getitem, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from frostline._torch_compat import NormBase, entry_of, forward_hooks, tree_map_only
from frostline.engine.module_flags import ModuleFlags, running_module
from frostline.plan.model_index import ModelIndex, TensorRef
from frostline.plan.rows import Rows
from frostline.tensors.parts import tensors_in
from frostline.tensors.raw_bytes import raw_bytes
from frostline.tensors.storage import address, storage_of

_PLAIN_ATTRIBUTES = (int, float, str, tuple, Tensor, torch.dtype, torch.device, type(None))


class Snapshot(NamedTuple):
    """Holds a tensor's identity, memory and values, so that they can be restored."""

    ref: TensorRef
    tensor: Tensor | None
    memory: Tensor
    values: list[Tensor]
    """A clone of each leaf of the memory, or none if the memory itself will not be written."""
    attributes: dict[str, Any]
    rows: Rows | None
    """The rows that `values` has, or None for the whole tensor."""

    @classmethod
    def of(cls, ref: TensorRef, rows: Rows | None = None, with_values: bool = True) -> "Snapshot":
        memory = ref.tensor if storage_of(ref.tensor).is_wrapper else ref.tensor.data
        snapshot = cls(ref, ref.table[ref.attribute], memory, [], dict(vars(ref.module)), rows)
        return snapshot.with_values() if with_values or rows else snapshot

    def with_values(self) -> "Snapshot":
        if self.rows is not None:
            return self._replace(values=[self.rows.read(self.memory)])
        return self._replace(values=[leaf.detach().clone() for leaf in _leaves(self.memory)])

    @property
    def is_replaced(self) -> bool:
        return entry_of(self.ref.table, self.ref.attribute) is not self.tensor

    def is_outdated(self) -> bool:
        """Return whether the slot has other contents now. Frozen rows are not compared."""
        if self.is_replaced or (now := self.tensor) is None or self.rows is not None:
            return self.is_replaced
        pairs = zip(_leaves(self.memory), self.values, strict=False)
        has_moved = storage_of(now).place(now) != storage_of(self.memory).place(self.memory)
        return has_moved or not all(
            torch.equal(raw_bytes(leaf), raw_bytes(values)) for leaf, values in pairs
        )

    def restore(self) -> None:
        if self.is_replaced:
            self.ref.table[self.ref.attribute] = self.tensor
            vars(self.ref.module).pop(self.ref.attribute, None)
            # A module may describe a new buffer in an attribute, as a cache does its length.
            vars(self.ref.module).update(
                (key, value)
                for key, value in self.attributes.items()
                if key != "training" and isinstance(value, _PLAIN_ATTRIBUTES)
            )
        if self.rows is not None:
            self.rows.write(self.ref.tensor, self.values[0])
        elif self.tensor is not None:
            if self.tensor is not self.memory:
                self.tensor.data = self.memory
            for leaf, values in zip(_leaves(self.memory), self.values, strict=False):
                storage_of(leaf).restore(leaf, values)


def _leaves(tensor: Tensor) -> list[Tensor]:
    return storage_of(tensor).leaves(tensor)


def addresses(tensor: Tensor) -> list[int]:
    """Return the memory that a tensor uses: its own, or that of the tensors that it wraps."""
    return [memory for leaf in _leaves(tensor) if (memory := address(leaf))]


class WriteGuard:
    def __init__(
        self, model_index: ModelIndex, names: Mapping[str, Rows | None], evaluating: Iterable[str]
    ) -> None:
        """`names` has the rows to keep of each tensor, or None for all. The modules named in
        `evaluating` are sure to run in evaluation mode."""
        self._refs, self._rows = model_index.refs, names
        in_eval = {id(model_index.modules[name]) for name in evaluating}
        self.is_idle = not names
        self._by_memory = self._index(names)
        self._by_identity: dict[int, list[str]] = defaultdict(list)
        self._parameters: list[tuple[str, Any, str]] = []
        self.suspects: set[str] = set()
        """The tensors that are copied before every pass, since a write may go unseen."""
        for name in names:
            ref = self._refs[name]
            self._by_identity[id(ref.tensor)].append(name)
            stock_norm = isinstance(ref.module, NormBase) and ref.role == "statistic"
            is_safe = stock_norm and id(ref.module) in in_eval and not forward_hooks(ref.module)
            if ref.is_parameter:
                self._parameters.append((name, ref.table, ref.attribute))
            elif not is_safe:
                self.suspects.add(name)
        self.writers: dict[str, nn.Module | None] = {}
        """For each tensor that a pass has written, the module whose code did so, if known."""
        self._only_swapped: set[str] = set()
        """The suspects that have been given other memory, while their own was never written."""
        self._flags = ModuleFlags(model_index, names, in_eval)
        self._snapshots: dict[str, Snapshot] = {}
        self._trainable_snapshots: dict[str, tuple[Snapshot, nn.Module | None]] = {}
        self._written: set[int] = set()
        self._tables: list[Any] = [table for _, table, _ in self._parameters]
        self._keys = [key for _, _, key in self._parameters]

    @property
    def has_written(self) -> bool:
        """Return whether this pass has written to frozen memory."""
        return bool(self._written)

    def holds_any(self, tensors: Iterable[Tensor]) -> bool:
        """Return whether any of these plain tensors shares its memory with a frozen one."""
        return not self._by_memory.keys().isdisjoint(map(address, tensors))

    def knows(self, memory: int) -> bool:
        """Return whether `before_write` would have anything to do for this memory."""
        return memory in self._by_memory or memory in self._trainable_by_memory

    def begin_pass(self) -> list[Tensor | None]:
        """Prepare for a pass, and return the frozen parameters as it finds them."""
        self._snapshots = {n: self._snapshot(n, n not in self._only_swapped) for n in self.suspects}
        self._flags.record()
        return self._read_parameters()

    def end_pass(self, found: list[Tensor | None]) -> None:
        """Undo the writes of a pass, even one that raised. `found` is what `begin_pass` gave."""
        if self._snapshots or not all(map(is_, self._read_parameters(), found)):
            self._restore(found)
        else:
            self._flags.forget()
        self._snapshots, self._trainable_snapshots, self._written = {}, {}, set()

    def before_write(self, memory: int) -> bool:
        """Copy what is about to be written, and return whether it is frozen."""
        names = self._by_memory.get(memory, ())
        for name in names:
            self._written.add(memory)
            self._only_swapped.discard(name)
            self.writers[name] = running_module()
            if name not in self._snapshots:
                self._snapshots[name] = self._snapshot(name, with_values=True)
            elif not self._snapshots[name].values:
                self._snapshots[name] = self._snapshots[name].with_values()
        for name in self._trainable_by_memory.get(memory, ()):
            if name not in self._trainable_snapshots:
                self._trainable_snapshots[name] = Snapshot.of(self._refs[name]), running_module()
        return bool(names)

    def before_swap(self, tensor: Tensor) -> bool:
        """Note the memory of a tensor that is about to get other memory, as by `.data = other`, and
        return whether it is frozen."""
        names = self._by_identity.get(id(tensor), ())
        for name in names:
            self.writers[name] = running_module()
            if name not in self._snapshots:
                self._only_swapped.add(name)
                self._snapshots[name] = self._snapshot(name, with_values=False)
        return bool(names)

    def after_swap(self, tensor: Tensor) -> None:
        self._written.update(m for m in addresses(tensor) if m not in self._by_memory)

    def for_autograd(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Clone the written arguments, since the backward pass must not see restored values."""
        if not self._written:
            return args, kwargs
        tensors = list(tensors_in((*args, *kwargs.values())))
        if not any(t.requires_grad for t in tensors) or not any(map(self._is_written, tensors)):
            return args, kwargs
        return tree_map_only(
            Tensor, lambda t: t.clone() if self._is_written(t) else t, (args, kwargs)
        )

    def _read_parameters(self) -> list[Tensor | None]:
        try:
            return list(map(getitem, self._tables, self._keys))
        except KeyError:
            return list(map(entry_of, self._tables, self._keys))

    def _restore(self, found: list[Tensor | None]) -> None:
        """Undo the writes of a pass. `found` has the frozen parameters as the pass found them; one
        that the user replaced before it is for the engine to refuse."""
        pairs = zip(self._parameters, found, strict=True)
        replaced = [(n, t, key, old) for (n, t, key), old in pairs if entry_of(t, key) is not old]
        for name, table, attribute, parameter in replaced:
            table[attribute] = parameter
            vars(self._refs[name].module).pop(attribute, None)
            self.writers.setdefault(name, None)
        for name, snapshot in self._snapshots.items():
            if snapshot.is_replaced and snapshot.ref.is_stored:
                self.writers.setdefault(name, None)
        changed = {name for name, *_ in replaced}
        changed |= {n for n, c in self._snapshots.items() if n in self.writers and c.is_outdated()}
        for snapshot in reversed(self._snapshots.values()):
            snapshot.restore()
        # Activation checkpointing repeats the writes in the backward pass, out of our sight.
        self.suspects.update(self._snapshots)
        reset = self._flags.restore({name: self.writers[name] for name in changed})
        # A module that forgets having rescaled its weights must not keep half of them rescaled.
        for snapshot, writer in self._trainable_snapshots.values():
            if writer in reset:
                snapshot.restore()

    @cached_property
    def _trainable_by_memory(self) -> dict[int, list[str]]:
        free = (n for n, ref in self._refs.items() if ref.is_parameter and n not in self._rows)
        return self._index(free)

    def _index(self, names: Iterable[str]) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        for name in names:
            for memory in addresses(self._refs[name].tensor):
                found.setdefault(memory, []).append(name)
        return found

    def _snapshot(self, name: str, with_values: bool) -> Snapshot:
        return Snapshot.of(self._refs[name], self._rows[name], with_values)

    def _is_written(self, tensor: Tensor) -> bool:
        return address(tensor) in self._written
