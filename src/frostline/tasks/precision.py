"""Mean average precision, as `darknet detector map` computes it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from frostline.tasks.boxes import Pairs

CONFIDENT = 0.25
"""Precision, recall and F1 count only detections that score above this."""


@dataclass(frozen=True)
class Scores:
    average_precisions: list[float]
    labels: list[int]
    precision: float
    recall: float

    @property
    def mean(self) -> float:
        """Over all classes; one without labels counts as 0."""
        return sum(self.average_precisions) / len(self.average_precisions)

    @property
    def f1(self) -> float:
        return 2 * self.precision * self.recall / (self.precision + self.recall or 1)


class Tally:
    """Gathers images' detections. A detection's only candidate is the label it overlaps most."""

    def __init__(self, classes: int, iou_thresh: float = 0.5) -> None:
        self._iou_thresh = iou_thresh
        self._labels = np.zeros(classes, dtype=np.int64)
        self._rows: list[NDArray[np.float64]] = [np.zeros((0, 3))]

    def add(self, found: Tensor, labels: Tensor, difficult: Tensor | None = None) -> None:
        """`found` has rows of x, y, w, h, score, class; `labels` of class, x, y, w, h. A detection
        that has no label, and would have one among the `difficult`, is left out."""
        found = found[found[:, 4].argsort(descending=True, stable=True)]
        matched, label = self._match(found, labels)
        hit, candidates = np.zeros(len(found)), np.flatnonzero(matched)
        hit[candidates[np.unique(label[candidates], return_index=True)[1]]] = 1
        rows = np.column_stack([found[:, 4:].numpy(), hit])
        if difficult is not None:
            rows = rows[matched | ~self._match(found, difficult)[0]]
        self._labels += np.bincount(labels[:, 0].long().numpy(), minlength=len(self._labels))
        self._rows.append(rows)

    def _match(self, found: Tensor, labels: Tensor) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
        """Whether each detection overlaps a label of its class enough, and which one most."""
        if not len(labels):
            return np.zeros(len(found), np.bool_), np.zeros(len(found), np.int64)
        iou = Pairs(found[:, None, :4], labels[:, 1:]).iou
        best, label = (iou * (found[:, 5:] == labels[:, 0])).max(1)
        return (best > self._iou_thresh).numpy(), label.numpy()

    def scores(self, points: int = 0, thresh: float = CONFIDENT) -> Scores:
        """With `points`, precision is sampled at so many recalls; else the area is exact."""
        rows = np.concatenate(self._rows)
        score, kind, hit = rows[np.argsort(-rows[:, 0], kind="stable")].T
        counts = self._labels.tolist()
        each = [_average_precision(hit[kind == k], n, points) for k, n in enumerate(counts)]
        confident = hit[score > thresh]
        true = float(confident.sum())
        return Scores(each, counts, true / max(1, len(confident)), true / max(1, sum(counts)))


def _average_precision(hits: NDArray[np.float64], labels: int, points: int) -> float:
    if not labels or not len(hits):
        return 0.0
    true = hits.cumsum()
    precision = true / np.arange(1, len(hits) + 1)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    if not points:
        return float(best_from_here @ hits / labels)
    reached = np.searchsorted(true / labels, np.arange(points) / (points - 1))
    return float(np.append(best_from_here, 0)[reached].mean())
