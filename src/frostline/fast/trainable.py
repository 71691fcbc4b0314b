"""Convolutions that need a gradient: as matrix products where that pays, else PyTorch's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frostline.fast import winograd
from frostline.fast.kernels import has_channels_last, has_onednn
from frostline.fast.operations import Convolution, understand
from frostline.fast.transforms import Transforms
from frostline.nn.autograd_state import saved_tensor_hooks

_NARROW = 32 * 32 * 9  # Weights.
_WIDE = 256
_SMALL_MAP = 16 * 16
_TINY_MAP = 4 * 4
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
            if _is_mostly_weights(conv, x):
                return _by_patches(conv, x, channels_last)
            if _is_one_product(conv, x):
                return _as_product(conv, x, channels_last)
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


def _as_product(conv: Convolution, x: Tensor, channels_last: bool) -> Tensor:
    matrix = conv.weight.flatten(1)
    if conv.stride != (1, 1):
        x = x[:, :, :: conv.stride[0], :: conv.stride[1]]
    if channels_last:
        return _Product.apply(x.contiguous(memory_format=torch.channels_last), matrix, conv.bias)
    y = matrix @ x.transpose(0, 1).flatten(1)
    y = y if conv.bias is None else y + conv.bias[:, None]
    return y.view(-1, len(x), *x.shape[2:]).transpose(0, 1).contiguous()


class _Product(torch.autograd.Function):
    """`F.linear` over the channels of channels-last images, whose result is no view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, matrix)
        shape, layout = (len(x), len(matrix), *x.shape[2:]), torch.channels_last
        y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
        torch.mm(_cells(x), matrix.T, out=_cells(y))
        return y if bias is None else y.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, matrix), cells, wanted = ctx.saved_tensors, _cells(grad), ctx.needs_input_grad
        shape = len(x), *x.shape[2:], -1
        with torch.autocast("cpu", enabled=False):
            return (
                (cells @ matrix).view(shape).permute(0, 3, 1, 2) if wanted[0] else None,
                cells.T @ _cells(x) if wanted[1] else None,
                cells.sum(0) if wanted[2] else None,
            )


def _cells(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).reshape(-1, images.shape[1])


def _is_mostly_weights(conv: Convolution, x: Tensor) -> bool:
    """A very wide 3 x 3 layer on a tiny map, where oneDNN's time goes into reordering them."""
    return (
        conv.weight.shape[2:] == (3, 3)
        and conv.geometry == ((1, 1), (1, 1), (1, 1), 1)
        and min(conv.weight.shape[:2]) >= 2 * _WIDE
        and x.numel() > 0
        and x.shape[2] * x.shape[3] <= _TINY_MAP
    )


def _by_patches(conv: Convolution, x: Tensor, channels_last: bool) -> Tensor:
    patches = F.unfold(x, 3, padding=1).mT.flatten(0, 1)
    y = F.linear(patches, conv.weight.flatten(1), conv.bias).view(len(x), *x.shape[2:], -1)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return y.permute(0, 3, 1, 2).clone(memory_format=layout)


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
    return (
        torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        and saved_tensor_hooks() is None
    )
