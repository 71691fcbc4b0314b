"""The operations that the nodes of a trace apply to their operands."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]

_PLAIN = (int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


@dataclass(eq=False)
class Operation:
    """A function of tensors that writes to none of them and draws no random numbers."""

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError

    def describe(self, digest: Callable[[Tensor], str]) -> object:
        """Return the fields that are in the `repr`, with a digest for each tensor, for cache keys.

        They must fix every bit of the result, given the operands, and be the same in any process.
        A subclass that keeps tensors inside a list or a tuple must override this.
        """
        kind: Any = type(self)
        parts = [getattr(self, name) for name in _described_fields(kind)]
        for index, part in enumerate(parts):
            if isinstance(part, Operation):
                parts[index] = part.describe(digest)
            elif isinstance(part, Tensor):
                parts[index] = digest(part)
        return kind.__name__, parts

    def as_written(self, *operands: Tensor) -> Tensor:
        """Compute the result with the calls that the model made, whatever a pass has changed."""
        return self(*operands)


@dataclass(eq=False)
class Convolution(Operation):
    weight: Tensor
    bias: Tensor | None
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    def __call__(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, self.bias, *self.geometry)

    @property
    def geometry(self) -> tuple[Pair, Pair, Pair, int]:
        return self.stride, self.padding, self.dilation, self.groups


@dataclass(eq=False)
class BatchNorm(Operation):
    """Normalises with stored statistics."""

    mean: Tensor
    variance: Tensor
    scale: Tensor | None
    shift: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.mean, self.variance, self.scale, self.shift, eps=self.eps)


@dataclass(eq=False)
class Rectifier(Operation):
    """Applies a leaky ReLU, or a plain ReLU if the slope is 0."""

    slope: float

    def __call__(self, x: Tensor, inplace: bool = False) -> Tensor:
        return F.leaky_relu(x, self.slope, inplace) if self.slope else F.relu(x, inplace)


class Addition(Operation):
    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.add(x, y)


class _Placeholder(NamedTuple):
    operand: int


@dataclass(eq=False)
class TorchCall(Operation):
    """Holds any torch call with its tensors taken out, so that it can run on other samples."""

    function: Any
    args: tuple[Any, ...]
    keywords: tuple[str, ...]
    """The names of the last `args`, which are passed by keyword."""
    output: int | None = None
    """The index of the result to take, if the function returns several."""

    @classmethod
    def capture(
        cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> "TorchCall":
        """Return the call, out of place, and add those of its tensors that `tensors` lacks.

        Raise `TypeError` if an argument is neither a tensor nor plain data.
        """
        named = {key: value for key, value in kwargs.items() if key != "inplace"}
        return cls(func, _take_tensors((*args, *named.values()), tensors), tuple(named))

    def __call__(self, *tensors: Tensor) -> Any:
        args, count = _put_tensors(self.args, tensors), len(self.args) - len(self.keywords)
        result = self.function(*args[:count], **dict(zip(self.keywords, args[count:], strict=True)))
        return result if self.output is None else result[self.output]

    def describe(self, digest: Callable[[Tensor], str]) -> object:
        function = self.function
        owner = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
        return owner, function.__name__, self.args, self.keywords, self.output


@cache
def _described_fields(kind: type) -> list[str]:
    return [field.name for field in fields(kind) if field.repr]


def _take_tensors(values: Iterable[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """Return the values with a placeholder for each tensor.

    This must not be a closure. One that calls itself is a reference cycle, and would hold the
    tensors until some garbage collection, so that chance would decide what gets fused.
    """
    taken: list[Any] = []
    for value in values:
        if isinstance(value, _PLAIN):
            taken.append(value)
        elif isinstance(value, Tensor):
            if id(value) not in map(id, tensors):
                tensors.append(value)
            taken.append(_Placeholder(list(map(id, tensors)).index(id(value))))
        elif isinstance(value, list | tuple):
            taken.append(_take_tensors(value, tensors))
        elif isinstance(value, slice) and all(
            isinstance(part, _PLAIN) for part in (value.start, value.stop, value.step)
        ):
            taken.append(value)
        else:
            raise TypeError
    return tuple(taken)


def _put_tensors(values: tuple[Any, ...], tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    filled = list(values)
    for index, value in enumerate(values):
        if type(value) is _Placeholder:
            filled[index] = tensors[value.operand]
        elif type(value) is tuple:
            filled[index] = _put_tensors(value, tensors)
    return tuple(filled)
