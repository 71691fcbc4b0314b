"""Turn one image's scored boxes into detections: a threshold, then non-maximum suppression."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from frostline.tasks.boxes import BoxPairs

_BLOCK = 128  # Boxes are compared in blocks, since all against all could need gigabytes.


@dataclass(frozen=True)
class Suppression:
    """Settings of non-maximum suppression.

    A box removes each box of its class that scores lower and whose `measure` with it exceeds
    `threshold`. With a threshold of 0, no box is removed.
    """

    threshold: float = 0.45
    measure: str = "iou"
    beta: float = 0.6


def detections(
    boxes: Tensor, scores: Tensor, thresh: float, nms: Suppression, *, positions: bool = False
) -> Tensor:
    """Return rows of x, y, w, h, score and class, sorted by class and then by falling score.

    With `positions`, a seventh column gives each box's position in Darknet's list of this
    image's boxes. The precision and recall that Darknet prints depend on that order.
    """
    boxes, scores = boxes.cpu(), scores.cpu()
    found = [boxes.new_zeros(0, 7 if positions else 6)]
    passing = (scores > thresh) & boxes.isfinite().all(1, keepdim=True)
    extra_columns = [_darknet_positions(scores, passing)] if positions else []
    for class_id in passing.any(0).nonzero().flatten().tolist():
        chosen = passing[:, class_id].nonzero().flatten()
        score, order = scores[chosen, class_id].sort(descending=True, stable=True)
        chosen = chosen[order]
        columns = [boxes[chosen], score, torch.full_like(score, class_id)]
        rows = torch.column_stack(columns + [column[chosen] for column in extra_columns])
        found += _suppress(rows, nms) if nms.threshold else [rows]
    return torch.cat(found)


def _darknet_positions(scores: Tensor, passing: Tensor) -> Tensor:
    """Return where each box that passes the threshold stands in Darknet's list.

    Darknet sorts the one list by the scores of each class in turn, and a score that does not pass
    counts as 0. So the last class decides the order, and earlier classes break its ties.
    """
    listed = passing.any(1).nonzero().flatten()
    keys = torch.where(passing[listed], -scores[listed], 0).double()
    order = torch.from_numpy(np.lexsort(keys.T.numpy()))
    positions = scores.new_zeros(len(scores))
    positions[listed[order]] = torch.arange(len(listed), dtype=scores.dtype)
    return positions


def _suppress(rows: Tensor, nms: Suppression) -> list[Tensor]:
    """Return the rows that remain, in blocks. `rows` are of one class, by falling score."""
    kept = []
    while len(rows):
        block = rows[:_BLOCK]
        measure = BoxPairs(block[:, None, :4], rows[:, :4]).measure(nms.measure, nms.beta)
        removes = (measure > nms.threshold).numpy()
        gone = np.zeros(len(rows), dtype=bool)
        for index in range(len(block)):
            if not gone[index]:
                gone[index + 1 :] |= removes[index, index + 1 :]
        alive = torch.from_numpy(~gone)
        kept.append(block[alive[:_BLOCK]])
        rows = rows[_BLOCK:][alive[_BLOCK:]]
    return kept
