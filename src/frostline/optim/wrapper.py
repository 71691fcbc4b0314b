"""Wrap a `torch.optim` optimizer, which is handed the tensors and state of each update.

The arithmetic is its own. State is stored by parameter name, so a frozen parameter keeps it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline._torch_compat import has_global_optimizer_hooks
from frostline.errors import PlanError
from frostline.optim.functional import FunctionalStep
from frostline.plan.optimizers import Optimizer
from frostline.tensors.storage import PLAIN_TYPES

_OURS = frozenset(("params", "lr", "weight_decay", "fused"))
_FUSABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_LEAST_TO_FUSE = 2**20  # Below this nothing is gained, and the last bits stay a plain loop's.


class GroupUpdate(NamedTuple):
    """Holds tensors that share a learning rate and a decay, with the state of each."""

    tensors: list[Tensor]
    states: list[dict[str, Any]]
    rate: float
    decay: float


class OptimizerWrapper:
    def __init__(self, rule: Optimizer, parameters: Sequence[Tensor], fast: bool) -> None:
        self.rule, self._arguments = rule, rule.arguments()
        uses_lists = False
        if fast and _gains_by_fusing(rule, parameters):
            self._arguments["fused"] = True
        elif fast and _gains_by_lists(rule, parameters):
            self._arguments["foreach"] = uses_lists = True
        self._first_rate = 1.0 if callable(rule.lr) or not rule.lr > 0 else rule.lr
        try:
            self._optimizer = self._make(parameters)
        except (TypeError, ValueError, RuntimeError) as cause:
            raise PlanError(f"{rule!r} cannot be made for its parameters: {cause}") from cause
        self._prepares_state = bool(self._optimizer.state)
        self._optimizer.state.clear()
        self._settings = dict(self._optimizer.param_groups[0])
        is_plain = uses_lists and not (
            rule.decoupled_weight_decay or self._settings["differentiable"]
        )
        self._functional = FunctionalStep(self._optimizer) if is_plain else None

    def prepare(self, update: GroupUpdate) -> None:
        """Create the state at a tensor's first update, for classes that would do so at once."""
        if self._prepares_state:
            for tensor, state in zip(update.tensors, update.states, strict=True):
                state.update({} if state else self._make([tensor]).state[tensor])

    def place_state(self, key: str, value: Any, like: Tensor) -> Any:
        """Return a value from a checkpoint on the device and in the layout that kernels expect."""
        if not isinstance(value, Tensor):
            return value
        if key == "step" and not (self._settings.get("fused") or self._settings.get("capturable")):
            return value.clone()
        if value.shape == like.shape:
            return torch.empty_like(like, dtype=value.dtype).copy_(value)
        return value.to(like.device, copy=True)

    def step(self, updates: Sequence[GroupUpdate]) -> None:
        with torch.set_grad_enabled(False):
            if not self._step_directly(updates):
                self._step(updates)

    def _step_directly(self, updates: Sequence[GroupUpdate]) -> bool:
        """Do the step without the optimizer object, or return False and change nothing."""
        if (functional := self._functional) is None or has_global_optimizer_hooks():
            return False
        found = [functional.operands(update.tensors, update.states) for update in updates]
        if None in found:
            return False
        for operands, update in zip(filter(None, found), updates, strict=True):
            functional.run(operands, update.rate, update.decay or 0.0)
        return True

    def _step(self, updates: Sequence[GroupUpdate]) -> None:
        optimizer, is_fused = self._optimizer, self._settings.get("fused")
        members: dict[tuple[float, float, bool, bool], list[Tensor]] = defaultdict(list)
        for update in updates:
            tensors, states, rate, _ = update
            optimizer.state.update(zip(tensors, states, strict=True))
            decay = self._apply_decay(update)
            # A fused kernel takes dense tensors that all have state, or that all have none.
            if not is_fused and all(states) == any(states):
                members[rate, decay, any(states), True] += tensors
                continue
            for tensor, state in zip(tensors, states, strict=True):
                members[rate, decay, bool(state), _is_dense(tensor, state)].append(tensor)
        optimizer.param_groups = [
            self._settings
            | {"params": tensors, "lr": rate, "weight_decay": decay}
            | ({"fused": False} if is_fused and not is_dense else {})
            for (rate, decay, _, is_dense), tensors in members.items()
        ]
        optimizer.step()
        # Some classes count their steps in the group.
        self._settings |= {k: v for k, v in optimizer.param_groups[0].items() if k not in _OURS}
        for tensors, states, *_ in updates:
            for state, now in zip(states, map(optimizer.state.pop, tensors), strict=True):
                if now is not state:
                    state.update(now)

    def _make(self, tensors: Sequence[Tensor]) -> torch.optim.Optimizer:
        make: Any = self.rule.implementation
        return make(list(tensors), lr=self._first_rate, **self._arguments)

    def _apply_decay(self, update: GroupUpdate) -> float:
        """Apply the decay if the class would not do it in the way asked. Return what is left."""
        is_decoupled = self.rule.decoupled_weight_decay
        if not update.decay or ("weight_decay" in self._optimizer.defaults and not is_decoupled):
            return update.decay or 0.0
        sign = -1 if self._settings.get("maximize") else 1
        for tensor in update.tensors:
            assert tensor.grad is not None
            if is_decoupled:
                tensor.mul_(1 - update.rate * update.decay)
            else:
                tensor.grad = tensor.grad.to_dense().add_(tensor, alpha=sign * update.decay)
        return 0.0


def _may_choose_kernel(rule: Optimizer, parameters: Sequence[Tensor]) -> bool:
    arguments = rule.arguments()
    return (
        rule.implementation in _FUSABLE
        and arguments.get("fused") is arguments.get("foreach") is None
        and all(p.dtype == torch.float32 for p in parameters)
    )


def _gains_by_fusing(rule: Optimizer, parameters: Sequence[Tensor]) -> bool:
    is_large = sum(p.numel() for p in parameters) >= _LEAST_TO_FUSE
    return (
        is_large
        and all(p.is_cpu or p.is_cuda for p in parameters)
        and _may_choose_kernel(rule, parameters)
    )


def _gains_by_lists(rule: Optimizer, parameters: Sequence[Tensor]) -> bool:
    """Return whether to use `foreach`. On a CPU it runs the kernels of the plain loop, without the
    Python between them. With Nesterov's momentum it would write to the gradients."""
    has_lists = all(not p.is_mps and type(p) in PLAIN_TYPES for p in parameters)
    is_nesterov = rule.arguments().get("nesterov")
    return has_lists and not is_nesterov and _may_choose_kernel(rule, parameters)


def _is_dense(tensor: Tensor, state: dict[str, Any]) -> bool:
    """Return whether all these share a dense layout, since fused kernels ignore strides."""
    others = (v for v in (tensor.grad, *state.values()) if isinstance(v, Tensor) and v.ndim)
    layouts = (torch.contiguous_format, torch.channels_last)
    layout = next((f for f in layouts if tensor.is_contiguous(memory_format=f)), None)
    return layout is not None and all(
        not other.is_sparse and other.is_contiguous(memory_format=layout) for other in others
    )
