"""Darknet's [region] head (YOLOv2)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.tasks.boxes import BoxPairs, centred
from frostline.tasks.class_tree import ClassTree
from frostline.tasks.heads import DetectionTargets, Head, best_overlaps, place_boxes, write_rounds
from frostline.tensors.transfers import constant, send

_PRIOR_IMAGES = 12_800  # Until so many are seen, each prediction is pulled to its anchor.
_PRIOR_WEIGHT = 0.01


@dataclass(frozen=True, kw_only=True)
class RegionSettings:
    """Holds the keys of a [region] section. Anchors are in cells."""

    classes: int
    anchors: tuple[tuple[float, float], ...]
    softmax: bool
    bias_match: bool
    rescore: bool
    thresh: float
    object_scale: float
    noobject_scale: float
    class_scale: float
    coord_scale: float
    tree: ClassTree | None = None


class Region(Head):
    def __init__(self, settings: RegionSettings) -> None:
        super().__init__()
        self.settings, self.classes = settings, settings.classes

    def forward(self, raw: Tensor) -> Tensor:
        """Return `[image, row, column, anchor, 5 + classes]`, objectness and classes activated."""
        return self._activated(raw).permute(0, 2, 3, 1, 4).contiguous()

    def decode(self, raw: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        out, tree = self._activated(raw), self.settings.tree
        classes = tree.most_specific(out[..., 5:]) if tree else out[..., 5:]
        return self._boxes(out).flatten(1, 3), (out[..., 4:5] * classes).flatten(1, 3)

    def delta(self, raw: Tensor, truth: DetectionTargets) -> tuple[Tensor, Tensor]:
        s, labels = self.settings, self._valid_labels(truth, raw)
        out = self._activated(raw).contiguous()
        _, count, rows, columns, width = out.shape
        boxes, anchors, objectness = self._boxes(out), self._anchors(out.shape, out), out[..., 4]
        delta = torch.zeros_like(out)
        background = -s.noobject_scale * objectness.square() * (1 - objectness)
        delta[..., 4] = torch.where(best_overlaps(boxes, labels)[0] > s.thresh, 0, background)
        if truth.seen < _PRIOR_IMAGES:
            delta[..., :4] = _PRIOR_WEIGHT * _box_deltas(out, 0.5, 0.0)

        row, column = labels.cells(rows, columns)
        if s.bias_match:
            sizes = self._anchors(out.shape, labels.box)
        else:
            sizes = boxes[labels.image, :, row, column, 2:].cpu()
        anchor = BoxPairs(centred(sizes), centred(labels.box[:, None, 2:])).iou.argmax(1)
        refs = ((labels.image * count + anchor) * rows + row) * columns + column
        found = refs, anchor, torch.stack([column, row], 1), *write_rounds(refs)
        refs, anchor, cell, *groups = (send(tensor, raw.device) for tensor in found)
        labels = labels.to(raw.device)
        chosen = out.view(-1, width)[refs]
        offsets = labels.box[:, :2] * constant([columns, rows], out) - cell
        log_growth = (labels.box[:, 2:] / anchors[anchor]).log()
        box_deltas = s.coord_scale * _box_deltas(chosen, offsets, log_growth)
        o = chosen[:, 4:5]
        target = BoxPairs(boxes.view(-1, 4)[refs], labels.box).iou[:, None] if s.rescore else 1
        if s.tree:
            errors = s.tree.errors(chosen[:, 5:], labels.class_id)
        else:
            errors = F.one_hot(labels.class_id, s.classes) - chosen[:, 5:]
        deltas = torch.cat(
            [box_deltas, s.object_scale * (target - o) * o * (1 - o), s.class_scale * errors], 1
        )
        flat = delta.view(-1, width)
        for group in groups:  # The last label on a prediction wins.
            if s.tree:  # It leaves the other branches of the tree as they are.
                earlier = flat[refs[group], 5:]
                deltas[group, 5:] = torch.where(errors[group] == 0, earlier, deltas[group, 5:])
            flat[refs[group]] = deltas[group]
        return self._as_input(delta), delta.square().sum()

    def _activated(self, raw: Tensor) -> Tensor:
        s, t = self.settings, self._arranged(raw)
        if s.tree:
            classes = s.tree.softmax(t[..., 5:])
        else:
            classes = t[..., 5:].softmax(-1) if s.softmax else t[..., 5:]
        return torch.cat([t[..., :4], t[..., 4:5].sigmoid(), classes], -1)

    def _anchors(self, shape: torch.Size, like: Tensor) -> Tensor:
        """Return the anchors as fractions of the image."""
        return constant(self.settings.anchors, like) / constant([shape[3], shape[2]], like)

    def _boxes(self, out: Tensor) -> Tensor:
        sizes = out[..., 2:4].exp() * self._anchors(out.shape, out)[:, None, None]
        return place_boxes(out[..., :2].sigmoid(), sizes)


def _box_deltas(out: Tensor, offsets: Tensor | float, log_growth: Tensor | float) -> Tensor:
    now = out[..., :2].sigmoid()
    return torch.cat([(offsets - now) * now * (1 - now), log_growth - out[..., 2:4]], -1)
