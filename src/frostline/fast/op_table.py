"""The table of the torch functions that a trace can record. Any other function runs at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Size, Tensor

from frostline.fast import axes
from frostline.fast.operations import (
    Addition,
    BatchNorm,
    Convolution,
    Operation,
    Pair,
    Rectifier,
    TorchCall,
)

T = TypeVar("T")


class ImageCall(NamedTuple):
    """A call that maps batches of images to new memory, one sample at a time.

    That makes it safe to run later, on slices of the batch, in another memory layout. A view is
    never such a call.
    """

    operation: Operation
    operands: Sequence[Tensor]
    constants: tuple[Tensor | None, ...] = ()
    """The tensors that are not part of the batch. They must be frozen."""


@dataclass(frozen=True)
class OpSpec:
    """Says what a trace needs to know about one torch function."""

    axes: axes.Rule | None
    """The rule for where the batch axis goes."""
    fuses_as: Callable[..., ImageCall | None] | None = None
    """Given the call's arguments, returns it as an operation that can join a convolution."""
    images: Callable[..., Sequence[Tensor]] | None = None
    """Given the arguments of a call that does not fuse, returns its operands if it qualifies as an
    `ImageCall`, and otherwise nothing."""
    flops: Callable[[Size, list[Size]], int] | None = None
    """Given the shapes of the result and the operands, counts the FLOPs of the call's products."""
    starts: bool = False
    """Whether a call with frozen weights is recorded by its `axes` even if no operand is lazy."""
    out_of_place: Any = None
    """The function to record instead, if this one works in place."""

    def image_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> ImageCall | None:
        """Return the call as an `ImageCall`, or None if it is not one."""
        try:
            if self.fuses_as and (call := self.fuses_as(*args, **kwargs)):
                return call
            if self.images and (operands := list(self.images(*args, **kwargs))):
                operation = TorchCall.capture(self.out_of_place or func, args, kwargs, operands)
                return ImageCall(operation, operands)
        except TypeError:  # This is an unknown overload, or a mistake for PyTorch to report.
            pass
        return None


