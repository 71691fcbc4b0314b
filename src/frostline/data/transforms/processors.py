"""Run an image processor of transformers, and find out from its output how it treats colours.

Its settings do not say that reliably: each class has defaults and keys of its own, and ignores
some of the common ones.
"""

import json
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from frostline.data.images import Pixels
from frostline.errors import FormatError, extra

_PROBE_SIDE = 224


class Colours(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool


class Processor:
    """Wraps the processor that these settings describe, in its version for Pillow if it has one."""

    def __init__(self, settings: str) -> None:
        hf = extra("transformers", "transformers", "data.processor")
        try:
            self.settings: dict[str, Any] = json.loads(settings)
            self.name = str(self.settings["image_processor_type"])
            kind = getattr(hf, f"{self.name}Pil", None) or getattr(hf, self.name)
            if not issubclass(kind, hf.ImageProcessingMixin):
                raise TypeError(f"{self.name} is no image processor")
            self._processor = kind.from_dict(dict(self.settings))
        except Exception as cause:  # Each class checks its own settings, in its own way.
            raise FormatError(f"the image processor cannot be made: {summary(cause)}.") from cause

    def __call__(self, pixels: Pixels) -> NDArray[np.float32]:
        """Return the model's input for an image, as `[row, column, channel]`."""
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        try:
            given = self._processor(image, return_tensors="pt")
        except Exception as cause:
            raise FormatError(f"it fails on a picture, with {summary(cause)}") from cause
        if not isinstance(given, Mapping):
            raise FormatError(f"it gives a {type(given).__name__}, and no pixel_values")
        shape = list(getattr(given.get("pixel_values"), "shape", ()))
        if len(shape) != 4 or shape[:2] not in ([1, 1], [1, 3]):
            found = f"pixel_values of shape {shape}" if shape else ", ".join(given)
            raise FormatError(f"it gives {found}, and not one picture")
        return given["pixel_values"][0].permute(1, 2, 0).float().numpy()

    @cached_property
    def channels(self) -> int:
        """This is 1 if it normalises a single channel, and so fails on colours."""
        means = self.settings.get("image_mean")
        is_grey = isinstance(means, list) and len(means) == 1 and self.settings.get("do_normalize")
        return 1 if is_grey else 3

    @cached_property
    def size(self) -> tuple[int, int]:
        """It gives this many rows and columns for a square image."""
        return self(np.zeros((_PROBE_SIDE, _PROBE_SIDE, self.channels), np.uint8)).shape[:2]

    @cached_property
    def colours(self) -> Colours:
        """These are measured in the middle of a black, a white and a red image."""
        shape = _PROBE_SIDE, _PROBE_SIDE, self.channels
        plain = (np.full(shape, value, np.uint8) for value in (0, 255, (255, 0, 0)[: shape[2]]))
        black, white, red = (
            values[len(values) // 2, values.shape[1] // 2].astype(float)
            for values in map(self, plain)
        )
        if not (white > black).all():
            raise FormatError("it does not give white a higher value than black")
        mean = self._rounded(black / (black - white), "image_mean")
        std = self._rounded(1 / (white - black), "image_std")
        return Colours(mean, std, bool(np.argmax((red - black) / (white - black)) == 2))

    def pixels(self, pixels: Pixels) -> Pixels:
        """Return the image as the processor scales, cuts and pads it, in bytes and RGB again."""
        mean, std, bgr = self.colours
        values = self(np.repeat(pixels, self.channels // pixels.shape[2], 2))
        values = ((values * std + mean) * 255).round().clip(0, 255).astype(np.uint8)
        return np.ascontiguousarray(values[..., ::-1] if bgr else values)

    def _rounded(self, measured: NDArray[Any], key: str) -> tuple[float, ...]:
        """Return the setting's own numbers, if those are what was measured."""
        stated = np.atleast_1d(np.array(self.settings.get(key), float))
        if len(stated) in (1, len(measured)) and np.allclose(stated, measured, atol=1e-6):
            return tuple(stated.tolist())
        return tuple(float(f"{value:.7g}") + 0.0 for value in measured)


processor_of = lru_cache(maxsize=4)(Processor)


def summary(cause: Exception) -> str:
    return f"{type(cause).__name__}: {' '.join(str(cause).split())[:200].rstrip('.')}"
