"""Look up activation functions by the names that network files give them."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor


def _selu(x: Tensor) -> Tensor:
    """Apply SELU with Darknet's four-digit constants."""
    return F.elu(x, 1.6732) * 1.0507


def _lhtan(x: Tensor) -> Tensor:
    inside = x.clamp(0, 1)
    return inside + (x - inside) * 0.001


def _plse(x: Tensor) -> Tensor:
    inside = x.clamp(-4, 4)
    return inside / 8 + 0.5 + (x - inside) * 0.01


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky": partial(F.leaky_relu, negative_slope=0.1),
    "revleaky": partial(F.leaky_relu, negative_slope=0.1),
    "relie": partial(F.leaky_relu, negative_slope=0.01),
    "ramp": lambda x: F.relu(x) + x * 0.1,
    "logistic": torch.sigmoid,
    "loggy": lambda x: torch.sigmoid(x) * 2 - 1,
    "tanh": torch.tanh,
    "swish": F.silu,
    "mish": F.mish,
    "hard_mish": lambda x: x * (x / 2 + 1).clamp(0, 1),
    "elu": F.elu,
    "selu": _selu,
    "gelu": partial(F.gelu, approximate="tanh"),
    "hardtan": F.hardtanh,
    "lhtan": _lhtan,
    "plse": _plse,
}
