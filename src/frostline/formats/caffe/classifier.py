"""Classify image files with a net, prepared as its first data or Input layer would."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline.codecs.problems import Problems
from frostline.errors import FormatError, warn
from frostline.formats.caffe.fillers import Shape
from frostline.formats.caffe.layout import Feeder, Layout
from frostline.formats.caffe.scoring import image_verdict_of
from frostline.formats.caffe.sources import new_size, open_source, read_bgr
from frostline.formats.caffe.transform import Transform


class Classifier:
    def __init__(self, layout: Layout) -> None:
        feeder, verdict = layout.feeders[0], image_verdict_of(layout)
        self._input, self._shape = feeder.tops[0], layout.shapes[feeder.tops[0]]
        if not verdict:
            raise layout.net.error(
                None,
                "this net does not turn a grey or colour image into one score for each class. Run "
                "it from Python, with fl.load.",
            )
        self._scores, self.classes = verdict.scores, verdict.classes.limit
        self._is_softmax = any(
            x.type == "Softmax" and x.node == self._scores for x in layout.layers
        )
        self._count = 1 if layout.of_one_sample() else self._shape[0]
        self._transform = Transform(feeder.block, in_training=False)
        self._size = self._size_before_cropping(feeder)
        warn_if_unprepared(feeder)

    @torch.no_grad()
    def probabilities(self, call: Callable[..., Any], path: Path) -> Tensor:
        image = read_bgr(path, self._shape[1], self._size)
        self._transform.shape_of(image.shape, str(path))
        batch = np.repeat(self._transform(image, None)[None], self._count, 0)
        scores = call(**{self._input: torch.from_numpy(batch)}, outputs=[self._scores])
        scores = scores.reshape(self._count, -1)[0].float().cpu()
        return scores if self._is_softmax else scores.softmax(0)

    def _size_before_cropping(self, feeder: Feeder) -> Shape:
        if self._transform.settings["mean_file"]:
            return self._transform.mean.shape[1:]
        if size := new_size(feeder.block["image_data_param"]):
            return size
        if self._transform.crop and feeder.type == "Data":
            with suppress(FormatError):
                return open_source(feeder.block, "Data", Problems()).read([0])[0].image.shape[1:]
        return self._shape[2:]


def warn_if_unprepared(feeder: Feeder) -> None:
    if feeder.type == "Input" and "transform_param" not in feeder.block:
        warn(
            f"{feeder.block.where()}: this net does not say how its images were prepared, so they "
            "go in as BGR from 0 to 255. If training subtracted a mean or scaled them, give its "
            "net, or copy its transform_param into an Input layer."
        )
