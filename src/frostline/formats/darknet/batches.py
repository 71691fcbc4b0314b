"""A detector's training batches. Each depends on the seed and its position alone."""

import numpy as np
import torch

from frostline.data.augment import Augmentation, random_scale
from frostline.data.detection import DetectionSet
from frostline.engine.executor import Inputs
from frostline.errors import some
from frostline.formats.darknet.detector import Detector
from frostline.run.feeds import Batch, Drawn
from frostline.tasks.heads import Truth

_SAMPLES, _SIZES = 1, 2  # Separate random streams.
_UPDATES_PER_SIZE = 10
_LAST_UPDATES_AT_FULL_SIZE = 100


class Batches:
    def __init__(self, detector: Detector, data: DetectionSet, seed: int, first_step: int) -> None:
        self._network, self._data, self._seed = detector.network, data, seed
        self._first_step = first_step
        net, head = self._network.net, detector.last_head
        self._augment = Augmentation(
            jitter=head.number("jitter", 0.2, least=0, most=1),
            resize=head.number("resize", 1, least=0.01),
            flip=net.flag("flip", default=True),
            hue=net.number("hue", 0, least=0, most=1),
            saturation=net.number("saturation", 1, least=0.01),
            exposure=net.number("exposure", 1, least=0.01),
            letter_box=detector.letter_box,
            most_labels=head.integer("max", 200, least=1),
        )
        spread = head.number("random", 0, least=0, most=10)
        self._spread = 1.4 if spread == 1 else spread
        self._grain = net.integer("resize_step", 32, least=1)
        self._max_batches = net.integer("max_batches", 0)

    def feed(self, workers: int) -> Drawn:
        sizes = {"samples": self._network.batch, "batch": self._network.mini_batch}
        return Drawn(make=self.batch, **sizes, first_step=self._first_step, workers=workers)

    def size(self, step: int) -> tuple[int, int]:
        """The input's width and height after `step` updates. `random=` draws it anew every ten."""
        sides = self._network.size
        if not self._spread:
            return sides
        drawn_at = step - (step - self._first_step) % _UPDATES_PER_SIZE
        scale = random_scale(self._spread, np.random.default_rng([self._seed, _SIZES, drawn_at]))
        if (
            drawn_at == self._first_step
            or drawn_at > self._max_batches - _LAST_UPDATES_AT_FULL_SIZE
        ):
            scale = self._spread
        width, height = (int(scale * side / self._grain + 1.5) * self._grain for side in sides)
        return sides if scale < 1 and (width > sides[0] or height > sides[1]) else (width, height)

    def batch(self, step: int, positions: range) -> Batch:
        """Images are drawn with replacement, as in Darknet, which has no epochs."""
        network, count = self._network, len(positions)
        width, height = size = self.size(step)
        images = np.empty((count, height, width, network.channels), dtype=np.float32)
        labels, names = [], []
        for slot, position in enumerate(positions):
            random = np.random.default_rng([self._seed, _SAMPLES, step * network.batch + position])
            index = int(random.integers(len(self._data)))
            sample = self._data.pixels(index), self._data.boxes[index]
            images[slot], boxes = self._augment(*sample, size, random)
            names.append(str(self._data.paths[index]))
            labels.append(np.insert(boxes, 0, slot, axis=1))
        # Left in the decoder's layout, which is channels-last.
        inputs = torch.from_numpy(images).permute(0, 3, 1, 2)
        return Batch(
            Inputs((inputs,), {"outputs": network.head_inputs}),
            Truth(
                torch.from_numpy(np.concatenate(labels)),
                size,
                seen=step * network.batch + positions.stop,
            ),
            count,
            some(dict.fromkeys(names), count),
        )
