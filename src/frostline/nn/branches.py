"""Find the residual branches in a flow of named values, be it a `Graph` or a traced `forward`."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from frostline.plan.dataflow import ancestors

_BOTH = 3  # The sides of a sum are bits 1 and 2.


@dataclass(frozen=True, eq=False)
class Branch:
    total: str
    """The sum that it feeds."""
    last: str
    nodes: frozenset[str]
    """All that need not run if it is dropped."""
    inputs: tuple[str, ...]
    """What it reads from outside. The first is the value at which it forks off."""
    modules: tuple[nn.Module, ...]
    """Those that may hold tensors."""
    sizes: tuple[str, ...] | None
    """The nodes that make its other inputs from shapes alone. None if some input has data."""
    measured: tuple[str, ...]
    """The values that those shapes are taken from."""


@dataclass(frozen=True)
class Flow:
    sources: Mapping[str, Sequence[str]]
    """Of each node, in running order. Inputs are not nodes."""
    wanted: Collection[str]
    sums: Collection[str]
    modules: Mapping[str, nn.Module]
    queries: Collection[str] = ()
    """Nodes that ask for a shape or type, so that no data flows through them."""

    def branches(self) -> list[Branch]:
        found = (self._branch_of(node) for node in self.sources if node in self.sums)
        return [branch for branch in found if branch]

    @cached_property
    def _position(self) -> dict[str, int]:
        return defaultdict(lambda: -1, {node: index for index, node in enumerate(self.sources)})

    @cached_property
    def _readers(self) -> dict[str, set[str | None]]:
        readers: dict[str, set[str | None]] = defaultdict(set, {w: {None} for w in self.wanted})
        for node, sources in self.sources.items():
            for source in sources:
                readers[source].add(node)
        return readers

    def _branch_of(self, total: str) -> Branch | None:
        operands = self.sources[total]
        sides = self._sides(operands)
        side = self._branch_side(operands, sides)
        if side is None or (side == 2 and len(operands) != 2):
            return None
        last = operands[side - 1]
        nodes = self._needed_only_by(last, total)
        order = sorted(nodes, key=self._position.__getitem__)
        inputs = dict.fromkeys(s for node in order for s in self.sources[node] if s not in nodes)
        forks = [
            source
            for node in order
            for source in self._data_sources(node)
            if sides.get(node) == side and sides.get(source) == _BOTH
        ]
        called = (self.modules[node] for node in order if node in self.modules)
        modules = tuple(m for m in called if m._buffers or m._modules or m._parameters)
        # A layer between the fork and the sum that is also read elsewhere would run regardless.
        stranded = [name for name in inputs if sides.get(name) == side and name in self.sources]
        feeding = ancestors(stranded, lambda n: self._data_sources(n) if sides[n] == side else ())
        if not forks or not _size(modules)[1] or not feeding.isdisjoint(forks):
            return None
        fork = max(forks, key=self._position.__getitem__)
        sizes, measured = self._from_shapes([name for name in inputs if name != fork])
        read = tuple(dict.fromkeys((fork, *inputs, *measured)))
        return Branch(total, last, nodes, read, modules, sizes, measured)

    def _from_shapes(self, values: list[str]) -> tuple[tuple[str, ...] | None, tuple[str, ...]]:
        if values and not self.queries:
            return None, ()
        nodes = ancestors(values, lambda n: self.sources.get(n, ())[n in self.queries :])
        if any(node in self.modules or node not in self.sources for node in nodes):
            return None, ()
        measured = {self.sources[node][0] for node in nodes if node in self.queries} - nodes
        return tuple(sorted(nodes, key=self._position.__getitem__)), tuple(sorted(measured))

    def _data_sources(self, node: str) -> Sequence[str]:
        return () if node in self.queries else self.sources.get(node, ())

    def _sides(self, operands: Sequence[str]) -> dict[str, int]:
        """Which sides of a sum each value feeds, back to where they have all in common."""
        sides: dict[str, int] = {}
        waiting: list[tuple[int, str]] = []

        def mark(node: str, side: int) -> None:
            if node not in sides:
                heapq.heappush(waiting, (-self._position[node], node))
            sides[node] = sides.get(node, 0) | side

        for index, operand in enumerate(operands):
            mark(operand, 2 if index else 1)
        while any(sides[node] != _BOTH for _, node in waiting):
            _, node = heapq.heappop(waiting)
            for source in self._data_sources(node):
                mark(source, sides[node])
        return sides

    def _branch_side(self, operands: Sequence[str], sides: dict[str, int]) -> int | None:
        """The shortcut is the side that only adds to the fork, or else a single, smaller layer."""

        def addends(node: str) -> Sequence[str]:
            return self.sources[node] if node in self.sums and sides[node] != _BOTH else ()

        direct = [
            any(sides[node] == _BOTH for node in ancestors(part, addends))
            for part in (operands[:1], operands[1:])
        ]
        if any(direct):
            return None if all(direct) else 1 + direct[0]
        first, second = (
            _size(self.modules[n] for n in sides if sides[n] == side and n in self.modules)
            for side in (1, 2)
        )
        return None if first == second or min(first, second)[0] > 1 else 1 + (second > first)

    def _needed_only_by(self, last: str, total: str) -> frozenset[str]:
        if self._readers[last] != {total}:
            return frozenset()
        found: set[str] = set()
        waiting = [(0, last)]
        while waiting:
            _, node = heapq.heappop(waiting)
            is_new = node in self.sources and node not in found
            if is_new and (node == last or self._readers[node] <= found):
                found.add(node)
                for source in self.sources[node]:
                    heapq.heappush(waiting, (-self._position[source], source))
        return frozenset(found)


def _size(modules: Iterable[nn.Module]) -> tuple[int, int]:
    """The number of layers with a kernel or matrix, and of all parameters' elements."""
    layers = [list(m.parameters(recurse=False)) for module in modules for m in module.modules()]
    matrices = sum(any(p.ndim > 1 for p in layer) for layer in layers)
    return matrices, sum(p.numel() for layer in layers for p in layer)
