"""Convolutions that need a gradient: as matrix products where that pays, else PyTorch's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frostline.fast import winograd
from frostline.fast.kernels import has_channels_last, has_onednn
from frostline.fast.operations import Convolution, understand
from frostline.fast.products import Product
from frostline.fast.transforms import Transforms
from frostline.nn.autograd_state import saved_tensor_hooks

_NARROW = 32 * 32 * 9  # Weights.
_WIDE = 256
_SMALL_MAP = 16 * 16
_LONGEST_VECTOR = 16


def convolve(
    args: tuple[Any, ...], kwargs: dict[str, Any], transforms: Transforms, is_turned: bool
) -> Tensor:
    """`F.conv2d(*args, **kwargs)`, with its result in the layout that it would have had. If the
    images are channels-last by our choice, the weight's gradient still comes back row-major."""
    is_narrow = len(args) > 1 and isinstance(args[1], Tensor) and args[1].numel() < _NARROW
    call = None if is_narrow else understand(F.conv2d, args, kwargs)
    if call and isinstance(conv := call.operation, Convolution):
        x = call.operands[0]
        if _is_ordinary(x, conv) and is_unobserved():
            channels_last = has_channels_last(x) or has_channels_last(conv.weight)
            if side := winograd.tile_for(conv, x, trainable=True):
                how = transforms.get(conv.weight, side), channels_last
                return winograd.Trainable.apply(x, conv.weight, conv.bias, *how)
            if _is_mostly_weights(conv, x) or _is_one_product(conv, x):
                y = Product.apply(x, conv.weight, conv.bias, conv.stride)
                return y if channels_last else y.contiguous()
    return conv2d(*((args[0], shielded(args[1]), *args[2:]) if is_turned else args), **kwargs)


def shielded(tensor: Tensor) -> Tensor:
    """The same values, whose gradient comes back row-major."""
    return tensor.reshape(-1).view(tensor.shape) if tensor.requires_grad else tensor


def conv2d(*args: Any, **kwargs: Any) -> Tensor:
    """`F.conv2d`, around a fault in oneDNN: the weight gradient of a strided 1 x 1 layer is wrong
    on channels-last images with fewer channels than a vector holds. Sampling first avoids it."""
    weight = args[1] if len(args) > 1 else None
    is_suspect = isinstance(weight, Tensor) and weight.shape[2:] == (1, 1) and weight.is_cpu
    call = understand(F.conv2d, args, kwargs) if is_suspect else None
    if call and isinstance(conv := call.operation, Convolution) and conv.stride != (1, 1):
        x, (top, left) = call.operands[0], conv.padding
        is_last = x.ndim == 4 and (has_channels_last(x) or has_channels_last(conv.weight))
        if is_last and conv.weight.shape[1] < _LONGEST_VECTOR:
            x = F.pad(x, (left, left, top, top))[:, :, :: conv.stride[0], :: conv.stride[1]]
            return F.conv2d(x, conv.weight, conv.bias, groups=conv.groups)
    return F.conv2d(*args, **kwargs)


def _is_one_product(conv: Convolution, x: Tensor) -> bool:
    """A wide 1 x 1 layer on a small map, where oneDNN's gradients fall well short of a GEMM's."""
    return (
        conv.weight.shape[2:] == (1, 1)
        and (conv.padding, conv.groups) == ((0, 0), 1)
        and min(conv.weight.shape[:2]) >= _WIDE
        and x.numel() > 0
        and x.shape[2] * x.shape[3] <= _SMALL_MAP
    )


def _is_mostly_weights(conv: Convolution, x: Tensor) -> bool:
    """A wide 3 x 3 layer with a small result, where oneDNN's time goes into reordering them."""
    (down, across), (rows, columns) = conv.stride, x.shape[2:]
    return (
        conv.weight.shape[2:] == (3, 3)
        and conv.geometry[1:] == ((1, 1), (1, 1), 1)
        and min(conv.weight.shape[:2]) >= _WIDE // 2
        and x.numel() > 0
        and -(-rows // down) * -(-columns // across) <= _SMALL_MAP // 4
    )


def _is_ordinary(x: Tensor, conv: Convolution) -> bool:
    """If not, PyTorch either knows what to do or has the better error."""
    tensors = [tensor for tensor in (x, conv.weight, conv.bias) if tensor is not None]
    return (
        all(type(t) in (Tensor, nn.Parameter) and has_onednn(t) for t in tensors)
        and any(tensor.requires_grad for tensor in tensors)
        and x.ndim == conv.weight.ndim == 4
        and x.shape[1] == conv.weight.shape[1]
        and (conv.bias is None or conv.bias.shape == conv.weight.shape[:1])
    )


def is_unobserved() -> bool:
    """Activation checkpointing recomputes the plain form, and expects the same saved tensors."""
    return torch.is_grad_enabled() and is_untransformed() and saved_tensor_hooks() is None


def is_untransformed() -> bool:
    return not (torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active())
