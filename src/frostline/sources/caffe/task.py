"""Score a net by its outputs, and classify images with it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from frostline.codecs.error_list import ErrorList
from frostline.codecs.prototxt import quoted
from frostline.data.pipeline import Batch, LoadBatch, Pair, Pipeline, each_key
from frostline.engine.executor import Inputs
from frostline.errors import FormatError, warn
from frostline.sources.caffe.array_readers import Hdf5Rows
from frostline.sources.caffe.data_layers import DataLayers
from frostline.sources.caffe.data_sources import new_size, open_source, read_bgr
from frostline.sources.caffe.labels import LabelRange
from frostline.sources.caffe.layout import InputLayer, Layout
from frostline.sources.caffe.losses import ByClass
from frostline.sources.caffe.network import weighted_total
from frostline.sources.caffe.transform import Image, Transform
from frostline.tasks.base import Annotation, Label, Summary, Task, scores_table
from frostline.tasks.classification import annotation, as_probabilities, best_classes

_MOST_ELEMENTS = 1000
"""An Accuracy's output is reported if it has no more elements than this."""


class ClassScores(NamedTuple):
    """Says which values of a net are its class scores and its labels."""

    scores: str
    labels: str | None
    layer: ByClass
    classes: LabelRange


class CaffeTask(Task):
    """The scores are `top1`, `top5` and the mean of each output. Labels are among the net's
    inputs, so a batch has targets only if the net has no input for its labels."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout, self._class_scores = layout, _find_class_scores(layout)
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
        compared = filter(None, self._class_scores[:2]) if self._class_scores else ()
        self._wanted = [*dict.fromkeys([*self._reported, *compared]), *layout.outputs[:1]]

    @property
    def extra_labels(self) -> list[LabelRange]:
        """The range that labels must be in, if the net has class scores and takes no labels."""
        found = self._class_scores
        return [found.classes] if found and found.labels is None else []

    @property
    def image_classes(self) -> int | None:
        """The number of classes, if the net turns each image into one score for each class."""
        shape = self._layout.shapes[self._layout.inputs[0]]
        return self.sample_classes if len(shape) == 4 and shape[1] in (1, 3) else None

    @property
    def sample_classes(self) -> int | None:
        """The number of classes, if the net turns each sample into one score for each class."""
        layout, found = self._layout, self._class_scores
        if not found:
            return None
        count, samples = found.classes.limit, math.prod(layout.shapes[layout.inputs[0]][:1])
        return count if math.prod(layout.shapes[found.scores]) == samples * count else None

    def batches(self, data: DataLayers, passes: range, limit: int | None = None) -> list[LoadBatch]:
        """Return these passes over the data, without the samples from position `limit` on."""

        def load(number: int) -> Batch:
            part = range(number * data.batch_size, min((number + 1) * data.batch_size, limit or 0))
            inputs, labels = data.take(part) if limit else data.batch(number)
            count = math.prod(inputs[0].shape[:1])
            return Batch(Inputs(tuple(inputs), {"outputs": self._wanted}), labels, count)

        return [partial(load, number) for number in passes]

    def for_files(self, paths: Sequence[Path], is_mixing: bool) -> list[LoadBatch]:
        """Return the image files in batches, prepared as the net's first data layer would. A net
        that mixes samples, or is tied to its batch size, gets one image at a time."""
        layout, feeder = self._layout, self._layout.feeders[0]
        if not (self.image_classes and self._class_scores):
            raise layout.net.error(
                None,
                "this net does not turn a grey or colour image into one score for each class. Run "
                "it from Python, with fl.load.",
            )
        shape, outputs = layout.shapes[feeder.tops[0]], [self._class_scores.scores]
        copies = 1 if layout.of_one_sample() else shape[0]
        transform = Transform(feeder.block, in_training=False)
        size = size_before_cropping(feeder, transform) or shape[2:]
        warn_if_unprepared(feeder)

        def read(path: Path) -> Image:
            image = read_bgr(path, shape[1], size)
            transform.shape_of(image.shape, str(path))
            return image

        def collate(images: Sequence[Image], _: Any) -> Pair:
            batch = torch.from_numpy(np.repeat(np.stack(images), copies, 0))
            return {feeder.tops[0]: batch, "outputs": outputs}, None

        pipeline = Pipeline(each_key(read), lambda x, rng: (transform(x, rng), None), collate)
        return pipeline.batches(paths, 1 if is_mixing or copies > 1 else shape[0])

    def for_rows(self, path: Path) -> tuple[list[LoadBatch], int]:
        """Return the rows of an HDF5 file in batches, and their count. It needs no labels."""
        layout, feeder = self._layout, self._layout.feeders[0]
        found = self._class_scores if self.sample_classes else None
        needed = layout.needed_for([found.scores]) if found else set()
        if not found or needed.intersection(layout.inputs).difference(feeder.tops):
            raise layout.net.error(
                None,
                "this net does not turn the rows of one data layer into a score for each class. "
                "Run it from Python, with fl.load.",
            )
        block = feeder.block.without("top", "hdf5_data_param")
        tops = {
            t: name for t, name in zip(feeder.tops, feeder.block["top"], strict=True) if t in needed
        }
        for name in tops.values():
            block.add("top", name)
        rows, errors = (
            Hdf5Rows(layout, InputLayer(block, "HDF5Data", [*tops]), (), path),
            ErrorList(),
        )
        rows.check(len(rows), {}, errors)
        errors.require_none()

        def load(start: int) -> Batch:
            inputs = dict(zip(tops, rows.take(range(start, start + rows.batch_size)), strict=True))
            size = min(rows.batch_size, len(rows) - start)
            return Batch(Inputs((), {**inputs, "outputs": [found.scores]}), None, size)

        return [partial(load, start) for start in range(0, len(rows), rows.batch_size)], len(rows)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return weighted_total(self._layout.loss_weights, outputs)

    def infer(self, model: Callable[..., Any], batch: Batch) -> dict[str, Tensor]:
        """Return the values that the batch asks for, by their names."""
        given, names = super().infer(model, batch), batch.inputs.kwargs["outputs"]
        return dict(zip(names, [given] if isinstance(given, Tensor) else given, strict=True))

    def measure(self, outputs: dict[str, Tensor], targets: Any) -> dict[str, Any]:
        means, hits, ranks = {}, {}, torch.empty(0)
        for value, name in self._reported.items():
            elements = outputs[value].flatten().tolist()
            for index, element in enumerate(elements):
                means[f"{name}[{index}]" if len(elements) > 1 else name] = element
        if (found := self._class_scores) and (found.labels or targets is not None):
            labels = outputs[found.labels] if found.labels else targets
            ranks, _ = found.layer.ranks(outputs[found.scores], labels)
            depths = (1, 5) if found.classes.limit > 5 else (1,)
            hits = {f"top{k}": int((ranks < k).sum()) for k in depths}
        return {"means": means, "hits": hits, "labels": len(ranks)}

    def summarize(self, parts: Sequence[Any], sizes: Sequence[int]) -> dict[str, float]:
        labels = max(1, sum(part["labels"] for part in parts))
        accuracy = {k: sum(part["hits"][k] for part in parts) / labels for k in parts[0]["hits"]}
        means = super().summarize([part["means"] for part in parts], sizes)
        return accuracy | {name: mean for name, mean in means.items() if name not in accuracy}

    def describe(self, parts: Sequence[Any], sizes: Sequence[int]) -> Summary:
        if not (scores := self.summarize(parts, sizes)):
            problem = "it has no score to report. Add an Accuracy or a loss layer."
            raise self._layout.net.error(None, problem)
        return scores_table(scores, sum(sizes), "samples")

    def predict(self, outputs: dict[str, Tensor], threshold: float) -> list[list[Label]]:
        ((name, scores),) = outputs.items()
        rows = scores.reshape(-1, self.sample_classes or 1).float()
        is_softmax = any(x.type == "Softmax" and x.node == name for x in self._layout.layers)
        chances = rows if is_softmax else rows.softmax(1)
        return [best_classes(row, self.classes, threshold) for row in chances]

    def annotate(self, outputs: dict[str, Tensor], targets: Any) -> list[Annotation]:
        if not ((found := self._class_scores) and (count := self.image_classes)):
            return []
        labels = outputs[found.labels] if found.labels else targets
        truth = [] if labels is None else labels.flatten().long().tolist()
        rows = enumerate(outputs[found.scores].reshape(-1, count))
        return [annotation(truth[n : n + 1], as_probabilities(row), None) for n, row in rows]


def warn_if_unprepared(feeder: InputLayer) -> None:
    if not feeder.has_transform:
        warn(
            f"{feeder.block.where()}: this net does not say how its images were prepared, so they "
            "go in as BGR from 0 to 255. If training subtracted a mean or scaled them, give its "
            "net, or copy its transform_param into an Input layer."
        )


def _find_class_scores(layout: Layout) -> ClassScores | None:
    """Take the inputs of the last Accuracy or else SoftmaxWithLoss, or else the only output."""
    layers = [layer for layer in layout.layers if layer.type == "Accuracy"]
    layers = layers or [layer for layer in layout.layers if layer.type == "SoftmaxWithLoss"]
    labels = None
    if layers:
        (scores, labels), module = layers[-1].bottoms, layers[-1].module()
        assert isinstance(module, ByClass)
    else:
        (scores, *others), module = layout.outputs, ByClass(1, None, 1)
        shape = layout.shapes[scores]
        if others or len(shape) < 2 or math.prod(shape[2:]) != 1:
            return None
    reader = f"{quoted(scores)} in {layout.net.path}"
    classes = LabelRange(layout.shapes[scores][module.axis], module.ignored, reader)
    return ClassScores(scores, labels, module, classes)


def size_before_cropping(feeder: InputLayer, transform: Transform) -> Sequence[int] | None:
    if transform.settings["mean_file"]:
        return transform.mean.shape[1:]
    if size := new_size(feeder.block["image_data_param"]):
        return size
    if transform.crop and feeder.type == "Data":
        with suppress(FormatError):
            return open_source(feeder.block, "Data", ErrorList()).read([0])[0].image.shape[1:]
    return None
