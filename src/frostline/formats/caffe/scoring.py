"""A net's outputs, averaged over many batches, and its class scores."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from frostline.codecs.prototxt import shown
from frostline.formats.caffe.feeding import Classes, Feed
from frostline.formats.caffe.layout import Layout
from frostline.formats.caffe.losses import ByClass

_MOST_ELEMENTS = 1000
"""Of an output that is reported."""


class Tally(TypedDict):
    """Of one pass, as plain data that processes can exchange."""

    samples: int
    means: dict[str, float]
    judged: int
    hits: dict[str, int]


class Verdict(NamedTuple):
    """Where a net has its class scores, and the labels to hold them against."""

    scores: str
    labels: str | None
    judge: ByClass
    classes: Classes


def verdict_of(layout: Layout) -> Verdict | None:
    """Those of the last Accuracy, or else of the last SoftmaxWithLoss, or else the only output."""
    judges = [layer for layer in layout.layers if layer.type == "Accuracy"]
    judges = judges or [layer for layer in layout.layers if layer.type == "SoftmaxWithLoss"]
    labels = None
    if judges:
        (scores, labels), judge = judges[-1].bottoms, judges[-1].module()
        assert isinstance(judge, ByClass)
    else:
        (scores, *others), judge = layout.outputs, ByClass(1, None, 1)
        shape = layout.shapes[scores]
        if others or len(shape) < 2 or math.prod(shape[2:]) != 1:
            return None
    reader = f"{shown(scores)} in {layout.net.path}"
    return Verdict(
        scores, labels, judge, Classes(layout.shapes[scores][judge.axis], judge.ignored, reader)
    )


def image_verdict_of(layout: Layout) -> Verdict | None:
    """Only if the net turns each grey or colour image into one score for each class."""
    verdict, shape = verdict_of(layout), layout.shapes[layout.inputs[0]]
    if not verdict or len(shape) != 4 or shape[1] not in (1, 3):
        return None
    scores = math.prod(layout.shapes[verdict.scores])
    return verdict if scores == shape[0] * verdict.classes.limit else None


def spare_classes(layout: Layout) -> list[Classes]:
    """What a net that takes no labels allows them to be."""
    verdict = verdict_of(layout)
    return [verdict.classes] if verdict and verdict.labels is None else []


class Scorer:
    """`call` runs the net."""

    def __init__(self, layout: Layout, feed: Feed, call: Callable[..., Any]) -> None:
        self._feed, self._call, self._verdict = feed, call, verdict_of(layout)
        named = {layout.unread[name]: name for name in sorted(layout.unread)}
        losses = (layer for layer in layout.layers if not layer.block["top"])
        named = {layer.node: layer.node for layer in losses} | named
        per_class = {layer.tops[-1] for layer in layout.layers if layer.type == "Accuracy"}
        self._reported = {
            value: name
            for value, name in named.items()
            if math.prod(layout.shapes[value]) <= (_MOST_ELEMENTS if value in per_class else 1)
            and value not in layout.inputs
        }
        judged = filter(None, self._verdict[:2]) if self._verdict else ()
        self._wanted = [*dict.fromkeys([*self._reported, *judged]), *layout.outputs[:1]]

    def tally(self, number: int, device: torch.device, limit: int | None = None) -> Tally:
        """Of one pass, without samples from position `limit` on."""
        feed, size = self._feed, self._feed.batch_size
        part = range(number * size, min((number + 1) * size, limit or 0))
        inputs, spare = feed.take(part) if limit else feed.batch(number)
        given = self._call(*(x.to(device) for x in inputs), outputs=self._wanted)
        values = dict(
            zip(self._wanted, [given] if isinstance(given, Tensor) else given, strict=True)
        )
        means, hits, judged = {}, {}, 0
        for value, name in self._reported.items():
            elements = values[value].flatten().tolist()
            for index, element in enumerate(elements):
                means[f"{name}[{index}]" if len(elements) > 1 else name] = element
        if (verdict := self._verdict) and (verdict.labels or spare is not None):
            labels = values[verdict.labels] if verdict.labels else spare
            assert labels is not None
            ranks, _ = verdict.judge.ranks(values[verdict.scores], labels.to(device))
            depths, judged = (1, 5) if verdict.classes.limit > 5 else (1,), len(ranks)
            hits = {f"top{k}": int((ranks < k).sum()) for k in depths}
        return {"samples": len(inputs[0]), "means": means, "judged": judged, "hits": hits}


def scores(tallies: Sequence[Tally]) -> tuple[dict[str, float], int]:
    """`top1`, `top5` and the mean of each output by its name; and the count of samples."""
    samples, judged = (sum(t["samples"] for t in tallies), sum(t["judged"] for t in tallies))
    found = {k: sum(t["hits"][k] for t in tallies) / max(1, judged) for k in tallies[0]["hits"]}
    for name in tallies[0]["means"]:
        found.setdefault(name, sum(t["means"][name] * t["samples"] for t in tallies) / samples)
    return found, samples
