"""The base class and the helpers of Darknet's detection heads.

Darknet defines deltas, not losses, and several are the gradient of nothing. So a head computes its
delta (minus a gradient, summed over images) without autograd, and `loss` hands it back. Inside,
predictions are laid out `[image, anchor, row, column, 5 + classes]`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from frostline.tasks.boxes import BoxPairs
from frostline.tensors.transfers import host_copy, send

_PAIRS_AT_ONCE = 2**18

T = TypeVar("T", contravariant=True)


class GivesDelta(Protocol[T]):
    def delta(self, raw: Tensor, truth: T, /) -> tuple[Tensor, Tensor]: ...


class DetectionTargets(NamedTuple):
    """Holds the targets of a training batch."""

    labels: Tensor
    """Each row has image, class, x, y, w, h, and for a [contrastive] loss a number that views of
    one object share. The order within an image matters."""
    size: tuple[int, int]
    """This is the width and height of the network's input."""
    seen: int
    """This counts the training images so far, including this batch."""


class Labels(NamedTuple):
    image: Tensor
    class_id: Tensor
    box: Tensor
    object_id: Tensor

    def to(self, device: torch.device) -> "Labels":
        return Labels(*(send(part, device) for part in self))

    def cells(self, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        row = (self.box[:, 1] * rows).long().clamp(0, rows - 1)
        return row, (self.box[:, 0] * columns).long().clamp(0, columns - 1)


class Head(nn.Module, ABC):
    classes: int
    fields = 5
    """Beside the classes, a prediction has this many values."""

    @abstractmethod
    def delta(self, raw: Tensor, truth: DetectionTargets) -> tuple[Tensor, Tensor]:
        """Return the delta for the head's input, in its shape, and the cost that Darknet logs."""

    @abstractmethod
    def decode(self, raw: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Return boxes `[image, n, 4]` and their scores `[image, n, class]`."""

    def _arranged(self, raw: Tensor) -> Tensor:
        return raw.unflatten(1, (-1, self.fields + self.classes)).permute(0, 1, 3, 4, 2)

    def _as_input(self, arranged: Tensor) -> Tensor:
        return arranged.permute(0, 1, 4, 2, 3).flatten(1, 2)

    def _valid_labels(self, truth: DetectionTargets, like: Tensor) -> Labels:
        """Sort labels by image. An x of exactly 0 ends an image's list; unknown classes are cut.

        They are on the host, as is all that follows from them alone. On an accelerator, each
        tensor whose shape depends on values would cost a wait.
        """
        known = host_copy(truth.labels)
        rows = (truth.labels if known is None else known).to("cpu", like.dtype)
        rows = rows[rows[:, 0].argsort(stable=True)]
        image = rows[:, 0].long()
        is_end = (rows[:, 2] == 0).long()
        ends = is_end.cumsum(0)
        ends_before_image = (ends - is_end)[torch.searchsorted(image, image)]
        rows = rows[(ends == ends_before_image) & (rows[:, 1] < self.classes)]
        return Labels(rows[:, 0].long(), rows[:, 1].long(), rows[:, 2:6], rows[:, 6:].flatten())


def place_boxes(offsets: Tensor, sizes: Tensor) -> Tensor:
    """Return boxes from their sizes, and from centres given in cells from each cell's corner."""
    rows, columns = offsets.shape[2:4]
    like: Any = {"dtype": offsets.dtype, "device": offsets.device}
    x = (offsets[..., 0] + torch.arange(columns, **like)) / columns
    y = (offsets[..., 1] + torch.arange(rows, **like)[:, None]) / rows
    return torch.cat([x[..., None], y[..., None], sizes], -1)


def best_overlaps(boxes: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    """Return each predicted box's best IoU with a label of its image, and that label's row.
    The labels are on the host."""
    flat = boxes.flatten(1, 3)
    best = flat.new_zeros(flat.shape[:2])
    which = torch.zeros_like(best, dtype=torch.long)
    if len(labels.image):
        # Each image's labels are padded with boxes of no size, which overlap nothing.
        counts = labels.image.bincount(minlength=len(flat))
        starts = counts.cumsum(0) - counts
        padded = labels.box.new_zeros(len(flat), int(counts.max()), 4)
        rank = torch.arange(len(labels.image), device="cpu") - starts[labels.image]
        padded[labels.image, rank] = labels.box
        padded, starts = send(padded.to(flat.dtype), flat.device), send(starts, flat.device)
        images_at_once = max(1, _PAIRS_AT_ONCE // (flat.shape[1] * padded.shape[1]))
        for first in range(0, len(flat), images_at_once):
            part = slice(first, first + images_at_once)
            iou = BoxPairs(flat[part, None], padded[part, :, None]).iou
            best[part], index = iou.nan_to_num_(0).max(1)
            which[part] = index + starts[part, None]
    return best.view(boxes.shape[:4]), which.view(boxes.shape[:4])


def write_rounds(refs: Tensor) -> Iterator[Tensor]:
    """Split positions into rounds that name no slot twice: first occurrences, then second ones.

    Labels that land on one prediction act in order, so each round is one vectorised write.
    """
    if len(refs):
        ordered, order = refs.sort(stable=True)
        rank = torch.arange(len(refs), device=refs.device) - torch.searchsorted(ordered, ordered)
        for repeat in range(int(rank.max()) + 1):
            yield order[rank == repeat]


def loss(heads: Sequence[GivesDelta[T]], raws: Sequence[Tensor], truth: T) -> Tensor:
    """Return a loss with the value that Darknet logs per image, and the gradient of its deltas."""
    total = raws[0].new_zeros(())
    for head, raw in zip(heads, raws, strict=True):
        with torch.no_grad():
            delta, cost = head.delta(raw, truth)
        total = total + ((raw.detach() - raw) * delta).sum() + cost / len(heads)
    return total / len(raws[0])
