"""Give some nodes their values, with the least work: fuse, look up, share, and run."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

import numpy as np
from torch import Tensor

from frostline.fast.cache.features import CacheEstimate, FeatureCache
from frostline.fast.frozen_weights import FrozenWeights
from frostline.fast.rows.attention import Attention
from frostline.fast.rows.cached import FrozenPart
from frostline.fast.rows.gating import fuse_gate
from frostline.fast.rows.hashes import Hashes, first_equals
from frostline.fast.rows.host_values import HostValues
from frostline.fast.rows.loss import CrossEntropy, fuse_head
from frostline.fast.rows.low_rank import fuse_update
from frostline.fast.rows.node import Context, RowNode, in_running_order
from frostline.fast.rows.operations import Call, Input, Whole
from frostline.fast.rows.program import Known, Program, hash_all
from frostline.fast.rows.recorder import Recorder
from frostline.fast.rows.report import RowReport
from frostline.fast.rows.row_sets import Rows, RowSets
from frostline.fast.rows.written_attention import fuse_attention
from frostline.tensors.transfers import on_host


def evaluate(
    results: Collection[RowNode],
    deliver: Callable[[RowNode, Tensor], Tensor],
    recorder: Recorder,
    weights: FrozenWeights,
    cache: FeatureCache | CacheEstimate | None,
    report: RowReport,
) -> None:
    """Give `deliver` a table of all rows of each result."""
    nodes, sets = _fused(results, recorder), RowSets()
    wanted, context = {node: sets.all(node.meta.rows) for node in results}, Context(sets, weights)
    # Only under causal attention do rows that start alike stay alike.
    shares = any(type(n.operation) is Attention and n.operation.visibility.is_causal for n in nodes)
    # The gradient of a tensor that the model's code keeps must be right in every row.
    opaque = {node for node in results if node.requires_grad}
    hashes: dict[RowNode, Hashes] = {}
    if shares or cache:
        _find_contents(nodes, recorder.host, may_wait=bool(cache))
        hashes = hash_all(nodes, opaque)
    firsts = _first_equals(hashes, sets) if shares else {}
    known, misses, program = Known(), list[Program](), None
    if cache and (frozen := FrozenPart(nodes, hashes, weights, results)).stored:
        program = Program(nodes, wanted, context, {}, set(frozen.stored))
        found, misses = frozen.fetch(cache, program.requests)
        known = {node: (table, sets.of(rows)) for node, (table, rows) in found.items()}
        del found
        for node in known if shares else ():
            firsts[node] = sets.of(first_equals(hashes[node], known[node][1].numbers))
    if program is None or shares:
        program = Program(nodes, wanted, context, firsts, known)
    report.add(nodes, program, firsts, misses)
    del nodes, hashes, misses
    program.run(known, deliver)


def _fused(results: Collection[RowNode], recorder: Recorder) -> list[RowNode]:
    nodes = in_running_order(results)
    readers = Counter([*results, *[operand for node in nodes for operand in node.operands]])
    for node in nodes:
        if type(node.operation) is CrossEntropy:
            fuse_head(node, readers)
        elif type(node.operation) is Whole:
            fuse_attention(node, readers, recorder)
        elif type(node.operation) is Call:
            fuse_update(node, readers)
            fuse_gate(node, readers)
    return in_running_order(results)


def _find_contents(nodes: list[RowNode], host: HostValues, may_wait: bool) -> None:
    """Give the inputs their values to hash. Sharing can do without those that need a wait."""
    inputs = {
        operation: host.best(node.inputs[0])
        for node in nodes
        if isinstance(operation := node.operation, Input) and operation.is_worth_hashing(node)
    }
    inputs = {operation: t for operation, t in inputs.items() if may_wait or t.is_cpu}
    for operation, tensor in zip(inputs, on_host(list(inputs.values())), strict=True):
        operation.contents = tensor


def _first_equals(hashes: Mapping[RowNode, Hashes], sets: RowSets) -> dict[RowNode, Rows]:
    found: dict[int, Rows | None] = {}
    for each in hashes.values():
        if id(each) not in found:
            firsts = first_equals(each)
            found[id(each)] = (
                None if np.array_equal(firsts, np.arange(len(each))) else sets.of(firsts)
            )
    return {node: rows for node, each in hashes.items() if (rows := found[id(each)])}
