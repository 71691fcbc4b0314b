"""The losses that a recipe can name, and the base of the tasks that take them."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from frostline.tasks.base import Task

LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": F.cross_entropy,
    "binary_cross_entropy": F.binary_cross_entropy_with_logits,
    "mse": F.mse_loss,
    "l1": F.l1_loss,
}


class SelectableLossTask(Task):
    """A task that trains with one of `LOSSES`, or with a function of the user's."""

    loss_name = "cross_entropy"
    _function: Callable[[Any, Any], Tensor] | None = None
    _smoothing = 0.0

    def choose_loss(
        self, name: str, function: Callable[[Any, Any], Tensor] | None, smoothing: float = 0
    ) -> None:
        """Use the loss of this name, or a `function`, which gets the outputs as they are."""
        self.loss_name, self._function, self._smoothing = name.lower(), function, smoothing

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        if self._function:
            return self._function(outputs, targets)
        values = self.logits(outputs)
        if self.loss_name == "cross_entropy":
            return F.cross_entropy(values, targets, label_smoothing=self._smoothing)
        if self.classes and targets.numel() != values.numel():
            targets = F.one_hot(targets, len(self.classes))
        return LOSSES[self.loss_name](values, targets.to(values).view(values.shape))

    def probabilities(self, outputs: Any) -> Tensor:
        """Return the outputs as the loss means them. Those of a regression stay as they are."""
        name, logits = self.loss_name, self.logits(outputs)
        if "binary" in name or "bce" in name:
            return logits.sigmoid()
        is_regression = name in ("mse", "l1") or (":" in name and not self.classes)
        return logits if is_regression else logits.softmax(1)
