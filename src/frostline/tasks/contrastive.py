"""Darknet's [contrastive] loss, which teaches a detector an embedding for each box.

Two views of one object are pulled together, and other objects of its class are pushed away.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.tasks.heads import DetectionTargets
from frostline.tasks.yolo import Yolo
from frostline.tensors.transfers import send

_ALMOST_CERTAIN = 0.9999


@dataclass(frozen=True, kw_only=True)
class Contrastive:
    """The input has the head's grid, and a run of channels for each of the head's anchors."""

    head: Yolo
    temperature: float
    cls_normalizer: float
    max_delta: float
    most_negatives: int

    def delta(self, raw: Tensor, truth: DetectionTargets) -> tuple[Tensor, Tensor]:
        arranged = raw.unflatten(1, (len(self.head.settings.mask), -1)).permute(0, 1, 3, 4, 2)
        found = self.head.best_predictions(truth, arranged.shape)
        refs, classes, objects = (send(tensor, raw.device) for tensor in found)
        embeddings = arranged.flatten(0, 3)
        delta = torch.zeros_like(embeddings)
        moves = self._moves(embeddings[refs].float(), classes, objects)
        delta[refs] = (moves * self.cls_normalizer).clamp(-self.max_delta, self.max_delta).to(delta)
        return delta.view(arranged.shape).permute(0, 1, 4, 2, 3).flatten(1, 2), delta.square().sum()

    def _moves(self, z: Tensor, classes: Tensor, objects: Tensor) -> Tensor:
        pairs = (classes[:, None] == classes).fill_diagonal_(False)
        same = objects[:, None] == objects
        similarity = F.normalize(z) @ F.normalize(z).T
        weights = (similarity / self.temperature).exp() * pairs
        others = weights.sum(0) - weights
        chance = torch.where((others > 0) & (weights <= others), weights / others, _ALMOST_CERTAIN)

        # For each other view of its object, a box goes through its negatives again, up to a limit.
        views, negatives = same.sum(1, keepdim=True) - 1, pairs & ~same
        left = self.most_negatives - (negatives.cumsum(1) - 1)
        turns = (left / negatives.sum(1, keepdim=True).clamp(min=1)).ceil().clamp(min=0)
        pull = (pairs & same) * (1 - chance) - negatives * turns.minimum(views) * chance
        moves = pull @ z - (pull * similarity).sum(1, keepdim=True) * z
        return (moves / (views * self.temperature * z.norm(dim=1, keepdim=True))).nan_to_num(
            0, 0, 0
        )
