"""A hierarchy of classes, as in YOLO9000. A class competes only with its siblings."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.tensors.transfers import constant, send


class ClassTree:
    """`parents` has each class's parent, or -1. As in Darknet, siblings are classes that
    stand next to each other and have one parent."""

    def __init__(self, parents: Sequence[int]) -> None:
        self._groups = list(accumulate((a != b for a, b in pairwise(parents)), initial=0))
        root = len(parents)
        upward, level = [root if p < 0 else p for p in (*parents, -1)], list(range(root))
        self._levels: list[list[int]] = []
        """These are the classes, their parents, and so on. The root comes after the last class."""
        while min(level) < root:
            self._levels.append(level)
            level = [upward[node] for node in level]

    def softmax(self, x: Tensor) -> Tensor:
        """Return the probability of each class of the last axis, given its parent."""
        groups = send(torch.tensor(self._groups), x.device).expand(x.shape)
        top = torch.full_like(x, -torch.inf).scatter_reduce(-1, groups, x.detach(), "amax")
        weights = (x - top.gather(-1, groups)).exp()
        return weights / torch.zeros_like(x).scatter_add(-1, groups, weights).gather(-1, groups)

    def most_specific(self, conditional: Tensor) -> Tensor:
        """Return the probability of the last class that is more likely than not, and else zeros."""
        padded, whole = F.pad(conditional, (0, 1), value=1), torch.ones_like(conditional)
        for level in self._levels:
            whole = whole * padded.index_select(-1, torch.tensor(level, device=whole.device))
        numbers = torch.arange(whole.shape[-1], device=whole.device)
        last = torch.where(whole > 0.5, numbers, -1).amax(-1, keepdim=True)
        return torch.where(numbers == last, whole, 0)

    def errors(self, conditional: Tensor, class_ids: Tensor) -> Tensor:
        """Return target minus output for each label's class, its ancestors, and their siblings."""
        paths = constant(self._levels, class_ids).T[class_ids]
        groups = constant([*self._groups, len(self._groups)], class_ids)
        nothing = F.pad(torch.zeros_like(conditional), (0, 1))
        target = nothing.scatter(1, paths, 1)[:, :-1]
        counts = nothing.scatter(1, groups[paths], 1)[:, groups[:-1]]
        return (target - conditional) * counts
