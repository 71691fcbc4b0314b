"""Losses and accuracy."""

from functools import partial

import torch
from torch import Tensor

from frostline.caffe2._arguments import Arguments
from frostline.caffe2._operators.layers import softmax
from frostline.caffe2._operators.registry import Function, Kernel, operator, simple


@operator(
    "SoftmaxWithLoss", inputs=(2, 3), outputs=2, grad_inputs=1, grad_output=1, has_labels=True
)
def _softmax_with_loss(args: Arguments) -> Kernel:
    axis = args.integer("axis", 1)
    loss = partial(_cross_entropy, axis, args.number("scale", 1.0), args.flag("label_prob"))
    return Kernel((partial(_probabilities, axis), loss))


def _probabilities(axis: int, logits: Tensor, *others: Tensor) -> Tensor:
    return softmax(axis, logits.detach())


def _cross_entropy(
    axis: int, scale: float, soft: bool, logits: Tensor, label: Tensor, weight: Tensor | None = None
) -> Tensor:
    logs = logits.flatten(axis).flatten(0, -2).float().log_softmax(1)
    each = -(logs * label.reshape(logs.shape)).sum(1) if soft else -_at_labels(logs, label)
    if weight is None:
        return scale * each.mean()
    total = weight.sum()
    return scale * (each * weight.reshape(each.shape)).sum() / total.where(total != 0, 1)


def _at_labels(scores: Tensor, label: Tensor) -> Tensor:
    if scores.ndim != 2 or label.numel() != len(scores) or label.is_floating_point():
        raise ValueError("it needs scores [N, classes] and N integer labels")
    return scores.gather(1, label.reshape(-1, 1).long())[:, 0]


@operator("Accuracy", inputs=(2, 2), grad_inputs=0, has_labels=True)
def _accuracy(args: Arguments) -> Function:
    return partial(_top_k_accuracy, args.integer("top_k", 1, least=1))


def _top_k_accuracy(k: int, scores: Tensor, label: Tensor) -> Tensor:
    own = _at_labels(scores, label)[:, None]
    lower = torch.arange(scores.shape[1], device=scores.device) < label.reshape(-1, 1)
    ahead = (scores > own) | ((scores == own) & lower)
    return (ahead.sum(1) < k).float().mean()


def _label_cross_entropy(probabilities: Tensor, label: Tensor) -> Tensor:
    return -_at_labels(probabilities, label).clamp(min=1e-20).log()


def _half_squared_distance(first: Tensor, second: Tensor) -> Tensor:
    return (first - second.reshape(first.shape)).square().reshape(len(first), -1).sum(1) / 2


simple("LabelCrossEntropy", _label_cross_entropy, inputs=(2, 2), grad_inputs=1, has_labels=True)
simple("SquaredL2Distance", _half_squared_distance, inputs=(2, 2))
simple("AveragedLoss", torch.mean)
