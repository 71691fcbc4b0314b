"""Compute mean average precision, precision and recall as `darknet detector map` does."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from frostline.tasks.boxes import BoxPairs

CONFIDENT = 0.25
"""By default, precision, recall and F1 count only detections that score above this."""


@dataclass(frozen=True)
class DetectionScores:
    """Holds each class's average precision and label count, and precision and recall overall."""

    average_precisions: list[float]
    labels: list[int]
    precision: float
    recall: float

    @property
    def mean(self) -> float:
        """Return the mean over all classes. A class without labels counts as 0."""
        return sum(self.average_precisions) / len(self.average_precisions)

    @property
    def f1(self) -> float:
        return 2 * self.precision * self.recall / (self.precision + self.recall or 1)


class DetectionTally:
    """Collects the detections of a data set, image by image, and scores them.

    A detection can match only the label of its class that it overlaps most. Of the detections
    that match one label, the first by falling score is true and the others are false.
    """

    def __init__(self, classes: int, iou_thresh: float = 0.5) -> None:
        self._iou_thresh = iou_thresh
        self._labels = np.zeros(classes, dtype=np.int64)
        self._rows: list[NDArray[np.float64]] = [np.zeros((0, 3))]  # Columns: score, class, hit.
        self._darknet_rows: list[NDArray[np.float64]] = [np.zeros((0, 2))]  # Columns: score, hit.

    def add(self, found: Tensor, labels: Tensor, difficult: Tensor | None = None) -> None:
        """Add one image.

        `found` has rows of x, y, w, h, score, class and, if `scores` is to count `as_darknet`,
        the position that `detections` gives. `labels` and `difficult` have rows of class, x, y,
        w, h. A detection that matches no label, but one of the `difficult`, is left out.
        """
        found = found[found[:, 4].argsort(descending=True, stable=True)]
        matched, label = self._match(found, labels)
        rows = np.column_stack([found[:, 4:6].numpy(), _first_matches(matched, label)])
        if difficult is not None:
            rows = rows[matched | ~self._match(found, difficult)[0]]
        self._labels += np.bincount(labels[:, 0].long().numpy(), minlength=len(self._labels))
        self._rows.append(rows)
        if found.shape[1] > 6:
            order = found[:, 6].argsort().numpy()
            hits = _first_matches(matched[order], label[order])
            self._darknet_rows.append(np.column_stack([found[:, 4].numpy()[order], hits]))

    def _match(self, found: Tensor, labels: Tensor) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
        """Return whether each detection overlaps a label of its class enough, and which most."""
        if not len(labels):
            return np.zeros(len(found), np.bool_), np.zeros(len(found), np.int64)
        iou = BoxPairs(found[:, None, :4], labels[:, 1:]).iou
        best, label = (iou * (found[:, 5:6] == labels[:, 0])).max(1)
        return (best > self._iou_thresh).numpy(), label.numpy()

    def scores(
        self, points: int = 0, thresh: float = CONFIDENT, *, as_darknet: bool = False
    ) -> DetectionScores:
        """Return the scores of the images so far.

        Average precision is sampled at `points` recalls, or is the exact area if that is 0.
        Precision and recall count the detections that score above `thresh`.

        With `as_darknet`, those two are the figures that Darknet prints, which can be lower. For
        them it gives a label to the first match in its list, even to one that scores below
        `thresh`, and it counts the detection of a difficult object as false.
        """
        rows = np.concatenate(self._rows)
        score, class_id, hit = rows[np.argsort(-rows[:, 0], kind="stable")].T
        counts = self._labels.tolist()
        each = [_average_precision(hit[class_id == k], n, points) for k, n in enumerate(counts)]
        if as_darknet:
            if len(self._darknet_rows) != len(self._rows):
                raise ValueError("To count as Darknet does, add detections with their positions.")
            score, hit = np.concatenate(self._darknet_rows).T
        confident = hit[score > thresh]
        true = float(confident.sum())
        precision, recall = true / max(1, len(confident)), true / max(1, sum(counts))
        return DetectionScores(each, counts, precision, recall)


def _first_matches(matched: NDArray[np.bool_], label: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return 1 for each detection that is the first to match its label, and 0 for the others."""
    hits, candidates = np.zeros(len(matched)), np.flatnonzero(matched)
    hits[candidates[np.unique(label[candidates], return_index=True)[1]]] = 1
    return hits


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
