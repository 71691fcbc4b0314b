"""Counters, learning rates, and the momentum update that scripts write out by hand."""

import torch
from torch import Tensor

from frostline.caffe2._arguments import Arguments
from frostline.caffe2._operators.registry import Function, Kernel, operator
from frostline.caffe2._policies import policy


class Mutex:
    """A placeholder. Operators run one at a time, so the blob only has to exist."""


@operator("CreateMutex", inputs=(0, 0), grad_inputs=0)
def _mutex(args: Arguments) -> Kernel:
    return Kernel(side_effect=lambda: [Mutex()])


@operator("Iter", "AtomicIter", inputs=(1, 2), grad_inputs=0)
def _count(args: Arguments) -> Kernel:
    return Kernel(side_effect=lambda *inputs: [inputs[-1] + 1])


@operator("LearningRate", grad_inputs=0)
def _learning_rate(args: Arguments) -> Function:
    base, multiplier = args.number("base_lr"), policy(args)

    def rate(iteration: Tensor) -> Tensor:
        value = base * multiplier(int(iteration))
        return torch.tensor(value, dtype=torch.float32, device=iteration.device)

    return rate


@operator("MomentumSGDUpdate", inputs=(4, 4), outputs=3, grad_inputs=0)
def _momentum_update(args: Arguments) -> Kernel:
    momentum, nesterov = args.number("momentum", 0.0), args.flag("nesterov")

    def update(gradient: Tensor, velocity: Tensor, rate: Tensor, value: Tensor) -> list[Tensor]:
        push = rate.reshape(()) * gradient
        velocity = momentum * velocity + push
        step = momentum * velocity + push if nesterov else velocity
        return [step, velocity, value - step]

    return Kernel(side_effect=update)
