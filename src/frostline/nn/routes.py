"""Run named nodes in order, free each value after its last use, and skip dropped branches."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from frostline.nn.branches import Branch
from frostline.nn.residual import BranchResult, Gate, SelectSamples


class Step(NamedTuple):
    """Runs one node, or a whole branch in place of its last node. A pickled `Graph` holds these."""

    node: str
    released: Sequence[str]
    branch: Branch | None = None
    inner: Sequence["Step"] = ()


def plan_steps(
    sources: Mapping[str, Sequence[str]], wanted: Collection[str], branches: Sequence[Branch] = ()
) -> list[Step]:
    """Return the steps that run the nodes. `sources` has them in running order, and `branches` are
    in the order of their sums."""
    outermost: dict[str, Branch] = {}
    hidden: set[str] = set()
    for branch in reversed(branches):
        if branch.sum_node not in hidden:
            outermost[branch.last] = branch
            hidden |= branch.nodes
    order = [node for node in sources if node not in hidden or node in outermost]
    last_reader = {
        source: node
        for node in order
        for source in (outermost[node].inputs if node in outermost else sources[node])
    }
    released = defaultdict(list)
    for source in last_reader.keys() - set(wanted):
        released[last_reader[source]].append(source)
    position = {node: index for index, node in enumerate(sources)}

    def inner(branch: Branch) -> list[Step]:
        own = {node: sources[node] for node in sorted(branch.nodes, key=position.__getitem__)}
        return plan_steps(own, [branch.last], [b for b in branches if b.sum_node in own])

    return [
        Step(node, released[node], outermost[node], inner(outermost[node]))
        if node in outermost
        else Step(node, released[node])
        for node in order
    ]


NodeCall = Callable[[str, dict[str, Any]], Any]
"""Computes a node's value from those so far. A sum may find a `BranchResult` among them."""
GateLookup = Callable[[Branch], Gate | None]


def run_steps(
    steps: Sequence[Step], values: dict[str, Any], call: NodeCall, gates: GateLookup | None = None
) -> None:
    """Add each step's value to `values`."""
    for step in steps:
        if step.branch is None:
            values[step.node] = call(step.node, values)
        else:
            values[step.node] = _run_branch(step, step.branch, values, call, gates)
        for name in step.released:
            del values[name]


def _run_branch(
    step: Step, branch: Branch, values: dict[str, Any], call: NodeCall, gates: GateLookup | None
) -> BranchResult:
    fork = branch.inputs[0]

    def run(select: SelectSamples) -> Any:
        inside = {name: values[name] for name in branch.inputs}
        # Which axis of a second input, such as a mask, counts the samples cannot be known. Then
        # all go through, and the kept ones are picked afterwards.
        if select and branch.shape_nodes is not None:
            inside[fork] = select(values[fork])
            for name in branch.shape_sources:
                has_batch = getattr(values[name], "shape", ())[:1] == values[fork].shape[:1]
                if has_batch and name != fork:
                    inside[name] = values[name][: len(inside[fork])]
            for name in branch.shape_nodes:
                inside[name] = call(name, inside)
        run_steps(step.inner, inside, call, gates)
        result = inside[branch.last]
        return select(result) if select and branch.shape_nodes is None else result

    gate = gates(branch) if gates else None
    if gate is None:
        return BranchResult(run(None))
    return gate.run_branch(gate, values[fork], run, branch.modules)
