"""Read lists of class names, and Darknet's label files of `class x y w h`."""

import math
import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from frostline.codecs.error_list import ErrorList
from frostline.codecs.text import MOST_BYTES, filled_lines, read_text
from frostline.errors import FormatError, some, warn

Boxes = NDArray[np.float32]
"""Each row is class, x, y, w, h, with the centre and size as fractions of the image."""

_LARGEST_FRACTION = 2.0  # Boxes may overhang the image, but a value beyond this is in pixels.
_FOLDERS = (
    ("/JPEGImages/", "/labels/"),
    *((f"/images/{d}/", f"/labels/{d}/") for d in ("train2014", "val2014", "train2017", "val2017")),
)
_ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".tiff")
_COMMENT = re.compile(r"\s#(?!\d|$)")  # "C#" and "player #1" are names.


def read_names(path: Path, classes: int, may_have_more: bool = False) -> list[str]:
    """Read one name a line. Lines that start with `#` are names too, unless there are too many."""
    lines = list(filled_lines(read_text(path, "names file", MOST_BYTES)))
    named = [(number, line) for number, line in lines if line[0] != "#"]
    comments = len(named) == classes
    for place, (number, _) in enumerate(lines, 1):
        if number != place:
            raise FormatError(
                f"{path}:{place}: a blank line among class names is ambiguous, as Darknet counts "
                "it as a class. Remove it, or give that class a name."
            )
    lines = named if comments else lines
    if len(lines) != classes:
        count = f"{path}: {len(lines)} names, but the network has {classes} classes."
        if len(lines) < classes or not may_have_more:
            raise FormatError(f"{count} Give one name a line, for each class.")
        warn(f"{count} The first {classes} are used.")
    return [_COMMENT.split(line, maxsplit=1)[0].rstrip() for _, line in lines[:classes]]


def darknet_label_path(image: str) -> str:
    """Return the path at which Darknet looks for an image's labels."""
    for old, new in _FOLDERS:
        image = image.replace(old, new, 1)
        image = image.replace(old.replace("/", "\\"), new.replace("/", "\\"), 1)
    stem, dot, ending = image.strip().rpartition(".")
    known = dot + ending.lower() in _ENDINGS and ending in (ending.lower(), ending.upper())
    return f"{stem}.txt" if known else image.strip()


def find_labels(image: Path) -> Path | None:
    """Find an image's labels by Darknet's rule, beside it, or in `labels/` beside `images/`."""
    whole = image.absolute().as_posix()
    places = [darknet_label_path(str(image)), whole, darknet_label_path(whole)]
    for images, labels in (("images", "labels"), ("Images", "Labels"), ("Images", "labels")):
        before, found, after = whole.rpartition(f"/{images}/")
        places += [f"{before}/{labels}/{after}"] if found else []
    stems = dict.fromkeys(os.path.splitext(place)[0] for place in places)  # noqa: PTH122
    candidates = (stem + ending for ending in (".txt", ".TXT") for stem in stems)
    return next(map(Path, filter(os.path.isfile, candidates)), None)


def read_boxes(path: Path, classes: int, polygons: bool = False) -> Boxes:
    """Read a label file. Each kind of fault is reported once, with the lines that have it. With
    `polygons`, a line is one object, and three or more corners give the box around them."""
    rows, empty = [], []
    faults: dict[str, list[int]] = defaultdict(list)
    quoted: dict[str, str] = {}
    for number, line in filled_lines(read_text(path, "label file", MOST_BYTES)):
        values = _numbers(line := line.partition("#")[0].rstrip(), polygons)
        if values is None:
            faults[why := _why_unreadable(line)].append(number)
            quoted.setdefault(why, f"cannot read {line[:60]!r}: ")
            continue
        for start in range(0, len(values), 5):
            row = values[start : start + 5]
            if fault := _fault(row, classes):
                faults[fault].append(number)
            elif row[3] and row[4]:
                rows.append(row)
            else:
                empty.append(number)
    each = (
        f"{path}:{at[0]}: {quoted.get(why, '')}{why}{_other_lines(at)}"
        for why, at in faults.items()
    )
    ErrorList(each).require_none()
    if empty:
        warn(f"{path}:{empty[0]}: a box of zero size is skipped.{_other_lines(empty)}")
    return np.array(rows, dtype=np.float32).reshape(-1, 5)


def _other_lines(lines: list[int]) -> str:
    later = [str(number) for number in dict.fromkeys(lines)][1:]
    return f" The same on line{'s' * (len(later) > 1)} {some(later)}." if later else ""


def _has_decimal_commas(line: str) -> bool:
    """Return whether the line is like `0 0,5 0,5 0,1 0,1` or `0,0,5,0,5,0,1,0,1`."""
    parts = re.split(r"[\s;]+", line) if re.search(r"\d,\d", line) else []
    return len(parts) >= 5 or ("." not in line and line.count(",") == 8)


def _numbers(line: str, polygons: bool) -> list[float] | None:
    try:
        values = [float(field) for field in re.split(r'[\s,;"]+', line) if field]
    except ValueError:
        return None
    if polygons and len(values) > 5 and len(values) % 2 and math.isfinite(sum(values)):
        corners = np.reshape(values[1:], (-1, 2))
        low, high = corners.min(0), corners.max(0)
        values = [values[0], *(low + high) / 2, *high - low]
    is_valid = not len(values) % 5 and all(map(math.isfinite, values))
    return values if is_valid and not _has_decimal_commas(line) else None


def _why_unreadable(line: str) -> str:
    if _has_decimal_commas(line):
        return "decimal commas are ambiguous. Write 0.5, not 0,5."
    return "a label is five numbers: class x y width height."


def _fault(row: list[float], classes: int) -> str | None:
    if row[0] != int(row[0]) or not 0 <= row[0] < classes:
        return (
            f"class {row[0]:g} is out of range: the network has classes={classes}, "
            f"numbered 0 to {classes - 1}. Correct the label, or classes and filters in the .cfg."
        )
    if max(map(abs, row[1:])) > _LARGEST_FRACTION:
        return (
            "the box looks to be in pixels. Divide x and width by the image's width, "
            "and y and height by its height."
        )
    if min(row[3:]) < 0:
        return "the box has a negative size. Give centre, width and height."
    return None
