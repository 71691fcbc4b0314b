"""Crop and augment images as Caffe2 does. They are `[row, column, channel]`, in BGR or grey."""

import io
import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from frostline.data import decoding
from frostline.data.transforms.images import centre_of

Image = NDArray[Any]

_LUMA = np.array([0.114, 0.587, 0.299], np.float32)
# ImageNet's principal colours as columns, with rows for blue, green and red; and their weights.
_COLOUR_AXES = np.array(
    [[-0.5836, -0.6948, 0.4203], [-0.5808, -0.0045, -0.8140], [-0.5675, 0.7192, 0.4009]]
)
_COLOUR_SPREADS = 255 * np.array([0.2175, 0.0188, 0.0045])


def decode(file: bytes, channels: int) -> Image | None:
    """Return the image, or None unless the bytes are an image file."""
    return decoding.decode(io.BytesIO(file), channels, "A record's image")


def with_channels(image: Image, channels: int) -> Image:
    if image.shape[2] == channels:
        return image
    change = cv2.COLOR_GRAY2BGR if channels == 3 else cv2.COLOR_BGR2GRAY
    return np.atleast_3d(cv2.cvtColor(np.ascontiguousarray(image), change))


@dataclass(frozen=True)
class Cropping:
    """Bring the shorter side to `side`, or both with `warp`, and cut out a square of `crop`."""

    crop: int
    side: int
    warp: bool = False
    only_enlarge: bool = False
    mirror: bool = False
    any_area: bool = False
    """If so, training scales a random part of the image to the crop instead."""

    def centre(self, image: Image) -> Image:
        return centre_of(self._scaled(image), self.crop, self.crop)

    def random(self, image: Image, rng: Generator) -> Image:
        part = _some_area(image, rng) if self.any_area else None
        if part is None:
            part = _cut(self._scaled(image), self.crop, self.crop, rng)
        part = _resized(part, self.crop, self.crop)
        return part[:, ::-1] if self.mirror and rng.random() < 0.5 else part

    def _scaled(self, image: Image) -> Image:
        height, width = image.shape[:2]
        shorter = min(height, width)
        if self.only_enlarge and shorter >= self.side:
            return image
        if self.warp:
            return _resized(image, self.side, self.side)
        return _resized(image, height * self.side // shorter, width * self.side // shorter)


def jitter(image: Image, ranges: tuple[float, float, float], rng: Generator) -> Image:
    """Change saturation, brightness and contrast, each within its range, in a random order."""
    for index in rng.permutation(3):
        grey = (image @ _LUMA)[..., None]
        neutral = (grey, 0, grey.mean())[index]
        image = neutral + (image - neutral) * (1 + rng.uniform(-1, 1) * ranges[index])
    return image


def relight(image: Image, deviation: float, rng: Generator) -> Image:
    """Add AlexNet's lighting noise (Krizhevsky et al., 2012)."""
    return image + _COLOUR_AXES @ (_COLOUR_SPREADS * rng.normal(0, deviation, 3))


def _some_area(image: Image, rng: Generator) -> Image | None:
    """Return Inception's crop (Szegedy et al., 2015), or None if ten tries find none that fits."""
    for _ in range(10):
        area, ratio = rng.uniform(0.08, 1) * math.prod(image.shape[:2]), rng.uniform(3 / 4, 4 / 3)
        height, width = int(math.sqrt(area / ratio)), int(math.sqrt(area * ratio))
        if 0 < height <= image.shape[0] and 0 < width <= image.shape[1]:
            return _cut(image, height, width, rng)
    return None


def _cut(image: Image, height: int, width: int, rng: Generator) -> Image:
    top, left = rng.integers(0, [image.shape[0] - height + 1, image.shape[1] - width + 1])
    return image[top : top + height, left : left + width]


def _resized(image: Image, height: int, width: int) -> Image:
    if image.shape[:2] == (height, width):
        return image
    dense = np.ascontiguousarray(image)
    return np.atleast_3d(cv2.resize(dense, (width, height), interpolation=cv2.INTER_AREA))
