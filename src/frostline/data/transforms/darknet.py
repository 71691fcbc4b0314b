"""Augment images as Darknet does. All randomness comes from the generator that is passed in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from frostline.codecs.labels import Boxes
from frostline.data.images import Pixels

FloatImage = NDArray[np.float32]
"""An image as `[row, column, channel]`, with values from 0 to 1."""
BoxSample = tuple[Pixels, Boxes]
Size = tuple[int, int]
"""A size is a width and a height."""
_Pair = NDArray[np.float64]
"""A pair has a value for x, and then one for y."""

_SMALLEST_WINDOW = 0.05
_CUT_RANGE, _PATCH_RANGE = (0.2, 0.8), (0.3, 0.8)
_BACKGROUND_BLUR, _USUAL_BLUR, _MOST_NOISE = 17, 15, 127


@dataclass(frozen=True, kw_only=True)
class _ColourAndFlip:
    """The fields after `size` are named as in the .cfg. Their defaults change nothing."""

    size: Size
    flip: bool = False
    hue: float = 0.0
    saturation: float = 1.0
    exposure: float = 1.0
    blur: int = 0
    colour_rng: Generator | None = None
    """Colours are drawn from this, if two images are to have the same."""

    @property
    def is_fixed(self) -> bool:
        """True if an image always gives the same result."""
        is_plain = not (self.flip or self.hue or self.blur)
        return is_plain and (self.saturation, self.exposure) == (1, 1)

    def _mirrors(self, rng: Generator) -> bool:
        return self.flip and rng.random() < 0.5

    def _recoloured(self, image: FloatImage, rng: Generator) -> FloatImage:
        rng = self.colour_rng or rng
        hue = rng.uniform(-self.hue, self.hue)
        saturation, exposure = (random_scale(s, rng) for s in (self.saturation, self.exposure))
        return recolour(image, hue, saturation, exposure)


class _Window(NamedTuple):
    """The part of an image that is stretched to the network's size. It may reach outside."""

    whole: _Pair
    margins: NDArray[np.float64]
    """The rows are left and top, then right and bottom, in pixels. A positive margin cuts in."""
    mirror: bool

    @property
    def extent(self) -> _Pair:
        return np.maximum(self.whole - self.margins.sum(0), np.ceil(self.whole * _SMALLEST_WINDOW))

    def cut(self, pixels: Pixels, size: Size, start: _Pair, part: Size) -> FloatImage:
        """Return so much of the stretched window as `part`, from `start`, in one pass. What lies
        outside the image has its mean colour."""
        step, corner = self.extent / size, self.margins[0].copy()
        if self.mirror:
            step[0], corner[0] = -step[0], corner[0] + self.extent[0]
        source = np.column_stack([np.diag(step), corner + start * step + (step - 1) / 2])
        return _warp(pixels, source, part, cv2.mean(pixels))

    def move_boxes(self, boxes: Boxes, size: Size) -> Boxes:
        low, high = _edges(boxes)
        was_inside = (high > 0).all(1) & (low < 1).all(1) & boxes[:, 1:3].any(1)
        corner, extent = self.margins[0] / self.whole, self.extent / self.whole
        moved = _between(boxes, *(((edge - corner) / extent).clip(0, 1) for edge in (low, high)))
        if self.mirror:
            moved[:, 1] = 1 - moved[:, 1]
        return moved[was_inside & (moved[:, 3:5] * size >= 1).all(1)].astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class BoxAugmentation(_ColourAndFlip):
    """Augments an image for a detector, and moves its boxes with it."""

    jitter: float = 0.0
    resize: float = 1.0
    letter_box: bool = False
    mosaic_bound: bool = False
    most_labels: int = 200
    gaussian_noise: int = 0
    window_rng: Generator | None = None
    """Margins and mirroring are drawn from this, if two images are to have the same."""

    @property
    def is_fixed(self) -> bool:
        return super().is_fixed and (self.jitter, self.resize, self.gaussian_noise) == (0, 1, 0)

    def __call__(self, sample: BoxSample, rng: Generator) -> tuple[FloatImage, Boxes]:
        (pixels, boxes), size = sample, self.size
        window = self._window(pixels, size, rng)
        image = self._recoloured(window.cut(pixels, size, np.zeros(2), size), rng)
        return image, window.move_boxes(rng.permutation(boxes), size)[: self.most_labels]

    def mixup(self, samples: Sequence[BoxSample], rng: Generator) -> tuple[FloatImage, Boxes]:
        """Return the mean of the images, with the boxes of all."""
        images, boxes = zip(*(self(sample, rng) for sample in samples), strict=True)
        return np.mean(images, 0, np.float32), np.concatenate(boxes)[: self.most_labels]

    def mosaic(self, samples: Sequence[BoxSample], rng: Generator) -> tuple[FloatImage, Boxes]:
        """Join four images so that their corners meet at a random point. None is scaled to fit."""
        size = self.size
        sides = np.array(size, np.float64)
        point = np.trunc(rng.uniform(*_CUT_RANGE, 2) * sides)
        canvas, labels = np.empty((size[1], size[0], samples[0][0].shape[2]), np.float32), []
        for quadrant, (pixels, boxes) in enumerate(samples):
            later = np.array([quadrant % 2, quadrant // 2])  # Right of the point, and below it.
            low, high = np.where(later, point, 0), np.where(later, sides, point)
            window, start = self._tile(pixels, later, sides - (high - low), size, rng)
            (left, top), (right, bottom) = low.astype(int), high.astype(int)
            if right > left and bottom > top:
                part = window.cut(pixels, size, start, (right - left, bottom - top))
                canvas[top:bottom, left:right] = self._recoloured(part, rng)
            boxes = window.move_boxes(rng.permutation(boxes), size)
            bounds = (low, high) if self.mosaic_bound else (0, sides)
            edges = [(edge * sides - start + low).clip(*bounds) for edge in _edges(boxes)]
            moved = _between(boxes, edges[0] / sides, edges[1] / sides)
            labels.append(moved[(edges[1] - edges[0] > 1).all(1)])
        return canvas, np.concatenate(labels).astype(np.float32)[: self.most_labels]

    def degrade(self, image: FloatImage, boxes: Boxes, rng: Generator) -> FloatImage:
        """Blur the background, the whole image or nothing, and add noise half of the time."""
        if size := self.blur and int(rng.choice([0, 1, self.blur])):
            if size > 1:  # A small object is not to be blurred away.
                size = min(size, int((boxes[:, 3:5] * self.size).min(initial=8 * size)) // 8)
            sharp, image = image, _blurred(image, _BACKGROUND_BLUR if size == 1 else size)
            corners = (np.hstack(_edges(boxes)).clip(0, 1) * (self.size * 2)).round().astype(int)
            for left, top, right, bottom in corners if size == 1 else ():
                image[top:bottom, left:right] = sharp[top:bottom, left:right]
        if self.gaussian_noise and rng.random() < 0.5:  # Darknet's noise only ever brightens.
            deviation = min(self.gaussian_noise, _MOST_NOISE) / 255
            noise = rng.standard_normal(image.shape, np.float32) * deviation
            image = np.clip(image + noise.clip(min=0), 0, 1)
        return image

    def _window(self, pixels: Pixels, size: Size, rng: Generator) -> _Window:
        shared = self.window_rng or rng
        whole = np.array([pixels.shape[1], pixels.shape[0]], np.float64)
        margins = np.trunc(shared.uniform(-self.jitter, self.jitter, (2, 2)) * whole)
        if self.resize != 1:
            ends = (1 - self.resize) / 2 if self.resize > 1 else 0, (1 - 1 / self.resize) / 2
            margins += np.trunc(rng.uniform(min(ends), max(ends), (2, 1)) * whole)
        if self.letter_box:
            margins -= np.trunc(((whole / size).max() * np.array(size) - whole) / 2)
        return _Window(whole, margins, self._mirrors(shared))

    def _tile(
        self, pixels: Pixels, later: NDArray[np.int64], spare: _Pair, size: Size, rng: Generator
    ) -> tuple[_Window, _Pair]:
        """Return a quadrant's window, and where in it the view starts. `spare` does not show."""
        window, axes = self._window(pixels, size, rng), np.arange(2)
        outer = later ^ [window.mirror, 0]  # The margins that face away from the point.
        if rng.random() < 0.5:
            window.margins[1 - outer, axes] = window.margins.sum(0)
            window.margins[outer, axes] = 0
        inward = np.trunc(-window.margins[1 - outer, axes] * size / window.whole).clip(0, spare)
        return window, np.where(later, inward, spare - inward)


@dataclass(frozen=True, kw_only=True)
class ClassAugmentation(_ColourAndFlip):
    """Augments an image for a classifier. `angle` is in degrees."""

    min_crop: int
    max_crop: int
    angle: float = 0.0
    aspect: float = 1.0

    def __call__(self, pixels: Pixels, rng: Generator) -> FloatImage:
        """Scale, turn, cut a square, mirror and resize, in one pass. Outside is black."""
        size = self.size
        whole, side = np.array([pixels.shape[1], pixels.shape[0]]), max(size)
        least, most = sorted((self.min_crop, self.max_crop))
        aspect = random_scale(self.aspect, rng)
        shorter = rng.integers(least, most + 1)
        zoom = shorter / min(whole[1], whole[0] * aspect) / np.array([aspect, 1])
        turn = math.radians(rng.uniform(-self.angle, self.angle))
        offset = rng.uniform(-1, 1, 2) * np.maximum(whole * zoom - side, 0) / 2
        step = side / np.array(size) * (-1 if self._mirrors(rng) else 1, 1)
        cos, sin = math.cos(turn), math.sin(turn)
        back = np.array([[cos, -sin], [sin, cos]]) / zoom
        origin = back @ (offset - step * (np.array(size) - 1) / 2) + (whole - 1) / 2
        image = _warp(pixels, np.column_stack([back * step, origin]), size, (0, 0, 0, 0))
        return self._recoloured(image, rng)

    def degrade(self, image: FloatImage, rng: Generator) -> FloatImage:
        """Blur a quarter of the images."""
        if self.blur and rng.random() < 0.25:
            return _blurred(image, _USUAL_BLUR if self.blur == 1 else self.blur)
        return image


def mixup(images: Sequence[FloatImage], rng: Generator) -> tuple[FloatImage, list[float]]:
    """Return the mean of two images. Like `cutmix` and `mosaic`, also return each one's share."""
    return np.mean(images, 0, np.float32), [0.5, 0.5]


def cutmix(images: Sequence[FloatImage], rng: Generator) -> tuple[FloatImage, list[float]]:
    """Put a rectangle of the second image into the first."""
    (image, other), sides = images, np.array(images[0].shape[:2])
    extent = (rng.uniform(*_PATCH_RANGE, 2) * sides).astype(int)
    top, left = rng.integers(sides - extent)
    patch = np.s_[top : top + extent[0], left : left + extent[1]]
    image[patch], share = other[patch], float(extent.prod() / sides.prod())
    return image, [1 - share, share]


def mosaic(images: Sequence[FloatImage], rng: Generator) -> tuple[FloatImage, list[float]]:
    """Take each quadrant around a random point from another of four images."""
    canvas = np.empty_like(images[0])
    row, column = (rng.uniform(*_CUT_RANGE, 2) * canvas.shape[:2]).astype(int)
    quadrants = list(product((np.s_[:row], np.s_[row:]), (np.s_[:column], np.s_[column:])))
    for image, quadrant in zip(images, quadrants, strict=True):
        canvas[quadrant] = image[quadrant]
    return canvas, [canvas[quadrant].size / canvas.size for quadrant in quadrants]


def _blurred(image: FloatImage, size: int) -> FloatImage:
    return np.asarray(cv2.GaussianBlur(image, (size | 1,) * 2, 0), np.float32).reshape(image.shape)


def random_scale(limit: float, rng: Generator) -> float:
    """Draw a factor between 1 and `limit`, inverted half of the time."""
    scale = 1 + (limit - 1) * rng.random()
    return scale if rng.random() < 0.5 else 1 / scale


def recolour(image: FloatImage, hue: float, saturation: float, exposure: float) -> FloatImage:
    """Shift the hue, scale saturation and value, and only then clamp. May reuse `image`."""
    if image.shape[2] == 3 and (hue, saturation) != (0, 1):
        # OpenCV's hue is in degrees. It wraps above 360, but not reliably below 0.
        change = np.array([[1, 0, 0, hue % 1 * 360], [0, saturation, 0, 0], [0, 0, exposure, 0]])
        cv2.cvtColor(image, cv2.COLOR_RGB2HSV, dst=image)
        cv2.cvtColor(cv2.transform(image, change), cv2.COLOR_HSV2RGB, dst=image)
    else:
        image *= exposure
    return np.clip(image, 0, 1, out=image)


def _warp(
    pixels: Pixels, source: NDArray[np.float64], size: Size, fill: Sequence[float]
) -> FloatImage:
    """Resample the image. `source` maps a pixel of the result to its place in the image."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    cut = cv2.warpAffine(pixels, source, size, flags=flags, borderValue=fill)
    return np.multiply(cut, 1 / 255, dtype=np.float32).reshape(size[1], size[0], -1)


def _edges(boxes: Boxes) -> tuple[_Pair, _Pair]:
    return boxes[:, 1:3] - boxes[:, 3:5] / 2, boxes[:, 1:3] + boxes[:, 3:5] / 2


def _between(boxes: Boxes, low: _Pair, high: _Pair) -> NDArray[np.float64]:
    return np.column_stack([boxes[:, 0], (low + high) / 2, high - low, boxes[:, 5:]])
