"""Read a torch call as that of a linear layer or a convolution."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.fast.autocast import product_type
from frostline.fast.op_table import OPS
from frostline.fast.operations import Convolution

LINEAR = frozenset((F.linear, torch.addmm))
CONVOLUTIONS = frozenset(
    (F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
)
LAYERS = LINEAR | CONVOLUTIONS


class LinearCall(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    is_transposed: bool
    """Whether the weight is `[inputs, outputs]`, as for `matmul` and `addmm`."""

    @property
    def constants(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]


def linear_call(func: Any, args: Any, kwargs: dict[str, Any]) -> LinearCall | None:
    """Return None for any other form of the call, and for one that PyTorch would refuse."""
    if not (kwargs.keys() <= {"bias"} and len(args) >= 2 + (func is torch.addmm)):
        return None
    given: Any = (*args[1:], args[0]) if func is torch.addmm else (*args, kwargs.get("bias"))
    x, weight, bias, is_transposed = call = LinearCall._make([*given[:3], func is not F.linear])
    fits = (
        weight.ndim == 2
        and (x.ndim == 2 if func is torch.addmm else x.ndim >= 1)
        and x.shape[-1] == weight.shape[not is_transposed]
        and (bias is None or bias.shape == (weight.shape[is_transposed],))
    )
    return call if fits and are_of_one_kind(x, *call.constants) else None


def convolution_call(args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Convolution] | None:
    """Return the images and the layer of a call of `conv2d` on a batch."""
    call = OPS[F.conv2d].image_call(F.conv2d, args, kwargs)
    if call is None or not isinstance(conv := call.operation, Convolution):
        return None
    x, constants = call.operands[0], [tensor for tensor in call.constants if tensor is not None]
    fits = x.ndim == conv.weight.ndim == 4 and x.shape[1] == conv.weight.shape[1] * conv.groups
    return (x, conv) if fits and are_of_one_kind(x, *constants) else None


def are_of_one_kind(*tensors: Tensor) -> bool:
    """Return whether a product would now take these together."""
    return len({(product_type(t.dtype, t.device), t.device) for t in tensors}) == 1
