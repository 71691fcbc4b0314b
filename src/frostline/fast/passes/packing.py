"""Run frozen linear layers on packed weights."""

from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from frostline.fast.frozen_weights import FrozenWeights
from frostline.fast.operations import Operation, TorchCall
from frostline.fast.passes.program import Program


@dataclass(eq=False)
class PackedCall(Operation):
    """Holds a call of `linear`, whose operands are the input, the weight and perhaps a bias."""

    weights: FrozenWeights = field(repr=False)
    call: TorchCall

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.weights.pack([(weight, bias)], [False])(x)

    def as_written(self, *operands: Tensor) -> Tensor:
        return self.call(*operands)


def pack_linear_layers(program: Program) -> None:
    for node in program.nodes:
        if type(call := node.operation) is TorchCall and call.function is F.linear:
            constants: list[Any] = [operand.value for operand in node.operands[1:]]
            is_shared = all(o.value is not None and not o.samples for o in node.operands[1:])
            if is_shared and constants and program.weights.can_pack(*constants):
                node.operation = PackedCall(program.weights, call)
