"""Lists of class names, and Darknet's label files of `class x y w h`."""

import math
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from frostline.codecs.text import read_lines
from frostline.errors import FormatError, warn

Boxes = NDArray[np.float32]
"""Rows of class, x, y, w, h: centre and size as fractions of the image."""

_FARTHEST = 2.0  # Boxes may overhang the image, but a value beyond this is in pixels.
_FOLDERS = (
    ("/JPEGImages/", "/labels/"),
    *((f"/images/{d}/", f"/labels/{d}/") for d in ("train2014", "val2014", "train2017", "val2017")),
)
_ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".tiff")


def read_names(path: Path, classes: int) -> list[str]:
    lines = read_lines(path, "names file")
    while lines and not lines[-1][1]:
        lines.pop()
    for number, name in lines:
        if not name:
            raise FormatError(
                f"{path}:{number}: a blank line among class names is ambiguous, as Darknet counts "
                "it as a class. Remove it, or give that class a name."
            )
    if len(lines) != classes:
        raise FormatError(
            f"{path}: {len(lines)} names, but the network has classes={classes}. "
            "Give one name a line, for each class."
        )
    return [name for _, name in lines]


def darknet_label_path(image: str) -> str:
    """Where Darknet looks for an image's labels."""
    for old, new in _FOLDERS:
        image = image.replace(old, new, 1)
        image = image.replace(old.replace("/", "\\"), new.replace("/", "\\"), 1)
    stem, dot, ending = image.strip().rpartition(".")
    known = dot + ending.lower() in _ENDINGS and ending in (ending.lower(), ending.upper())
    return f"{stem}.txt" if known else image.strip()


def find_labels(image: Path) -> Path | None:
    """By Darknet's rule; failing that, beside the image, or in `labels/` beside `images/`."""
    beside = image.with_suffix(".txt")
    candidates = [Path(darknet_label_path(str(image))).with_suffix(".txt"), beside]
    before, found, after = beside.absolute().as_posix().rpartition("/images/")
    if found:
        candidates.append(Path(f"{before}/labels/{after}"))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def read_boxes(path: Path, classes: int) -> Boxes:
    rows, empty = [], []
    for number, line in read_lines(path, "label file"):
        where = f"{path}:{number}:"
        values = _numbers(line.partition("#")[0].strip(), where)
        for start in range(0, len(values), 5):
            row = values[start : start + 5]
            _require_sound(row, classes, where)
            if row[3] and row[4]:
                rows.append(row)
            else:
                empty.append(number)
    if empty:
        more = f" (and {len(empty) - 1} more in this file)" if len(empty) > 1 else ""
        warn(f"{path}:{empty[0]}: a box of zero size is skipped{more}.")
    return np.array(rows, dtype=np.float32).reshape(-1, 5)


def _numbers(line: str, where: str) -> list[float]:
    if re.search(r"\d,\d", line) and len(re.split(r"[\s;]+", line)) >= 5:
        raise FormatError(f"{where} decimal commas are ambiguous. Write 0.5, not 0,5.")
    try:
        values = [float(field) for field in re.split(r"[\s,;]+", line) if field]
    except ValueError:
        values = [math.nan]
    if len(values) % 5 or not all(map(math.isfinite, values)):
        raise FormatError(
            f"{where} cannot read {line[:60]!r}. A label is five numbers: class x y width height."
        )
    return values


def _require_sound(row: list[float], classes: int, where: str) -> None:
    if row[0] != int(row[0]) or not 0 <= row[0] < classes:
        raise FormatError(
            f"{where} class {row[0]:g} is out of range: the network has classes={classes}, "
            f"numbered 0 to {classes - 1}. Correct the label, or classes and filters in the .cfg."
        )
    if max(map(abs, row[1:])) > _FARTHEST:
        raise FormatError(
            f"{where} the box looks to be in pixels. Divide x and width by the image's width, "
            "and y and height by its height."
        )
    if min(row[3:]) < 0:
        raise FormatError(f"{where} the box has a negative size. Give centre, width and height.")
