"""Classification: one class for each sample, scored by accuracy and F1."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.tasks.base import Annotation, Label, Summary, class_name, numbered
from frostline.tasks.losses import SelectableLossTask
from frostline.tasks.scores import by_class, class_table, in_a_line, joined, metric
from frostline.tensors.transfers import constant

_TOP, _GUESSES_IN_REPORT = 5, 3


class ClassificationTask(SelectableLossTask):
    """Its scores are top-1 accuracy, macro F1, top-k accuracy and the loss. A model that does not
    give a score for each class, such as a binary one with a single output, has only the loss. So do
    targets that are vectors, with a value for each class."""

    needs_classes = True
    class_weights: Sequence[float] | None = None
    """With these, the loss is a weighted mean of the samples' cross-entropies."""

    def __init__(self, classes: Sequence[str] | None = None) -> None:
        super().__init__(classes)
        self.top = _TOP if len(classes or ()) > 2 * _TOP else 1

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        if self.class_weights is None:
            return super().loss(outputs, targets)
        weights = constant(self.class_weights, logits := self.logits(outputs))
        return F.cross_entropy(logits, targets, weights, label_smoothing=self._smoothing)

    def count(self, targets: Any) -> float | None:
        weights = self.class_weights
        return None if weights is None else sum(weights[target] for target in targets.tolist())

    def measure(self, outputs: Any, targets: Any) -> dict[str, Any]:
        """`ranks` has, for each sample with a class, that class and how many scored higher."""
        found = super().measure(outputs, targets)
        if self._is_ranked(outputs, targets):
            each = zip(self.logits(outputs).cpu(), targets.tolist(), strict=True)
            found["ranks"] = [[target, rank(scores, target)] for scores, target in each]
            found["guesses"] = self.logits(outputs).argmax(1).tolist()
        return found

    def summarize(self, parts: Sequence[Any], sizes: Sequence[int]) -> dict[str, float]:
        """A sample without a class counts as a miss."""
        ranks = [place for part in parts for _, place in part.get("ranks", ())]
        depths = (1, self.top) if "ranks" in parts[0] else ()
        accuracy = {f"top{k}": _accuracy(ranks, k, sum(sizes)) for k in depths}
        if "guesses" in parts[0]:
            f1 = metric("f1_score", *_pairs(parts), average="macro", zero_division=0)
            accuracy = {"top1": accuracy["top1"], "f1": float(f1)} | accuracy
        means = [{k: part[k] for k in part if k not in ("ranks", "guesses")} for part in parts]
        return accuracy | super().summarize(means, sizes)

    def predict(self, outputs: Any, threshold: float) -> list[list[Label]]:
        rows = self.probabilities(outputs)
        if len(self.classes or ()) == 2 and rows[0].numel() == 1:  # This is the second class's.
            rows = torch.stack([1 - rows.flatten(), rows.flatten()], 1)
        return [best_classes(row, self.classes, threshold) for row in rows]

    def annotate(self, outputs: Any, targets: Any) -> list[Annotation]:
        if not self._is_ranked(outputs, targets):
            return []
        each = zip(targets.tolist(), self.probabilities(outputs), strict=True)
        return [annotation([target], row, self.classes) for target, row in each]

    def describe(self, parts: Sequence[Any], sizes: Sequence[int]) -> Summary:
        if "ranks" not in parts[0]:
            return super().describe(parts, sizes)
        ranks, scores, count = defaultdict(list), self.summarize(parts, sizes), sum(sizes)
        for target, place in (one for part in parts for one in part["ranks"]):
            ranks[target].append(place)
        classes: list[dict[str, Any]] = [
            {"name": name, "images": len(ranks[n]), "top1": _accuracy(ranks[n], 1, len(ranks[n]))}
            for n, name in enumerate(self.classes or ())
        ]
        keys = ["top1"]
        if "guesses" in parts[0]:  # A class's recall is its top-1 accuracy.
            each = zip(classes, by_class(*_pairs(parts), len(classes)), strict=True)
            classes, keys = [one | more for one, more in each], ["precision", "recall", "f1"]
        text = class_table("class", classes, ["images", *keys])
        data = {**scores, "images": count, "classes": classes}
        return f"{text}\n\nAccuracy: {in_a_line(scores)} on {count} samples", data

    def confusion(self, parts: Sequence[Any]) -> dict[str, Any] | None:
        """Return the classes, and each true and predicted class that occur with their count."""
        if not parts or "guesses" not in parts[0]:
            return None
        counts = Counter(zip(*_pairs(parts), strict=True))
        cells = [[*pair, count] for pair, count in sorted(counts.items())]
        return {"classes": list(self.classes or ()), "cells": cells}

    def _is_ranked(self, outputs: Any, targets: Any) -> bool:
        return targets.ndim == 1 and self.logits(outputs).shape[1:] == (len(self.classes or ()),)


def _pairs(parts: Sequence[Any]) -> tuple[list[int], list[int]]:
    return [target for target, _ in joined(parts, "ranks")], joined(parts, "guesses")


def rank(scores: Tensor, target: int) -> int:
    """Return how many classes come before the target. Of equal scores, the lower class is first."""
    before, own, after = scores[:target], scores[target], scores[target + 1 :]
    return int((~(before < own)).sum() + (~(after <= own)).sum())


def best_classes(row: Tensor, names: Sequence[str] | None, threshold: float) -> list[Label]:
    """Return one sample's best class, and then any others that score above the threshold."""
    scores, classes = row.flatten().cpu().sort(descending=True, stable=True)
    names, count = names or numbered(len(scores)), max(1, int((scores > threshold).sum()))
    each = zip(classes[:count].tolist(), scores[:count].tolist(), strict=True)
    return [Label(names[number], score, None, number) for number, score in each]


def annotation(targets: Sequence[int], row: Tensor, names: Sequence[str] | None) -> Annotation:
    """Return one sample's true classes and its few likeliest ones, for a run's report."""
    scores, classes = row.flatten().topk(min(_GUESSES_IN_REPORT, row.numel()))
    each = zip(classes.tolist(), scores.tolist(), strict=True)
    guesses = [Label(class_name(number, names), score) for number, score in each]
    return [Label(class_name(target, names)) for target in targets], guesses


def as_probabilities(scores: Tensor) -> Tensor:
    """Put one sample's scores through a softmax, unless they have been through one."""
    scores = scores.float().flatten()
    return scores if scores.min() >= 0 and abs(scores.sum() - 1) < 0.01 else scores.softmax(0)


def _accuracy(ranks: Sequence[int], depth: int, samples: int) -> float:
    return sum(place < depth for place in ranks) / max(1, samples)
