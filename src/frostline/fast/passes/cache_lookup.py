"""Take the values that are read from the feature cache, if there is one."""

import torch

from frostline.fast.cache.features import compute_samples
from frostline.fast.cache.keys import BatchInput, Fingerprint
from frostline.fast.frozen_weights import FrozenWeights
from frostline.fast.node import Node
from frostline.fast.passes.program import Program
from frostline.fast.shapes import TensorMeta


def look_up_in_cache(program: Program) -> None:
    """Give each node a fingerprint and each target its value, which leaves nothing to run.

    Only targets are stored, and only if they are costly and depend on nothing that trains.
    """
    if program.cache is None:
        return
    for node in program.nodes:
        operands = [o.fingerprint or _fingerprint_input(o, program.weights) for o in node.operands]
        description = node.operation.describe(program.weights.digest)
        node.fingerprint = Fingerprint.of_operation(description, operands, node.flops > 0)
        node.fingerprint.kept = {} if node in program.wanted else None
    program.nodes = []
    for node in program.targets:
        strides = TensorMeta.of(node).strides
        order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
        batch = torch.empty_permuted(node.shape, order, dtype=node.dtype, device=node.device)
        if node.fingerprint and node.fingerprint.has_products and not node.from_trainable:
            program.cache.fill(batch, node)
        else:
            batch.copy_(compute_samples(node, 0, node.samples))
        program.results[node] = batch


def _fingerprint_input(node: Node, weights: FrozenWeights) -> Fingerprint:
    assert node.value is not None
    if node.samples:
        node.fingerprint = Fingerprint.of_input(BatchInput(node.value, node.axis, node.samples))
    else:
        node.fingerprint = Fingerprint(weights.digest(node.value))
    return node.fingerprint
