"""The forward pass under an `Autocast` rule."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from frostline.optim.copies import HALVES
from frostline.plan.inventory import Inventory
from frostline.plan.updating import Autocast


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


class Precision:
    def __init__(self, inventory: Inventory, rule: Autocast | None) -> None:
        self._inventory, self._rule = inventory, rule

    def forward(self, run: Callable[[], Any]) -> Any:
        """Outputs come back in float32, since the loss is computed outside."""
        if self._rule is None:
            return run()
        device = next((p.device.type for p in self._inventory.parameters.values()), "cpu")
        with torch.autocast(device, self._rule.dtype):
            return tree_map_only(Tensor, widened, run())
