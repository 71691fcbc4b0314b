"""Activations by the names that network files give them."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor


def _linear(x: Tensor) -> Tensor:
    return x


def _ramp(x: Tensor) -> Tensor:
    return F.relu(x) + x * 0.1


def _loggy(x: Tensor) -> Tensor:
    return torch.sigmoid(x) * 2 - 1


def _selu(x: Tensor) -> Tensor:
    """With Darknet's four-digit constants."""
    return F.elu(x, 1.6732) * 1.0507


def _lhtan(x: Tensor) -> Tensor:
    inside = x.clamp(0, 1)
    return inside + (x - inside) * 0.001


def _plse(x: Tensor) -> Tensor:
    inside = x.clamp(-4, 4)
    return inside / 8 + 0.5 + (x - inside) * 0.01


def _hard_mish(x: Tensor) -> Tensor:
    return x * (x / 2 + 1).clamp(0, 1)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": _linear,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky": partial(F.leaky_relu, negative_slope=0.1),
    "revleaky": partial(F.leaky_relu, negative_slope=0.1),
    "relie": partial(F.leaky_relu, negative_slope=0.01),
    "ramp": _ramp,
    "logistic": torch.sigmoid,
    "loggy": _loggy,
    "tanh": torch.tanh,
    "swish": F.silu,
    "mish": F.mish,
    "hard_mish": _hard_mish,
    "elu": F.elu,
    "selu": _selu,
    "gelu": partial(F.gelu, approximate="tanh"),
    "hardtan": F.hardtanh,
    "lhtan": _lhtan,
    "plse": _plse,
}
