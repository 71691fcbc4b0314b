"""Find the loss among the outputs of a model that computes its own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from frostline.errors import TrainingError


def own_loss(output: Any) -> Tensor:
    """Return the entry or attribute `loss`, a tuple's first item, or the output itself."""
    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif hasattr(output, "loss"):
        loss = output.loss
    else:
        loss = output[0] if isinstance(output, tuple | list) and output else output
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise TrainingError(
            "The model returned no loss. Put the labels in the batch, under the name that its "
            "forward takes (labels, for most of transformers' models), or compute the loss "
            "yourself from engine(...)."
        )
    return loss


def loss_if_any(output: Any) -> Any:
    try:
        return own_loss(output)
    except TrainingError:
        return output
