"""Run recorded operations: fused, channels-last, on slices of the batch that stay in cache.

Every choice here follows from shapes, never from timing, so a run repeats bit for bit.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from frostline.fast.kernels import CHANNELS_LAST, FoldedConvolution, Folds
from frostline.fast.operations import Convolution, Normalisation, Rectifier

SLICE_BYTES = 8 * 2**20
"""On a CPU, a slice is as many samples as keep its largest value within this size."""


@dataclass(eq=False, slots=True)
class Node:
    """A value: given, or the result of `operation` on `operands`."""

    shape: torch.Size
    channels_last: bool
    """The layout that PyTorch would have given it. Callers may rely on that, as `view` does."""
    operation: Any = None
    operands: tuple["Node", ...] = ()
    value: Tensor | None = None
    holder: weakref.ref[Any] | None = None


@dataclass(slots=True)
class _Step:
    result: Node
    run: Callable[..., Tensor]
    operands: tuple[Node, ...]
    released: list[Node] = field(default_factory=list)


@dataclass(slots=True)
class _Fused:
    """A convolution, and what has been absorbed after it so far."""

    conv: Convolution
    norm: Normalisation | None = None
    adds: bool = False
    rectifier: Rectifier | None = None
    fold: FoldedConvolution | None = None
    finite: bool = True

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        assert self.fold is not None
        return self.fold(x, addend, self.rectifier, self.finite)

    def absorb(self, node: Node) -> bool:
        operation = node.operation
        if self.rectifier is not None:
            return False
        if isinstance(operation, Rectifier):
            self.rectifier = operation
        elif isinstance(operation, Normalisation) and self.norm is None and not self.adds:
            self.norm = operation
        elif operation is torch.add and not self.adds:
            self.adds = node.operands[0].shape == node.operands[1].shape
            return self.adds
        else:
            return False
        return True


def evaluate(nodes: Sequence[Node], wanted: Collection[Node], folds: Folds) -> dict[Node, Tensor]:
    """Values of the `wanted` among `nodes`, which are in order and share one batch size."""
    given = {s: s.value for node in nodes for s in node.operands if s.value is not None}
    like = next(iter(given.values()))
    steps = _fuse(nodes, wanted)
    finite = like.is_cpu and all(bool(value.sum().isfinite()) for value in given.values())
    for step in steps:
        if isinstance(step.run, _Fused):
            step.run.fold = folds.get(step.run.conv, step.run.norm)
            step.run.finite = finite = finite and step.run.fold.is_finite
    last_reader = {operand: step for step in steps for operand in step.operands}
    for operand, step in last_reader.items():
        if operand not in wanted:
            step.released.append(operand)
    count = len(like)
    size = _slice_size(steps, like)
    if size == count:
        values = _run(steps, given)
        return {node: _laid_out(values[node], node) for node in wanted}
    results = {node: _allocate(node, like) for node in wanted}
    for start in range(0, count, size):
        values = _run(steps, {node: value[start : start + size] for node, value in given.items()})
        for node, result in results.items():
            result[start : start + size] = values[node]
    return results


def _fuse(nodes: Sequence[Node], wanted: Collection[Node]) -> list[_Step]:
    readers = Counter([*wanted, *(operand for node in nodes for operand in node.operands)])
    steps: dict[Node, _Step] = {}
    for node in nodes:
        for operand in node.operands:
            before = steps.get(operand) if readers[operand] == 1 else None
            if before and isinstance(before.run, _Fused) and before.run.absorb(node):
                others = (other for other in node.operands if other is not operand)
                steps[node] = _Step(node, before.run, (*steps.pop(operand).operands, *others))
                break
        else:
            is_conv = isinstance(node.operation, Convolution)
            run = _Fused(node.operation) if is_conv else node.operation
            steps[node] = _Step(node, run, node.operands)
    return list(steps.values())


def _slice_size(steps: Sequence[_Step], like: Tensor) -> int:
    count = len(like)
    if not like.is_cpu:
        return count
    largest = max(step.result.shape[1:].numel() for step in steps) * like.element_size()
    slices = -(-count // max(1, SLICE_BYTES // max(1, largest)))
    return -(-count // slices)


def _run(steps: Sequence[_Step], given: dict[Node, Tensor]) -> dict[Node, Tensor]:
    values = {node: value.contiguous(memory_format=CHANNELS_LAST) for node, value in given.items()}
    for step in steps:
        values[step.result] = step.run(*(values[operand] for operand in step.operands))
        for node in step.released:
            del values[node]
    return values


def _allocate(node: Node, like: Tensor) -> Tensor:
    layout = CHANNELS_LAST if node.channels_last else torch.contiguous_format
    return torch.empty(node.shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _laid_out(value: Tensor, node: Node) -> Tensor:
    result = _allocate(node, value)
    return value if value.stride() == result.stride() else result.copy_(value)
