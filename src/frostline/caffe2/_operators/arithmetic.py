"""Element-wise operators, sums, casts and changes of shape."""

from functools import partial, reduce
from operator import methodcaller

import torch
from torch import Tensor

from frostline.caffe2._arguments import Arguments
from frostline.caffe2._operators.registry import MANY, Function, Kernel, operator, simple
from frostline.codecs.caffe2_messages import STORAGE, DataType

_BINARY: dict[str, Function] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
}


def dtype_argument(args: Arguments, name: str) -> torch.dtype:
    """Return the dtype that an argument names, by its number or as a string."""
    code = args.op.args.get(name)
    if isinstance(code, bytes):
        code = DataType.__members__.get(args.text(name).upper())
    if not isinstance(code, int) or code not in STORAGE or code == DataType.STRING:
        args.refuse(f"{name} must be a numeric type, such as core.DataType.FLOAT.")
    return getattr(torch, STORAGE[code][1])


@operator(*_BINARY, inputs=(2, 2))
def _binary(args: Arguments) -> Function:
    axis = args.integer("axis", -1) if args.flag("broadcast") else -1
    return partial(_aligned, _BINARY[args.op.type], axis)


def _aligned(function: Function, axis: int, first: Tensor, second: Tensor) -> Tensor:
    """Broadcast `second` against the axes of `first` from `axis` on, or else its last axes."""
    if axis >= 0:
        second = second.reshape(*second.shape, *[1] * (first.ndim - axis - second.ndim))
    return function(first, second)


@operator("WeightedSum", inputs=(2, MANY))
def _weighted_sum(args: Arguments) -> Function:
    if len(args.op.inputs) % 2:
        args.refuse("give its inputs in pairs of a tensor and its weight.")
    return _add_weighted


def _add_weighted(*pairs: Tensor) -> Tensor:
    terms, weights = pairs[::2], pairs[1::2]
    if not all(weight.numel() == 1 and weight.is_floating_point() for weight in weights):
        raise TypeError("each weight must be one float, so write 0.0 for 0")
    if any(term.shape != terms[0].shape for term in terms):
        raise ValueError("the tensors need equal shapes")
    total = terms[0] * weights[0].reshape(())
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        total = total.addcmul(term, weight.reshape(()))
    return total


@operator("Scale")
def _scale(args: Arguments) -> Function:
    return partial(torch.mul, other=args.number("scale", 1.0))


@operator("Pow")
def _pow(args: Arguments) -> Function:
    return partial(torch.pow, exponent=args.number("exponent"))


@operator("Clip")
def _clip(args: Arguments) -> Function:
    return partial(
        torch.clamp, min=args.number("min", -torch.inf), max=args.number("max", torch.inf)
    )


@operator("Cast")
def _cast(args: Arguments) -> Function:
    return methodcaller("to", dtype_argument(args, "to"))


@operator("SumElements", "SumSqrElements")
def _sum_elements(args: Arguments) -> Function:
    total = torch.mean if args.flag("average") else torch.sum
    return total if args.op.type == "SumElements" else partial(_of_squares, total)


def _of_squares(total: Function, x: Tensor) -> Tensor:
    return total(x.float().square())


@operator("Reshape", outputs=2)
def _reshape(args: Arguments) -> Kernel:
    return Kernel(
        (partial(_reshaped, args.integers("shape")),), {1: lambda y, x: torch.tensor(x.shape)}
    )


def _reshaped(shape: list[int], x: Tensor) -> Tensor:
    """Reshape `x`. A size of 0 keeps that axis as it is."""
    return x.reshape([side or x.shape[axis] for axis, side in enumerate(shape)])


def _largest(*terms: Tensor) -> Tensor:
    return reduce(torch.maximum, terms)


def _dot_product(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).reshape(len(first), -1).sum(1)


def _replica_rows(joined: Tensor, *batches: Tensor) -> Tensor:
    """Return the rows of `joined` that came from the last of these batches."""
    return joined.narrow(0, sum(map(len, batches[:-1])), len(batches[-1]))


simple("ReplicaRows", _replica_rows, inputs=(2, MANY), grad_inputs=1)
simple("Max", _largest, inputs=(1, MANY))
simple("DotProduct", _dot_product, inputs=(2, 2))
simple("StopGradient", torch.detach, grad_inputs=0)
simple("Sign", torch.sign, grad_inputs=0)
simple("Abs", torch.abs)
simple("Negative", torch.neg)
simple("Sqr", torch.square)
simple("Sqrt", torch.sqrt)
simple("Exp", torch.exp)
simple("Log", torch.log)
simple("Copy", torch.clone)
simple("FlattenToVec", torch.flatten)
simple("FloatToHalf", methodcaller("to", torch.float16))
simple("HalfToFloat", methodcaller("to", torch.float32))
simple("NHWC2NCHW", partial(torch.movedim, source=-1, destination=1))
simple("NCHW2NHWC", partial(torch.movedim, source=1, destination=-1))
