"""Convolutions that need a gradient: Winograd's method where it pays, else PyTorch's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frostline.fast import winograd
from frostline.fast.kernels import has_channels_last, has_onednn
from frostline.fast.operations import Convolution, understand


def convolve(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """`F.conv2d(*args, **kwargs)`, with its result in the layout that it would have had."""
    call = understand(F.conv2d, args, kwargs)
    if call and isinstance(conv := call.operation, Convolution):
        x = call.operands[0]
        if _is_ordinary(x, conv) and winograd.pays(conv, x, trainable=True) and _is_unobserved():
            channels_last = has_channels_last(x) or has_channels_last(conv.weight)
            return winograd.Trainable.apply(x, conv.weight, conv.bias, channels_last)
    return F.conv2d(*args, **kwargs)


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


def _is_unobserved() -> bool:
    """Activation checkpointing recomputes the plain form, and expects the same saved tensors."""
    return (
        torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    )
