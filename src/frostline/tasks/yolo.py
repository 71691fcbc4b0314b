"""Darknet's [yolo] head (YOLOv3 and later)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.tasks.boxes import Pairs, centred
from frostline.tasks.heads import Head, Labels, Truth, best_overlaps, place, turns

_CONFIDENT = 0.25  # A prediction is excused by `ignore_thresh` only if some class exceeds this.


@dataclass(frozen=True, kw_only=True)
class YoloSettings:
    """Named as in the .cfg. Anchors are in pixels of the network's input."""

    classes: int
    anchors: tuple[tuple[float, float], ...]
    mask: tuple[int, ...]
    ignore_thresh: float
    truth_thresh: float
    iou_thresh: float
    iou_thresh_kind: str
    iou_loss: str
    iou_normalizer: float
    obj_normalizer: float
    delta_normalizer: float
    max_delta: float
    scale_x_y: float
    new_coords: bool
    objectness_smooth: bool
    label_smooth_eps: float


class Yolo(Head):
    def __init__(self, settings: YoloSettings) -> None:
        super().__init__()
        self.settings, self.classes = settings, settings.classes

    def forward(self, raw: Tensor) -> Tensor:
        """The input's layout, with positions, objectness and classes activated."""
        return self._as_input(self._activated(raw))

    def decode(self, raw: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        out = self._activated(raw)
        scores = out[..., 4:5] * out[..., 5:]
        return self._boxes(out, self._anchors(raw, size)).flatten(1, 3), scores.flatten(1, 3)

    def delta(self, raw: Tensor, truth: Truth) -> tuple[Tensor, Tensor]:
        s, labels, anchors = self.settings, self._usable(truth, raw), self._anchors(raw, truth.size)
        out = self._activated(raw).contiguous()
        boxes = self._boxes(out, anchors)
        best, which = best_overlaps(boxes, labels)
        step = _Step(s, out, boxes, anchors[list(s.mask)], labels)
        step.background(best.flatten())
        if s.truth_thresh < 1:
            (slots,) = (best.flatten() > max(s.truth_thresh, 0)).nonzero(as_tuple=True)
            step.adopt(slots, which.flatten()[slots], best.flatten()[slots])
        slots, rows = self._assign(labels, anchors, out.shape)
        step.assign(slots, rows)
        delta = step.finish()
        if s.iou_loss == "mse":
            cost = delta.square().sum()
        else:
            pairs = Pairs(boxes.view(-1, 4)[slots], labels.box[rows])
            misses = 1 - pairs.measure("giou" if s.iou_loss == "giou" else "iou")
            cost = s.obj_normalizer * delta[:, 4:].square().sum()
            cost += s.iou_normalizer * misses.sum() / max(1, len(slots))
        return self._as_input(delta.view(out.shape)) * s.delta_normalizer, cost

    def _activated(self, raw: Tensor) -> Tensor:
        s, t = self.settings, self._arranged(raw)
        squashed = t if s.new_coords else t.sigmoid()
        offsets = squashed[..., :2] * s.scale_x_y - (s.scale_x_y - 1) / 2
        return torch.cat([offsets, t[..., 2:4], squashed[..., 4:]], -1)

    def _anchors(self, like: Tensor, size: tuple[int, int]) -> Tensor:
        """All anchors, not only this head's, as fractions of the image."""
        return like.new_tensor(self.settings.anchors) / like.new_tensor(size)

    def _boxes(self, out: Tensor, anchors: Tensor) -> Tensor:
        growth = 4 * out[..., 2:4].square() if self.settings.new_coords else out[..., 2:4].exp()
        return place(out[..., :2], growth * anchors[list(self.settings.mask), None, None])

    def _assign(self, labels: Labels, anchors: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """Flat indices of the predictions that take a label, and each one's label."""
        s, (_, owned, rows, columns, _) = self.settings, shape
        shapes = Pairs(centred(anchors), centred(labels.box[:, None, 2:]))
        takes = F.one_hot(shapes.iou.argmax(1), len(anchors)).bool()
        if s.iou_thresh < 1:
            takes |= shapes.measure(s.iou_thresh_kind) > s.iou_thresh
        label, anchor = takes[:, list(s.mask)].nonzero(as_tuple=True)
        row, column = labels.cells(rows, columns)
        plane = labels.image[label] * owned + anchor
        return (plane * rows + row[label]) * columns + column[label], label


class _Step:
    """The deltas of one batch as they are built up, with one row for each prediction."""

    def __init__(
        self, settings: YoloSettings, out: Tensor, boxes: Tensor, anchors: Tensor, labels: Labels
    ) -> None:
        self._s, self._anchors, self._labels = settings, anchors, labels
        self._rows, self._columns = out.shape[2:4]
        self._out, self._boxes = out.flatten(0, 3), boxes.flatten(0, 3)
        self._delta = torch.zeros_like(self._out)

    def background(self, best: Tensor) -> None:
        s, objectness = self._s, self._out[:, 4]
        best = torch.where((self._out[:, 5:] > _CONFIDENT).any(1), best, 0)
        excused = best - objectness if s.objectness_smooth else 0
        error = torch.where(best > s.ignore_thresh, excused, -objectness)
        self._delta[:, 4] = s.obj_normalizer * error

    def adopt(self, slots: Tensor, rows: Tensor, overlap: Tensor) -> None:
        """Predictions that overlap a label by more than `truth_thresh` take it as theirs."""
        target = overlap.square() if self._s.objectness_smooth else 1
        self._delta[slots, 4] = self._s.obj_normalizer * (target - self._out[slots, 4])
        self._move(slots, rows)
        if self._s.objectness_smooth:
            column = 5 + self._labels.kind[rows]
            self._delta[slots, column] = target - self._out[slots, column]

    def assign(self, slots: Tensor, rows: Tensor) -> None:
        wanted = self._s.obj_normalizer * (1 - self._out[slots, 4])
        if self._s.objectness_smooth:
            wanted = torch.where(self._delta[slots, 4] == 0, wanted, self._delta[slots, 4])
        self._delta[slots, 4] = wanted
        self._move(slots, rows)

    def finish(self) -> Tensor:
        if self._s.iou_thresh < 1:
            claims = (self._delta[:, 5:] > 0).sum(1).clamp(min=1)
            self._delta[:, :4] /= torch.where(self._delta[:, 4] != 0, claims, 1)[:, None]
        return self._delta

    def _move(self, slots: Tensor, rows: Tensor) -> None:
        """Box steps add up. The first class step sets all classes; a later one, only its own."""
        box_steps = self._box_steps(slots, self._labels.box[rows])
        eps = self._s.label_smooth_eps
        chosen = F.one_hot(self._labels.kind[rows], self._s.classes).bool()
        errors = chosen * (1 - eps) + eps / 2 - self._out[slots, 5:]
        for turn in turns(slots):
            so_far = self._delta[slots[turn]]
            so_far[:, :4] += box_steps[turn]
            untouched = (so_far[:, 5:][chosen[turn]] == 0)[:, None]
            so_far[:, 5:] = torch.where(untouched | chosen[turn], errors[turn], so_far[:, 5:])
            self._delta[slots[turn]] = so_far

    def _box_steps(self, slots: Tensor, wanted: Tensor) -> Tensor:
        s, out = self._s, self._out[slots, :4]
        if s.iou_loss == "mse":
            cell = torch.stack([slots % self._columns, slots // self._columns % self._rows], 1)
            anchor = self._anchors[slots // (self._rows * self._columns) % len(self._anchors)]
            growth = wanted[:, 2:] / anchor
            offsets = wanted[:, :2] * out.new_tensor([self._columns, self._rows]) - cell
            target = torch.cat([offsets, (growth / 4).sqrt() if s.new_coords else growth.log()], 1)
            return s.iou_normalizer * (2 - wanted[:, 2:3] * wanted[:, 3:4]) * (target - out)
        steps = Pairs(self._boxes[slots], wanted).ascent(s.iou_loss)
        if not s.new_coords:
            steps[:, 2:] *= out[:, 2:].exp()
        return (steps * s.iou_normalizer).nan_to_num(0, 0, 0).clamp(-s.max_delta, s.max_delta)
