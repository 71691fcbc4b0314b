"""Darknet's [yolo] head (YOLOv3 and later)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.tasks.boxes import BoxPairs, centred
from frostline.tasks.heads import (
    DetectionTargets,
    Head,
    Labels,
    best_overlaps,
    place_boxes,
    write_rounds,
)
from frostline.tensors.transfers import constant, send

_CONFIDENT = 0.25  # `ignore_thresh` spares a prediction only if some class exceeds this.


@dataclass(frozen=True, kw_only=True)
class YoloSettings:
    """Holds the keys of a [yolo] section. Anchors are in pixels of the network's input."""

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
    class_weights: tuple[float, ...] = ()
    """These come from `counters_per_class`. `cls_normalizer` acts only together with them."""
    cls_normalizer: float = 1


class Yolo(Head):
    def __init__(self, settings: YoloSettings) -> None:
        super().__init__()
        self.settings, self.classes = settings, settings.classes

    def forward(self, raw: Tensor) -> Tensor:
        """Return the input in its own layout, with positions, objectness and classes activated."""
        return self._as_input(self._activated(raw))

    def decode(self, raw: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        out = self._activated(raw)
        scores = out[..., 4:5] * out[..., 5:]
        return self._boxes(out, self._anchors(raw, size)).flatten(1, 3), scores.flatten(1, 3)

    def delta(self, raw: Tensor, truth: DetectionTargets) -> tuple[Tensor, Tensor]:
        s, labels = self.settings, self._valid_labels(truth, raw)
        anchors = self._anchors(raw, truth.size)
        out = self._activated(raw).contiguous()
        boxes = self._boxes(out, anchors)
        deltas = Deltas(s, out, boxes, anchors, labels)
        deltas.by_overlap(*best_overlaps(boxes, labels))
        refs, rows = self._assign(labels, truth.size, out.shape)
        deltas.assign(refs, rows)
        delta = deltas.finish()
        if s.iou_loss == "mse":
            cost = delta.square().sum()
        else:
            wanted = send(labels.box[rows], raw.device)
            pairs = BoxPairs(boxes.view(-1, 4)[send(refs, raw.device)], wanted)
            misses = 1 - pairs.measure("giou" if s.iou_loss == "giou" else "iou")
            cost = s.obj_normalizer * delta[:, 4:].square().sum()
            cost += s.iou_normalizer * misses.sum() / max(1, len(refs))
        return self._as_input(delta.view(out.shape)) * s.delta_normalizer, cost

    def best_predictions(
        self, truth: DetectionTargets, shape: torch.Size
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the flat indices of the predictions whose anchor fits a label best, in order, each
        with the class and the object of its last such label."""
        labels = self._valid_labels(truth, truth.labels)
        refs, rows = self._assign(labels, truth.size, shape, only_best=True)
        refs, places = refs.unique(return_inverse=True)
        last = torch.zeros_like(refs).scatter_reduce(0, places, rows, "amax")
        return refs, labels.class_id[last], labels.object_id[last]

    def _activated(self, raw: Tensor) -> Tensor:
        s, t = self.settings, self._arranged(raw)
        squashed = t if s.new_coords else t.sigmoid()
        offsets = squashed[..., :2] * s.scale_x_y - (s.scale_x_y - 1) / 2
        return torch.cat([offsets, t[..., 2:4], squashed[..., 4:]], -1)

    def _anchors(self, like: Tensor, size: tuple[int, int]) -> Tensor:
        """Return this head's anchors, as fractions of the image."""
        s = self.settings
        return constant([s.anchors[number] for number in s.mask], like) / constant(size, like)

    def _boxes(self, out: Tensor, anchors: Tensor) -> Tensor:
        growth = 4 * out[..., 2:4].square() if self.settings.new_coords else out[..., 2:4].exp()
        return place_boxes(out[..., :2], growth * anchors[:, None, None])

    def _assign(
        self, labels: Labels, size: tuple[int, int], shape: torch.Size, only_best: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the flat indices of the predictions that take a label, and each one's label."""
        s, (_, owned, rows, columns, _) = self.settings, shape
        anchors = constant(s.anchors, labels.box) / constant(size, labels.box)
        shapes = BoxPairs(centred(anchors), centred(labels.box[:, None, 2:]))
        takes = F.one_hot(shapes.iou.argmax(1), len(anchors)).bool()
        if s.iou_thresh < 1 and not only_best:
            takes |= shapes.measure(s.iou_thresh_kind) > s.iou_thresh
        label, anchor = takes[:, list(s.mask)].nonzero(as_tuple=True)
        row, column = labels.cells(rows, columns)
        plane = labels.image[label] * owned + anchor
        return (plane * rows + row[label]) * columns + column[label], label


class Deltas:
    """Builds up the deltas of one batch, with one row for each prediction."""

    def __init__(
        self, settings: YoloSettings, out: Tensor, boxes: Tensor, anchors: Tensor, labels: Labels
    ) -> None:
        self._s, self._anchors, self._labels = settings, anchors, labels.to(out.device)
        self._rows, self._columns = out.shape[2:4]
        self._out, self._boxes = out.flatten(0, 3), boxes.flatten(0, 3)
        self._delta = torch.zeros_like(self._out)
        weights = settings.class_weights or (1,) * settings.classes
        self._weights = constant(weights, out)[self._labels.class_id]
        """Each label has the weight of its class."""

    def by_overlap(self, best: Tensor, which: Tensor) -> None:
        """Set what follows from each prediction's best overlap with a label, and from that label.
        One that overlaps by more than `truth_thresh` takes the label."""
        s, best, which = self._s, best.flatten(), which.flatten()
        self._background(best, which)
        if s.truth_thresh >= 1:
            return
        (refs,) = (best > max(s.truth_thresh, 0)).nonzero(as_tuple=True)
        rows, target = which[refs], best[refs].square() if s.objectness_smooth else 1
        self._delta[refs, 4] = s.obj_normalizer * (target - self._out[refs, 4])
        self._delta[refs, :4] += self._box_deltas(refs, rows)
        self._set_classes(refs, rows)
        if s.objectness_smooth:
            column = 5 + self._labels.class_id[rows]
            self._delta[refs, column] = (target - self._out[refs, column]) * self._weights[rows]

    def assign(self, refs: Tensor, rows: Tensor) -> None:
        """Give each prediction its label. Several labels on one prediction act in order. Both
        arguments are on the host."""
        refs, rows, *groups = (send(t, self._out.device) for t in (refs, rows, *write_rounds(refs)))
        s, box_deltas = self._s, self._box_deltas(refs, rows)
        wanted = s.obj_normalizer * (1 - self._out[refs, 4]) * self._weights[rows]
        for group in groups:
            self._set_objectness(refs[group], wanted[group])
            self._delta[refs[group], :4] += box_deltas[group]
            self._set_classes(refs[group], rows[group])

    def finish(self) -> Tensor:
        if self._s.iou_thresh < 1:
            claims = (self._delta[:, 5:] > 0).sum(1).clamp(min=1)
            self._delta[:, :4] /= torch.where(self._delta[:, 4] != 0, claims, 1)[:, None]
        return self._delta

    def _background(self, best: Tensor, which: Tensor) -> None:
        s, objectness, best = self._s, self._out[:, 4], self._confident(best)
        ignored = best - objectness if s.objectness_smooth else 0
        error = torch.where(best > s.ignore_thresh, ignored, -objectness)
        self._delta[:, 4] = s.obj_normalizer * error

    def _confident(self, best: Tensor) -> Tensor:
        return torch.where((self._out[:, 5:] > _CONFIDENT).any(1), best, 0)

    def _set_objectness(self, refs: Tensor, wanted: Tensor) -> None:
        if self._s.objectness_smooth:
            wanted = torch.where(self._delta[refs, 4] == 0, wanted, self._delta[refs, 4])
        self._delta[refs, 4] = wanted

    def _set_classes(self, refs: Tensor, rows: Tensor) -> None:
        """A prediction's first label sets all classes, and a later one only its own."""
        s, so_far, class_ids = self._s, self._delta[refs, 5:], self._labels.class_id[rows]
        chosen = F.one_hot(class_ids, s.classes).bool()
        errors = chosen * (1 - s.label_smooth_eps) + s.label_smooth_eps / 2 - self._out[refs, 5:]
        untouched = self._is_untouched(so_far, class_ids)
        if s.class_weights:
            factors = self._weights[rows] * torch.where(untouched, s.cls_normalizer, 1)
            errors = torch.where(chosen, errors * factors[:, None], errors)
        errors = errors.to(so_far.dtype)
        self._delta[refs, 5:] = torch.where(untouched[:, None] | chosen, errors, so_far)

    def _is_untouched(self, class_deltas: Tensor, class_ids: Tensor) -> Tensor:
        return class_deltas.gather(1, class_ids[:, None])[:, 0] == 0

    def _box_deltas(self, refs: Tensor, rows: Tensor) -> Tensor:
        s, out, wanted = self._s, self._out[refs, :4], self._labels.box[rows]
        weights = self._weights[rows, None]
        if s.iou_loss == "mse":
            error = self._targets(refs, wanted) - out
            return s.iou_normalizer * (2 - wanted[:, 2:3] * wanted[:, 3:4]) * error * weights
        deltas = self._towards(refs, wanted)
        if not s.new_coords:
            deltas[:, 2:] *= out[:, 2:].exp()
        return self._limited(deltas * s.iou_normalizer * weights)

    def _targets(self, refs: Tensor, wanted: Tensor) -> Tensor:
        """Return the outputs with which these predictions would give the wanted boxes."""
        cell = torch.stack([refs % self._columns, refs // self._columns % self._rows], 1)
        anchor = self._anchors[refs // (self._rows * self._columns) % len(self._anchors)]
        growth = wanted[:, 2:] / anchor
        offsets = wanted[:, :2] * constant([self._columns, self._rows], wanted) - cell
        return torch.cat([offsets, (growth / 4).sqrt() if self._s.new_coords else growth.log()], 1)

    def _towards(self, refs: Tensor, wanted: Tensor) -> Tensor:
        return BoxPairs(self._boxes[refs], wanted).darknet_delta(self._s.iou_loss)

    def _limited(self, deltas: Tensor) -> Tensor:
        return deltas.nan_to_num(0, 0, 0).clamp(-self._s.max_delta, self._s.max_delta)
