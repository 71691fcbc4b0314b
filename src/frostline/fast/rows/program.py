"""Find the rows that each node must have, from the results back, and turn that into steps."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from torch import Tensor

from frostline.fast.rows.hashes import Hashes
from frostline.fast.rows.linear import arithmetic_of, is_narrow, merged_kernel
from frostline.fast.rows.node import Context, Kernel, RowNode
from frostline.fast.rows.row_sets import Rows
from frostline.fast.rows.steps import Slot, Step, run_steps

Known = dict[RowNode, tuple[Tensor, Rows]]
"""This has the table of each node whose rows need not be computed."""


class Table(NamedTuple):
    """Says where the values of a node are."""

    slot: Slot
    rows: Rows
    firsts: Rows | None
    """For each row of the node, this has the equal row that stands for it."""


class Program:
    """Computes the `wanted` rows of some nodes. It does not look behind those that are `known`."""

    def __init__(
        self,
        nodes: Sequence[RowNode],
        wanted: Mapping[RowNode, Rows],
        context: Context,
        firsts: Mapping[RowNode, Rows],
        known: Collection[RowNode] = (),
    ) -> None:
        self._wanted, self._context, self._firsts = wanted, context, firsts
        self.requests: dict[RowNode, set[Rows]] = defaultdict(set)
        self.rows: dict[RowNode, Rows] = {}
        self.kernels: dict[RowNode, Kernel] = {}
        for node, rows in wanted.items():
            self.requests[node].add(rows)
        for node in reversed(nodes):
            if node in self.requests and node not in known:
                rows = context.sets.union(self.requests[node], firsts.get(node), node.meta.rows)
                kernel = node.operation.kernel(node, rows, context)
                self.rows[node], self.kernels[node] = rows, kernel
                for operand, asked in zip(
                    node.operands, kernel.requests or repeat(rows), strict=False
                ):
                    self.requests[operand].add(asked)
        self._read = {operand for node in self.rows for operand in node.operands}
        self._steps: list[Step] = []
        self._tables: dict[RowNode, Table] = {}
        self._selected: dict[object, Slot] = {}

    def run(
        self,
        known: Known,
        deliver: Callable[[RowNode, Tensor], Tensor | None],
    ) -> None:
        """Give each wanted table to `deliver`. Later nodes read the tensor that this returns, so
        that their gradients pass through it."""
        values = {}
        for node in list(known):
            slot = Slot()
            values[slot], rows = known.pop(node)
            self._set_table(node, Table(slot, rows, self._firsts.get(node)), deliver)
        merged = {} if self._context.per_sample else self._merge_linear_layers()
        for node, kernel in reversed(self.kernels.items()):
            if node in self._tables:
                continue
            nodes, rows = merged.get(node, [node]), self.rows[node]
            asked = iter(kernel.requests or repeat(rows))
            inputs = [
                self._select(value, next(asked), node) if type(value) is RowNode else value
                for value in node.inputs
            ]
            run = merged_kernel(nodes, rows, self._context) if nodes[1:] else kernel.run
            slots = [Slot() for _ in nodes]
            self._steps.append(Step(run, inputs, slots, node.has_grad_mode, node.segment))
            for each, slot in zip(nodes, slots, strict=True):
                self._set_table(each, Table(slot, rows, self._firsts.get(each)), deliver)
        run_steps(self._steps, values, ())

    def _set_table(self, node: RowNode, table: Table, deliver: Any) -> None:
        self._tables[node] = table
        if node.gradient_hooks:
            run = partial(_add_hooks, node.gradient_hooks)
            self._steps.append(Step(run, [table.slot], [], node.has_grad_mode, node.segment))
        if node in self._wanted:
            rows, slot = self._wanted[node], Slot()
            inputs = [node, self._select(node, rows, node)]
            self._steps.append(Step(deliver, inputs, [slot], node.has_grad_mode))
            if node.requires_grad and node in self._read and not self._context.per_sample:
                self._tables[node] = Table(Slot(), rows, None)
                self._steps.append(Step(node.meta.as_table, [slot], self._tables[node][:1], True))

    def _select(self, node: RowNode, rows: Rows, reader: RowNode) -> Slot:
        """Return the slot that has these rows of a node, in this order."""
        table = self._tables[node]
        index = self._context.sets.places(rows, table.rows, table.firsts, node.meta.device)
        if index is None:
            return table.slot
        modes = reader.has_grad_mode, reader.segment
        if (key := (table.slot, rows, *modes)) not in self._selected:
            self._selected[key] = slot = Slot()
            self._steps.append(Step(Tensor.index_select, [table.slot, 0, index], [slot], *modes))
        return self._selected[key]

    def _merge_linear_layers(self) -> dict[RowNode, list[RowNode]]:
        """Return for each packed or narrow layer all like it that read the same rows."""
        groups = defaultdict(list)
        for node, rows in reversed(self.rows.items()):
            if (packs := arithmetic_of(node, self._context.weights)) or is_narrow(node, axis=0):
                groups[packs, node.inputs[0], rows, node.has_grad_mode, node.segment].append(node)
        return {node: group for group in groups.values() for node in group}


def hash_all(nodes: Iterable[RowNode], opaque: Collection[RowNode]) -> dict[RowNode, Hashes]:
    """Return the hashes of the nodes that have any. What reads an `opaque` node has none."""
    found: dict[RowNode, Hashes] = {}
    known: dict[object, Hashes | None] = {}
    for node in nodes:
        operands = node.operands
        if all(operand in found and operand not in opaque for operand in operands):
            given = [found[operand] for operand in operands]
            if (key := (node.operation.hash_key(), *map(id, given))) not in known:
                known[key] = node.operation.hash_rows(node, given)
            if (hashes := known[key]) is not None:
                found[node] = hashes
    return found


def _add_hooks(hooks: Iterable[Callable[[Tensor], None]], table: Tensor) -> None:
    for hook in hooks if table.requires_grad else ():
        table.register_hook(hook)
