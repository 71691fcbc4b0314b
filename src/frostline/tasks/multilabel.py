"""Multi-label classification: any number of classes for each sample, scored by F1 and mAP."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.tasks.base import THRESHOLDS, Annotation, Label, Summary, Task
from frostline.tasks.classification import best_classes
from frostline.tasks.scores import by_class, class_table, in_a_line, metric


class MultilabelTask(Task):
    """The targets have a 0 or 1 for each class. A class counts towards macro F1 if it occurs or is
    predicted, and towards mAP if it occurs."""

    loss_name, prediction_kind, reads_only_logits = "binary_cross_entropy", "set", True

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.logits(outputs), self._multi_hot(targets))

    def measure(self, outputs: Any, targets: Any) -> dict[str, Any]:
        found = {
            "logits": self.logits(outputs).cpu(),
            "truth": self._multi_hot(targets).cpu() > 0.5,
        }
        return super().measure(outputs, targets) | found

    def summarize(self, parts: Sequence[Any], sizes: Sequence[int]) -> dict[str, float]:
        truth, logits = _gathered(parts)
        f1 = metric("f1_score", truth, logits > 0, average="macro", zero_division=np.nan)
        micro = metric("f1_score", truth, logits > 0, average="micro", zero_division=0)
        mean_ap = sum(_average_precisions(truth, logits)) / max(1, int(truth.any(0).sum()))
        scores = {"f1": float(np.nan_to_num(f1)), "f1_micro": float(micro), "map": mean_ap}
        return scores | super().summarize([{"loss": part["loss"]} for part in parts], sizes)

    def predict(self, outputs: Any, threshold: float) -> list[list[Label]]:
        rows = self.logits(outputs).sigmoid()
        ranked = (best_classes(row, self.classes, threshold) for row in rows)
        return [[one for one in own if (one.score or 0) > threshold] for own in ranked]

    def annotate(self, outputs: Any, targets: Any) -> list[Annotation]:
        numbers = ((row > 0.5).nonzero().flatten().tolist() for row in self._multi_hot(targets))
        truth = [[Label(self._name(number)) for number in own] for own in numbers]
        return list(zip(truth, self.predict(outputs, THRESHOLDS["set"]), strict=True))

    def describe(self, parts: Sequence[Any], sizes: Sequence[int]) -> Summary:
        (truth, logits), scores, count = _gathered(parts), self.summarize(parts, sizes), sum(sizes)
        each, ap = by_class(truth, logits > 0, truth.shape[1]), _average_precisions(truth, logits)
        classes = [
            {"name": self._name(n), "images": int(truth[:, n].sum()), **own, "ap": ap[n]}
            for n, own in enumerate(each)
        ]
        text = class_table("class", classes, ("images", "precision", "recall", "f1", "ap"))
        data = {**scores, "images": count, "classes": classes}
        return f"{text}\n\n{in_a_line(scores)} on {count:,} samples", data

    def _name(self, number: int) -> str:
        return self.classes[number] if self.classes else str(number)

    def _multi_hot(self, targets: Tensor) -> Tensor:
        """Class folders give one class for each sample."""
        is_single = targets.ndim == 1 and self.classes
        return (F.one_hot(targets, len(self.classes or ())) if is_single else targets).float()


def _gathered(parts: Sequence[Any]) -> tuple[Any, Any]:
    truth, logits = (torch.cat([part[key] for part in parts]) for key in ("truth", "logits"))
    return truth.numpy(), logits.nan_to_num().numpy()


def _average_precisions(truth: Any, logits: Any) -> list[float]:
    each = zip(truth.T, logits.T, strict=True)
    return [float(metric("average_precision_score", a, b)) if a.any() else 0.0 for a, b in each]
