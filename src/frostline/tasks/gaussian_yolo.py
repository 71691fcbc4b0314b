"""Darknet's [Gaussian_yolo] head: a [yolo] head that gives each coordinate an uncertainty.

An anchor's channels are x, its uncertainty, y, its uncertainty, and so on for w and h; then come
the objectness and the classes.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from frostline.tasks.heads import DetectionTargets, Labels, best_overlaps
from frostline.tasks.yolo import Deltas, Yolo, YoloSettings

POINTS = {"center": 0.0, "left_top": -0.5, "right_bottom": 0.5}
"""A cell predicts the point that lies this share of the box's size from its centre."""

_WIDENING, _EPSILON = 0.3, 1e-9


@dataclass(frozen=True, kw_only=True)
class GaussianSettings:
    uc_normalizer: float
    point: float


class GaussianYolo(Yolo):
    fields = 9

    def __init__(self, settings: YoloSettings, gaussian: GaussianSettings) -> None:
        super().__init__(settings)
        self.gaussian = gaussian

    def forward(self, raw: Tensor) -> Tensor:
        return self._joined(self._activated(raw), self._uncertainties(raw))

    def decode(self, raw: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        boxes, scores = super().decode(raw, size)
        return boxes, scores * (1 - self._uncertainties(raw).mean(-1, keepdim=True)).flatten(1, 3)

    def delta(self, raw: Tensor, truth: DetectionTargets) -> tuple[Tensor, Tensor]:
        s, labels = self.settings, self._valid_labels(truth, raw)
        anchors = self._anchors(raw, truth.size)
        out = self._activated(raw).contiguous()
        boxes, sigmas = self._boxes(out, anchors), self._uncertainties(raw)
        deltas = _GaussianDeltas(self, out, sigmas, boxes, anchors, labels)
        deltas.by_overlap(*best_overlaps(boxes, labels))
        points = labels._replace(box=_moved(labels.box, self.gaussian.point))
        deltas.assign(*self._assign(points, truth.size, out.shape))
        delta = self._joined(deltas.finish().view(out.shape), deltas.of_sigmas.view(sigmas.shape))
        return delta * s.delta_normalizer, delta.square().sum()

    def _arranged(self, raw: Tensor) -> Tensor:
        """Leave the uncertainties out, which gives the channels of [yolo]."""
        t = super()._arranged(raw)
        return torch.cat([t[..., 0:8:2], t[..., 8:]], -1)

    def _uncertainties(self, raw: Tensor) -> Tensor:
        return super()._arranged(raw)[..., 1:8:2].sigmoid()

    def _joined(self, out: Tensor, sigmas: Tensor) -> Tensor:
        pairs = torch.stack([out[..., :4], sigmas], -1).flatten(-2)
        return self._as_input(torch.cat([pairs, out[..., 4:]], -1))

    def _boxes(self, out: Tensor, anchors: Tensor) -> Tensor:
        return _moved(super()._boxes(out, anchors), -self.gaussian.point)


def _moved(boxes: Tensor, share: float) -> Tensor:
    return torch.cat([boxes[..., :2] + share * boxes[..., 2:], boxes[..., 2:]], -1)


class _GaussianDeltas(Deltas):
    def __init__(
        self,
        head: GaussianYolo,
        out: Tensor,
        sigmas: Tensor,
        boxes: Tensor,
        anchors: Tensor,
        labels: Labels,
    ) -> None:
        super().__init__(head.settings, out, boxes, anchors, labels)
        self._gaussian, self._sigmas = head.gaussian, sigmas.flatten(0, 3)
        self.of_sigmas = torch.zeros_like(self._sigmas)

    def finish(self) -> Tensor:
        claims = (self._delta[:, 5:] > 0).sum(1, keepdim=True).clamp(min=1)
        self._delta[:, :4] /= claims
        self.of_sigmas /= claims
        return self._delta

    def _background(self, best: Tensor, which: Tensor) -> None:
        super()._background(best, which)
        if self._s.objectness_smooth:
            (refs,) = (self._confident(best) > max(self._s.ignore_thresh, 0)).nonzero(as_tuple=True)
            self._delta[refs, 4] = self._s.obj_normalizer * (best[refs] ** 2 - self._out[refs, 4])
            self._set_classes(refs, which[refs])

    def _set_objectness(self, refs: Tensor, wanted: Tensor) -> None:
        self._delta[refs, 4] = wanted

    def _is_untouched(self, class_deltas: Tensor, class_ids: Tensor) -> Tensor:
        return class_deltas[:, 0] == 0

    def _box_deltas(self, refs: Tensor, rows: Tensor) -> Tensor:
        """Also add to the deltas of the uncertainties."""
        s, wanted, sigma = self._s, self._labels.box[rows], self._sigmas[refs]
        z = (
            self._targets(refs, _moved(wanted, self._gaussian.point)) - self._out[refs, :4]
        ) / sigma
        density = (-z.square() / 2).exp() / (math.sqrt(2 * math.pi) * (sigma + _WIDENING))
        weight = density / (density + _EPSILON) * (2 - wanted[:, 2:3] * wanted[:, 3:4]) / 2
        spread = weight * (z.square() / sigma - 1 / (sigma + _WIDENING))
        spread = self._limited(spread * self._gaussian.uc_normalizer)
        self.of_sigmas.index_put_((refs,), spread, accumulate=True)
        if s.iou_loss == "mse":
            deltas = weight * z / sigma
        else:
            deltas = _moved(self._towards(refs, wanted), self._gaussian.point)
            deltas[:, 2:] *= self._out[refs, 2:4].exp()
        return self._limited(deltas * s.iou_normalizer * self._weights[rows, None])
