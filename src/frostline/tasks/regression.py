"""Regression: a number or a vector for each sample, scored by the loss."""

from typing import Any

from frostline.tasks.base import Annotation, Label, numbered_outputs
from frostline.tasks.classification import best_classes
from frostline.tasks.losses import SelectableLossTask


class RegressionTask(SelectableLossTask):
    """Under a cross-entropy, the vector holds probabilities: soft labels, or several labels."""

    loss_name, needs_classes = "mse", False

    def predict(self, outputs: Any, threshold: float) -> list[list[Label]]:
        values = self.probabilities(outputs)
        if self.loss_name == "cross_entropy":
            return [best_classes(row, None, threshold) for row in values]
        return numbered_outputs(values)

    def annotate(self, outputs: Any, targets: Any) -> list[Annotation]:
        return []
