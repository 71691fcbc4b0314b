"""Read the files that YOLO9000's [region] names: its `tree` of classes, and its `map`."""

from collections.abc import Iterator
from pathlib import Path

from frostline.codecs.cfg import Section
from frostline.codecs.text import MOST_BYTES, filled_lines, read_text
from frostline.codecs.weight_folders import is_run
from frostline.data.datasets.image_list import find, find_moved
from frostline.errors import FormatError
from frostline.tasks.class_tree import ClassTree

_DEEPEST = 64


def read_tree(section: Section, classes: int) -> ClassTree | None:
    """Each line has a class's name, and the number of its parent or -1."""
    if "tree" not in section.options:
        return None
    path = _find(section, "tree")
    lines = dict(_numbers(path, "a name and its parent's number"))
    if len(parents := list(lines.values())) != classes:
        raise section.error("tree", f"has {len(parents)} classes, not {classes}. Make them agree.")
    for line, parent in lines.items():
        ancestor, depth = parent, 1
        while 0 <= ancestor < classes and depth < _DEEPEST:
            ancestor, depth = parents[ancestor], depth + 1
        if ancestor != -1:
            raise FormatError(
                f"{path}:{line}: the parent {parent} leads to no root within {_DEEPEST} steps. "
                "Give each class the number of another's line, counted from 0, or -1."
            )
    return ClassTree(parents)


def read_map(section: Section, classes: int) -> list[int] | None:
    """Return the head's class for each class of the label files."""
    if "map" not in section.options:
        return None
    path, found = _find(section, "map"), []
    for line, number in _numbers(path, "a class's number"):
        if not 0 <= number < classes:
            raise FormatError(f"{path}:{line}: {number} is no class. Give 0 to {classes - 1}.")
        found.append(number)
    return found


def copies(section: Section) -> dict[str, bytes]:
    """Return the files for a run to keep, so that its folder is all that its network needs."""
    keys = [key for key in ("tree", "map") if key in section.options]
    return {f"net.{key}": _find(section, key).read_bytes() for key in keys}


def _find(section: Section, key: str) -> Path:
    cfg, entry = section.path, section.text(key)
    if is_run(cfg.parent) and (kept := cfg.with_name(f"net.{key}")).is_file():
        return kept
    if found := find(entry, cfg):
        return found[1]
    if moved := find_moved(entry, cfg):
        return moved.path
    raise section.error(
        key, f"is found neither from the working directory nor from {cfg.parent}. Correct the path."
    )


def _numbers(path: Path, what: str) -> Iterator[tuple[int, int]]:
    for line, text in filled_lines(read_text(path, "file of classes", MOST_BYTES)):
        try:
            yield line, int(text.split()[-1])
        except ValueError:
            raise FormatError(f"{path}:{line}: cannot read {text[:60]!r}. Give {what}.") from None
