"""Training batches. Each sample depends on the seed and its number alone."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from frostline.codecs.cfg import Section
from frostline.codecs.labels import Boxes
from frostline.data.augment import Augmentation, ClassAugmentation, Picture, Size, random_scale
from frostline.data.classification import ClassificationSet
from frostline.data.detection import DetectionSet
from frostline.data.listing import ImageList
from frostline.engine.executor import Inputs
from frostline.errors import some
from frostline.formats.darknet.classifier import Classifier
from frostline.formats.darknet.detector import Detector
from frostline.formats.darknet.network import Network
from frostline.formats.darknet.objective import Objective
from frostline.run.feeds import Batch, Drawn
from frostline.run.views import Views
from frostline.tasks.classes import targets
from frostline.tasks.heads import Truth

_SAMPLES, _SIZES, _VIEWS = 1, 2, 3  # Separate random streams.
_UPDATES_PER_SIZE = 10
_LAST_UPDATES_AT_FULL_SIZE = 100

D = TypeVar("D", bound=ImageList)
_Sample = tuple[Picture, Any, list[int]]
"""A picture, its labels, and the images that it was made of."""


class Batches(ABC, Generic[D]):
    """Making one reads the .cfg's settings, and needs no data yet."""

    def __init__(self, network: Network, seed: int, first_step: int) -> None:
        self._network, self._seed, self._first_step = network, seed, first_step
        self._is_fixed = False
        self.objective = Objective(network)

    def feed(self, data: D, workers: int, views: int | None = None) -> Drawn:
        """With `views`, each image has so many augmentations, drawn once."""
        make, distinct = partial(self.batch, data), None
        if views := 1 if self._is_fixed else views:
            make = partial(self._of_views, data, views, Views(partial(self._view, data)))
            first = self._first_step
            sizes = {self.size(step) for step in range(first, first + 1000, _UPDATES_PER_SIZE)}
            distinct = len(data) * views * len(sizes)
        return Drawn(
            make=make,
            samples=self._network.batch,
            batch=self._network.mini_batch,
            first_step=self._first_step,
            workers=workers,
            distinct=distinct,
        )

    def size(self, step: int) -> Size:
        """The input's width and height after `step` updates."""
        return self._network.size

    def batch(self, data: D, step: int, positions: range) -> Batch:
        """Images are drawn with replacement, as in Darknet, which has no epochs."""
        width, height = size = self.size(step)
        images = np.empty((len(positions), height, width, self._network.channels), np.float32)
        about = []
        for slot, random in enumerate(self._streams(step, positions)):
            images[slot], *rest = self._sample(data, size, random, None)
            about.append(rest)
        # Left in the decoder's layout, which is channels-last.
        return self._batch(
            data, torch.from_numpy(images).permute(0, 3, 1, 2), about, step, positions
        )

    def _of_views(self, data: D, count: int, views: Views, step: int, positions: range) -> Batch:
        width, height = size = self.size(step)
        streams = self._streams(step, positions)
        names = [(int(r.integers(len(data))), int(r.integers(count)), size) for r in streams]
        pictures, about = views.batch(names, (self._network.channels, height, width))
        return self._batch(data, pictures, about, step, positions)

    def _view(self, data: D, name: tuple[int, int, Size]) -> tuple[Picture, Any]:
        index, view, size = name
        random = np.random.default_rng([self._seed, _VIEWS, index, view])
        picture, *rest = self._sample(data, size, random, index)
        return picture, rest

    def _streams(self, step: int, positions: range) -> list[Generator]:
        before = step * self._network.batch
        return [np.random.default_rng([self._seed, _SAMPLES, before + at]) for at in positions]

    def _batch(
        self, data: D, pictures: Any, about: list[Any], step: int, positions: range
    ) -> Batch:
        """`about` has each sample's labels, and the images that it was made of."""
        names = [str(data.paths[index]) for _, indices in about for index in indices]
        seen = step * self._network.batch + positions.stop
        return Batch(
            Inputs((pictures,), {"outputs": self.objective.outputs}),
            self._targets([labels for labels, _ in about], self.size(step), seen),
            len(positions),
            some(dict.fromkeys(names), len(names)),
        )

    @abstractmethod
    def _sample(self, data: D, size: Size, random: Generator, index: int | None) -> _Sample:
        """Of the image at `index`, or of one that is drawn."""

    @abstractmethod
    def _targets(self, labels: list[Any], size: Size, seen: int) -> Truth | Tensor: ...


