"""Find the residual branches among the nodes of a `Graph` or of a traced `forward`."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from frostline._torch_compat import own_buffers, own_parameters, submodules
from frostline.plan.dataflow import ancestors

_BOTH = 3  # The sides of a sum are bits 1 and 2.


@dataclass(frozen=True, eq=False)
class Branch:
    """Describes a residual branch by the names of its nodes."""

    sum_node: str
    """The sum that it feeds."""
    last: str
    nodes: frozenset[str]
    """The nodes that need not run if it is dropped."""
    inputs: tuple[str, ...]
    """The values that it reads from outside. The first is the value at which it forks off."""
    modules: tuple[nn.Module, ...]
    """The modules in it that may hold tensors."""
    shape_nodes: tuple[str, ...] | None
    """The nodes that make its other inputs from shapes alone, or None if some input has data."""
    shape_sources: tuple[str, ...]
    """The values that those shapes are taken from."""


@dataclass(frozen=True)
class Dataflow:
    """Holds named nodes and their edges."""

    sources: Mapping[str, Sequence[str]]
    """The inputs of each node, in running order. The network's own inputs are not nodes."""
    wanted: Collection[str]
    sums: Collection[str]
    modules: Mapping[str, nn.Module]
    queries: Collection[str] = ()
    """The nodes that ask for a shape or type, so that no data flows through them."""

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

    def _branch_of(self, sum_node: str) -> Branch | None:
        operands = self.sources[sum_node]
        sides = self._sides(operands)
        side = self._branch_side(operands, sides)
        if side is None or (side == 2 and len(operands) != 2):
            return None
        last = operands[side - 1]
        nodes = self._needed_only_by(last, sum_node)
        order = sorted(nodes, key=self._position.__getitem__)
        inputs = dict.fromkeys(s for node in order for s in self.sources[node] if s not in nodes)
        forks = [
            source
            for node in order
            for source in self._data_sources(node)
            if sides.get(node) == side and sides.get(source) == _BOTH
        ]
        called = (self.modules[node] for node in order if node in self.modules)
        modules = tuple(m for m in called if own_buffers(m) or submodules(m) or own_parameters(m))
        # A layer between the fork and the sum that is also read elsewhere would run regardless.
        shared = [name for name in inputs if sides.get(name) == side and name in self.sources]
        feeding = ancestors(shared, lambda n: self._data_sources(n) if sides[n] == side else ())
        if not forks or not _size(modules)[1] or not feeding.isdisjoint(forks):
            return None
        fork = max(forks, key=self._position.__getitem__)
        shape_nodes, shape_sources = self._from_shapes([name for name in inputs if name != fork])
        read = tuple(dict.fromkeys((fork, *inputs, *shape_sources)))
        return Branch(sum_node, last, nodes, read, modules, shape_nodes, shape_sources)

    def _from_shapes(self, values: list[str]) -> tuple[tuple[str, ...] | None, tuple[str, ...]]:
        if values and not self.queries:
            return None, ()
        nodes = ancestors(values, lambda n: self.sources.get(n, ())[n in self.queries :])
        if any(node in self.modules or node not in self.sources for node in nodes):
            return None, ()
        shape_sources = {self.sources[node][0] for node in nodes if node in self.queries} - nodes
        return tuple(sorted(nodes, key=self._position.__getitem__)), tuple(sorted(shape_sources))

    def _data_sources(self, node: str) -> Sequence[str]:
        return () if node in self.queries else self.sources.get(node, ())

    def _sides(self, operands: Sequence[str]) -> dict[str, int]:
        """Return which sides of a sum each value feeds, back to where they have all in common."""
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
        """Return which side is the branch, if that is clear. The shortcut is the side that only
        adds to the fork, or else a single, smaller layer."""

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

    def _needed_only_by(self, last: str, sum_node: str) -> frozenset[str]:
        if self._readers[last] != {sum_node}:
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
    """Return the number of layers with a kernel or a matrix, and the number of parameters."""
    layers = [list(m.parameters(recurse=False)) for module in modules for m in module.modules()]
    matrices = sum(any(p.ndim > 1 for p in layer) for layer in layers)
    return matrices, sum(p.numel() for layer in layers for p in layer)
