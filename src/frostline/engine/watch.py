"""Notice writes to a fixed set of a model's tensors, at little cost while there are none."""

import ctypes
import weakref
from collections.abc import Collection, Mapping
from operator import attrgetter

import xxhash
from torch import Tensor

from frostline._torch_compat import layout_check, version_of
from frostline.plan.members import Entries, TableCheck, entries_for
from frostline.plan.model_index import TensorRef
from frostline.tensors.storage import extent, is_ordinary, version_key

_shape_of = attrgetter("shape")


class TensorWatch:
    """Tells which tensors have another `version_key` than at the last `record`.

    While all are ordinary tensors in their old memory, it compares whole lists, and runs no Python
    code for a single tensor.
    """

    def __init__(self, refs: Mapping[str, TensorRef]) -> None:
        self._refs = refs
        self._tensors: list[Tensor] = []
        self.moves = 0
        """This grows whenever `record` is not sure that every tensor has kept its memory."""
        self._start()

    def record(self) -> None:
        """Take the tensors as they are now."""
        if not self._refs:
            return
        if self._is_in_place():
            self._versions = list(map(version_of, self._tensors))
        else:
            self.moves += 1
            self._start()

    def changed(self) -> list[str]:
        if not self._refs or (
            self._is_in_place() and list(map(version_of, self._tensors)) == self._versions
        ):
            return []
        recorded = zip(self._refs.items(), self._keys, self._versions, strict=True)
        return [
            name
            for (name, ref), (identity, _, place), version in recorded
            if version_key(ref.tensor) != (identity, version, place)
        ]

    def checksums(self) -> list[int] | None:
        """Return a checksum of each tensor's memory, or None unless all are in place on the CPU."""
        if not self._refs:
            return []
        if self._spans is None or not self._is_in_place():
            return None
        return list(map(xxhash.xxh3_128_intdigest, self._spans))

    def _start(self) -> None:
        tensors = [ref.tensor for ref in self._refs.values()]
        self._keys = list(map(version_key, tensors))
        self._versions = [version for _, version, _ in self._keys]
        self._are_ordinary = all(map(is_ordinary, tensors))
        self._tensors = tensors if self._are_ordinary else []
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._layouts, self._seem_alike = self._read_layouts(), layout_check(self._tensors)
        self._entries = _entries_of(self._refs.values())
        self._tables = TableCheck(self._entries.tables)
        # Memory that is freed may come back at the same address.
        self._freed: list[object] = []
        self._alarms = [weakref.ref(t.untyped_storage(), self._freed.append) for t in self._tensors]
        is_on_cpu = self._are_ordinary and all(tensor.is_cpu for tensor in tensors)
        self._spans = list(map(_span_of, tensors)) if is_on_cpu else None

    def _is_in_place(self) -> bool:
        if self._freed or not self._are_ordinary:
            return False
        return (
            self._tables.passes(self._entries.are_unchanged)
            and (self._seem_alike() or self._read_layouts() == self._layouts)
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        )

    def _read_layouts(self) -> list[object]:
        return [*map(_shape_of, self._tensors), *map(Tensor.stride, self._tensors)]


def _entries_of(refs: Collection[TensorRef]) -> Entries:
    owners = {id(ref.table): ref for ref in refs}.values()
    tables = [entry for ref in owners for entry in entries_for(ref.module, [ref.table])]
    return Entries([*tables, *((ref.table, ref.attribute, ref.tensor) for ref in refs)])


def _span_of(tensor: Tensor) -> memoryview:
    """Return the tensor's memory without keeping it alive, so read it only while it is in place."""
    start, end = extent(tensor)
    size = end - start if start and tensor.numel() else 0
    return memoryview((ctypes.c_ubyte * size).from_address(start) if size else b"")
