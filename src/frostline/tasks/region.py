"""Darknet's [region] head (YOLOv2)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.tasks.boxes import Pairs, centred
from frostline.tasks.heads import Head, Truth, best_overlaps, place, turns

_PRIOR_IMAGES = 12_800  # Until so many are seen, every prediction is drawn to its own anchor.
_PRIOR_WEIGHT = 0.01


@dataclass(frozen=True, kw_only=True)
class RegionSettings:
    """Named as in the .cfg. Anchors are in cells."""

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


class Region(Head):
    def __init__(self, settings: RegionSettings) -> None:
        super().__init__()
        self.settings, self.classes = settings, settings.classes

    def forward(self, raw: Tensor) -> Tensor:
        """`[image, row, column, anchor, 5 + classes]`, with objectness and classes activated."""
        return self._activated(raw).permute(0, 2, 3, 1, 4).contiguous()

    def decode(self, raw: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        out = self._activated(raw)
        return self._boxes(out).flatten(1, 3), (out[..., 4:5] * out[..., 5:]).flatten(1, 3)

    def delta(self, raw: Tensor, truth: Truth) -> tuple[Tensor, Tensor]:
        s, labels, out = self.settings, self._usable(truth, raw), self._activated(raw).contiguous()
        _, count, rows, columns, width = out.shape
        boxes, anchors, objectness = self._boxes(out), self._anchors(out), out[..., 4]
        delta = torch.zeros_like(out)
        background = -s.noobject_scale * objectness.square() * (1 - objectness)
        delta[..., 4] = torch.where(best_overlaps(boxes, labels)[0] > s.thresh, 0, background)
        if truth.seen < _PRIOR_IMAGES:
            delta[..., :4] = _PRIOR_WEIGHT * _aim(out, 0.5, 0.0)

        row, column = labels.cells(rows, columns)
        sizes = anchors if s.bias_match else boxes[labels.image, :, row, column, 2:]
        anchor = Pairs(centred(sizes), centred(labels.box[:, None, 2:])).iou.argmax(1)
        slots = ((labels.image * count + anchor) * rows + row) * columns + column
        chosen = out.view(-1, width)[slots]
        offsets = labels.box[:, :2] * out.new_tensor([columns, rows]) - torch.stack(
            [column, row], 1
        )
        box_steps = s.coord_scale * _aim(
            chosen, offsets, (labels.box[:, 2:] / anchors[anchor]).log()
        )
        o = chosen[:, 4:5]
        target = Pairs(boxes.view(-1, 4)[slots], labels.box).iou[:, None] if s.rescore else 1
        class_steps = s.class_scale * (F.one_hot(labels.kind, s.classes) - chosen[:, 5:])
        steps = torch.cat([box_steps, s.object_scale * (target - o) * o * (1 - o), class_steps], 1)
        for turn in turns(slots):  # The last label on a prediction wins.
            delta.view(-1, width)[slots[turn]] = steps[turn]
        return self._as_input(delta), delta.square().sum()

    def _activated(self, raw: Tensor) -> Tensor:
        t = self._arranged(raw)
        classes = t[..., 5:].softmax(-1) if self.settings.softmax else t[..., 5:]
        return torch.cat([t[..., :4], t[..., 4:5].sigmoid(), classes], -1)

    def _anchors(self, out: Tensor) -> Tensor:
        """As fractions of the image."""
        return out.new_tensor(self.settings.anchors) / out.new_tensor([out.shape[3], out.shape[2]])

    def _boxes(self, out: Tensor) -> Tensor:
        return place(
            out[..., :2].sigmoid(), out[..., 2:4].exp() * self._anchors(out)[:, None, None]
        )


def _aim(out: Tensor, offsets: Tensor | float, log_growth: Tensor | float) -> Tensor:
    now = out[..., :2].sigmoid()
    return torch.cat([(offsets - now) * now * (1 - now), log_growth - out[..., 2:4]], -1)
