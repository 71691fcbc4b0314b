"""Counters, rates, and the update that scripts write out by hand."""

import torch
from torch import Tensor

from frostline.caffe2._arguments import Arguments
from frostline.caffe2._operators.registry import Function, Kernel, operator
from frostline.caffe2._policies import policy


@operator("CreateMutex", least=0, most=0, through=0)
def _mutex(args: Arguments) -> Kernel:
    """Operators run one at a time, so the blob only has to exist."""
    return Kernel(effect=lambda: [object()])


@operator("Iter", "AtomicIter", most=2, through=0)
def _count(args: Arguments) -> Kernel:
    return Kernel(effect=lambda *inputs: [inputs[-1] + 1])


@operator("LearningRate", through=0)
def _learning_rate(args: Arguments) -> Function:
    base, multiplier = args.real("base_lr"), policy(args)

    def rate(iteration: Tensor) -> Tensor:
        value = base * multiplier(int(iteration))
        return torch.tensor(value, dtype=torch.float32, device=iteration.device)

    return rate


@operator("MomentumSGDUpdate", least=4, most=4, outputs=3, through=0)
def _momentum_update(args: Arguments) -> Kernel:
    momentum, nesterov = args.real("momentum", 0.0), args.flag("nesterov")

    def update(gradient: Tensor, velocity: Tensor, rate: Tensor, value: Tensor) -> list[Tensor]:
        push = rate.reshape(()) * gradient
        velocity = momentum * velocity + push
        step = momentum * velocity + push if nesterov else velocity
        return [step, velocity, value - step]

    return Kernel(effect=update)
