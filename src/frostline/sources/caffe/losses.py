"""Caffe's losses and accuracy. Labels may be floats, which are truncated to whole numbers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MAX_NEGATIVE_LOG = -math.log(torch.finfo(torch.float32).tiny)


def _with_gradient_of(value: Tensor, guide: Tensor) -> Tensor:
    return value.detach() + (guide - guide.detach())


def _upcast(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _divisor(normalization: str, counted: Tensor, outer: int) -> Tensor | int:
    if normalization == "VALID":
        return counted.sum().clamp(min=1)
    return max(1, {"FULL": counted.numel(), "BATCH_SIZE": outer, "NONE": 1}[normalization])


def _counted(labels: Tensor, ignored: int | None) -> Tensor:
    return torch.ones_like(labels, dtype=torch.bool) if ignored is None else labels != ignored


class ByClass(nn.Module):
    """Takes scores with the classes along `axis`, and one label for each other position."""

    def __init__(self, axis: int, ignored: int | None, tops: int) -> None:
        super().__init__()
        self.axis, self.ignored, self.tops = axis, ignored, tops

    def ranks(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return for each counted position how many classes beat its label, and that label. A tie
        goes to the higher class."""
        scores, labels, counted = self._arranged(scores.detach(), labels)
        own = scores.gather(1, labels)
        higher = torch.arange(scores.shape[1], device=scores.device)[:, None] > labels
        ahead = (scores > own) | ((scores == own) & higher) | own.isnan()
        return ahead.sum(1, keepdim=True)[counted], labels[counted]

    def _arranged(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return scores, labels and a mask as `[outer, class, inner]`. Ignored labels become 0."""
        outer, classes = math.prod(scores.shape[: self.axis]), scores.shape[self.axis]
        scores = scores.reshape(outer, classes, -1)
        labels = labels.detach().long().reshape(outer, 1, scores.shape[2])
        counted = _counted(labels, self.ignored)
        return scores, labels * counted, counted


class SoftmaxWithLoss(ByClass):
    def __init__(self, axis: int, ignored: int | None, tops: int, normalization: str) -> None:
        super().__init__(axis, ignored, tops)
        self.normalization = normalization

    def forward(self, scores: Tensor, labels: Tensor) -> Any:
        arranged, labels, counted = self._arranged(_upcast(scores), labels)
        logs = arranged.log_softmax(1)
        each = -logs.gather(1, labels).where(counted, 0)
        total = _with_gradient_of(each.detach().clamp(max=_MAX_NEGATIVE_LOG).sum(), each.sum())
        loss = total / _divisor(self.normalization, counted, len(arranged))
        return loss if self.tops == 1 else (loss, logs.detach().exp().reshape(scores.shape))


class Accuracy(ByClass):
    def __init__(self, axis: int, ignored: int | None, tops: int, top_k: int) -> None:
        super().__init__(axis, ignored, tops)
        self.top_k = top_k

    def forward(self, scores: Tensor, labels: Tensor) -> Any:
        ranks, labels = self.ranks(scores, labels)
        hits = (ranks < self.top_k).float()
        share = hits.sum() / max(1, len(hits))
        if self.tops == 1:
            return share
        zeros = hits.new_zeros(scores.shape[self.axis])
        seen = zeros.index_add(0, labels, torch.ones_like(hits))
        return share, zeros.index_add(0, labels, hits) / seen.clamp(min=1)


class SigmoidCrossEntropyLoss(nn.Module):
    def __init__(self, ignored: int | None, normalization: str) -> None:
        super().__init__()
        self.ignored, self.normalization = ignored, normalization

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = _upcast(logits)
        targets = targets.detach().reshape(logits.shape).to(logits.dtype)
        counted = _counted(targets.long(), self.ignored)
        each = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return each.where(counted, 0).sum() / _divisor(self.normalization, counted, len(logits))


class EuclideanLoss(nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return (_upcast(first) - second.reshape(first.shape)).square().sum() / (2 * len(first))


class ContrastiveLoss(nn.Module):
    def __init__(self, margin: float, is_legacy: bool) -> None:
        super().__init__()
        self.margin, self.is_legacy = margin, is_legacy

    def forward(self, first: Tensor, second: Tensor, same: Tensor) -> Tensor:
        count = len(first)
        squares = (_upcast(first).reshape(count, -1) - second.reshape(count, -1)).square().sum(1)
        if self.is_legacy:
            apart = F.relu(self.margin - squares)
        else:  # Caffe's gradient is not the exact one, and is 0 for a pair that coincides.
            distance = squares.detach().sqrt()
            short = F.relu(self.margin - distance)
            apart = _with_gradient_of(short.square(), -short / (distance + 1e-4) * squares)
        return squares.where(same.reshape(count).long() != 0, apart).sum() / (2 * count)
