"""Operators that make a tensor, in the shape of the argument `shape` or of their one input."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from frostline.caffe2._arguments import Arguments
from frostline.caffe2._operators.arithmetic import dtype_argument
from frostline.caffe2._operators.registry import Function, operator
from frostline.caffe2._scoping import device_of

_GIVEN = {
    "GivenTensorFill": torch.float32,
    "GivenTensorDoubleFill": torch.float64,
    "GivenTensorIntFill": torch.int32,
    "GivenTensorInt64Fill": torch.int64,
}
_fill = partial(operator, inputs=(0, 1), grad_inputs=0)


@dataclass(frozen=True)
class _Fill:
    write: Function
    shape: list[int]
    dtype: torch.dtype
    device: torch.device

    def __call__(self, like: Tensor | None = None) -> Tensor:
        shape, device = (self.shape, self.device) if like is None else (like.shape, like.device)
        return self.write(torch.empty(shape, dtype=self.dtype, device=device))


def _filling(args: Arguments, write: Function, dtype: torch.dtype = torch.float32) -> Function:
    if args.flag("input_as_shape") or "extra_shape" in args:
        args.refuse("input_as_shape and extra_shape are not supported. Give shape=[...].")
    shape = args.integers("shape") if "shape" in args else []
    return _Fill(write, shape, dtype, device_of(args.op.device))


@_fill("ConstantFill")
def _constant(args: Arguments) -> Function:
    is_int = isinstance(args.op.args.get("value"), int)
    value = args.integer("value") if is_int else args.number("value", 0.0)
    usual = torch.int64 if is_int else torch.float32
    dtype = dtype_argument(args, "dtype") if "dtype" in args else usual
    return _filling(args, partial(torch.Tensor.fill_, value=value), dtype)


@_fill("GaussianFill")
def _gaussian(args: Arguments) -> Function:
    mean, std = args.number("mean", 0.0), args.number("std", 1.0)
    return _filling(args, partial(torch.nn.init.normal_, mean=mean, std=std))


@_fill("UniformFill")
def _uniform(args: Arguments) -> Function:
    low, high = args.number("min", 0.0), args.number("max", 1.0)
    return _filling(args, partial(torch.nn.init.uniform_, a=low, b=high))


def _xavier(tensor: Tensor) -> Tensor:
    bound = math.sqrt(3 * tensor.shape[0] / tensor.numel())
    return tensor.uniform_(-bound, bound)


def _msra(tensor: Tensor) -> Tensor:
    return tensor.normal_(0, math.sqrt(2 * tensor.shape[1] / tensor.numel()))


_fill("XavierFill")(partial(_filling, write=_xavier))
_fill("MSRAFill")(partial(_filling, write=_msra))


@_fill(*_GIVEN)
def _given(args: Arguments) -> Function:
    dtype = dtype_argument(args, "dtype") if "dtype" in args else _GIVEN[args.op.type]
    return _filling(args, partial(_copy_in, torch.tensor(args.array("values"))), dtype)


def _copy_in(values: Tensor, tensor: Tensor) -> Tensor:
    return tensor.copy_(values.reshape(tensor.shape))
