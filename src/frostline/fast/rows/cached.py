"""Take the rows that leave the frozen part from the cache.

A sample's key is made of the hashes of the rows that later layers read. Padding is not among those
and does not reach them, so the key is the same whatever the batch was padded to.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from frostline.fast.cache.features import CacheEstimate, FeatureCache, RowLookup
from frostline.fast.cache.keys import digest_of
from frostline.fast.frozen_weights import FrozenWeights
from frostline.fast.rows.attention import Attention
from frostline.fast.rows.fixed_shape import DependsOnPlaceError, with_fixed_bytes
from frostline.fast.rows.hashes import Hashes
from frostline.fast.rows.linear import arithmetic_of
from frostline.fast.rows.node import Context, RowNode, in_running_order
from frostline.fast.rows.operations import Gather, Input
from frostline.fast.rows.program import Known, Program
from frostline.fast.rows.row_sets import Numbers, Rows, RowSets
from frostline.tensors.transfers import send


class FrozenPart:
    """Holds the nodes that depend only on a sample's inputs and on frozen tensors."""

    def __init__(
        self,
        nodes: Sequence[RowNode],
        hashes: Mapping[RowNode, Hashes],
        weights: FrozenWeights,
        results: Collection[RowNode],
    ) -> None:
        self._hashes, self._weights = hashes, weights
        self._digests: dict[RowNode, str] = {}
        self._origins: dict[RowNode, int] = {}
        """The position of the first attention behind each node that has any."""
        for node in nodes:
            if node in hashes and all(operand in self._digests for operand in node.operands):
                self._add(node)
        read = {o for node in nodes if node not in self._digests for o in node.operands}
        self.stored = self._choose(nodes, read.union(results))

    def fetch(
        self, cache: FeatureCache | CacheEstimate, requests: Mapping[RowNode, Collection[Rows]]
    ) -> tuple[dict[RowNode, tuple[Tensor, Numbers]], list[Program]]:
        """Return the requested rows of the stored nodes, and the programs that the misses took."""
        together: dict[object, dict[RowNode, Numbers]] = defaultdict(dict)
        for node in self.stored:
            if asked := [rows.numbers for rows in requests.get(node, ())]:
                together[self._origins[node], node.samples][node] = np.unique(np.concatenate(asked))
        found, programs = dict[RowNode, tuple[Tensor, Numbers]](), list[Program]()
        for rows in together.values():
            tables = {node: _empty_table(node, len(own), "cpu") for node, own in rows.items()}
            cache.fill_rows(self._lookup(_Samples(rows, self._weights, programs), tables))
            found |= {node: (send(tables[node], node.meta.device), rows[node]) for node in rows}
        return found, programs

    def _add(self, node: RowNode) -> None:
        operation, operands = node.operation, node.operands
        constants = [] if type(operation) is Input else node.inputs
        constants = [value for value in constants if type(value) is not RowNode]
        description = operation.describe(node)
        if description is None or any(tensor.requires_grad for tensor in constants):
            return
        origins = [self._origins[operand] for operand in operands if operand in self._origins]
        if any(o in self._origins and o.samples != node.samples for o in operands):
            return
        if origins or type(operation) is Attention:
            self._origins[node] = min(origins, default=node.position)
        parts = [self._digests[v] for v in operands], list(map(self._weights.digest, constants))
        how = arithmetic_of(node, self._weights), bool(self._weights.calibrations)
        if type(operation) is Gather and node.meta.row_shape == operands[0].meta.row_shape:
            self._digests[node] = parts[0][0]  # A batch of one text is not broadcast.
        else:
            self._digests[node] = digest_of(description, parts, how)

    def _choose(self, nodes: Sequence[RowNode], read: set[RowNode]) -> list[RowNode]:
        """Return the nodes that others read, unless they follow from stored ones row by row."""
        stored, costly = [], set[RowNode]()
        for node in filter(self._origins.__contains__, nodes):
            if type(node.operation) is Attention or not costly.isdisjoint(node.operands):
                if node in read and node.samples:
                    stored.append(node)
                else:
                    costly.add(node)
        return stored

    def _lookup(self, samples: "_Samples", tables: dict[RowNode, Tensor]) -> RowLookup:
        digests = [self._digests[node] for node in tables]
        contents = [
            [self._hashes[node][p].tobytes() for p in samples.parts[node]] for node in tables
        ]
        keys = {
            sample: digest_of(list(map(xxhash.xxh3_128_hexdigest, parts)))
            for sample, parts in enumerate(zip(*contents, strict=True))
            if any(parts)
        }
        parts: Any = [table.split(list(map(len, samples.parts[n]))) for n, table in tables.items()]
        digests = [digest_of(digests, number) for number in range(len(digests))]
        device, flops = next(iter(tables)).meta.device, partial(samples.flops, list(keys))
        return RowLookup(digests, keys, parts, device, samples.compute, flops)


@dataclass
class _Samples:
    """Computes these `rows` for some of the samples, with the same bytes in any company."""

    rows: dict[RowNode, Numbers]
    weights: FrozenWeights
    programs: list[Program]

    def __post_init__(self) -> None:
        self.parts: dict[RowNode, list[Numbers]] = {}
        for node, numbers in self.rows.items():
            starts = np.arange(1, node.samples) * (node.meta.rows // node.samples)
            self.parts[node] = np.split(numbers, np.searchsorted(numbers, starts))

    def flops(self, samples: list[int]) -> int:
        return sum(kernel.flops for kernel in self._program(samples).kernels.values())

    def compute(self, samples: list[int]) -> list[Sequence[Tensor]]:
        try:
            return self._compute(samples, in_groups=True)
        except DependsOnPlaceError:
            alone = [self._compute([sample], in_groups=False) for sample in samples]
            return [[parts[0] for parts in value] for value in zip(*alone, strict=True)]

    def _program(self, samples: list[int], rounds: bool = True) -> Program:
        sets = RowSets(rounds)
        rows = {n: np.concatenate([parts[s] for s in samples]) for n, parts in self.parts.items()}
        wanted = {node: sets.of(numbers) for node, numbers in rows.items() if len(numbers)}
        context = Context(sets, self.weights, per_sample=True)
        return Program(in_running_order(wanted), wanted, context, {})

    def _compute(self, samples: list[int], in_groups: bool) -> list[Sequence[Tensor]]:
        program, tables = self._program(samples, rounds=in_groups), dict[RowNode, Tensor]()
        for node, kernel in program.kernels.items():
            if not node.operation.is_exact:
                kind = (
                    repr(node.operation.describe(node)),
                    arithmetic_of(node, self.weights),
                    node.meta.dtype,
                )
                run = (
                    with_fixed_bytes(node, kernel.run, kind)
                    if in_groups
                    else _on_copies(node, kernel.run)
                )
                program.kernels[node] = kernel._replace(run=run)
        program.run(Known(), tables.__setitem__)
        self.programs.append(program)
        return [
            tables.get(node, _empty_table(node, 0, node.meta.device)).split(
                [len(parts[s]) for s in samples]
            )
            for node, parts in self.parts.items()
        ]


def _on_copies(node: RowNode, run: Any) -> Any:
    """Return `run` on tables in new memory, whose layout then follows from their shape alone."""
    is_table = [type(value) is RowNode for value in node.inputs]
    layout = torch.contiguous_format
    return lambda *inputs: run(
        *[v.clone(memory_format=layout) if t else v for t, v in zip(is_table, inputs, strict=True)]
    )


def _empty_table(node: RowNode, rows: int, device: torch.device | str) -> Tensor:
    return torch.empty(rows, *node.meta.row_shape, dtype=node.meta.dtype, device=device)
