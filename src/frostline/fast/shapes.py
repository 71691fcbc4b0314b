"""Find the shape and layout of a call's result without computing it, by a trial on a tiny batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline._torch_compat import is_view
from frostline.fast.autocast import autocast_type
from frostline.fast.axes import NotPerSampleError
from frostline.fast.evaluator import outside_model
from frostline.fast.kernels.checks import has_channels_last
from frostline.fast.node import Node
from frostline.fast.op_table import ImageCall
from frostline.fast.operations import BatchNorm, Convolution, Rectifier, TorchCall
from frostline.tensors.storage import address

_KEPT_TRIALS = 20_000


class TensorMeta(NamedTuple):
    """Describes how a value would lie in memory with two samples on its batch axis."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, node: Node) -> "TensorMeta":
        shape, strides = list(node.shape), node.strides
        if node.samples:
            shape[node.axis] = 2 * shape[node.axis] // node.samples
        if node.value is not None:
            steps = list(node.value.stride())
            if node.samples == 1 and node.shape[node.axis] == 1:
                steps[node.axis] = max(n * s for n, s in zip(node.shape, steps, strict=True))
            strides = tuple(steps)
        elif strides is None:
            _, channels, rows, columns = shape
            strides = channels * rows * columns, rows * columns, columns, 1
            if node.channels_last:
                strides = strides[0], 1, columns * channels, channels
        return cls(tuple(shape), strides, node.dtype, node.device)

    @property
    def channels_last(self) -> bool:
        return len(self.shape) == 4 and has_channels_last(_on_meta(self.shape, self.strides))

    def zeros(self) -> Tensor:
        size = 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        memory = torch.zeros(size, dtype=self.dtype, device=self.device)
        return memory.as_strided(self.shape, self.strides)


class TrialResult(NamedTuple):
    meta: TensorMeta
    view_of: int | None
    """The index of the operand whose memory it shares."""
    is_operand: bool
    """Whether it is that operand itself."""


class ShapeCache:
    """Runs each trial once, and remembers its result from one forward pass to the next."""

    def __init__(self) -> None:
        self._known: dict[object, Any] = {}

    def of_images(self, call: ImageCall) -> tuple[torch.Size, torch.dtype] | None:
        """Return the result's shape and type, found on an empty batch.

        Return None if the trial fails, since the real call will then say why.
        """
        first, operation = call.operands[0], call.operation
        if isinstance(operation, BatchNorm | Rectifier):
            return first.shape, first.dtype
        key: object = type(operation)
        if isinstance(operation, Convolution):
            key = operation.geometry, *[t is not None and t.shape for t in call.constants]
        elif isinstance(operation, TorchCall):
            key = operation.function, operation.args, operation.keywords
        key = key, autocast_type(first.device), *[(t.shape[1:], t.dtype) for t in call.operands]
        if (sample := self._known.get(key)) is None:
            empty = [
                torch.empty(0, *t.shape[1:], dtype=t.dtype, device=t.device) for t in call.operands
            ]
            try:
                given = operation(*empty)
                sample = self._remember(key, (given.shape[1:], given.dtype))
            except (RuntimeError, ValueError, TypeError):
                return None
        return torch.Size((first.shape[0], *sample[0])), sample[1]

    def of_call(
        self, call: TorchCall, operands: Sequence[Node]
    ) -> TrialResult | list[TrialResult | None]:
        """Return the layout and the aliasing of each result, found on two samples of zeros."""
        metas = tuple(map(TensorMeta.of, operands))
        autocast = autocast_type(metas[0].device)
        # `repr` tells 1 from 1.0.
        key = call.function, repr(call.args), call.keywords, metas, autocast
        if (known := self._known.get(key)) is not None:
            return known
        with outside_model(metas[0].device, autocast):
            pairs = zip(operands, metas, strict=True)
            tensors: Any = [meta.zeros() if node.samples else node.value for node, meta in pairs]
            result = call(*tensors)
            if isinstance(result, Tensor):
                return self._remember(key, _trial_result(result, tensors))
            parts = [None if part is None else _trial_result(part, tensors) for part in result]
            return self._remember(key, parts)

    def _remember(self, key: object, result: Any) -> Any:
        if len(self._known) > _KEPT_TRIALS:
            self._known.clear()
        self._known[key] = result
        return result


def is_view_of_one_sample(call: TorchCall, operand: Node) -> bool:
    """Return whether a call that copies two samples gives a view of the operand's only one."""
    if call.function not in (Tensor.reshape, Tensor.contiguous):
        return False
    like = _on_meta(operand.shape, TensorMeta.of(operand).strides)
    return (result := call(like)) is like or is_view(result)


def _trial_result(value: Tensor, operands: Sequence[Tensor]) -> TrialResult:
    if not value.numel():
        raise NotPerSampleError
    meta = TensorMeta(tuple(value.shape), value.stride(), value.dtype, value.device)
    for index, operand in enumerate(operands):
        if address(operand) == address(value):
            return TrialResult(meta, index, operand is value)
    return TrialResult(meta, None, False)


def _on_meta(shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    return torch.empty_strided(shape, strides, device="meta")
