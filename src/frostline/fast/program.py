"""Run recorded operations: fused, channels-last, on slices of the batch that stay in cache.

Every choice here follows from shapes, never from timing, so a run repeats bit for bit.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from frostline.fast.folds import Folds
from frostline.fast.kernels import CHANNELS_LAST, FoldedConvolution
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
    # The rest is for the cache.
    recipe: Any = None
    dtype: Any = None
    device: Any = None
    axis: int = 0
    samples: int = field(init=False)
    """How many lie along the `axis`; 0 for a value that all share."""
    strides: tuple[int, ...] | None = None
    """With two samples, where `channels_last` does not say enough."""
    base: "Node | None" = None
    """What it is a view of."""
    has_views: bool = False

    def __post_init__(self) -> None:
        self.samples = self.shape[0] if self.shape else 0

    @property
    def is_alone(self) -> bool:
        """Whether no other value shares its memory."""
        return self.base is None and not self.has_views


@dataclass(slots=True)
class Step:
    result: Node
    run: Callable[..., Tensor]
    operands: tuple[Node, ...]
    released: list[Node] = field(default_factory=list)


@dataclass(slots=True)
class Fused:
    """A convolution, and what has been absorbed after it so far."""

    conv: Convolution
    norm: Normalisation | None = None
    adds: bool = False
    rectifier: Rectifier | None = None
    fold: FoldedConvolution | None = None
    finite: bool = True
    reuse: bool = False

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        assert self.fold is not None
        return self.fold(x, addend, self.rectifier, finite=self.finite, reuse=self.reuse)

    def as_written(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        y = self.conv(x) if self.norm is None else self.norm(self.conv(x))
        y = y if addend is None else y + addend
        return y if self.rectifier is None else self.rectifier(y)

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
    steps = arrange(nodes, wanted)
    finite = like.is_cpu and all(bool(value.sum().isfinite()) for value in given.values())
    for step in steps:
        if isinstance(step.run, Fused):
            step.run.fold = folds.get(step.run.conv, step.run.norm)
            step.run.finite = finite = finite and step.run.fold.is_finite
    return _Runner(_stages(steps, like), wanted, len(like)).results()


def arrange(nodes: Sequence[Node], wanted: Collection[Node]) -> list[Step]:
    """Fuse, and work out when each value is done with."""
    steps = _fuse(nodes, wanted)
    spare = {step.result for step in steps if step.result.is_alone}.difference(wanted)
    last_use = {node: step for step in steps for node in (*step.operands, step.result)}
    for node, step in last_use.items():
        step.released.append(node)
        if isinstance(step.run, Fused) and step.operands[1:] == (node,):
            step.run.reuse = node in spare and node is not step.operands[0]
    return steps


def _fuse(nodes: Sequence[Node], wanted: Collection[Node]) -> list[Step]:
    readers = Counter([*wanted, *(operand for node in nodes for operand in node.operands)])
    steps: dict[Node, Step] = {}
    for node in nodes:
        for operand in node.operands:
            before = steps.get(operand) if readers[operand] == 1 else None
            if before and isinstance(before.run, Fused) and before.run.absorb(node):
                others = (other for other in node.operands if other is not operand)
                steps[node] = Step(node, before.run, (*steps.pop(operand).operands, *others))
                break
        else:
            is_conv = isinstance(node.operation, Convolution)
            run = Fused(node.operation) if is_conv else node.operation
            steps[node] = Step(node, run, node.operands)
    return list(steps.values())


def _stages(steps: list[Step], like: Tensor) -> list[tuple[int, list[Step]]]:
    """Runs of steps, each with its slice size. Maps shrink with depth, so the slices grow, and
    the large kernels of late layers are read less often."""
    if not like.is_cpu:
        return [(len(like), steps)]
    sample_bytes = (
        max(node.shape[1:].numel() for node in (step.result, *step.operands)) * like.element_size()
        for step in reversed(steps)
    )
    fitting = (max(1, SLICE_BYTES // largest) for largest in accumulate(sample_bytes, max))
    sizes = reversed([min(len(like), 2 ** (count.bit_length() - 1)) for count in fitting])
    runs = groupby(zip(sizes, steps, strict=True), key=lambda pair: pair[0])
    return [(size, [step for _, step in run]) for size, run in runs]


class _Runner:
    def __init__(
        self, stages: list[tuple[int, list[Step]]], wanted: Collection[Node], count: int
    ) -> None:
        self._stages, self._wanted, self._count = stages, wanted, count
        self._results: dict[Node, Tensor] = {}

    def results(self) -> dict[Node, Tensor]:
        self._through(len(self._stages), 0, self._count)
        return self._results

    def _through(self, stages: int, start: int, stop: int) -> dict[Node, Tensor]:
        """Take these samples through the first `stages`; return the values still to be read."""
        if not stages:
            return {}
        size, steps = self._stages[stages - 1]
        parts = []
        for low in range(start, stop, size):
            high = min(low + size, stop)
            parts.append(self._through(stages - 1, low, high))
            for step in steps:
                self._run(step, parts[-1], low, high)
        if len(parts) == 1:
            return parts[0]
        return {node: torch.cat([part[node] for part in parts]) for node in parts[0]}

    def _run(self, step: Step, values: dict[Node, Tensor], low: int, high: int) -> None:
        for operand in step.operands:
            if operand.value is not None and operand not in values:
                values[operand] = operand.value[low:high].contiguous(memory_format=CHANNELS_LAST)
        node = step.result
        values[node] = step.run(*(values[operand] for operand in step.operands))
        if node in self._wanted:
            if not low:
                self._results[node] = _allocate(node, values[node])
            if high - low == self._count and self._results[node].stride() == values[node].stride():
                self._results[node] = values[node]
            else:
                self._results[node][low:high] = values[node]
        for done in step.released:
            del values[done]


def _allocate(node: Node, like: Tensor) -> Tensor:
    layout = CHANNELS_LAST if node.channels_last else torch.contiguous_format
    return torch.empty(node.shape, dtype=like.dtype, device=like.device, memory_format=layout)
