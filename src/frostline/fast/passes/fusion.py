"""Merge each convolution with the batch norm, the sum and the rectifier that follow it."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from frostline.fast.evaluator import last_uses
from frostline.fast.frozen_weights import Arithmetic, FrozenWeights
from frostline.fast.kernels.folded import FoldedConvolution, Fusion
from frostline.fast.node import Node
from frostline.fast.operations import Addition, BatchNorm, Convolution, Operation, Rectifier
from frostline.fast.passes.program import Program

_IS_FINITE = "frostline_is_finite"  # An attribute that spares the next convolution its check.


@dataclass(eq=False)
class FusedConvolution(Operation):
    """Holds a convolution and the operations that it has absorbed, in the order of its fields."""

    weights: FrozenWeights = field(repr=False)
    conv: Convolution
    arithmetic: Arithmetic
    dtype: torch.dtype | None
    """The type of the result, or None to leave it as the kernel gives it."""
    ignores_batch_size: bool
    norm: BatchNorm | None = None
    adds: bool = False
    rectifier: Rectifier | None = None
    overwrites_addend: bool = False
    finite: bool | None = None
    """Whether weights and operands are free of NaN and infinity. If None, each call checks."""
    reads_rectified: bool = field(default=False, repr=False)
    _folded: FoldedConvolution | None = field(default=None, repr=False)

    @property
    def folded(self) -> FoldedConvolution:
        """Return the kernel. It is made on first use, so that a cache hit folds nothing."""
        self._folded = self._folded or self.weights.fold(self.conv, self.norm)
        return self._folded

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        folded, finite = self.folded, self.finite
        if finite is None:
            finite = _is_finite(x) and folded.is_finite and (addend is None or _is_finite(addend))
        known = self.overwrites_addend, self.reads_rectified, self.ignores_batch_size
        y = folded(x, addend, Fusion(self.rectifier, finite, *known))
        y = y.to(self.dtype or y.dtype)
        if self.finite is None:
            setattr(y, _IS_FINITE, finite)
        return y

    def as_written(self, *operands: Tensor) -> Tensor:
        if self.arithmetic.calibration:
            y = self.folded(operands[0], None, Fusion())
        else:
            y = self.conv(operands[0].to(self.arithmetic.result_type))
            y = y if self.norm is None else self.norm(y)
        y = y + operands[1] if self.adds else y
        return (y if self.rectifier is None else self.rectifier(y)).to(self.dtype or y.dtype)

    def absorb(self, node: Node) -> bool:
        """Take in a node that reads this result, if the kernel can, and return whether it could."""
        operation = node.operation
        if self.rectifier is not None:
            return False
        if type(operation) is Rectifier:
            self.rectifier = operation
        elif type(operation) is BatchNorm and self.norm is None and not self.adds:
            self.norm = operation
        elif type(operation) is Addition and not self.adds:
            self.adds = node.operands[0].shape == node.operands[1].shape
            return self.adds
        else:
            return False
        return True


def fuse_convolutions(program: Program) -> None:
    """Fuse a node into the convolution before it, if nothing else reads the value between them."""
    readers = Counter([*program.wanted, *[o for node in program.nodes for o in node.operands]])
    fused: set[Node] = set()
    absorbed: set[Node] = set()
    weights = program.weights
    for node in program.nodes:
        if type(conv := node.operation) is Convolution:
            how = weights.arithmetic(conv.weight), node.dtype, bool(weights.calibrations)
            node.operation = FusedConvolution(weights, conv, *how)
            node.is_coarse |= bool(node.operation.arithmetic.calibration)
            node.flops = 2 * node.shape[1:].numel() * conv.weight.shape[1:].numel()
            fused.add(node)
            continue
        for before in node.operands:
            if before in fused and readers[before] == 1 and before.operation.absorb(node):
                others = [operand for operand in node.operands if operand is not before]
                node.operation, node.flops = before.operation, before.flops
                node.operands = (*before.operands, *others)
                node.is_coarse |= before.is_coarse
                fused.add(node)
                absorbed.add(before)
                break
    program.nodes = [node for node in program.nodes if node not in absorbed]
    _reuse_addends(program)
    if weights.calibrations:
        _link_convolutions(program)


def check_finite(program: Program) -> None:
    """Look for NaN and infinity once for the whole batch, instead of in each convolution."""
    inputs = {o: o.value for node in program.nodes for o in node.operands if o.value is not None}
    finite = all(map(_is_finite, inputs.values()))
    for node in program.nodes:
        if type(node.operation) is FusedConvolution:
            node.operation.finite = finite = finite and node.operation.folded.is_finite


def _link_convolutions(program: Program) -> None:
    """Spare a value that only convolutions read its conversion, and its check for a sign."""
    others = (node for node in program.nodes if type(node.operation) is not FusedConvolution)
    typed = program.wanted.union(*[node.operands for node in others])
    for node in program.nodes:
        if type(fused := node.operation) is FusedConvolution:
            fused.dtype = fused.dtype if node in typed else None
            before = node.operands[0].operation if node.operands[0].operands else None
            last = before.rectifier if type(before) is FusedConvolution else before
            fused.reads_rectified = type(last) is Rectifier and not last.slope


def _reuse_addends(program: Program) -> None:
    """Let each fused sum overwrite its addend, if nothing else will read that memory."""
    last_use, temporary = last_uses(program.nodes), set(program.nodes) - program.wanted
    for node in program.nodes:
        if type(node.operation) is FusedConvolution and node.operation.adds:
            x, addend = node.operands
            is_free = addend in temporary and last_use[addend] is node and addend is not x
            node.operation.overwrites_addend = is_free and not addend.shares_memory


def _is_finite(value: Tensor) -> bool:
    """Return whether the values are known to be finite. Only kernels for a CPU need to know."""
    return getattr(value, _IS_FINITE, False) or (value.is_cpu and bool(value.sum().isfinite()))
