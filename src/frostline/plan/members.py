"""Tell quickly that modules still hold the same objects. This runs in every step."""

from collections.abc import Callable, Iterable
from operator import contains, getitem, is_
from typing import Any

from torch import nn

from frostline._torch_compat import dict_versions, module_tables

Entry = tuple[Any, str, object]
"""This has a table, a key, and the object that the table has for that key."""


class TableCheck:
    """Repeats a check of some dictionaries only if one was written to since it last passed."""

    def __init__(self, tables: Iterable[Any]) -> None:
        self._tables = list({id(table): table for table in tables}.values())
        self._passed_at: list[int] | None = None

    def passes(self, check: Callable[[], bool]) -> bool:
        versions = dict_versions(self._tables)
        if versions is None or versions != self._passed_at:
            if not check():
                return False
            self._passed_at = versions
        return True


class Entries:
    def __init__(self, entries: list[Entry]) -> None:
        self.tables: list[Any] = [table for table, _, _ in entries]
        self._keys, self._values = ([entry[at] for entry in entries] for at in (1, 2))

    def are_unchanged(self) -> bool:
        try:
            return all(map(is_, map(getitem, self.tables, self._keys), self._values))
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
        self._check = TableCheck([*self._entries.tables, *self._filled])

    def are_unchanged(self) -> bool:
        return not any(self._empty) and self._check.passes(self._have_same_entries)

    def _have_same_entries(self) -> bool:
        return (
            self._entries.are_unchanged()
            and list(map(len, self._filled)) == self._sizes
            and all(map(contains, self._buffer_tables, self._buffer_keys))
        )
