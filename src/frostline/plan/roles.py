"""Tell what a tensor is for from its module's kind and its own shape.

Names are no guide: a batch norm's scale is called `weight`, and must not decay like one.
"""

import re
from typing import Literal, get_args

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from frostline._torch_compat import ConvBase, NormBase, own_parameters

Role = Literal["weight", "bias", "norm_scale", "norm_shift", "embedding", "statistic", "other"]
ROLES: tuple[Role, ...] = get_args(Role)

_NORMS = (NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_LINEAR_MAPS = (nn.Linear, nn.Bilinear, ConvBase, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
# Model libraries write their own (LlamaRMSNorm, FrozenBatchNorm2d) with no common base class.
_NORM_CLASS = re.compile(r"Norm(\dd)?$")


class Affine(nn.Module):
    """Holds a normalisation's `weight` and `bias`, where a format keeps them in their own layer."""


def is_norm(module: nn.Module) -> bool:
    """Return whether the module normalises activations. Spectral and weight norm act on weights."""
    name = type(module).__name__
    if isinstance(module, _NORMS):
        return True
    of_weights = name.endswith(("SpectralNorm", "WeightNorm"))
    return bool(_NORM_CLASS.search(name)) and not of_weights


def buffer_role(module: nn.Module) -> Role:
    return "statistic" if is_norm(module) else "other"


def parameter_role(module: nn.Module, tensor: Tensor, grandparent: nn.Module | None) -> Role:
    """Return a parameter's role. A parametrized layer is the `grandparent` of its tensors' list."""
    siblings = list(module.parameters(recurse=False))
    if isinstance(module, ParametrizationList) and grandparent is not None:
        module = grandparent
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "embedding"
    if isinstance(module, Affine):
        return "norm_shift" if tensor is own_parameters(module).get("bias") else "norm_scale"
    long_sides = sum(side > 1 for side in tensor.shape)
    if isinstance(module, _NORMS) or (is_norm(module) and long_sides <= 1):
        position = next(index for index, other in enumerate(siblings) if other is tensor)
        in_order: tuple[Role, ...] = ("norm_scale", "norm_shift", "other")
        return in_order[min(position, 2)]
    if isinstance(module, _LINEAR_MAPS):
        if tensor.ndim <= 1:
            return "bias" if tensor.ndim else "other"
        if long_sides > 1 or not any(_is_matrix(other) for other in siblings):
            return "weight"
        # A vector beside the matrix: attention's key and value biases, or weight norm's lengths.
        return "bias" if isinstance(module, nn.MultiheadAttention) else "other"
    if _is_matrix(tensor):
        return "weight"
    if tensor.ndim == 1 and any(_is_matrix(s) and len(tensor) in s.shape[:2] for s in siblings):
        return "bias"
    return "other"


def _is_matrix(tensor: Tensor) -> bool:
    """Tell a matrix from a token or position table, whose first side is 1 so that it broadcasts."""
    return tensor.ndim >= 2 and tensor.shape[0] > 1 and tensor.shape[1:].numel() > 1
