"""Caffe2's update rules where they differ from PyTorch's, and rules that take any rate."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from frostline.plan import optimizers
from frostline.plan.methods import Method


class _AnyRate(optimizers.Optimizer):
    """Past its end, the `poly` policy gives negative rates or NaN, and Caffe2 uses them."""

    def rate(self, step: int) -> float:
        return float(self.lr(step) if callable(self.lr) else self.lr)


@dataclass(frozen=True, repr=False)
class SGD(_AnyRate, optimizers.SGD):
    pass


class Torch(_AnyRate, optimizers.Torch):
    pass


class Caffe2RMSProp(Method):
    """Epsilon is inside the root, and the buffer is multiplied by the rate at every update."""

    def update(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        decay = group["decay"]
        squares = _buffer(state, "mean_squares", p).mul_(decay).addcmul_(g, g, value=1 - decay)
        step = _buffer(state, "momentum", p).mul_(group["momentum"])
        p.sub_(step.addcdiv_(g, (squares + group["epsilon"]).sqrt_()).mul_(group["lr"]))


class Caffe2Adam(Method):
    """The correction is one step ahead, and epsilon is added to the uncorrected root."""

    def update(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        beta1, beta2 = group["beta1"], group["beta2"]
        state["step"] = state.get("step", 0) + 1
        first = _buffer(state, "first_moment", p).lerp_(g, 1 - beta1)
        second = _buffer(state, "second_moment", p).mul_(beta2).addcmul_(g, g, value=1 - beta2)
        exponent = state["step"] + 1
        correction = math.sqrt(1 - beta2**exponent) / (1 - beta1**exponent)
        p.addcdiv_(first, second.sqrt().add_(group["epsilon"]), value=-group["lr"] * correction)


class Caffe2Adagrad(Method):
    """The sum of squares may decay."""

    def update(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        squares = _buffer(state, "squared_sum", p).mul_(group["decay"]).addcmul_(g, g)
        p.addcdiv_(g, squares.sqrt().add_(group["epsilon"]), value=-group["lr"])


def _buffer(state: dict[str, Any], key: str, like: Tensor) -> Tensor:
    if key not in state:
        state[key] = torch.zeros_like(like)
    return state[key]
