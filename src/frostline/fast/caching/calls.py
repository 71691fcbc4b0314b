"""A torch call with its tensors taken out, so that it can be made again for other samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.fast.caching.rowwise import Mixes
from frostline.plan.inventory import address

_PLAIN = (int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
_PRODUCTS = (torch.matmul, Tensor.matmul, torch.bmm, Tensor.bmm)
_BY_WEIGHT = (F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose2d)


class Slot(NamedTuple):
    number: int


class Form(NamedTuple):
    """How a value lies in memory, if it has a batch axis with two samples on it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def zeros(self) -> Tensor:
        size = 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        room = torch.zeros(size, dtype=self.dtype, device=self.device)
        return room.as_strided(self.shape, self.strides)


class Yield(NamedTuple):
    form: Form
    view_of: int | None
    """The operand whose memory it shares."""
    is_same: bool
    """Whether it is that very object."""


@dataclass(frozen=True)
class Replay:
    function: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    pick: int | None = None
    """Of several results."""

    @classmethod
    def of(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple["Replay", list[Tensor]]:
        tensors: list[Tensor] = []
        placed = _emptied(args, tensors)
        named = tuple((k, _emptied(v, tensors)) for k, v in kwargs.items() if k != "inplace")
        return cls(func, placed, named), tensors

    def __call__(self, *tensors: Tensor) -> Any:
        named = {key: _filled(value, tensors) for key, value in self.kwargs}
        result = self.function(*_filled(self.args, tensors), **named)
        return result if self.pick is None else result[self.pick]

    def __repr__(self) -> str:
        return f"{name_of(self.function)}{self.args}{self.kwargs}{self.pick}"

    def picking(self, number: int) -> "Replay":
        return replace(self, pick=number)

    def flops(self, result: Sequence[int], operands: Sequence[Sequence[int]]) -> int:
        """Of its products alone."""
        size, function = math.prod(result), self.function
        if function in _BY_WEIGHT or function is torch.addmm:
            return 2 * size * math.prod(operands[1][1:])
        if function in _PRODUCTS:
            return 2 * size * operands[0][-1]
        if function is F.scaled_dot_product_attention:
            return 4 * size * operands[min(1, len(operands) - 1)][-2]
        return 8 * size * result[-1] if function is F.multi_head_attention_forward else 0

    def tried_on(self, operands: Sequence[Tensor]) -> Yield | list[Yield | None]:
        def described(value: Tensor) -> Yield:
            if not value.numel():
                raise Mixes
            shared = (n for n, operand in enumerate(operands) if address(operand) == address(value))
            number = next(shared, None)
            return Yield(Form.of(value), number, number is not None and operands[number] is value)

        result = self(*operands)
        if isinstance(result, Tensor):
            return described(result)
        return [None if part is None else described(part) for part in result]


def _emptied(value: Any, tensors: list[Tensor]) -> Any:
    """Not a closure: one that calls itself is a cycle, and would hold the tensors until some
    collection, so that chance would decide what gets fused."""
    if isinstance(value, Tensor):
        known = [number for number, tensor in enumerate(tensors) if tensor is value]
        tensors.extend([] if known else [value])
        return Slot(known[0] if known else len(tensors) - 1)
    if isinstance(value, list | tuple):
        return tuple(_emptied(part, tensors) for part in value)
    parts = (value.start, value.stop, value.step) if isinstance(value, slice) else (value,)
    if not all(isinstance(part, _PLAIN) for part in parts):
        raise Mixes
    return value


def _filled(value: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(value, Slot):
        return tensors[value.number]
    return tuple(_filled(part, tensors) for part in value) if isinstance(value, tuple) else value


def name_of(function: Any) -> str:
    """The same in every process."""
    name = getattr(function, "__qualname__", "")
    return f"{getattr(function, '__module__', '')}.{name}.{function.__name__}"
