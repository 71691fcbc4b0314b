"""The torch functions that the fast path can take over.

Each maps batches of images to new memory, one sample at a time, with no randomness. That is what
makes it safe to run them later, on slices of the batch, in another memory layout. Views are not
here, so nothing can alias a recorded value.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Convolution:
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


@dataclass(frozen=True, eq=False)
class Normalisation:
    mean: Tensor
    variance: Tensor
    scale: Tensor | None
    shift: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.mean, self.variance, self.scale, self.shift, eps=self.eps)


@dataclass(frozen=True)
class Rectifier:
    slope: float

    def __call__(self, x: Tensor, inplace: bool = False) -> Tensor:
        return F.leaky_relu(x, self.slope, inplace) if self.slope else F.relu(x, inplace)


@dataclass(frozen=True)
class Function:
    """Any other function of one image batch and some plain settings."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x, *self.args, **dict(self.kwargs))


def concatenate(*images: Tensor) -> Tensor:
    return torch.cat(images, 1)


class Call(NamedTuple):
    operation: Callable[..., Tensor]
    operands: tuple[Tensor, ...]
    constants: tuple[Tensor | None, ...] = ()
    """Tensors that are not part of the batch. They must be frozen."""
    in_place: bool = False


def understand(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """The call in our terms, or None if it is not one that may be recorded."""
    reader = _READERS.get(func)
    if reader is None or "out" in kwargs:
        return None
    try:
        return reader(*args, **kwargs)
    except TypeError:  # An overload that we do not know, or a mistake for PyTorch to report.
        return None


def _pair(value: Any) -> Pair:
    sides = (value,) if isinstance(value, int) else tuple(value)
    if len(sides) not in (1, 2) or not all(isinstance(side, int) for side in sides):
        raise TypeError
    return sides[0], sides[-1]


def _setting(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_setting(item) for item in value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Call | None:
    spacing = _pair(dilation)
    if padding == "valid":
        padding = 0
    elif padding == "same" and _pair(stride) == (1, 1) and all(k % 2 for k in weight.shape[2:]):
        padding = [d * (k // 2) for d, k in zip(spacing, weight.shape[2:], strict=False)]
    operation = Convolution(weight, bias, _pair(stride), _pair(padding), spacing, groups)
    return Call(operation, (input,), (weight, bias))


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call | None:
    if training or running_mean is None or running_var is None:
        return None
    constants = running_mean, running_var, weight, bias
    if any(t is not None and t.shape != input.shape[1:2] for t in constants):
        return None
    return Call(Normalisation(*constants, eps), (input,), constants)


def _rectifier(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Call:
    return Call(Rectifier(_setting(negative_slope)), (input,), (), inplace)


def _relu(input: Tensor, inplace: bool = False) -> Call:
    return _rectifier(input, 0.0, inplace)


def _function(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Call | None:
    in_place = kwargs.pop("inplace", False)
    if kwargs.get("return_indices"):
        return None
    settings = tuple((key, _setting(value)) for key, value in kwargs.items())
    return Call(Function(function, _setting(args), settings), (input,), (), in_place)


def _binary(function: Any, in_place: bool, input: Tensor, other: Any) -> Call | None:
    if isinstance(other, Tensor):
        return Call(function, (input, other), (), in_place)
    return Call(Function(function, (_setting(other),), ()), (input,), (), in_place)


def _pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Call | None:
    return _function(F.pad, input, pad, mode, value) if len(pad) <= 4 else None


def _mean(input: Tensor, dim: Any, keepdim: bool = False) -> Call | None:
    over_map = sorted(side % 4 for side in _pair(dim)) == [2, 3]
    return _function(torch.mean, input, (2, 3), True) if keepdim and over_map else None


def _cat(tensors: Any, dim: int = 0) -> Call | None:
    return Call(concatenate, tuple(tensors)) if dim in (1, -3) else None


def _clone(input: Tensor) -> Call | None:
    return _function(torch.clone, input)


_PLAIN_FUNCTIONS = (
    *(F.relu6, F.hardtanh, F.elu, F.silu, F.gelu, F.mish, F.hardswish, F.hardsigmoid),
    *(torch.sigmoid, torch.tanh, Tensor.sigmoid, Tensor.tanh),
    *(F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.interpolate),
)
_READERS: dict[Any, Callable[..., Call | None]] = {
    F.conv2d: _conv2d,
    F.batch_norm: _batch_norm,
    F.leaky_relu: _rectifier,
    F.pad: _pad,
    torch.cat: _cat,
    Tensor.add_: partial(_binary, torch.add, True),
    Tensor.mul_: partial(_binary, torch.mul, True),
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), _relu),
    **dict.fromkeys((torch.relu_, Tensor.relu_), partial(_relu, inplace=True)),
    **dict.fromkeys((torch.add, Tensor.add), partial(_binary, torch.add, False)),
    **dict.fromkeys((torch.mul, Tensor.mul), partial(_binary, torch.mul, False)),
    **dict.fromkeys((torch.mean, Tensor.mean), _mean),
    **dict.fromkeys((torch.clone, Tensor.clone), _clone),
    **{function: partial(_function, function) for function in _PLAIN_FUNCTIONS},
}
