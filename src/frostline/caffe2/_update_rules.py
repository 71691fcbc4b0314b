"""Caffe2's update rules where they differ from PyTorch's, and optimizers that take any rate."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from frostline.plan import optimizers
from frostline.plan.custom_optimizers import CaffeAdam, PerTensorOptimizer, state_buffer


class _AnyRate(optimizers.Optimizer):
    """Accepts a negative or NaN learning rate, as Caffe2 does past the end of the `poly` policy."""

    def rate(self, step: int) -> float:
        return float(self.lr(step) if callable(self.lr) else self.lr)


@dataclass(frozen=True, repr=False)
class SGD(_AnyRate, optimizers.SGD):
    pass


class Torch(_AnyRate, optimizers.Torch):
    pass


class Caffe2RMSProp(PerTensorOptimizer):
    """RMSProp with epsilon inside the root. Each update multiplies the momentum by the rate."""

    def update(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        decay = group["decay"]
        squares = state_buffer(state, "mean_squares", p).mul_(decay).addcmul_(g, g, value=1 - decay)
        step = state_buffer(state, "momentum", p).mul_(group["momentum"])
        p.sub_(step.addcdiv_(g, (squares + group["epsilon"]).sqrt_()).mul_(group["lr"]))


class Caffe2Adam(CaffeAdam):
    """Caffe's Adam, with the bias correction one step ahead."""

    ahead = 1


class Caffe2Adagrad(PerTensorOptimizer):
    """Adagrad whose sum of squares may decay."""

    def update(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        squares = state_buffer(state, "squared_sum", p).mul_(group["decay"]).addcmul_(g, g)
        p.addcdiv_(g, squares.sqrt().add_(group["epsilon"]), value=-group["lr"])
