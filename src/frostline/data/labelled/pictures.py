"""From pixels to a model's input: scaled and cut as in its pretraining, or augmented.

Scaling is Pillow's, because that is what timm's and transformers' models were trained with.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from torch import Tensor

from frostline.data.images import Pixels

_LONGEST = 8
"""A strip is cut to this many times its shorter side first, so that it cannot fill the memory."""


@dataclass(frozen=True, kw_only=True)
class Preparation:
    size: tuple[int, int] = 224, 224
    """Rows and columns."""
    channels: int = 3
    crop: float = 1.0
    """The image is scaled so that this share of it gives `size`."""
    stretch: bool = False
    """Scale each side on its own, in place of keeping the proportions."""
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    """Of values from 0 to 1, in the model's order of channels."""
    bgr: bool = False

    @property
    def scaled_size(self) -> list[int]:
        return [math.floor(side / self.crop + 1e-6) for side in self.size]

    def scaled(self, pixels: Pixels) -> Pixels:
        if pixels.shape[2] > self.channels:
            pixels = np.atleast_3d(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
        rows, columns = self.scaled_size
        if not self.stretch:
            height, width = pixels.shape[:2]
            most = _LONGEST * min(height, width) * max(self.size) // min(self.size)
            pixels = _centre(pixels, min(height, most), min(width, most))
            height, width = pixels.shape[:2]
            if rows * width >= columns * height:
                columns = rows * width // height
            else:
                rows = columns * height // width
        if pixels.shape[:2] == (rows, columns):
            return pixels
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        method = Image.Resampling[self.interpolation.upper()]
        return np.atleast_3d(np.asarray(image.resize((columns, rows), method)))

    def centre(self, scaled: Pixels) -> Pixels:
        return _centre(scaled, *self.size)

    def batch(self, pictures: Sequence[Pixels]) -> Tensor:
        """From pictures of the right size. Grey serves for each colour."""
        stack = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)
        values = torch.empty(len(stack), self.channels, *self.size)
        values.copy_(stack.flip(1) if self.bgr else stack)
        mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (self.mean, self.std))
        return values.div_(255).sub_(mean).div_(std)


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    flip: bool = False
    flip_vertical: bool = False
    shift: int = 0
    """Up to this many pixels of the result, with black where the image ends."""
    rotate: float = 0
    """Up to this many degrees either way."""
    area: float = 1
    """Below 1: a part anywhere in the image, of at least this share of its area."""
    colour: float = 0
    """Brightness, contrast and saturation change by up to this share."""
    erase: float = 0
    """The chance that a rectangle is filled with noise (Zhong et al., 2020)."""

    def apply(self, scaled: Pixels, size: tuple[int, int], draw: Generator) -> Pixels:
        pixels = self._placed(scaled, size, draw)
        if self.flip and draw.random() < 0.5:
            pixels = pixels[:, ::-1]
        if self.flip_vertical and draw.random() < 0.5:
            pixels = pixels[::-1]
        if self.colour:
            bright, contrast, saturation = 1 + draw.uniform(-self.colour, self.colour, 3)
            values = pixels * np.float32(bright)
            grey = values.mean(2, keepdims=True)
            values = grey + (values - grey) * np.float32(saturation)
            values = grey.mean() + (values - grey.mean()) * np.float32(contrast)
            pixels = values.round().clip(0, 255).astype(np.uint8)
        if self.erase and draw.random() < self.erase:
            rows, columns = _sides(size, draw.uniform(0.02, 1 / 3), 3.3, draw)
            rows, columns = max(1, round(rows)), max(1, round(columns))
            top, left = draw.integers(0, [size[0] - rows + 1, size[1] - columns + 1])
            pixels = pixels.copy()
            noise = draw.integers(0, 256, (rows, columns, pixels.shape[2]), np.uint8)
            pixels[top : top + rows, left : left + columns] = noise
        return pixels

    def _placed(self, scaled: Pixels, size: tuple[int, int], draw: Generator) -> Pixels:
        if not (self.shift or self.rotate or self.area < 1):
            return _centre(scaled, *size)
        whole, wanted = np.array(scaled.shape[:2]), np.array(size)
        taken, corner = wanted, (whole - wanted) // 2
        if self.area < 1:
            widest = tuple(wanted * (whole / wanted).min())
            taken = np.array(_sides(widest, draw.uniform(self.area, 1), 4 / 3, draw))
            corner = draw.random(2) * (whole - taken)
        zoom = taken / wanted
        middle = corner + (taken - 1) / 2 + draw.integers(-self.shift, self.shift + 1, 2) * zoom
        angle = math.radians(draw.uniform(-self.rotate, self.rotate))
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        turn = turn * zoom[::-1]  # OpenCV has columns first.
        back = np.column_stack([turn, middle[::-1] - turn @ ((wanted[::-1] - 1) / 2)])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return np.atleast_3d(cv2.warpAffine(scaled, back, size[::-1], flags=flags))


def _sides(size: tuple[float, ...], share: float, skew: float, draw: Generator) -> list[float]:
    """Of a rectangle within `size`, with this share of its area or a little less."""
    ratio = math.sqrt(skew ** draw.uniform(-1, 1))
    return [
        side * min(1, math.sqrt(share) * f)
        for side, f in zip(size, (ratio, 1 / ratio), strict=True)
    ]


def _centre(pixels: Pixels, rows: int, columns: int) -> Pixels:
    top, left = (pixels.shape[0] - rows) // 2, (pixels.shape[1] - columns) // 2
    return pixels[top : top + rows, left : left + columns]
