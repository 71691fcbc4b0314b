"""Run frozen linear layers on packed weights."""

from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import Tensor

from frostline.fast.frozen_weights import Arithmetic, FrozenWeights
from frostline.fast.operations import Operation, TorchCall
from frostline.fast.passes.program import Program
from frostline.fast.precision.layer_calls import LINEAR


@dataclass(eq=False)
class PackedCall(Operation):
    """Holds a call of `linear` or `addmm`. The operands are its input, weight and perhaps bias."""

    weights: FrozenWeights = field(repr=False)
    is_transposed: bool
    arithmetic: Arithmetic

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.weights.pack([(weight, bias)], [self.is_transposed])(x)

    def as_written(self, *operands: Tensor) -> Tensor:
        if self.arithmetic.calibration:
            return self(*operands)
        x, weight, *bias = operands
        return F.linear(x, weight.t() if self.is_transposed else weight, *bias)


def pack_linear_layers(program: Program) -> None:
    weights = program.weights
    for node in program.nodes:
        if type(call := node.operation) is not TorchCall or call.function not in LINEAR:
            continue
        is_transposed = call.function is not F.linear
        if is_transposed and (call.keywords or len(node.operands) != 3):
            continue
        x, *constants = (*node.operands[1:], node.operands[0]) if is_transposed else node.operands
        if not constants or any(each.value is None or each.samples for each in constants):
            continue
        weight, bias, *_ = [*[each.value for each in constants], None]
        assert weight is not None
        is_vector = bias is None or bias.shape == (weight.shape[is_transposed],)
        if is_vector and weights.can_pack(weight, bias, is_transposed):
            arithmetic = weights.arithmetic(weight, is_transposed)
            node.operation = PackedCall(weights, is_transposed, arithmetic)
            node.operands = x, *constants
            node.is_coarse = node.is_coarse or bool(arithmetic.calibration)
