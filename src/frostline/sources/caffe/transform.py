"""Apply `transform_param`: subtract the mean, scale, crop and mirror, in that order."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from frostline.codecs.caffemodel import read_mean
from frostline.codecs.prototxt import Block
from frostline.errors import FormatError
from frostline.sources.caffe.files import find
from frostline.sources.caffe.fillers import Shape

Image = NDArray[Any]
"""An image is `[channel, row, column]` in BGR, from 0 to 255 unless it was stored as floats."""


class Transform:
    def __init__(self, layer: Block, in_training: bool) -> None:
        self.settings = settings = layer["transform_param"]
        self.crop, self._scale = settings["crop_size"], np.float32(settings["scale"])
        self._mirrors, self._moves = settings["mirror"], in_training and bool(self.crop)
        self.is_random = self._mirrors or self._moves
        for one, other in (("mean_file", "mean_value"), ("force_color", "force_gray")):
            if settings[one] and settings[other]:
                raise settings.error(other, f"{one} and {other} are both given. Keep one.")
        self.channels = 3 if settings["force_color"] else 1 if settings["force_gray"] else None
        """An encoded image is decoded to so many channels, or else to its own."""

    @cached_property
    def mean(self) -> NDArray[np.float32]:
        if self.settings["mean_file"]:
            return read_mean(find(self.settings, "mean_file", "mean .binaryproto"))
        return np.array(self.settings["mean_value"] or [0], np.float32).reshape(-1, 1, 1)

    def shape_of(self, shape: Shape, origin: str) -> Shape:
        """Return the shape that an image of this shape gets, and check that it fits."""
        problem = None
        if self.settings["mean_file"] and self.mean.shape != shape:
            problem = (
                f"the mean_file is {list(self.mean.shape)}. Compute the mean of these images, or "
                "give mean_value"
            )
        elif len(self.mean) not in (1, shape[0]):
            problem = f"there are {len(self.mean)} of mean_value. Give one, or one for each channel"
        elif self.crop > min(shape[1:]):
            problem = f"crop_size is {self.crop}. Lower it, or use larger images"
        if problem:
            raise FormatError(
                f"{origin}: the image is {list(shape)}, but at {self.settings.where()} {problem}."
            )
        return (shape[0], self.crop, self.crop) if self.crop else shape

    def __call__(self, image: Image, rng: np.random.Generator | None) -> Image:
        """Transform the image. Without a generator, its centre is taken and not mirrored."""
        mean = self.mean
        if crop := self.crop:
            spare = (side - crop for side in image.shape[1:])
            top, left = (rng.integers(n + 1) if rng and self._moves else n // 2 for n in spare)
            window = np.s_[:, top : top + crop, left : left + crop]
            image, mean = image[window], mean[window] if mean.shape == image.shape else mean
        with np.errstate(all="ignore"):  # An overflow shows in the loss, which stops the run.
            image = (image - mean) * self._scale
        return image[..., ::-1] if rng and self._mirrors and rng.integers(2) else image
