"""Cross-entropy over the rows that have a label. Large logits are made a slice at a time."""

from collections import Counter
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from frostline.fast.rows.hashes import Hashes
from frostline.fast.rows.linear import Linear
from frostline.fast.rows.node import Context, Kernel, RowNode, RowOperation
from frostline.fast.rows.operations import Call, Gather, Reshape
from frostline.fast.rows.row_sets import ROW_MULTIPLE, Numbers, Rows
from frostline.tensors.transfers import to_device

MOST_LOGITS = 2**23


@dataclass(eq=False)
class CrossEntropy(RowOperation):
    """Takes logits, and perhaps the weights of the classes."""

    labels: Numbers
    labelled: Numbers
    """These are the rows whose label is not ignored."""
    classes: int
    ignore_index: int
    reduction: str
    smoothing: float
    head: tuple[RowNode, ...] = ()
    """If there are any, these nodes make the logits, and its operand is that of the first."""
    reads_other_rows = True

    def kernel(self, node: RowNode, rows: Rows, context: Context) -> Kernel:
        sets, device = context.sets, node.meta.device
        padded = sets.rounded(self.labelled, len(self.labels))
        labels = self.labels[padded.numbers]
        labels[len(self.labelled) :] = self.ignore_index
        size = max(1, MOST_LOGITS // self.classes // ROW_MULTIPLE) * ROW_MULTIPLE
        size = size if self.head else padded.count
        slices, requests, flops = [], [], 0
        for start in range(0, padded.count, size):
            request, steps = sets.of(padded.numbers[start : start + size]), list[Any]()
            for step in reversed(self.head):
                kernel = step.operation.kernel(step, request, context)
                steps.insert(0, (kernel.run, step.inputs[1:]))
                request, flops = (kernel.requests or [request])[0], flops + kernel.flops
            slices.append(steps)
            requests.append(request.numbers)
        places = None
        if self.reduction == "none":
            places = sets.index(padded, device), sets.index(rows, device)
        run = partial(self._run, slices, size, to_device(torch.from_numpy(labels), device), places)
        return Kernel(run, [sets.of(np.concatenate(requests))], flops)

    def hash_rows(self, node: RowNode, operands: list[Hashes]) -> Hashes | None:
        return None

    def flops_as_written(self, node: RowNode) -> int:
        return sum(step.operation.flops_as_written(step) for step in self.head)

    def _run(
        self,
        slices: list[Any],
        size: int,
        labels: Tensor,
        places: tuple[Tensor, Tensor] | None,
        table: Tensor,
        weights: Tensor | None = None,
    ) -> Tensor:
        if len(slices) == 1 and places is None:
            return self._loss(slices[0], table, labels, weights, self.reduction)
        parts, is_learning = [], bool(self.head) and torch.is_grad_enabled()
        for steps, part, own in zip(slices, table.split(size), labels.split(size), strict=True):
            loss = partial(self._loss, steps, labels=own, weights=weights, reduction="none")
            constants = (tensor for _, tensors in steps for tensor in tensors)
            if part.requires_grad and is_learning and not any(t.requires_grad for t in constants):
                parts.append(_WithGradient.apply(part, loss))
                continue
            # The backward pass begins with the last slice, so only the others are made again.
            is_kept = steps is slices[-1] or not torch.is_grad_enabled()
            parts.append(loss(part) if is_kept else checkpoint(loss, part, use_reentrant=False))
        losses = torch.cat(parts)
        if places is not None:
            computed, wanted = places
            return losses.new_zeros(len(self.labels)).index_add(0, computed, losses)[wanted]
        counted = labels[: len(self.labelled)]
        total = len(counted) if weights is None else weights[counted].sum()
        return losses.sum() / (total if self.reduction == "mean" else 1)

    def _loss(
        self, steps: list[Any], table: Tensor, labels: Tensor, weights: Any, reduction: str
    ) -> Tensor:
        for run, constants in steps:
            table = run(table, *constants)
        options: Any = {"ignore_index": self.ignore_index, "label_smoothing": self.smoothing}
        return F.cross_entropy(table, labels, weights, reduction=reduction, **options)


class _WithGradient(torch.autograd.Function):
    """Computes the loss of each row under a frozen head, and at once its gradient. That is far
    smaller than the logits, which then need be neither kept nor made again."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        # An outer checkpoint must not take the tensors that this inner graph saves.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            losses = loss(rows := table.detach().requires_grad_())
            (gradient,) = torch.autograd.grad(losses.sum(), rows)
        ctx.save_for_backward(table, gradient)
        ctx.loss = loss
        return losses.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        table, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():
            return torch.autograd.grad(ctx.loss(table), table, grad, create_graph=True)[0], None
        return gradient * grad.view(-1, *[1] * (table.ndim - 1)).to(gradient.dtype), None


def fuse_head(node: RowNode, readers: Counter[RowNode]) -> None:
    """Move the nodes from the last linear layer on into the loss, if nothing else reads them."""
    loss, head = node.operation, list[RowNode]()
    assert type(loss) is CrossEntropy
    while not head or type(head[0].operation) is not Linear:
        link = (head[0] if head else node).inputs[0]
        is_link = type(link.operation) in (Linear, Call, Reshape, Gather) and readers[link] == 1
        is_alike = link.has_grad_mode == node.has_grad_mode and link.operands == link.inputs[:1]
        if loss.head or not (is_link and is_alike):
            return
        head.insert(0, copy(link))
    node.operation = replace(loss, head=tuple(head))
    node.inputs = [head[0].inputs[0], *node.inputs[1:]]
    node.gradient_hooks += tuple(hook for link in head for hook in link.gradient_hooks)
