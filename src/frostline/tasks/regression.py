"""Regression: a number or a vector for each sample, scored by MAE, RMSE and R²."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline.tasks.base import Annotation, Label, Summary, numbered_outputs
from frostline.tasks.classification import best_classes
from frostline.tasks.losses import SelectableLossTask
from frostline.tasks.scores import class_table, metric
from frostline.tensors.transfers import constant

_FUNCTIONS = {"mae": "mean_absolute_error", "rmse": "root_mean_squared_error", "r2": "r2_score"}


class TargetScale(NamedTuple):
    """The model's outputs stand for `(target - mean) / std`."""

    mean: Sequence[float]
    std: Sequence[float]

    def like(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return constant(self.mean, values), constant(self.std, values)


class RegressionTask(SelectableLossTask):
    """Under a cross-entropy, the vector holds probabilities: soft labels, or several labels. Then,
    and under a loss of the user's, the loss is the only score."""

    loss_name, needs_classes = "mse", False
    names: Sequence[str] = ()
    """These are the columns of the targets, if a table has them."""
    scale: TargetScale | None = None

    @property
    def has_distance_loss(self) -> bool:
        return self.loss_name in ("mse", "l1")

    def choose_loss(
        self, name: str, function: Callable[[Any, Any], Tensor] | None, smoothing: float = 0
    ) -> None:
        super().choose_loss(name, function, smoothing)
        self.prediction_kind = "values" if self.has_distance_loss or self.names else "ranking"

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        if self.scale:
            mean, std = self.scale.like(targets := targets.float())
            targets = (targets - mean) / std
        return super().loss(outputs, targets)

    def measure(self, outputs: Any, targets: Any) -> dict[str, Any]:
        found = super().measure(outputs, targets)
        if pair := self._pair(outputs, targets):
            found["pair"] = torch.stack(pair).cpu()
        return found

    def summarize(self, parts: Sequence[Any], sizes: Sequence[int]) -> dict[str, float]:
        """With several targets, each score is the mean of theirs."""
        loss = super().summarize([{"loss": part["loss"]} for part in parts], sizes)
        return loss | {name: sum(own) / len(own) for name, own in _by_target(parts).items()}

    def describe(self, parts: Sequence[Any], sizes: Sequence[int]) -> Summary:
        (text, data), scores = super().describe(parts, sizes), _by_target(parts)
        if len(self.names) < 2 or not scores:
            return text, data
        targets = [
            {"name": name, **{key: own[n] for key, own in scores.items()}}
            for n, name in enumerate(self.names)
        ]
        return f"{class_table('target', targets, [*scores])}\n\n{text}", data | {"targets": targets}

    def predict(self, outputs: Any, threshold: float) -> list[list[Label]]:
        values = self._values(outputs)
        if self.loss_name == "cross_entropy":
            return [best_classes(row, None, threshold) for row in values]
        return self._named(values)

    def annotate(self, outputs: Any, targets: Any) -> list[Annotation]:
        pair = self._pair(outputs, targets)
        return list(zip(self._named(pair[0]), self._named(pair[1]), strict=True)) if pair else []

    def _values(self, outputs: Any) -> Tensor:
        """Return the outputs in the targets' own units."""
        values = self.probabilities(outputs)
        if not self.scale:
            return values
        mean, std = self.scale.like(values)
        return values * std + mean

    def _pair(self, outputs: Any, targets: Any) -> tuple[Tensor, Tensor] | None:
        """Return the truth and the prediction, if each is a row of numbers for each sample."""
        if not self.has_distance_loss or (values := self._values(outputs)).ndim > 2:
            return None
        values = values.reshape(len(values), -1)
        return targets.to(values).view(values.shape), values

    def _named(self, values: Tensor) -> list[list[Label]]:
        rows = numbered_outputs(values)
        if len(rows[0]) != len(self.names):
            return rows
        return [[one._replace(name=self.names[one.class_id]) for one in row] for row in rows]


def _by_target(parts: Sequence[Any]) -> dict[str, list[float]]:
    """One sample has no variance to explain, so its R² counts as 0."""
    if "pair" not in parts[0]:
        return {}
    truth, values = torch.cat([part["pair"] for part in parts], 1).double()
    if not (truth + values).isfinite().all():
        return {name: [math.nan] * truth.shape[1] for name in _FUNCTIONS}
    scores = {
        name: metric(function, truth.numpy(), values.numpy(), multioutput="raw_values")
        for name, function in _FUNCTIONS.items()
        if name != "r2" or len(truth) > 1
    }
    return {n: scores[n].tolist() if n in scores else [0.0] * truth.shape[1] for n in _FUNCTIONS}
