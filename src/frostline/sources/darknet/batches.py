"""Make Darknet's training batches. Each sample depends on the seed and its number alone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from frostline.codecs.cfg import Section
from frostline.data.datasets.image_list import ImageList
from frostline.data.pipeline import Batch, Pair, Pipeline, each_key
from frostline.data.transforms import darknet as transforms
from frostline.data.transforms.darknet import (
    BoxAugmentation,
    BoxSample,
    ClassAugmentation,
    Size,
    random_scale,
)
from frostline.data.views import FixedViews
from frostline.engine.executor import Inputs
from frostline.errors import PlanError, some
from frostline.run.batches import IndexedBatches
from frostline.sources.darknet.objective import class_targets
from frostline.sources.darknet.tasks import Classifier, DarknetTask, Detector
from frostline.tasks.heads import DetectionTargets

_SAMPLES, _SIZES, _VIEWS, _PAIRS = 1, 2, 3, 4  # These number separate random streams.
_MIXUP, _CUTMIX, _MOSAIC, _CUTMIX_OR_MOSAIC = 1, 2, 3, 4  # These are the values of `mixup`.
_OBJECTS_IN_AN_IMAGE = 4096  # Its square is the last whole number that float32 counts to.
_UPDATES_PER_SIZE = 10
_LAST_UPDATES_AT_FULL_SIZE = 100


class TrainingBatches(ABC):
    """Images are drawn with replacement, as in Darknet, which has no epochs. A sample's key is a
    list of images, since a mosaic joins several. The constructor reads only the .cfg."""

    def __init__(self, task: DarknetTask, seed: int, first_step: int) -> None:
        self._network, self._seed, self._first_step = task.network, seed, first_step
        self._outputs, self._is_fixed = task.objective.outputs, False
        self._mixing = _mixing(self._network.net)

    def source(self, data: ImageList, workers: int, views: int | None = None) -> IndexedBatches:
        """With `views`, each image has so many augmentations, which are drawn once."""
        make, distinct = partial(self.batch, data), None
        if views := 1 if self._is_fixed else views:
            make = partial(self._from_views, data, views, FixedViews(partial(self._view, data)))
            first = self._first_step
            sizes = {self.size(step) for step in range(first, first + 1000, _UPDATES_PER_SIZE)}
            distinct = len(data) * views * len(sizes)
        return IndexedBatches(
            make=make,
            samples=self._network.batch,
            batch=self._network.mini_batch,
            first_step=self._first_step,
            workers=workers,
            distinct=distinct,
        )

    def size(self, step: int) -> Size:
        """Return the input's width and height after `step` updates."""
        return self._network.size

    def batch(self, data: ImageList, step: int, positions: range) -> Batch:
        rngs = self._rngs(step, positions)
        keys = [self._draw(len(data), rng) for rng in rngs]
        pipeline = self._pipeline(data, self.size(step), self._seen(step, positions))
        return pipeline.batch(keys, rngs, _origin(data, keys))

    def _pipeline(self, data: ImageList, size: Size, seen: int) -> Pipeline:
        read = each_key(lambda key: [data[index] for index in key])
        return Pipeline(read, partial(self._augment, size), partial(self._collate, size, seen))

    def _collate(self, size: Size, seen: int, images: Sequence[Any], labels: Sequence[Any]) -> Pair:
        # The batch stays in the decoder's layout, which is channels-last.
        stacked = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
        return Inputs((stacked,), {"outputs": self._outputs}), self._targets(labels, size, seen)

    def _from_views(
        self, data: ImageList, count: int, views: FixedViews, step: int, positions: range
    ) -> Batch:
        width, height = size = self.size(step)
        rngs = self._rngs(step, positions)
        names = [(int(rng.integers(len(data))), int(rng.integers(count)), size) for rng in rngs]
        images, found = views.batch(names, (self._network.channels, height, width))
        labels, keys = zip(*found, strict=True)
        targets = self._targets(labels, size, self._seen(step, positions))
        inputs = Inputs((images,), {"outputs": self._outputs})
        return Batch(inputs, targets, len(positions), _origin(data, keys))

    def _view(self, data: ImageList, name: tuple[int, int, Size]) -> Pair:
        index, view, size = name
        rng = np.random.default_rng([self._seed, _VIEWS, index, view])
        key = self._draw(len(data), rng, index)
        ((image, labels),) = self._pipeline(data, size, 0).samples([key], [rng])
        return image, (labels, key)

    def _rngs(self, step: int, positions: range) -> list[Generator]:
        before = step * self._network.batch
        return [np.random.default_rng([self._seed, _SAMPLES, before + at]) for at in positions]

    def _seen(self, step: int, positions: range) -> int:
        return step * self._network.batch + positions.stop

    def _draw(self, count: int, rng: Generator, first: int | None = None) -> list[int]:
        """Draw the images of one sample from so many. `first` fixes the first of them."""
        mixing = self._mixing if self._mixing and rng.random() < 0.5 else 0
        if mixing == _CUTMIX_OR_MOSAIC:
            mixing = rng.choice([_CUTMIX, _MOSAIC])
        joined = 4 if mixing == _MOSAIC else 2 if mixing else 1
        indices = [int(rng.integers(count)) for _ in range(joined)]
        return indices if first is None else [first, *indices[1:]]

    @abstractmethod
    def _augment(self, size: Size, samples: Sequence[Pair], rng: Generator) -> Pair: ...

    @abstractmethod
    def _targets(
        self, labels: Sequence[Any], size: Size, seen: int
    ) -> DetectionTargets | Tensor: ...


