"""Work out which blobs get a gradient, and list the backward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from frostline.caffe2._operators import OPERATORS
from frostline.caffe2._ops import Op


@dataclass(frozen=True)
class Backward:
    forward: int
    """How many of the net's operators are the forward pass."""
    seeds: Mapping[str, str]
    """For each loss, the blob that holds its gradient."""
    gradients: Mapping[str, str]
    """For each blob that gets a gradient, the blob that holds it."""
    leaves: frozenset[str]
    """Those of them whose value comes from outside the forward pass."""


def differentiate(ops: Sequence[Op], seeds: Mapping[str, str]) -> tuple[Backward, list[Op]]:
    """A name may be written several times, so `live` follows the values that are current."""
    gradients, live, listing = dict(seeds), set(seeds), []
    for op in reversed(ops):
        known = OPERATORS.get(op.type)
        sources = live.intersection(op.outputs[known.source :][:1] if known else ())
        live.difference_update(op.outputs)
        if known and sources and (reached := op.inputs[: known.through]):
            reads = (*op.inputs, gradients[sources.pop()])
            gradients |= {name: f"{name}_grad" for name in reached}
            live.update(reached)
            writes = tuple(gradients[name] for name in reached)
            listing.append(Op(f"{op.type}Gradient", reads, writes, op.args, op.device, True))
    return Backward(len(ops), dict(seeds), gradients, frozenset(live)), listing
