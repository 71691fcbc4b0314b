"""Measure the overlap of boxes `(x, y, w, h)`, given by centre and size. All measures broadcast."""

import math
from functools import cached_property

import torch
from torch import Tensor

from frostline.tensors.transfers import constant

MEASURES = ("iou", "giou", "diou", "ciou")


def centred(sizes: Tensor) -> Tensor:
    """Return boxes of these sizes at the origin, for comparing shapes alone."""
    return torch.cat([torch.zeros_like(sizes), sizes], -1)


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    return torch.where(below > 0, above / below, 0)


class BoxPairs:
    """Compares each box of `a` with the box of `b` that it broadcasts against."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        self.a, self.b = a, b
        self.a_low, self.a_high = a[..., :2] - a[..., 2:] / 2, a[..., :2] + a[..., 2:] / 2
        self.b_low, self.b_high = b[..., :2] - b[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2
        self.areas = a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3]

    def _overlap(self, axis: int) -> Tensor:
        high = torch.minimum(self.a_high[..., axis], self.b_high[..., axis])
        return high - torch.maximum(self.a_low[..., axis], self.b_low[..., axis])

    @cached_property
    def _intersection(self) -> Tensor:
        return self._overlap(0).clamp_(min=0) * self._overlap(1).clamp_(min=0)

    @cached_property
    def _hull(self) -> Tensor:
        """Return the sides of the smallest box around both."""
        return torch.maximum(self.a_high, self.b_high) - torch.minimum(self.a_low, self.b_low)

    @cached_property
    def _offset(self) -> Tensor:
        return self.b[..., :2] - self.a[..., :2]

    @cached_property
    def _angle(self) -> Tensor:
        """Return the angle between the two boxes' diagonals."""
        return (self.b[..., 2] / self.b[..., 3]).atan() - (self.a[..., 2] / self.a[..., 3]).atan()

    @cached_property
    def iou(self) -> Tensor:
        return _ratio(self._intersection, self.areas - self._intersection)

    def measure(self, kind: str, beta: float = 0.6) -> Tensor:
        if kind == "iou":
            return self.iou
        if kind == "giou":
            hull = self._hull.prod(-1)
            return self.iou - _ratio(hull - (self.areas - self._intersection), hull)
        distance = _ratio(self._offset.square().sum(-1), self._hull.square().sum(-1))
        if kind == "diou":
            return self.iou - distance**beta
        aspect = 4 / math.pi**2 * self._angle**2
        return self.iou - distance - aspect**2 / (1 - self.iou + aspect + 1e-6)

    def darknet_delta(self, kind: str) -> Tensor:
        """Return Darknet's direction for moving `a` towards `b`, as [n, 4].

        It is not the gradient of any measure, so autograd must not replace it: the overlap is not
        clamped at 0, and the size terms lack a factor of one half.
        """
        sides = torch.stack([self._overlap(0), self._overlap(1)], -1)
        apart = (sides <= 0).any(-1, keepdim=True)
        inner, hull = sides.prod(-1, keepdim=True), self._hull.prod(-1, keepdim=True)
        union = self.areas[..., None] - inner
        # Along the first axis: the low edges (left, top), then the high ones (right, bottom).
        sign = constant([-1, 1], self.a)[:, None, None]
        inside = torch.stack([self.a_low > self.b_low, self.a_high < self.b_high])
        outside = torch.stack([self.a_low < self.b_low, self.a_high > self.b_high]).to(self.a.dtype)
        d_inner = sign * sides.flip(-1) * inside
        d_union = sign * self.a[..., 2:].flip(-1) - d_inner
        edges = torch.where(union > 0, (union * d_inner - inner * d_union) / union**2, 0)
        if kind == "giou":
            d_hull = sign * self._hull.flip(-1) * outside
            edges = torch.where(apart, 0, edges) + (hull * d_union - union * d_hull) / hull**2
        centre, size = edges[0] + edges[1], edges[1] - edges[0]
        if kind in ("diou", "ciou"):
            diagonal = self._hull.square().sum(-1, keepdim=True)
            pull = self._hull * self._offset.square().sum(-1, keepdim=True) / diagonal**2
            centre = torch.where(apart, 0, centre) + 2 * self._offset / diagonal
            centre = centre - 2 * pull * (outside[1] - outside[0])
            size = torch.where(apart, 0, size) + pull * (outside[1] + outside[0])
        if kind == "ciou":
            angle = self._angle[..., None]
            aspect = 4 / math.pi**2 * angle**2
            share = aspect / (1 - inner / union + aspect + 1e-6)
            size = size - share * 8 / math.pi**2 * angle * self.a[..., 2:].flip(-1) * sign.flatten()
        return torch.cat([centre, size], -1)
