"""Decode an image file. Pillow reads its size first, which OpenCV cannot do without decoding it."""

import io
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from frostline.codecs.memory import memory_limit
from frostline.errors import FormatError

Pixels = NDArray[np.uint8]
"""An image as bytes in `[row, column, channel]`, in colour or grey."""

MOST_PIXELS = 200_000_000

_LARGE_FILE = 2**26
_MOST_BYTES = 2**31 - 1  # OpenCV's limit.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "GIF", "JPEG2000", "AVIF", "SUN")

Image.init()  # Here, since loader threads would race for it.


def decode(file: IO[bytes], channels: int, name: Path | str) -> Pixels | None:
    """Return the image in BGR or in grey, or None unless the file is a whole image."""
    header = _header(file, name)
    if header:
        _require_small(header.size, name)
    size = file.seek(0, io.SEEK_END)
    if size > _LARGE_FILE and (header is None or size > min(_MOST_BYTES, memory_limit() / 2)):
        return None
    file.seek(0)
    data = np.frombuffer(file.read(), np.uint8)
    try:
        if header and (header.format, header.mode) == ("TIFF", "RGBA"):
            # OpenCV would multiply the colours by the alpha, for this kind alone.
            order = cv2.COLOR_RGBA2BGR if channels == 3 else cv2.COLOR_RGBA2GRAY
            image = cv2.cvtColor(np.asarray(header), order)
        else:
            found = cv2.imdecode(data, cv2.IMREAD_COLOR if channels == 3 else cv2.IMREAD_GRAYSCALE)
            if found is None:
                return None
            image = found
    except (cv2.error, OSError, ValueError, Image.DecompressionBombError):
        return None
    _require_small((image.shape[1], image.shape[0]), name)
    return np.atleast_3d(np.asarray(image, np.uint8))


def _header(file: IO[bytes], name: Path | str) -> ImageFile.ImageFile | None:
    """Read the header without `Image.open`, whose lower limit on pixels belongs to the program."""
    start = file.read(16)
    for kind in _FORMATS:
        opener, accepts = Image.OPEN.get(kind, (None, None))
        if opener and accepts and accepts(start) is True:
            file.seek(0)
            try:
                return opener(file, "")
            except Image.DecompressionBombError as cause:
                raise FormatError(f"{name}: has too many megapixels. Scale it down.") from cause
            except Exception:  # A damaged header raises many kinds. OpenCV has the last word.
                return None
    return None


def _require_small(size: tuple[int, int], name: Path | str) -> None:
    if size[0] * size[1] > MOST_PIXELS:
        raise FormatError(
            f"{name}: {size[0]:,} x {size[1]:,} is larger than {MOST_PIXELS // 10**6} megapixels, "
            "which is the limit. Scale it down."
        )
