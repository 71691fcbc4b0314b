"""One `torch.optim` optimizer, lent the tensors and state of each update.

The numbers are its own. The state is ours, by name, so a parameter that is left out keeps it all.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline.errors import PlanError
from frostline.plan.optimizers import Optimizer

_FUSABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_LEAST_TO_FUSE = 2**20  # Below this nothing is gained, and the last bits stay a plain loop's.


class Task(NamedTuple):
    tensor: Tensor
    state: dict[str, Any]
    rate: float
    decay: float


class Keeper:
    def __init__(self, rule: Optimizer, parameters: Sequence[Tensor], fast: bool) -> None:
        self.rule, self._arguments = rule, rule.arguments()
        if fast and _gains_by_fusing(rule, parameters):
            self._arguments["fused"] = True
        self._first_rate = 1.0 if callable(rule.lr) or not rule.lr > 0 else rule.lr
        try:
            self._optimizer = self._make(parameters)
        except (TypeError, ValueError, RuntimeError) as cause:
            raise PlanError(f"{rule!r} cannot be made for its parameters: {cause}") from cause
        self._prepares_state = bool(self._optimizer.state)
        self._optimizer.state.clear()
        self._settings = dict(self._optimizer.param_groups[0])

    def prepare(self, tensor: Tensor, state: dict[str, Any]) -> None:
        """Some classes make their state at once. Here that waits for a tensor's first update."""
        if self._prepares_state and not state:
            state.update(self._make([tensor]).state[tensor])

    def placed(self, key: str, value: Any, like: Tensor) -> Any:
        """A value from a checkpoint, on the device and in the layout that the kernels expect."""
        if not isinstance(value, Tensor):
            return value
        if key == "step" and not (self._settings.get("fused") or self._settings.get("capturable")):
            return value.clone()
        if value.shape == like.shape:
            return torch.empty_like(like, dtype=value.dtype).copy_(value)
        return value.to(like.device, copy=True)

    @torch.no_grad()
    def step(self, tasks: Sequence[Task]) -> None:
        optimizer, members = self._optimizer, defaultdict(list)
        for task in tasks:
            optimizer.state[task.tensor] = task.state
            # A fused kernel takes tensors that all have state, or that all have none.
            key = task.rate, self._decayed(task), bool(task.state), _is_dense(task)
            members[key].append(task.tensor)
        optimizer.param_groups = [
            self._settings
            | {"params": tensors, "lr": rate, "weight_decay": decay}
            | ({"fused": False} if self._settings.get("fused") and not is_dense else {})
            for (rate, decay, _, is_dense), tensors in members.items()
        ]
        optimizer.step()
        # Some classes count their steps in the group.
        lent = ("params", "lr", "weight_decay", "fused")
        self._settings |= {k: v for k, v in optimizer.param_groups[0].items() if k not in lent}
        for task in tasks:
            task.state.update(optimizer.state.pop(task.tensor))

    def _make(self, tensors: Sequence[Tensor]) -> torch.optim.Optimizer:
        make: Any = self.rule.implementation
        return make(list(tensors), lr=self._first_rate, **self._arguments)

    def _decayed(self, task: Task) -> float:
        """Apply the decay if the class would not do so in the way asked. Returns what is left."""
        tensor, gradient = task.tensor, task.tensor.grad
        if not task.decay or gradient is None:
            return 0.0
        if self.rule.decoupled_weight_decay:
            tensor.mul_(1 - task.rate * task.decay)
        elif "weight_decay" not in self._optimizer.defaults:
            sign = -1 if self._settings.get("maximize") else 1
            tensor.grad = gradient.to_dense().add_(tensor, alpha=sign * task.decay)
        else:
            return task.decay
        return 0.0


def _gains_by_fusing(rule: Optimizer, parameters: Sequence[Tensor]) -> bool:
    arguments = rule.arguments()
    return (
        rule.implementation in _FUSABLE
        and arguments.get("fused") is arguments.get("foreach") is None
        and all(p.dtype == torch.float32 and (p.is_cpu or p.is_cuda) for p in parameters)
        and sum(p.numel() for p in parameters) >= _LEAST_TO_FUSE
    )


def _is_dense(task: Task) -> bool:
    """Fused kernels walk all of a tensor's memories in step, whatever their strides."""
    tensor = task.tensor
    others = (v for v in (tensor.grad, *task.state.values()) if isinstance(v, Tensor) and v.ndim)
    layouts = (torch.contiguous_format, torch.channels_last)
    layout = next((f for f in layouts if tensor.is_contiguous(memory_format=f)), None)
    return layout is not None and all(
        not other.is_sparse and other.is_contiguous(memory_format=layout) for other in others
    )
