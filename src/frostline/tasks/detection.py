"""Object detection: boxes with classes, scored by mean average precision."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline.codecs.columns import table
from frostline.data.images import in_pixels
from frostline.tasks.base import (
    REPORT_THRESHOLD,
    Annotation,
    Label,
    Summary,
    Task,
    class_name,
    numbered,
)
from frostline.tasks.mean_ap import CONFIDENT, DetectionScores, DetectionTally
from frostline.tasks.nms import Suppression, detections

_THRESHOLD_FOR_MAP = 0.005


@dataclass(frozen=True)
class MapSettings:
    iou_thresh: float = 0.5
    points: int = 0
    """Precision is sampled at this many recalls. 0 gives the exact area."""
    thresh: float = CONFIDENT
    """Precision, recall and F1 count the detections that score above this."""
    as_darknet: bool = False
    """If so, they count as `darknet detector map` does, which can give lower figures."""

    @property
    def name(self) -> str:
        return f"map{100 * self.iou_thresh:g}"


class Candidates(NamedTuple):
    """Holds one image's boxes before any is suppressed, as shares of the image's sides."""

    boxes: Tensor
    scores: Tensor
    image_shape: Sequence[int]


class DetectionTask(Task):
    """A subclass's `infer` returns `Candidates` for each image. Each image's target begins with
    its boxes and its difficult boxes, as arrays with rows of class, x, y, w, h."""

    class_count: int
    suppression: Suppression
    settings = MapSettings()

    def measure(self, outputs: Sequence[Candidates], targets: Any) -> list[Any]:
        positions = self.settings.as_darknet
        found = (
            detections(boxes, scores, _THRESHOLD_FOR_MAP, self.suppression, positions=positions)
            for boxes, scores, _ in outputs
        )
        return [
            [rows.tolist(), boxes.tolist(), difficult.tolist()]
            for rows, (boxes, difficult, *_) in zip(found, targets, strict=True)
        ]

    def summarize(self, parts: Sequence[Any], sizes: Sequence[int]) -> dict[str, float]:
        return {self.settings.name: self.scores(parts).mean}

    def scores(self, parts: Sequence[Any]) -> DetectionScores:
        settings, tally = self.settings, DetectionTally(self.class_count, self.settings.iou_thresh)
        for found, *labels in (image for part in parts for image in part):
            boxes, difficult = (torch.tensor(rows).view(-1, 5) for rows in labels)
            tally.add(
                torch.tensor(found).view(-1, 7 if settings.as_darknet else 6), boxes, difficult
            )
        return tally.scores(settings.points, settings.thresh, as_darknet=settings.as_darknet)

    def predict(self, outputs: Sequence[Candidates], threshold: float) -> list[list[Label]]:
        names = self.classes or numbered(self.class_count)
        return [self._labels(one, threshold, names) for one in outputs]

    def annotate(self, outputs: Sequence[Candidates], targets: Any) -> list[Annotation]:
        found: list[Annotation] = []
        for one, (boxes, *_) in zip(outputs, targets, strict=True):
            truth = [
                Label(class_name(int(number), self.classes), None, in_pixels(box, one.image_shape))
                for number, *box in boxes.tolist()
            ]
            found.append((truth, self._labels(one, REPORT_THRESHOLD, self.classes)))
        return found

    def describe(self, parts: Sequence[Any], sizes: Sequence[int]) -> Summary:
        settings, scores = self.settings, self.scores(parts)
        names = self.classes or numbered(self.class_count)
        each = list(zip(names, scores.labels, scores.average_precisions, strict=True))
        measure, key = f"AP@{settings.iou_thresh:g}", settings.name.removeprefix("m")
        rows = [(name, str(count), f"{ap:.4f}") for name, count, ap in each]
        text = (
            f"{table([('class', 'labels', measure), *rows], '<>>')}\n\n"
            f"m{measure} {scores.mean:.4f} on {sum(sizes)} images\n"
            f"At scores above {settings.thresh}: precision {scores.precision:.3f}, "
            f"recall {scores.recall:.3f}, F1 {scores.f1:.3f}"
        )
        return text, {
            settings.name: scores.mean,
            "precision": scores.precision,
            "recall": scores.recall,
            "f1": scores.f1,
            "images": sum(sizes),
            "classes": [{"name": name, "labels": count, key: ap} for name, count, ap in each],
        }

    def _labels(self, one: Candidates, thresh: float, names: Sequence[str] | None) -> list[Label]:
        """Return the detections by falling score. Boxes are not clipped to the image."""
        rows = detections(one.boxes, one.scores, thresh, self.suppression).tolist()
        return [
            Label(class_name(int(n), names), score, in_pixels(box, one.image_shape), int(n))
            for *box, score, n in sorted(rows, key=lambda row: -row[4])
        ]
