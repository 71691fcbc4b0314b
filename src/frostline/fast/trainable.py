"""Choose the kernel for a convolution that needs a gradient: ours if it pays, else PyTorch's."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from frostline._torch_compat import is_transformed, saved_tensor_hooks
from frostline.fast.autocast import PassAutocast, autocast_type
from frostline.fast.channels_last_tensor import ChannelsLastTensor
from frostline.fast.kernels import winograd
from frostline.fast.kernels.checks import has_channels_last, has_onednn
from frostline.fast.kernels.products import MatmulConvolution
from frostline.fast.op_table import OPS
from frostline.fast.operations import Convolution
from frostline.tensors.changes import ChangeTracker
from frostline.tensors.raw_bytes import checksum

_LEAST_WEIGHTS = 32 * 32 * 9
_WIDE_CHANNELS = 256
_SMALL_MAP = 16 * 16
_LONGEST_VECTOR = 16
_CPU = torch.device("cpu")


class WinogradWeights:
    """Keeps Winograd's form of the weights that train, so that it is made once for each update.

    It compares checksums to notice a change, so no kind of write can be missed.
    """

    def __init__(self) -> None:
        self._changes: ChangeTracker[int] = ChangeTracker(checksum)
        self._transformed = WeakIdKeyDictionary()
        """For each weight, its current and its outdated transforms, by the side of the tile. The
        outdated ones are overwritten, since fresh memory would cost more than the transform."""

    def get(self, weight: Tensor, side: int) -> Tensor:
        if not isinstance(weight, nn.Parameter):
            return winograd.transform(weight, side)
        current, outdated = self._transformed.setdefault(weight, ({}, {}))
        if self._changes.update([(id(weight), weight)]):
            current, outdated = self._transformed[weight] = {}, current
        if side not in current:
            current[side] = winograd.transform(weight, side, outdated.pop(side, None))
        return current[side]

    def drop(self, frozen: Iterable[Tensor]) -> None:
        for tensor in frozen:
            self._transformed.pop(tensor, None)


def convolve(
    args: tuple[Any, ...], kwargs: dict[str, Any], weights: WinogradWeights, is_converted: bool
) -> Tensor:
    """Return `F.conv2d(*args, **kwargs)`, in the layout that it would have had.

    If frostline converted the images to channels-last, the weight's gradient is still row-major.
    """
    is_narrow = len(args) > 1 and isinstance(args[1], Tensor) and args[1].numel() < _LEAST_WEIGHTS
    call = None if is_narrow else OPS[F.conv2d].image_call(F.conv2d, args, kwargs)
    if call and isinstance(conv := call.operation, Convolution):
        x = call.operands[0]
        if _is_ordinary(x, conv) and is_plain_autograd():
            channels_last = has_channels_last(x) or has_channels_last(conv.weight)
            if side := winograd.tile_for(conv, x, trainable=True):
                how = weights.get(conv.weight, side), channels_last
                return winograd.WinogradConvolution.apply(x, conv.weight, conv.bias, *how)
            if _is_wide_3x3(conv, x) or _is_wide_1x1(conv, x):
                y = MatmulConvolution.apply(x, conv.weight, conv.bias, conv.stride)
                return y if channels_last else y.contiguous()
        elif is_converted and _is_bfloat16_product(conv, x):
            tensors = (t if t is None else t.bfloat16() for t in (x, conv.weight, conv.bias))
            return MatmulConvolution.apply(*tensors, conv.stride)
    if is_converted:
        args = args[0], with_row_major_grad(args[1]), *args[2:]
    return conv2d(*args, **kwargs)


def with_row_major_grad(tensor: Tensor) -> Tensor:
    """Return the same values, as a view whose gradient comes back row-major."""
    return tensor.reshape(-1).view(tensor.shape) if tensor.requires_grad else tensor


def conv2d(*args: Any, **kwargs: Any) -> Tensor:
    """Return `F.conv2d(*args, **kwargs)`, and avoid a fault in oneDNN.

    Its weight gradient of a strided 1 x 1 layer is wrong on channels-last images with fewer
    channels than a vector holds. Subsampling the images first avoids that.
    """
    weight = args[1] if len(args) > 1 else None
    is_suspect = isinstance(weight, Tensor) and weight.shape[2:] == (1, 1) and weight.is_cpu
    call = OPS[F.conv2d].image_call(F.conv2d, args, kwargs) if is_suspect else None
    if call and isinstance(conv := call.operation, Convolution) and conv.stride != (1, 1):
        x, (top, left) = call.operands[0], conv.padding
        is_last = x.ndim == 4 and (has_channels_last(x) or has_channels_last(conv.weight))
        if is_last and conv.weight.shape[1] < _LONGEST_VECTOR:
            x = F.pad(x, (left, left, top, top))[:, :, :: conv.stride[0], :: conv.stride[1]]
            return F.conv2d(x, conv.weight, conv.bias, groups=conv.groups)
    return F.conv2d(*args, **kwargs)


def _is_wide_1x1(conv: Convolution, x: Tensor) -> bool:
    """Return whether this is a wide 1 x 1 layer on a small map, where a GEMM beats oneDNN."""
    return (
        conv.weight.shape[2:] == (1, 1)
        and (conv.padding, conv.groups) == ((0, 0), 1)
        and min(conv.weight.shape[:2]) >= _WIDE_CHANNELS
        and x.numel() > 0
        and x.shape[2] * x.shape[3] <= _SMALL_MAP
    )


def _is_bfloat16_product(conv: Convolution, x: Tensor) -> bool:
    """Return whether autocast makes a plain product of wide matrices in bfloat16 of this layer."""
    constants = [tensor for tensor in (conv.weight, conv.bias) if tensor is not None]
    return (
        autocast_type(_CPU) == torch.bfloat16
        and all(type(tensor) is nn.Parameter and has_onednn(tensor) for tensor in constants)
        and conv.stride == (1, 1)
        and _is_wide_1x1(conv, x)
        and x.shape[1] == conv.weight.shape[1]
    )


def _is_wide_3x3(conv: Convolution, x: Tensor) -> bool:
    """Return whether this is a wide 3 x 3 layer with a small result, where oneDNN spends its time
    on reordering the weights."""
    (down, across), (rows, columns) = conv.stride, x.shape[2:]
    return (
        conv.weight.shape[2:] == (3, 3)
        and conv.geometry[1:] == ((1, 1), (1, 1), 1)
        and min(conv.weight.shape[:2]) >= _WIDE_CHANNELS // 2
        and x.numel() > 0
        and -(-rows // down) * -(-columns // across) <= _SMALL_MAP // 4
    )


def _is_ordinary(x: Tensor, conv: Convolution) -> bool:
    """Return whether our kernels can take the call. If not, PyTorch runs it or says why not."""
    tensors = [tensor for tensor in (x, conv.weight, conv.bias) if tensor is not None]
    return (
        all(
            type(t) in (Tensor, nn.Parameter, ChannelsLastTensor) and has_onednn(t) for t in tensors
        )
        and any(tensor.requires_grad for tensor in tensors)
        and x.ndim == conv.weight.ndim == 4
        and x.shape[1] == conv.weight.shape[1]
        and (conv.bias is None or conv.bias.shape == conv.weight.shape[:1])
    )


def is_plain_autograd(allowed: PassAutocast | None = None) -> bool:
    """Return whether autograd alone records this work, under no autocast but that `allowed`.
    Activation checkpointing would recompute the plain form, and expect the same saved tensors."""
    return torch.is_grad_enabled() and is_untransformed(allowed) and saved_tensor_hooks() is None


def is_untransformed(allowed: PassAutocast | None = None) -> bool:
    is_expected = allowed.holds_on(_CPU) if allowed else not torch.is_autocast_enabled("cpu")
    return is_expected and not is_transformed()
