"""Darknet's [detection] head (YOLOv1).

Its input is flat: every cell's classes, then every box's objectness, then every box's x, y, w, h.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.tasks.boxes import BoxPairs
from frostline.tasks.heads import DetectionTargets, Head, write_rounds
from frostline.tensors.transfers import send

_SMALLEST_SIDE = 0.001


@dataclass(frozen=True, kw_only=True)
class DetectionSettings:
    """Holds the keys of a [detection] section. Each of `side` x `side` cells has `num` boxes."""

    classes: int
    side: int
    num: int
    softmax: bool
    sqrt: bool
    rescore: bool
    object_scale: float
    noobject_scale: float
    class_scale: float
    coord_scale: float


class Detection(Head):
    def __init__(self, settings: DetectionSettings) -> None:
        super().__init__()
        self.settings, self.classes, self.fields = settings, settings.classes, 5 * settings.num

    def forward(self, raw: Tensor) -> Tensor:
        """Return `[image, value]`: the input, after any softmax of each cell's classes."""
        return _flat(*self._parts(raw))

    def decode(self, raw: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        classes, objectness, coordinates = self._parts(raw)
        side = self.settings.side
        cells = torch.arange(side**2, device=raw.device)
        corners = torch.stack([cells % side, cells // side], 1)[:, None].to(raw.dtype)
        scores = objectness[..., None] * classes[:, :, None]
        return self._boxes(coordinates, corners).flatten(1, 2), scores.flatten(1, 2)

    def delta(self, raw: Tensor, truth: DetectionTargets) -> tuple[Tensor, Tensor]:
        s, labels = self.settings, self._valid_labels(truth, raw)
        classes, objectness, coordinates = self._parts(raw)
        of_classes, of_coordinates = torch.zeros_like(classes), torch.zeros_like(coordinates)
        of_objectness = -s.noobject_scale * objectness

        row, column = labels.cells(s.side, s.side)
        (large,) = (labels.box[:, 2:] >= _SMALLEST_SIDE).all(1).nonzero(as_tuple=True)
        refs = (labels.image * s.side + row) * s.side + column
        first = large[next(write_rounds(refs[large]), large)]  # A cell takes its first label.
        of_labels = *labels[:3], refs % s.side**2, torch.stack([column, row], 1)
        image, class_id, wanted, cell, corners = (send(t[first], raw.device) for t in of_labels)

        boxes = self._boxes(coordinates[image, cell], corners[:, None])
        iou = BoxPairs(boxes, wanted[:, None]).iou
        nearest = (boxes - wanted[:, None]).square().sum(-1).argmin(1)
        overlap, best = iou.max(1)
        chosen = image, cell, torch.where(overlap > 0, best, nearest)

        hot = F.one_hot(class_id, s.classes)
        of_classes[image, cell] = s.class_scale * (hot - classes[image, cell])
        certainty = overlap if s.rescore else 1
        of_objectness[chosen] = s.object_scale * (certainty - objectness[chosen])
        sizes = wanted[:, 2:].sqrt() if s.sqrt else wanted[:, 2:]
        target = torch.cat([wanted[:, :2] * s.side - corners, sizes], 1)
        of_coordinates[chosen] = s.coord_scale * (target - coordinates[chosen])
        delta = _flat(of_classes, of_objectness, of_coordinates)
        return delta.view(raw.shape), delta.square().sum()

    def _parts(self, raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `[image, cell, class]`, `[image, cell, box]` and `[image, cell, box, 4]`."""
        s, cells = self.settings, self.settings.side**2
        parts = raw.flatten(1).split([cells * s.classes, cells * s.num, cells * s.num * 4], 1)
        classes, objectness, coordinates = (part.unflatten(1, (cells, -1)) for part in parts)
        classes = classes.softmax(-1) if s.softmax else classes
        return classes, objectness, coordinates.unflatten(2, (-1, 4))

    def _boxes(self, coordinates: Tensor, corners: Tensor) -> Tensor:
        sizes = coordinates[..., 2:].square() if self.settings.sqrt else coordinates[..., 2:]
        return torch.cat([(coordinates[..., :2] + corners) / self.settings.side, sizes], -1)


def _flat(*parts: Tensor) -> Tensor:
    return torch.cat([part.flatten(1) for part in parts], 1)
