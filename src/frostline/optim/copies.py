"""Keep wider copies of parameters: master weights and moving averages.

Each is made at its parameter's first update, and changes only with it.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from frostline.optim.frozen_rows import preserving
from frostline.plan.rows import Rows
from frostline.plan.update_rules import EMA

HALVES = (torch.float16, torch.bfloat16)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


class Masters:
    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}

    def follow(self, name: str, parameter: Tensor) -> Tensor:
        """Return the master copy. Where it no longer rounds to the parameter, someone wrote to the
        parameter, and the copy takes that value."""
        half = parameter.detach()
        if name not in self.values:
            self.values[name] = half.float()
        master = self.values[name]
        agrees = master.to(half.dtype).view(torch.int16) == half.view(torch.int16)
        return torch.where(agrees, master, half.float(), out=master)


class Averages:
    def __init__(self, rules: Mapping[str, EMA]) -> None:
        self.rules = rules
        self.values: dict[str, Tensor] = {}

    def before_update(self, name: str, tensor: Tensor, step: int) -> None:
        if (rule := self.rules.get(name)) is None:
            return
        if rule.until is not None and step >= rule.until:
            self.values.pop(name, None)
        elif name not in self.values and step >= rule.since:
            wide = torch.promote_types(tensor.dtype, torch.float32)
            self.values[name] = tensor.detach().to(wide, copy=True)

    def after_update(self, name: str, tensor: Tensor, frozen: Rows | None, step: int) -> None:
        if name not in self.values:
            return
        rule, average, live = self.rules[name], self.values[name], tensor.detach()
        with preserving(average, frozen):
            average.lerp_(live.to(average.dtype), 1 - rule.decay)
        if step + 1 == rule.until:
            with preserving(live, frozen):
                live.copy_(average)

    def restore(self, values: Mapping[str, Tensor]) -> None:
        self.values = {name: value for name, value in values.items() if name in self.rules}