class BoxBatches(TrainingBatches):
    def __init__(self, detector: Detector, seed: int, first_step: int) -> None:
        super().__init__(detector, seed, first_step)
        net, head = self._network.net, detector.last_head
        self._augmentation = BoxAugmentation(
            size=self._network.size,
            **_colour_and_flip(net),
            jitter=head.number("jitter", 0.2, least=0, most=1),
            resize=head.number("resize", 1, least=0.01, most=100),
            letter_box=detector.letter_box,
            mosaic_bound=net.flag("mosaic_bound"),
            most_labels=head.integer("max", 200, least=1),
            gaussian_noise=net.integer("gaussian_noise", 0),
        )
        self._mixing = {_CUTMIX: 0, _CUTMIX_OR_MOSAIC: _MOSAIC}.get(self._mixing, self._mixing)
        self._is_fixed = not self._mixing and self._augmentation.is_fixed
        spread = head.number("random", 0, least=0, most=10)
        if 0 < spread < 0.1:
            raise head.error("random", "is out of range. Use 0, 1, or a factor such as 1.5.")
        self._spread = 1.4 if spread == 1 else spread
        self._resize_step = net.integer("resize_step", 32, least=1)
        self._max_batches = net.integer("max_batches", 0)
        largest = self._scaled(max(self._spread, 1 / self._spread)) if spread else self.size(0)
        self._network.require_room(largest)

    def size(self, step: int) -> Size:
        """With `random=`, the size is drawn anew every ten updates."""
        if not self._spread:
            return self._network.size
        drawn_at = step - (step - self._first_step) % _UPDATES_PER_SIZE
        is_late = drawn_at > self._max_batches - _LAST_UPDATES_AT_FULL_SIZE
        if drawn_at == self._first_step or is_late:
            return self._scaled(self._spread)
        rng = np.random.default_rng([self._seed, _SIZES, drawn_at])
        return self._scaled(random_scale(self._spread, rng))

    def _scaled(self, scale: float) -> Size:
        sides, unit = self._network.size, self._resize_step
        width, height = (int(scale * side / unit + 1.5) * unit for side in sides)
        return sides if scale < 1 and (width > sides[0] or height > sides[1]) else (width, height)

    def _augment(self, size: Size, samples: Sequence[Pair], rng: Generator) -> Pair:
        boxed = [(pixels, boxes) for pixels, (boxes, _) in samples]
        return _joined(replace(self._augmentation, size=size), boxed, rng)

    def _targets(self, labels: Sequence[Any], size: Size, seen: int) -> DetectionTargets:
        rows = [np.insert(boxes, 0, slot, axis=1) for slot, boxes in enumerate(labels)]
        return DetectionTargets(torch.from_numpy(np.concatenate(rows)), size, seen)


