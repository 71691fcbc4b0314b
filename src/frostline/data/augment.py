"""Darknet's augmentation. All randomness is an argument."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from frostline.codecs.labels import Boxes
from frostline.data.images import Pixels

Picture = NDArray[np.float32]
"""`[row, column, channel]`, from 0 to 1."""
Sample = tuple[Pixels, Boxes]
Size = tuple[int, int]
"""Width and height."""
_Pair = NDArray[np.float64]
"""Along x, then along y."""

_SMALLEST_WINDOW = 0.05
_CUT_RANGE = 0.2, 0.8


@dataclass(frozen=True, kw_only=True)
class _Looks:
    """Named as in the .cfg. The defaults change nothing."""

    flip: bool = False
    hue: float = 0.0
    saturation: float = 1.0
    exposure: float = 1.0

    @property
    def is_fixed(self) -> bool:
        """Whether an image always gives the same picture."""
        return (self.flip, self.hue, self.saturation, self.exposure) == (False, 0, 1, 1)

    def _mirrors(self, random: Generator) -> bool:
        return self.flip and random.random() < 0.5

    def _recoloured(self, picture: Picture, random: Generator) -> Picture:
        hue = random.uniform(-self.hue, self.hue)
        saturation, exposure = (random_scale(s, random) for s in (self.saturation, self.exposure))
        return recolour(picture, hue, saturation, exposure)


class _Window(NamedTuple):
    """The part of an image that is stretched to the network's size. It may reach outside."""

    whole: _Pair
    margins: NDArray[np.float64]
    """In pixels. Rows: left and top, then right and bottom. A positive margin cuts in."""
    mirror: bool

    @property
    def extent(self) -> _Pair:
        return np.maximum(self.whole - self.margins.sum(0), np.ceil(self.whole * _SMALLEST_WINDOW))

    def cut(self, pixels: Pixels, size: Size, start: _Pair, part: Size) -> Picture:
        """So much of the stretched window as `part`, from `start`, in one pass. Outside the image
        is its mean colour."""
        step, corner = self.extent / size, self.margins[0].copy()
        if self.mirror:
            step[0], corner[0] = -step[0], corner[0] + self.extent[0]
        source = np.column_stack([np.diag(step), corner + start * step + (step - 1) / 2])
        return _warp(pixels, source, part, cv2.mean(pixels))

    def follow(self, boxes: Boxes, size: Size) -> Boxes:
        low, high = _edges(boxes)
        was_inside = (high > 0).all(1) & (low < 1).all(1) & boxes[:, 1:3].any(1)
        corner, extent = self.margins[0] / self.whole, self.extent / self.whole
        moved = _between(boxes, *(((edge - corner) / extent).clip(0, 1) for edge in (low, high)))
        if self.mirror:
            moved[:, 1] = 1 - moved[:, 1]
        return moved[was_inside & (moved[:, 3:] * size >= 1).all(1)].astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class Augmentation(_Looks):
    """For detectors."""

    jitter: float = 0.0
    resize: float = 1.0
    letter_box: bool = False
    mosaic_bound: bool = False
    most_labels: int = 200

    @property
    def is_fixed(self) -> bool:
        return super().is_fixed and (self.jitter, self.resize) == (0, 1)

    def __call__(
        self, pixels: Pixels, boxes: Boxes, size: Size, random: Generator
    ) -> tuple[Picture, Boxes]:
        window = self._window(pixels, size, random)
        picture = self._recoloured(window.cut(pixels, size, np.zeros(2), size), random)
        return picture, window.follow(random.permutation(boxes), size)[: self.most_labels]

    def mixup(
        self, samples: Sequence[Sample], size: Size, random: Generator
    ) -> tuple[Picture, Boxes]:
        """The mean of the pictures, with the labels of all."""
        pictures, boxes = zip(*(self(*sample, size, random) for sample in samples), strict=True)
        return np.mean(pictures, 0, np.float32), np.concatenate(boxes)[: self.most_labels]

    def mosaic(
        self, samples: Sequence[Sample], size: Size, random: Generator
    ) -> tuple[Picture, Boxes]:
        """Four pictures whose corners meet at a random point. None is scaled down to fit."""
        sides = np.array(size, np.float64)
        point = np.trunc(random.uniform(*_CUT_RANGE, 2) * sides)
        canvas, labels = np.empty((size[1], size[0], samples[0][0].shape[2]), np.float32), []
        for quadrant, (pixels, boxes) in enumerate(samples):
            later = np.array([quadrant % 2, quadrant // 2])  # Right of the point, and below it.
            low, high = np.where(later, point, 0), np.where(later, sides, point)
            window, start = self._tile(pixels, later, sides - (high - low), size, random)
            (left, top), (right, bottom) = low.astype(int), high.astype(int)
            if right > left and bottom > top:
                part = window.cut(pixels, size, start, (right - left, bottom - top))
                canvas[top:bottom, left:right] = self._recoloured(part, random)
            boxes = window.follow(random.permutation(boxes), size)
            bounds = (low, high) if self.mosaic_bound else (0, sides)
            edges = [(edge * sides - start + low).clip(*bounds) for edge in _edges(boxes)]
            moved = _between(boxes, edges[0] / sides, edges[1] / sides)
            labels.append(moved[(edges[1] - edges[0] > 1).all(1)])
        return canvas, np.concatenate(labels).astype(np.float32)[: self.most_labels]

    def _window(self, pixels: Pixels, size: Size, random: Generator) -> _Window:
        whole = np.array([pixels.shape[1], pixels.shape[0]], np.float64)
        margins = np.trunc(random.uniform(-self.jitter, self.jitter, (2, 2)) * whole)
        if self.resize != 1:
            ends = (1 - self.resize) / 2 if self.resize > 1 else 0, (1 - 1 / self.resize) / 2
            margins += np.trunc(random.uniform(min(ends), max(ends), (2, 1)) * whole)
        if self.letter_box:
            margins -= np.trunc(((whole / size).max() * np.array(size) - whole) / 2)
        return _Window(whole, margins, self._mirrors(random))

    def _tile(
        self, pixels: Pixels, later: NDArray[np.int64], spare: _Pair, size: Size, random: Generator
    ) -> tuple[_Window, _Pair]:
        """A quadrant's window, and where in it the view starts. `spare` is what does not show."""
        window, axes = self._window(pixels, size, random), np.arange(2)
        outer = later ^ [window.mirror, 0]  # The margins that face away from the point.
        if random.random() < 0.5:
            window.margins[1 - outer, axes] = window.margins.sum(0)
            window.margins[outer, axes] = 0
        inward = np.trunc(-window.margins[1 - outer, axes] * size / window.whole).clip(0, spare)
        return window, np.where(later, inward, spare - inward)


@dataclass(frozen=True, kw_only=True)
class ClassAugmentation(_Looks):
    """For classifiers. `angle` is in degrees."""

    min_crop: int
    max_crop: int
    angle: float = 0.0
    aspect: float = 1.0

    def __call__(self, pixels: Pixels, size: Size, random: Generator) -> Picture:
        """Scale, turn, cut a square, mirror and resize, in one pass. Outside is black."""
        whole, side = np.array([pixels.shape[1], pixels.shape[0]]), max(size)
        least, most = sorted((self.min_crop, self.max_crop))
        aspect = random_scale(self.aspect, random)
        shorter = random.integers(least, most + 1)
        zoom = shorter / min(whole[1], whole[0] * aspect) / np.array([aspect, 1])
        turn = math.radians(random.uniform(-self.angle, self.angle))
        offset = random.uniform(-1, 1, 2) * np.maximum(whole * zoom - side, 0) / 2
        step = side / np.array(size) * (-1 if self._mirrors(random) else 1, 1)
        cos, sin = math.cos(turn), math.sin(turn)
        back = np.array([[cos, -sin], [sin, cos]]) / zoom
        origin = back @ (offset - step * (np.array(size) - 1) / 2) + (whole - 1) / 2
        picture = _warp(pixels, np.column_stack([back * step, origin]), size, (0, 0, 0, 0))
        return self._recoloured(picture, random)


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


def _warp(
    pixels: Pixels, source: NDArray[np.float64], size: Size, fill: Sequence[float]
) -> Picture:
    """`source` maps a pixel of the result to its place in the image."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    cut = cv2.warpAffine(pixels, source, size, flags=flags, borderValue=fill)
    return np.multiply(cut, 1 / 255, dtype=np.float32).reshape(size[1], size[0], -1)


def _edges(boxes: Boxes) -> tuple[_Pair, _Pair]:
    return boxes[:, 1:3] - boxes[:, 3:] / 2, boxes[:, 1:3] + boxes[:, 3:] / 2


def _between(boxes: Boxes, low: _Pair, high: _Pair) -> NDArray[np.float64]:
    return np.column_stack([boxes[:, 0], (low + high) / 2, high - low])
