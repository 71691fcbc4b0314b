"""Make another trainer's sharded checkpoints whole, whatever is frozen when they are saved."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from frostline._torch_compat import local_shard


def fill_saved_state(optimizer: Optimizer) -> None:
    """Have zeros saved as the state of a parameter that has yet to thaw, since the loader demands
    some, and drop those that were loaded. Call this when training starts."""
    optimizer = getattr(optimizer, "optimizer", optimizer)  # Both trainers wrap it.
    for parameter, state in list(optimizer.state.items()):
        # After an update there is a count of steps. Without one, as in SGD, zeros mean no state.
        if all(isinstance(v, Tensor) and not local_shard(v).any() for v in state.values()):
            del optimizer.state[parameter]
    optimizer.register_state_dict_post_hook(_add_zeros)


def _add_zeros(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    example: dict[str, Any] = next((state for state in saved["state"].values() if state), {})
    if not example or not all(isinstance(value, Tensor) for value in example.values()):
        return
    for group, numbered in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, number in zip(group["params"], numbered["params"], strict=True):
            if not saved["state"].get(number):
                likes = {key: parameter if v.ndim else v for key, v in example.items()}
                saved["state"][number] = {key: torch.zeros_like(v) for key, v in likes.items()}


class AdapterFlags:
    """Of a model with an adapter, accelerate saves only what needs a gradient. So from the call of
    `state_dict` until `restore`, all that the optimizer holds does, also if it is frozen now."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._held = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        self._raised: list[Tensor] = []
        self._hook = model.register_state_dict_pre_hook(self._raise)

    def restore(self) -> None:
        while self._raised:
            self._raised.pop().requires_grad_(False)

    def close(self) -> None:
        self.restore()
        self._hook.remove()

    def _raise(self, *_: Any) -> None:
        self._raised += [t.requires_grad_(True) for t in self._held if not t.requires_grad]
