"""Show images and feature maps in matplotlib's current figure."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import pyplot
from numpy.typing import NDArray

from frostline.errors import FormatError

_Array = NDArray[Any]


def ChannelFirst(arr: _Array) -> _Array:
    return np.moveaxis(arr, -1, -3)


def ChannelLast(arr: _Array) -> _Array:
    return np.moveaxis(arr, -3, -1)


class NHWC:
    """Shows arrays whose channels come last. Images are grey, or have three channels."""

    @classmethod
    def ShowSingle(cls, patch: _Array, cmap: Any = None) -> None:
        pyplot.imshow(_images(cls._channels_last(patch)[None])[0], cmap=cmap or "gray")

    @classmethod
    def ShowMultiple(
        cls,
        patches: _Array,
        ncols: int | None = None,
        cmap: Any = None,
        bg_func: Callable[[_Array], Any] = np.mean,
    ) -> None:
        """Show a batch as a grid. The lines between its images have the value `bg_func(batch)`."""
        images = _images(cls._channels_last(patches) if patches.ndim == 4 else patches)
        count, height, width, *colours = images.shape
        ncols = ncols or math.ceil(math.sqrt(count))
        size = math.ceil(count / ncols) * (height + 1) - 1, ncols * (width + 1) - 1
        grid = np.full((*size, *colours), bg_func(images), np.float64)
        for number, image in enumerate(images):
            top, left = number // ncols * (height + 1), number % ncols * (width + 1)
            grid[top : top + height, left : left + width] = image
        pyplot.imshow(grid, cmap=cmap or "gray", interpolation="nearest")
        pyplot.axis("off")

    @classmethod
    def ShowImages(cls, patches: _Array, *args: Any, **kwargs: Any) -> None:
        """Do as `ShowMultiple`, with the values stretched to run from 0 to 1."""
        shifted = patches.astype(np.float64) - patches.min()
        cls.ShowMultiple(shifted / (shifted.max() or 1), *args, **kwargs)

    @classmethod
    def ShowChannels(
        cls, patch: _Array, cmap: Any = None, bg_func: Callable[[_Array], Any] = np.mean
    ) -> None:
        """Show each channel of one image or feature map as a grey image."""
        cls.ShowMultiple(ChannelFirst(cls._channels_last(patch)), cmap=cmap, bg_func=bg_func)

    @staticmethod
    def _channels_last(array: _Array) -> _Array:
        return array


class NCHW(NHWC):
    """Shows arrays whose channels come before their rows and columns."""

    @staticmethod
    def _channels_last(array: _Array) -> _Array:
        return ChannelLast(array) if array.ndim > 2 else array


def _images(batch: _Array) -> _Array:
    """Return `[N, H, W]` or `[N, H, W, 3]`. A flat row is taken for a square image."""
    if batch.ndim == 2:
        for channels in (1, 3):
            side = math.isqrt(batch.shape[1] // channels)
            if side * side * channels == batch.shape[1]:
                return _images(batch.reshape(-1, side, side, channels))
    if batch.ndim == 3 or batch.shape[3:] == (3,):
        return batch
    if batch.shape[3:] == (1,):
        return batch[..., 0]
    raise FormatError(
        f"An array of shape {list(batch.shape[1:])}, channels last, is not an image. Give one or "
        "three channels, or use ShowChannels."
    )
