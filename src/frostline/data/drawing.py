"""Draw labelled boxes on an image."""

import colorsys
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import cv2

from frostline.codecs.files import replacing
from frostline.data.images import Pixels

Mark = tuple[str, int, Sequence[float]]
"""A mark is a caption, a class that chooses the colour, and left, top, width and height."""

_FONT = cv2.FONT_HERSHEY_SIMPLEX


def save_with_boxes(pixels: Pixels, marks: Sequence[Mark], path: Path) -> None:
    """Save the image with its marks, of which the first ends up on top."""
    canvas = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    rows, columns = canvas.shape[:2]
    scale = max(0.35, max(rows, columns) / 1400)
    line = max(1, round(scale * 3))
    for caption, number, (x, y, w, h) in reversed(marks):
        colour = [255 * part for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.7, 1)]
        left, right = (int(min(max(side, 0), columns - 1)) for side in (x, x + w))
        top, bottom = (int(min(max(side, 0), rows - 1)) for side in (y, y + h))
        cv2.rectangle(canvas, (left, top), (right, bottom), colour, line)
        text = unicodedata.normalize("NFKD", caption).encode("ascii", "ignore").decode()
        (width, height), below = cv2.getTextSize(text, _FONT, scale, 1)
        left, base = max(0, min(left, columns - width)), max(top, height + below)
        cv2.rectangle(canvas, (left, base - height - below), (left + width, base), colour, -1)
        cv2.putText(canvas, text, (left, base - below), _FONT, scale, (0, 0, 0), 1, cv2.LINE_AA)
    with replacing(path) as partial:
        partial.write_bytes(cv2.imencode(path.suffix, canvas)[1].tobytes())
