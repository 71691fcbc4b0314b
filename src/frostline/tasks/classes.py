"""Darknet's [softmax] and [cost] as losses, and a classifier's accuracy.

Like the heads, they define deltas. A [softmax] hands on what a [cost] after it sends without
applying its Jacobian, so the two together give twice the gradient of the cross-entropy.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from frostline.nn.layers import Softmax


@dataclass(frozen=True)
class Term:
    """One [softmax] or [cost]. It sends `weight * (target - output)` back to its input."""

    softmax: Softmax | None
    """What turns that input into the output; None if they are the same."""
    weight: float
    cost: str
    """What Darknet reports for it: "log", "square" or "none"."""

    def delta(self, raw: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        raw = raw.to(target.dtype)
        error = target - (self.softmax.forward(raw) if self.softmax else raw.flatten(1))
        if self.softmax and self.cost == "log":
            cost = -self.softmax.runs(raw).log_softmax(2).flatten(1)[target != 0].sum()
        else:
            cost = error.square().sum() * (self.cost == "square")
        return (self.weight * error).view(raw.shape), cost


def targets(kinds: Sequence[Sequence[int]], classes: int, smoothing: float) -> Tensor:
    """`[image, class]`, from each image's classes."""
    wanted = torch.full((len(kinds), classes), smoothing / max(1, classes - 1))
    for row, own in zip(wanted, kinds, strict=True):
        row[list(own)] = 1 - smoothing
    return wanted


def rank(scores: Tensor, kind: int) -> int:
    """How many classes come before this one. Of equal scores, the lower class comes first."""
    return int(
        (~(scores[:kind] < scores[kind])).sum() + (~(scores[kind + 1 :] <= scores[kind])).sum()
    )


@dataclass(frozen=True)
class Accuracy:
    outcomes: list[Sequence[int]]
    """For each image that has a class: it, and how many others scored higher."""
    images: int
    """One without a class is a miss."""

    def top(self, count: int) -> float:
        return sum(place < count for _, place in self.outcomes) / max(1, self.images)

    def scores(self, top: int) -> dict[str, float]:
        return {f"top{count}": self.top(count) for count in (1, top)}

    def by_class(self, classes: int) -> list["Accuracy"]:
        each: list[list[Sequence[int]]] = [[] for _ in range(classes)]
        for outcome in self.outcomes:
            each[outcome[0]].append(outcome)
        return [Accuracy(own, len(own)) for own in each]
