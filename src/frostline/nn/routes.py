"""Run a flow of named values in order, release each after its last use, and gate its branches."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from frostline.nn.branches import Branch
from frostline.nn.residual import Gate, Gather, Outcome


class Step(NamedTuple):
    """A node, or a whole branch in the place of its last node."""

    node: str
    released: Sequence[str]
    branch: Branch | None = None
    inner: Sequence["Step"] = ()


def arrange(
    sources: Mapping[str, Sequence[str]], wanted: Collection[str], branches: Sequence[Branch] = ()
) -> list[Step]:
    """`sources` has the nodes in running order, and `branches` are in the order of their sums."""
    outermost: dict[str, Branch] = {}
    hidden: set[str] = set()
    for branch in reversed(branches):
        if branch.total not in hidden:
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
        return arrange(own, [branch.last], [b for b in branches if b.total in own])

    return [
        Step(node, released[node], outermost[node], inner(outermost[node]))
        if node in outermost
        else Step(node, released[node])
        for node in order
    ]


Call = Callable[[str, dict[str, Any]], Any]
"""Gives a node's value from those so far. A sum may find an `Outcome` among them."""
Gates = Callable[[Branch], Gate | None]


def follow(
    steps: Sequence[Step], values: dict[str, Any], call: Call, gates: Gates | None = None
) -> None:
    """Add each step's value to `values`."""
    for step in steps:
        if step.branch is None:
            values[step.node] = call(step.node, values)
        else:
            values[step.node] = _through(step, step.branch, values, call, gates)
        for name in step.released:
            del values[name]


def _through(
    step: Step, branch: Branch, values: dict[str, Any], call: Call, gates: Gates | None
) -> Outcome:
    fork = branch.inputs[0]

    def run(gather: Gather) -> Any:
        inside = {name: values[name] for name in branch.inputs}
        # Which axis of a second input, such as a mask, counts the samples cannot be known. Then
        # all go through, and the kept ones are picked afterwards.
        if gather and branch.sizes is not None:
            inside[fork] = gather(values[fork])
            for name in branch.measured:
                if (
                    name != fork
                    and getattr(values[name], "shape", ())[:1] == values[fork].shape[:1]
                ):
                    inside[name] = values[name][: len(inside[fork])]
            for name in branch.sizes:
                inside[name] = call(name, inside)
        follow(step.inner, inside, call, gates)
        result = inside[branch.last]
        return gather(result) if gather and branch.sizes is None else result

    gate = gates(branch) if gates else None
    if gate is None:
        return Outcome(run(None))
    return gate.through(gate, values[fork], run, branch.modules)
