"""Darknet's augmentation for detectors. All randomness is an argument."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from frostline.codecs.labels import Boxes
from frostline.data.images import Pixels

Picture = NDArray[np.float32]
"""`[row, column, channel]`, from 0 to 1."""

_SMALLEST_WINDOW = 0.05


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Named as in the .cfg. The defaults change nothing."""

    jitter: float = 0.0
    resize: float = 1.0
    flip: bool = False
    hue: float = 0.0
    saturation: float = 1.0
    exposure: float = 1.0
    letter_box: bool = False
    most_labels: int = 200

    def __call__(
        self, pixels: Pixels, boxes: Boxes, size: tuple[int, int], random: Generator
    ) -> tuple[Picture, Boxes]:
        whole = np.array([pixels.shape[1], pixels.shape[0]])
        corner, extent = self._window(whole, size, random)
        mirror = self.flip and random.random() < 0.5
        picture = recolour(
            _cut(pixels, corner, extent, size, mirror),
            random.uniform(-self.hue, self.hue),
            random_scale(self.saturation, random),
            random_scale(self.exposure, random),
        )
        boxes = _follow(random.permutation(boxes), corner / whole, extent / whole, size, mirror)
        return picture, boxes[: self.most_labels]

    def _window(
        self, whole: NDArray[np.int64], size: tuple[int, int], random: Generator
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Its top left corner and its size, in pixels. It may reach outside the image."""
        # Rows: left and top, then right and bottom. A positive margin cuts in.
        margins = np.trunc(random.uniform(-self.jitter, self.jitter, (2, 2)) * whole)
        if self.resize != 1:
            ends = (1 - self.resize) / 2 if self.resize > 1 else 0, (1 - 1 / self.resize) / 2
            margins += np.trunc(random.uniform(min(ends), max(ends), (2, 1)) * whole)
        if self.letter_box:
            margins -= np.trunc(((whole / size).max() * np.array(size) - whole) / 2)
        extent = np.maximum(whole - margins.sum(0), np.ceil(whole * _SMALLEST_WINDOW))
        return margins[0], extent


def random_scale(limit: float, random: Generator) -> float:
    """Between 1 and `limit`, inverted half of the time."""
    scale = 1 + (limit - 1) * random.random()
    return scale if random.random() < 0.5 else 1 / scale


def recolour(picture: Picture, hue: float, saturation: float, exposure: float) -> Picture:
    """Shift the hue, scale saturation and value, and only then clamp. May reuse `picture`."""
    if picture.shape[2] == 3 and (hue, saturation) != (0, 1):
        # OpenCV's hue is in degrees. It wraps above 360, but not reliably below 0.
        change = np.array([[1, 0, 0, hue % 1 * 360], [0, saturation, 0, 0], [0, 0, exposure, 0]])
        cv2.cvtColor(picture, cv2.COLOR_RGB2HSV, dst=picture)
        cv2.cvtColor(cv2.transform(picture, change), cv2.COLOR_HSV2RGB, dst=picture)
    else:
        picture *= exposure
    return np.clip(picture, 0, 1, out=picture)


def _cut(
    pixels: Pixels,
    corner: NDArray[np.float64],
    extent: NDArray[np.float64],
    size: tuple[int, int],
    mirror: bool,
) -> Picture:
    """Crop, stretch and mirror in one pass. Outside the image is its mean colour."""
    (step_x, step_y), (x, y) = extent / size, corner
    if mirror:
        step_x, x = -step_x, x + extent[0]
    source = np.array([[step_x, 0, x + (step_x - 1) / 2], [0, step_y, y + (step_y - 1) / 2]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    cut = cv2.warpAffine(pixels, source, size, flags=flags, borderValue=cv2.mean(pixels))
    return np.multiply(cut, 1 / 255, dtype=np.float32).reshape(size[1], size[0], -1)


def _follow(
    boxes: Boxes,
    corner: NDArray[np.float64],
    extent: NDArray[np.float64],
    size: tuple[int, int],
    mirror: bool,
) -> Boxes:
    low, high = boxes[:, 1:3] - boxes[:, 3:] / 2, boxes[:, 1:3] + boxes[:, 3:] / 2
    was_inside = (high > 0).all(1) & (low < 1).all(1) & boxes[:, 1:3].any(1)
    low, high = (((edge - corner) / extent).clip(0, 1) for edge in (low, high))
    moved = np.column_stack([boxes[:, 0], (low + high) / 2, high - low])
    if mirror:
        moved[:, 1] = 1 - moved[:, 1]
    return moved[was_inside & (moved[:, 3:] * size >= 1).all(1)].astype(np.float32)