class ObjectBatches(BoxBatches):
    """Numbers the objects, for a [contrastive] loss. With `contrastive=1` in [net], each two
    samples in a row show the same images."""

    def source(self, data: ImageList, workers: int, views: int | None = None) -> IndexedBatches:
        if views:
            raise PlanError(
                f"{self._network.path}: contrastive training draws its own views. Omit --views."
            )
        self._is_fixed = False
        return super().source(data, workers)

    def batch(self, data: ImageList, step: int, positions: range) -> Batch:
        net, size, keys, samples = self._network.net, self.size(step), [], []
        for at, rng in zip(positions, self._rngs(step, positions), strict=True):
            pair = [self._seed, _PAIRS, step, at // 2 if net.flag("contrastive") else at]
            images, window, colour = np.random.default_rng(pair).spawn(3)
            augmentation = replace(
                self._augmentation,
                size=size,
                window_rng=None if net.flag("contrastive_jit_flip") else window,
                colour_rng=None if net.flag("contrastive_color") else colour,
            )
            keys.append(self._draw(len(data), images))
            samples.append(_joined(augmentation, [_numbered(data, i) for i in keys[-1]], rng))
        seen = self._seen(step, positions)
        inputs, targets = self._collate(size, seen, *zip(*samples, strict=True))
        return Batch(inputs, targets, len(positions), _origin(data, keys))


def _numbered(data: ImageList, index: int) -> BoxSample:
    pixels, (boxes, _) = data[index]
    numbers = index % _OBJECTS_IN_AN_IMAGE * _OBJECTS_IN_AN_IMAGE + np.arange(len(boxes))
    return pixels, np.column_stack([boxes, numbers]).astype(np.float32)


def _joined(augmentation: BoxAugmentation, samples: Sequence[BoxSample], rng: Generator) -> Pair:
    if len(samples) == 1:
        image, boxes = augmentation(samples[0], rng)
    else:
        join = augmentation.mosaic if len(samples) == 4 else augmentation.mixup
        image, boxes = join(samples, rng)
    return augmentation.degrade(image, boxes, rng), boxes


class ClassBatches(TrainingBatches):
    def __init__(self, classifier: Classifier, seed: int, first_step: int) -> None:
        super().__init__(classifier, seed, first_step)
        net, size = self._network.net, self._network.size
        self._augmentation = ClassAugmentation(
            size=size,
            **_colour_and_flip(net),
            min_crop=net.integer("min_crop", size[0], least=1),
            max_crop=net.integer("max_crop", 2 * size[0], least=1),
            angle=net.number("angle", 0, least=-360, most=360),
            aspect=net.number("aspect", 1, least=0.01, most=100),
        )
        self._class_count = classifier.class_count
        self._smoothing = net.number("label_smooth_eps", 0, least=0, most=1)
        self._network.require_room(size)

    def _draw(self, count: int, rng: Generator, first: int | None = None) -> list[int]:
        return super()._draw(count, rng, first) if self._mixing or first is None else [first]

    def _augment(self, size: Size, samples: Sequence[Pair], rng: Generator) -> Pair:
        """The label is a list with each image's classes and its share."""
        images = [self._augmentation(pixels, rng) for pixels, _ in samples]
        image, shares = images[0], [1.0]
        if len(images) == 4:
            image, shares = transforms.mosaic(images, rng)
        elif len(images) == 2:
            mix = transforms.mixup if self._mixing == _MIXUP else transforms.cutmix
            image, shares = mix(images, rng)
        label = [(classes, share) for (_, classes), share in zip(samples, shares, strict=True)]
        return self._augmentation.degrade(image, rng), label

    def _targets(self, labels: Sequence[Any], size: Size, seen: int) -> Tensor:
        rows = []
        for label in labels:
            classes, shares = zip(*label, strict=True)
            each = class_targets(classes, self._class_count, self._smoothing)
            rows.append((torch.tensor(shares)[:, None] * each).sum(0))
        return torch.stack(rows)


def batches_for(task: Detector | Classifier, seed: int, first_step: int) -> TrainingBatches:
    if isinstance(task, Classifier):
        return ClassBatches(task, seed, first_step)
    network = task.network
    if network.net.flag("contrastive") or any(s.name == "contrastive" for s in network.sections):
        return ObjectBatches(task, seed, first_step)
    return BoxBatches(task, seed, first_step)


def _mixing(net: Section) -> int:
    """Return how half of the samples are mixed. `cutmix` and `mosaic` outrank `mixup`."""
    if net.flag("mosaic"):
        return _CUTMIX_OR_MOSAIC if net.flag("cutmix") else _MOSAIC
    return _CUTMIX if net.flag("cutmix") else net.integer("mixup", 0, most=_CUTMIX_OR_MOSAIC)


def _origin(data: ImageList, keys: Sequence[Sequence[int]]) -> str:
    names = dict.fromkeys(str(data.paths[index]) for key in keys for index in key)
    return some(names, len(names))


def _colour_and_flip(net: Section) -> dict[str, Any]:
    scales = {key: net.number(key, 1, least=0.01, most=100) for key in ("saturation", "exposure")}
    hue, blur = net.number("hue", 0, least=0, most=1), net.integer("blur", 0, most=1000)
    return {"flip": net.flag("flip", True), "hue": hue, "blur": blur, **scales}
