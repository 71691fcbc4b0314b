"""Tell what a table's values are: numbers in their usual spellings, images, texts, or nested."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

Kind = Literal["empty", "number", "text", "image", "list", "struct"]

IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif"),
)
NUMBER = re.compile(r"[-+\u2212]?([0-9]{1,40}([.,][0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
"""This allows a decimal comma."""


def kind_of(values: Sequence[Any]) -> Kind:
    """Return the kind that most of the values have."""
    return Counter(map(_kind, values)).most_common(1)[0][0] if values else "empty"


def _kind(value: Any) -> Kind:
    if isinstance(value, str):
        is_image = value.lower().endswith(IMAGE_ENDINGS)
        return "image" if is_image else "number" if NUMBER.fullmatch(value) else "text"
    if isinstance(value, dict):
        return "image" if value and value.keys() <= {"bytes", "path"} else "struct"
    return "image" if isinstance(value, bytes) else "list" if isinstance(value, list) else "number"
