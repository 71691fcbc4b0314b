"""Caffe2's update rules where they differ from PyTorch's, and rules that take any rate."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from frostline.plan import optimizers
from frostline.plan.methods import CaffeAdam, Method, buffer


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
        squares = buffer(state, "mean_squares", p).mul_(decay).addcmul_(g, g, value=1 - decay)
        step = buffer(state, "momentum", p).mul_(group["momentum"])
        p.sub_(step.addcdiv_(g, (squares + group["epsilon"]).sqrt_()).mul_(group["lr"]))


class Caffe2Adam(CaffeAdam):
    """The correction is one step ahead."""

    ahead = 1


class Caffe2Adagrad(Method):
    """The sum of squares may decay."""

    def update(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        squares = buffer(state, "squared_sum", p).mul_(group["decay"]).addcmul_(g, g)
        p.addcdiv_(g, squares.sqrt().add_(group["epsilon"]), value=-group["lr"])
