"""Scale and crop images as in a model's pretraining, and augment them as a recipe says.

Scaling is Pillow's, because that is what timm's and transformers' models were trained with.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import cv2
import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from torch import Tensor

from frostline.data.images import Pixels
from frostline.data.transforms.processors import processor_of
from frostline.errors import FormatError

_LONGEST = 8
"""A strip is cut to this many times its shorter side first, so that it cannot fill the memory."""
_LONGEST_FOR_PROCESSOR = 100
_OPTIONAL_KEYS = "round_centre", "processor"


@dataclass(frozen=True, kw_only=True)
class ImagePreprocessor:
    size: tuple[int, int] = 224, 224
    """The model takes this many rows and columns."""
    channels: int = 3
    crop: float = 1.0
    """The image is scaled so that this share of it gives `size`."""
    stretch: bool = False
    """If so, each side is scaled on its own, and the proportions change."""
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    """Mean and deviation are of values from 0 to 1, in the model's order of channels."""
    bgr: bool = False
    round_centre: bool = False
    """If so, an odd margin around the centre is halved to the even number, as in torchvision."""
    processor: str = ""
    """These are the settings, as JSON, of a processor of transformers that scales and cuts."""

    def as_keys(self) -> dict[str, Any]:
        """Return the keys of `[data]` that describe this."""
        return {k: v for k, v in asdict(self).items() if v or k not in _OPTIONAL_KEYS}

    @property
    def scaled_size(self) -> list[int]:
        return [math.floor(side / self.crop + 1e-6) for side in self.size]

    def scaled(self, pixels: Pixels) -> Pixels:
        pixels = _at_most(pixels, self.channels)
        if self.processor:
            return _at_most(self._processed(pixels), self.channels)
        rows, columns = self.scaled_size
        if not self.stretch:
            height, width = pixels.shape[:2]
            most = _LONGEST * min(height, width) * max(self.size) // min(self.size)
            pixels = centre_of(pixels, min(height, most), min(width, most))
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
        if not self.round_centre:
            return centre_of(scaled, *self.size)
        rows, columns = self.size
        top, left = round((scaled.shape[0] - rows) / 2), round((scaled.shape[1] - columns) / 2)
        return scaled[top : top + rows, left : left + columns]

    def batch(self, images: Sequence[Pixels]) -> Tensor:
        """Stack and normalise images of the right size. Grey serves for each colour."""
        stack = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
        values = torch.empty(len(stack), self.channels, *self.size)
        values.copy_(stack.flip(1) if self.bgr else stack)
        mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (self.mean, self.std))
        return values.div_(255).sub_(mean).div_(std)

    def _processed(self, pixels: Pixels) -> Pixels:
        processor, (height, width) = processor_of(self.processor), pixels.shape[:2]
        most = _LONGEST_FOR_PROCESSOR * min(height, width)
        pixels = centre_of(pixels, min(height, most), min(width, most))
        try:
            made = processor.pixels(_at_most(pixels, processor.channels))
            if made.shape[:2] != self.size:
                raise FormatError(f"it gives {made.shape[1]} x {made.shape[0]}")
        except FormatError as cause:
            raise FormatError(
                f"{processor.name} cannot bring a picture of {width} x {height} to "
                f"{self.size[1]} x {self.size[0]}: {cause}. Leave that picture out."
            ) from cause
        return made


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Takes an image that the preprocessor has scaled, and returns one of `size`."""

    size: tuple[int, int]
    flip: bool = False
    flip_vertical: bool = False
    shift: int = 0
    """The image moves by up to this many pixels of the result, with black where it ends."""
    rotate: float = 0
    """The image turns by up to this many degrees either way."""
    area: float = 1
    """Below 1, a part is cut from anywhere in the image, with at least this share of its area."""
    colour: float = 0
    """Brightness, contrast and saturation change by up to this share."""
    erase: float = 0
    """With this probability a rectangle is filled with noise (Zhong et al., 2020)."""

    def __call__(self, scaled: Pixels, rng: Generator) -> Pixels:
        size = self.size
        pixels = self._warped(scaled, size, rng)
        if self.flip and rng.random() < 0.5:
            pixels = pixels[:, ::-1]
        if self.flip_vertical and rng.random() < 0.5:
            pixels = pixels[::-1]
        if self.colour:
            bright, contrast, saturation = 1 + rng.uniform(-self.colour, self.colour, 3)
            values = pixels * np.float32(bright)
            grey = values.mean(2, keepdims=True)
            values = grey + (values - grey) * np.float32(saturation)
            values = grey.mean() + (values - grey.mean()) * np.float32(contrast)
            pixels = values.round().clip(0, 255).astype(np.uint8)
        if self.erase and rng.random() < self.erase:
            rows, columns = _sides(size, rng.uniform(0.02, 1 / 3), 3.3, rng)
            rows, columns = max(1, round(rows)), max(1, round(columns))
            top, left = rng.integers(0, [size[0] - rows + 1, size[1] - columns + 1])
            pixels = pixels.copy()
            noise = rng.integers(0, 256, (rows, columns, pixels.shape[2]), np.uint8)
            pixels[top : top + rows, left : left + columns] = noise
        return pixels

    def _warped(self, scaled: Pixels, size: tuple[int, int], rng: Generator) -> Pixels:
        if not (self.shift or self.rotate or self.area < 1):
            return centre_of(scaled, *size)
        whole, wanted = np.array(scaled.shape[:2]), np.array(size)
        taken, corner = wanted, (whole - wanted) // 2
        if self.area < 1:
            widest = tuple(wanted * (whole / wanted).min())
            taken = np.array(_sides(widest, rng.uniform(self.area, 1), 4 / 3, rng))
            corner = rng.random(2) * (whole - taken)
        zoom = taken / wanted
        middle = corner + (taken - 1) / 2 + rng.integers(-self.shift, self.shift + 1, 2) * zoom
        angle = math.radians(rng.uniform(-self.rotate, self.rotate))
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        turn = turn * zoom[::-1]  # OpenCV has columns first.
        back = np.column_stack([turn, middle[::-1] - turn @ ((wanted[::-1] - 1) / 2)])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return np.atleast_3d(cv2.warpAffine(scaled, back, size[::-1], flags=flags))


def _sides(size: tuple[float, ...], share: float, skew: float, rng: Generator) -> list[float]:
    """Draw the sides of a rectangle within `size`, with this share of its area or a little less."""
    ratio = math.sqrt(skew ** rng.uniform(-1, 1))
    return [
        side * min(1, math.sqrt(share) * f)
        for side, f in zip(size, (ratio, 1 / ratio), strict=True)
    ]


def _at_most(pixels: Pixels, channels: int) -> Pixels:
    is_reduced = pixels.shape[2] > channels
    return np.atleast_3d(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)) if is_reduced else pixels


def centre_of(pixels: Pixels, rows: int, columns: int) -> Pixels:
    top, left = (pixels.shape[0] - rows) // 2, (pixels.shape[1] - columns) // 2
    return pixels[top : top + rows, left : left + columns]
