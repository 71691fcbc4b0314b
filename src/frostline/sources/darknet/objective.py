"""Compute the loss of a .cfg from its heads, or from its [softmax] and [cost] layers.

Each of these defines a delta. A [softmax] hands on what a [cost] after it sends without applying
its Jacobian, so the two together give twice the gradient of the cross-entropy.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from frostline.errors import FormatError
from frostline.nn.layers import Softmax
from frostline.sources.darknet.network import INPUT, Network
from frostline.tasks import heads
from frostline.tasks.contrastive import Contrastive
from frostline.tasks.yolo import Yolo

_Part = tuple[heads.GivesDelta[Any], int, bool]
"""A part is a delta's source, the layer whose input gets it, and whether it flows back."""


@dataclass(frozen=True)
class ClassLoss:
    """Stands for a [softmax] or [cost], and sends `weight * (target - output)` to its input."""

    softmax: Softmax | None
    """This turns that input into the output, and is None if they are the same."""
    weight: float
    cost: str
    """Darknet reports this kind of loss for it: "log", "square" or "none"."""

    def delta(self, raw: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        raw = raw.to(target.dtype)
        error = target - (self.softmax.forward(raw) if self.softmax else raw.flatten(1))
        if self.softmax and self.cost == "log":
            cost = -self.softmax.runs(raw).log_softmax(2).flatten(1)[target != 0].sum()
        else:
            cost = error.square().sum() * (self.cost == "square")
        return (self.weight * error).view(raw.shape), cost


def class_targets(labels: Sequence[Sequence[int]], classes: int, smoothing: float) -> Tensor:
    """Return the targets as `[image, class]`, from each image's classes."""
    wanted = torch.full((len(labels), classes), smoothing / max(1, classes - 1))
    for row, own in zip(wanted, labels, strict=True):
        row[list(own)] = 1 - smoothing
    return wanted


class Objective:
    """Call it with the network's values for `outputs`, and a `Truth` or a classifier's targets."""

    def __init__(self, network: Network) -> None:
        parts = list(_heads(network) if network.head_names else _class_losses(network))
        if not any(goes_back for _, _, goes_back in parts):
            raise FormatError(
                f"{network.path}: has no loss to train by. End it with [softmax], [cost], [yolo] "
                "or [region], without noloss or onlyforward."
            )
        self._parts = parts
        self.outputs = tuple(str(layer - 1) if layer else INPUT for _, layer, _ in parts)

    def __call__(self, outputs: Tensor | tuple[Tensor, ...], truth: Any) -> Tensor:
        given = zip(as_tuple(outputs), self._parts, strict=True)
        raws = [raw if goes_back else raw.detach() for raw, (_, _, goes_back) in given]
        return heads.loss([part for part, _, _ in self._parts], raws, truth)


def as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _heads(network: Network) -> Iterator[_Part]:
    for name, head in zip(network.head_names, network.heads, strict=True):
        yield head, int(name), not network.sections[int(name)].flag("onlyforward")
    for index, s in enumerate(network.sections):
        if s.name == "contrastive":
            source = s.integers("yolo_layer")[0]
            yolo = network.get_submodule(str(source + index if source < 0 else source))
            assert isinstance(yolo, Yolo)
            contrastive = Contrastive(
                head=yolo,
                temperature=s.number("temperature", 1, least=0.02),
                cls_normalizer=s.number("cls_normalizer", 1),
                max_delta=s.number("max_delta", math.inf, least=0),
                most_negatives=s.integer("contrastive_neg_max", 3, least=1),
            )
            yield contrastive, index, not s.flag("onlyforward")


def _class_losses(network: Network) -> Iterator[_Part]:
    sections, modules = network.sections, list(network.children())
    for index, (section, module) in enumerate(zip(sections, modules, strict=True)):
        for source in network.sources(index):
            pair = sections[source].name, section.name
            if pair[0] in ("softmax", "cost") and pair != ("softmax", "cost"):
                raise section.error(
                    None,
                    f"reads the [{pair[0]}] on line {sections[source].line}, which cannot be "
                    "trained. Only a [cost] may follow a [softmax], and nothing a [cost].",
                )
        is_open = not section.flag("onlyforward")
        if isinstance(module, Softmax):
            has_loss = not section.flag("noloss")
            yield (
                ClassLoss(module, has_loss, "log" if has_loss else "none"),
                index,
                is_open and has_loss,
            )
        elif section.name == "cost":
            section.word("type", "sse", ("sse",))
            scale, before = section.number("scale", 1), modules[index - 1]
            if isinstance(before, Softmax):
                is_open = is_open and not sections[index - 1].flag("onlyforward")
                yield ClassLoss(before, scale, "square"), index - 1, is_open
            else:
                yield ClassLoss(None, scale, "square"), index, is_open
