"""Batch norm over the batches of all replicas together."""

from collections.abc import Sequence
from dataclasses import replace

from frostline.caffe2._errors import NetError
from frostline.caffe2._ops import Op


def combine_batch_norms(replicas: Sequence[Sequence[Op]]) -> list[Op]:
    """The replicas' operators in step. Each normalises the joined batch, with its own parameters,
    and keeps its own rows."""
    if len({tuple(op.type for op in ops) for ops in replicas}) > 1:
        raise NetError("combine_spatial_bn needs equal replicas. Build the same layers in each.")
    found: list[Op] = []
    for fellows in zip(*replicas, strict=True):
        trains = fellows[0].type == "SpatialBN" and not fellows[0].args.get("is_test")
        found += _combined(fellows) if trains else fellows
    return found


def _combined(norms: Sequence[Op]) -> list[Op]:
    batches, joined = tuple(op.inputs[0] for op in norms), f"{norms[0].outputs[0]}_joined"
    found = [Op("Concat", batches, (joined,), {"axis": 0}, norms[0].device)]
    for index, op in enumerate(norms):
        whole = f"{op.outputs[0]}_combined"
        found += [
            replace(op, inputs=(joined, *op.inputs[1:]), outputs=(whole, *op.outputs[1:])),
            Op("ReplicaRows", (whole, *batches[: index + 1]), op.outputs[:1], {}, op.device),
        ]
    return found