class BoxBatches(Batches[DetectionSet]):
    def __init__(self, detector: Detector, seed: int, first_step: int) -> None:
        super().__init__(detector.network, seed, first_step)
        net, head = self._network.net, detector.last_head
        self._augment = Augmentation(
            **_looks(net),
            jitter=head.number("jitter", 0.2, least=0, most=1),
            resize=head.number("resize", 1, least=0.01, most=100),
            letter_box=detector.letter_box,
            mosaic_bound=net.flag("mosaic_bound"),
            most_labels=head.integer("max", 200, least=1),
        )
        mixup = net.integer("mixup", 0, most=1)
        self._joined = 4 if net.flag("mosaic") else 2 if mixup else 1
        self._is_fixed = self._joined == 1 and self._augment.is_fixed
        spread = head.number("random", 0, least=0, most=10)
        if 0 < spread < 0.1:
            raise head.error("random", "is out of range. Use 0, 1, or a factor such as 1.5.")
        self._spread = 1.4 if spread == 1 else spread
        self._grain = net.integer("resize_step", 32, least=1)
        self._max_batches = net.integer("max_batches", 0)
        largest = self._scaled(max(self._spread, 1 / self._spread)) if spread else self.size(0)
        self._network.require_room(largest)

    def size(self, step: int) -> Size:
        """`random=` draws it anew every ten updates."""
        if not self._spread:
            return self._network.size
        drawn_at = step - (step - self._first_step) % _UPDATES_PER_SIZE
        is_late = drawn_at > self._max_batches - _LAST_UPDATES_AT_FULL_SIZE
        if drawn_at == self._first_step or is_late:
            return self._scaled(self._spread)
        random = np.random.default_rng([self._seed, _SIZES, drawn_at])
        return self._scaled(random_scale(self._spread, random))

    def _scaled(self, scale: float) -> Size:
        sides = self._network.size
        width, height = (int(scale * side / self._grain + 1.5) * self._grain for side in sides)
        return sides if scale < 1 and (width > sides[0] or height > sides[1]) else (width, height)

    def _sample(
        self, data: DetectionSet, size: Size, random: Generator, index: int | None
    ) -> _Sample:
        count = self._joined if self._joined > 1 and random.random() < 0.5 else 1
        indices = [int(random.integers(len(data))) for _ in range(count)]
        indices[0] = indices[0] if index is None else index
        samples = [(data.pixels(number), data.boxes[number]) for number in indices]
        if count == 1:
            return *self._augment(*samples[0], size, random), indices
        join = self._augment.mosaic if count == 4 else self._augment.mixup
        return *join(samples, size, random), indices

    def _targets(self, labels: list[Boxes], size: Size, seen: int) -> Truth:
        rows = [np.insert(boxes, 0, slot, axis=1) for slot, boxes in enumerate(labels)]
        return Truth(torch.from_numpy(np.concatenate(rows)), size, seen)


class ClassBatches(Batches[ClassificationSet]):
    def __init__(self, classifier: Classifier, seed: int, first_step: int) -> None:
        super().__init__(classifier.network, seed, first_step)
        net, (width, _) = self._network.net, self._network.size
        self._augment = ClassAugmentation(
            **_looks(net),
            min_crop=net.integer("min_crop", width, least=1),
            max_crop=net.integer("max_crop", 2 * width, least=1),
            angle=net.number("angle", 0, least=-360, most=360),
            aspect=net.number("aspect", 1, least=0.01, most=100),
        )
        self._classes = classifier.classes
        self._smoothing = net.number("label_smooth_eps", 0, least=0, most=1)
        self._network.require_room(self._network.size)

    def _sample(
        self, data: ClassificationSet, size: Size, random: Generator, index: int | None
    ) -> _Sample:
        index = int(random.integers(len(data))) if index is None else index
        return self._augment(data.pixels(index), size, random), data.kinds[index], [index]

    def _targets(self, labels: list[tuple[int, ...]], size: Size, seen: int) -> Tensor:
        return targets(labels, self._classes, self._smoothing)


def _looks(net: Section) -> dict[str, Any]:
    scales = {key: net.number(key, 1, least=0.01, most=100) for key in ("saturation", "exposure")}
    return {"flip": net.flag("flip", True), "hue": net.number("hue", 0, least=0, most=1), **scales}
