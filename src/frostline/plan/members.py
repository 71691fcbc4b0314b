"""Tell quickly that modules still hold the same objects. This runs in every step."""

from collections.abc import Iterable
from operator import contains, getitem, is_
from typing import Any

from torch import nn

from frostline._torch_compat import module_tables

Entry = tuple[Any, str, object]
"""This has a table, a key, and the object that the table has for that key."""


class Entries:
    def __init__(self, entries: list[Entry]) -> None:
        self._tables: list[Any] = [table for table, _, _ in entries]
        self._keys, self._values = ([entry[at] for entry in entries] for at in (1, 2))

    def are_unchanged(self) -> bool:
        try:
            return all(map(is_, map(getitem, self._tables, self._keys), self._values))
        except KeyError:
            return False


def entries_for(module: nn.Module, tables: Iterable[object]) -> list[Entry]:
    """Return the entries in which a module keeps these tables of its own."""
    attributes, wanted = vars(module), set(map(id, tables))
    return [(attributes, key, value) for key, value in attributes.items() if id(value) in wanted]


class Members:
    """Remembers the children, parameters and buffers of modules. A buffer may be replaced, so only
    its name counts."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        entries: list[Entry] = []
        tables: list[Any] = []
        for module in modules:
            tables += (own := module_tables(module))
            entries += entries_for(module, own)
            entries += [(table, *entry) for table in own[:2] for entry in table.items()]
        self._entries = Entries(entries)
        self._empty, self._filled = [t for t in tables if not t], [t for t in tables if t]
        self._sizes = list(map(len, self._filled))
        buffers = [(table, key) for table in tables[2::3] for key, _ in table.items()]
        self._buffer_tables, self._buffer_keys = ([b[at] for b in buffers] for at in range(2))

    def are_unchanged(self) -> bool:
        return (
            self._entries.are_unchanged()
            and not any(self._empty)
            and list(map(len, self._filled)) == self._sizes
            and all(map(contains, self._buffer_tables, self._buffer_keys))
        )
