"""Caffe's list of images: on each line a path, and then a class number."""

import re
from pathlib import Path
from typing import NamedTuple

from frostline.codecs.problems import Problems
from frostline.codecs.prototxt import shown
from frostline.codecs.text import filled_lines, read_text

_LABEL = re.compile(
    r"""(?<![\s,;]) [\s,;]++ "?([+-]?[0-9]{1,9}(?:\.[0-9]{0,20}(?:[eE][+-]?[0-9]{1,2})?)?)"?
    [\s,;]*+ (?:\#.*)? $""",
    re.VERBOSE,
)


class Entry(NamedTuple):
    path: str
    label: int
    line: int


def read_image_list(path: Path, problems: Problems) -> list[Entry]:
    """A line that gives no entry adds to the `problems`."""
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
            entries.append(Entry(name.strip('"'), int(float(found[1])), number))
            continue
        problems.add(f"{path}:{number}: {shown(line)} {problem}.")
    return entries
