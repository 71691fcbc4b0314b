"""From one image's scored boxes to its detections: a threshold, then suppression by class."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from frostline.tasks.boxes import Pairs

_BLOCK = 128  # Boxes compared with the rest at once; all against all could need gigabytes.


@dataclass(frozen=True)
class Suppression:
    """A box removes each lower one of its class whose `measure` with it exceeds `threshold`."""

    threshold: float = 0.45
    measure: str = "iou"
    beta: float = 0.6


def detections(boxes: Tensor, scores: Tensor, thresh: float, nms: Suppression) -> Tensor:
    """Rows of x, y, w, h, score, class; by class, then by falling score."""
    boxes, scores = boxes.cpu(), scores.cpu()
    found = [boxes.new_zeros(0, 6)]
    passing = (scores > thresh) & boxes.isfinite().all(1, keepdim=True)
    for kind in passing.any(0).nonzero().flatten().tolist():
        chosen = passing[:, kind]
        score, order = scores[chosen, kind].sort(descending=True, stable=True)
        rows = torch.column_stack([boxes[chosen][order], score, torch.full_like(score, kind)])
        found += _survivors(rows, nms) if nms.threshold else [rows]
    return torch.cat(found)


def _survivors(rows: Tensor, nms: Suppression) -> list[Tensor]:
    kept = []
    while len(rows):
        block = rows[:_BLOCK]
        measure = Pairs(block[:, None, :4], rows[:, :4]).measure(nms.measure, nms.beta)
        removes = (measure > nms.threshold).numpy()
        gone = np.zeros(len(rows), dtype=bool)
        for index in range(len(block)):
            if not gone[index]:
                gone[index + 1 :] |= removes[index, index + 1 :]
        alive = torch.from_numpy(~gone)
        kept.append(block[alive[:_BLOCK]])
        rows = rows[_BLOCK:][alive[_BLOCK:]]
    return kept