def _pair(value: Any) -> Pair:
    sides = (value,) if isinstance(value, int) else tuple(value)
    if len(sides) not in (1, 2) or not (isinstance(sides[0], int) and isinstance(sides[-1], int)):
        raise TypeError
    return sides[0], sides[-1]


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> ImageCall:
    spacing = _pair(dilation)
    if padding == "valid":
        padding = 0
    elif padding == "same" and _pair(stride) == (1, 1) and all(k % 2 for k in weight.shape[2:]):
        padding = [d * (k // 2) for d, k in zip(spacing, weight.shape[2:], strict=False)]
    operation = Convolution(weight, bias, _pair(stride), _pair(padding), spacing, groups)
    return ImageCall(operation, (input,), (weight, bias))


def _batch_norm(input: Tensor, mean: Any, variance: Any, **given: Any) -> ImageCall | None:
    constants, channels = (mean, variance, given["weight"], given["bias"]), input.shape[1:2]
    if given["training"] or mean is None or variance is None:
        return None
    if any(t is not None and t.shape != channels for t in constants):
        return None
    return ImageCall(BatchNorm(*constants, given["eps"]), (input,), constants)


def _leaky_relu(input: Tensor, negative_slope: Any = 0.01, inplace: Any = None) -> ImageCall | None:
    is_plain = isinstance(negative_slope, int | float)
    return ImageCall(Rectifier(negative_slope), (input,)) if is_plain else None


def _relu(input: Tensor, inplace: Any = None) -> ImageCall:
    return ImageCall(Rectifier(0.0), (input,))


def _addition(input: Tensor, other: Any) -> ImageCall | None:
    return ImageCall(Addition(), (input, other)) if isinstance(other, Tensor) else None


def _input(input: Tensor, *args: Any, **kwargs: Any) -> Sequence[Tensor]:
    return () if kwargs.get("return_indices") else (input,)


def _both(input: Tensor, other: Any) -> Sequence[Tensor]:
    return (input, other) if isinstance(other, Tensor) else (input,)


def _map_padding(input: Tensor, pad: Any, mode: Any = None, value: Any = None) -> Sequence[Tensor]:
    return (input,) if len(pad) <= 4 else ()


def _map_mean(input: Tensor, dim: Any, keepdim: bool = False) -> Sequence[Tensor]:
    return (input,) if keepdim and sorted(side % 4 for side in _pair(dim)) == [2, 3] else ()


def _channel_cat(tensors: Sequence[Tensor], dim: int = 0) -> Sequence[Tensor]:
    return tensors if dim in (1, -3) else ()


def _plain_clone(input: Tensor) -> Sequence[Tensor]:
    return (input,)


def _weight_flops(result: Size, operands: list[Size]) -> int:
    return 2 * result.numel() * operands[1][1:].numel()


def _matmul_flops(result: Size, operands: list[Size]) -> int:
    return 2 * result.numel() * operands[0][-1]


def _attention_flops(result: Size, operands: list[Size]) -> int:
    return 4 * result.numel() * operands[min(1, len(operands) - 1)][-2]


def _multi_head_flops(result: Size, operands: list[Size]) -> int:
    return 8 * result.numel() * result[-1]


def named(names: str, entry: T) -> dict[Any, T]:
    """Return entries for what `torch`, `Tensor` and `torch.nn.functional` have under the names."""
    homes = torch, Tensor, F
    return {getattr(h, name): entry for name in names.split() for h in homes if hasattr(h, name)}


def _functional(names: str, spec: OpSpec) -> dict[Any, OpSpec]:
    return {getattr(F, name): spec for name in names.split()}


def _in_place(name: str, **columns: Any) -> dict[Any, OpSpec]:
    return named(f"{name}_", OpSpec(axes.pointwise, out_of_place=getattr(Tensor, name), **columns))


OPS: dict[Any, OpSpec] = {
    # Layers with weights
    F.conv2d: OpSpec(axes.batch_first(4), fuses_as=_convolution, flops=_weight_flops),
    F.conv1d: OpSpec(axes.batch_first(3), flops=_weight_flops, starts=True),
    F.conv3d: OpSpec(axes.batch_first(5), flops=_weight_flops, starts=True),
    F.conv_transpose2d: OpSpec(axes.batch_first(4), flops=_weight_flops),
    F.linear: OpSpec(axes.linear, flops=_weight_flops, starts=True),
    torch.addmm: OpSpec(axes.addmm, flops=_weight_flops),
    F.embedding: OpSpec(axes.embedding, starts=True),
    # Normalisation and attention
    F.batch_norm: OpSpec(axes.batch_norm, fuses_as=_batch_norm),
    F.layer_norm: OpSpec(axes.layer_norm, starts=True),
    F.rms_norm: OpSpec(axes.layer_norm),
    F.group_norm: OpSpec(axes.batch_first(2)),
    F.normalize: OpSpec(axes.normalize),
    F.scaled_dot_product_attention: OpSpec(axes.attention, flops=_attention_flops),
    F.multi_head_attention_forward: OpSpec(axes.multi_head, flops=_multi_head_flops),
    **named("matmul bmm", OpSpec(axes.matmul, flops=_matmul_flops)),
    # Activations and elementwise arithmetic
    **named("relu", OpSpec(axes.pointwise, fuses_as=_relu)),
    **named("leaky_relu", OpSpec(axes.pointwise, fuses_as=_leaky_relu)),
    **named("relu6 hardtanh elu silu gelu mish", OpSpec(axes.pointwise, images=_input)),
    **named("hardswish hardsigmoid sigmoid tanh", OpSpec(axes.pointwise, images=_input)),
    **named("add", OpSpec(axes.pointwise, fuses_as=_addition, images=_both)),
    **named("mul", OpSpec(axes.pointwise, images=_both)),
    **named("sub div true_divide pow neg addcmul where masked_fill", OpSpec(axes.pointwise)),
    **named("__rsub__ __rtruediv__ __rdiv__ __pow__", OpSpec(axes.pointwise)),
    **named("clamp clamp_min maximum minimum abs sqrt rsqrt square", OpSpec(axes.pointwise)),
    **named("exp log erf sin cos selu softplus", OpSpec(axes.pointwise)),
    **_in_place("relu", fuses_as=_relu),
    **_in_place("add", fuses_as=_addition, images=_both),
    **_in_place("mul", images=_both),
    **_in_place("sub"),
    **_in_place("div"),
    **_in_place("sigmoid"),
    **_in_place("masked_fill"),
    **_in_place("clamp"),
    **_functional("dropout dropout1d dropout2d dropout3d", OpSpec(axes.dropout)),
    # Pooling, resizing and reductions
    **_functional("max_pool1d avg_pool1d adaptive_avg_pool1d", OpSpec(axes.batch_first(3))),
    **_functional("max_pool2d avg_pool2d", OpSpec(axes.batch_first(4), images=_input)),
    **_functional("max_pool3d avg_pool3d adaptive_avg_pool3d", OpSpec(axes.batch_first(5))),
    F.adaptive_avg_pool2d: OpSpec(axes.batch_first(4), images=_input),
    F.adaptive_max_pool2d: OpSpec(axes.batch_first(4)),
    F.interpolate: OpSpec(axes.batch_first(2), images=_input),
    F.pad: OpSpec(axes.pad, images=_map_padding),
    **named("mean", OpSpec(axes.reduce, images=_map_mean)),
    **named("sum amax", OpSpec(axes.reduce)),
    **named("softmax log_softmax cumsum", OpSpec(axes.along)),
    # Copies and views
    torch.clone: OpSpec(None, images=_plain_clone),
    Tensor.clone: OpSpec(axes.unary, images=_plain_clone),
    **dict.fromkeys((Tensor.contiguous, Tensor.float, Tensor.to), OpSpec(axes.unary)),
    torch.cat: OpSpec(axes.cat, images=_channel_cat),
    torch.concat: OpSpec(axes.cat),
    torch.stack: OpSpec(axes.stack),
    Tensor.__getitem__: OpSpec(axes.index),
    **named("chunk split", OpSpec(axes.split)),
    **named("unbind", OpSpec(axes.unbind)),
    **named("transpose", OpSpec(axes.transpose)),
    **named("permute", OpSpec(axes.permute)),
    **{
        func: OpSpec(axes.reshape(func))
        for func in named("view reshape flatten unflatten squeeze unsqueeze", OpSpec(None))
    },
}
