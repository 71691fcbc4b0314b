"""Update rules that `torch.optim` lacks, written as subclasses of its `Optimizer`."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class PerTensorOptimizer(torch.optim.Optimizer):
    """Updates one tensor at a time. Weight decay must already be part of the gradient."""

    def __init__(self, params: Iterable[Tensor], lr: float = 1e-3, **settings: Any) -> None:
        super().__init__(params, {"lr": lr, **settings})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for tensor in group["params"]:
                if tensor.grad is not None:
                    gradient = (-tensor.grad if group.get("maximize") else tensor.grad).to_dense()
                    self.update(tensor, gradient, self.state[tensor], group)

    def update(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        raise NotImplementedError


class InnerSGD(PerTensorOptimizer):
    """SGD as in Caffe and Caffe2: each gradient enters the momentum times that step's rate."""

    def update(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        rate, momentum = group["lr"], group["momentum"]
        if not momentum:
            p.add_(g, alpha=-rate)
            return
        velocity = state_buffer(state, "momentum_buffer", p).mul_(momentum).add_(g, alpha=rate)
        p.sub_(velocity.mul(momentum).add_(g, alpha=rate) if group["nesterov"] else velocity)


class CaffeAdam(PerTensorOptimizer):
    """Adam as in Caffe, which adds epsilon to the root before the bias correction."""

    ahead = 0
    """The bias correction is computed so many steps ahead."""

    def update(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        beta1, beta2 = group["beta1"], group["beta2"]
        state["step"] = state.get("step", 0) + 1
        first = state_buffer(state, "first_moment", p).lerp_(g, 1 - beta1)
        second = state_buffer(state, "second_moment", p).mul_(beta2).addcmul_(g, g, value=1 - beta2)
        exponent = state["step"] + self.ahead
        correction = math.sqrt(1 - beta2**exponent) / (1 - beta1**exponent)
        p.addcdiv_(first, second.sqrt().add_(group["epsilon"]), value=-group["lr"] * correction)


class YellowFinTuner(PerTensorOptimizer):
    """YellowFin (Zhang and Mitliagkas, 2017) as in Caffe2. After each update, a tensor tunes its
    own learning rate and momentum, which start at `lr` and `momentum`."""

    AVERAGES = ("norm", "square", "low", "high", "distance")

    def update(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        if not state:
            state.update(momentum_buffer=torch.zeros_like(p), mean=torch.zeros_like(p), window=[])
            state.update(dict.fromkeys(self.AVERAGES, 0.0), step=0)
            state.update(rate=group["lr"], momentum=group["momentum"])
        state["step"] += 1
        p.sub_(state["momentum_buffer"].mul_(state["momentum"]).add_(g, alpha=state["rate"]))
        self._tune(g, state, group)

    def _tune(self, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        beta, eps = group["beta"], group["eps"]
        debias = 1 / (1 - beta ** state["step"]) if group["zero_debias"] else 1

        def average(key: str, value: float) -> float:
            state[key] = beta * state[key] + (1 - beta) * value
            return state[key]

        square = max(eps, _sum_of_squares(g))
        window = state["window"] = [*state["window"], math.log(square)][-group["window"] :]
        mean_square = _sum_of_squares(state["mean"].lerp_(g, 1 - beta))
        low = max(eps, math.exp(debias * average("low", min(window))))
        high = max(eps, math.exp(debias * average("high", max(window))))
        variance = max(eps, debias * average("square", square) - debias**2 * mean_square)
        distance = debias * average("distance", average("norm", square**0.5) / state["square"])
        if state["step"] > 1:
            ratio = math.sqrt(high / low)
            root = _cubic_root((distance * low) ** 2 / (2 * variance))
            momentum = max(root**2, ((ratio - 1) / (ratio + 1)) ** 2)
            average("momentum", momentum)
            average("rate", (1 - math.sqrt(momentum)) ** 2 / low)


def _sum_of_squares(tensor: Tensor) -> float:
    """Sum in float64 on a CPU. Some accelerators lack that type."""
    wide = torch.float64 if tensor.is_cpu else torch.promote_types(tensor.dtype, torch.float32)
    return float(tensor.to(wide).square().sum())


def state_buffer(state: dict[str, Any], key: str, like: Tensor) -> Tensor:
    if key not in state:
        state[key] = torch.zeros_like(like)
    return state[key]


def _cubic_root(p: float) -> float:
    """Return the real x for which `p * x == (1 - x) ** 3`."""
    w = -math.cbrt((p * math.sqrt(1 + 4 / 27 * p) + p) / 2)
    return 1 + w - p / (3 * w) if w else 1.0
