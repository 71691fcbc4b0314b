"""Read Caffe's list of images, which has a path and then a class number on each line."""

import re
from pathlib import Path
from typing import NamedTuple

from frostline.codecs.error_list import ErrorList
from frostline.codecs.prototxt import quoted
from frostline.codecs.text import filled_lines, read_text

_LABEL = re.compile(
    r"""(?<![\s,;]) [\s,;]++ "?([+-]?[0-9]{1,9}(?:\.[0-9]{0,20}(?:[eE][+-]?[0-9]{1,2})?)?)"?
    [\s,;]*+ (?:\#.*)? $""",
    re.VERBOSE,
)


class ListedImage(NamedTuple):
    path: str
    label: int
    line: int


def read_image_list(path: Path, errors: ErrorList) -> list[ListedImage]:
    """Return the listed images. Each line that cannot be read is added to `errors`."""
    entries = []
    for number, line in filled_lines(read_text(path, "list of images")):
        if not line.strip(",; \t") or (line.startswith("#") and not line.split()[0].count(".")):
            continue
        found = _LABEL.search(line)
        if found is None:
            problem = "does not end in a class number. Write a path, a space and a whole number"
        elif not float(found[1]).is_integer() or abs(float(found[1])) >= 2**31:
            problem = f"has the class {found[1]}. Write a whole number"
        elif _LABEL.search(name := line[: found.start()]):
            problem = "ends in several numbers, or has a decimal comma. Give one whole number"
        else:
            entries.append(ListedImage(name.strip('"'), int(float(found[1])), number))
            continue
        errors.add(f"{path}:{number}: {quoted(line)} {problem}.")
    return entries
