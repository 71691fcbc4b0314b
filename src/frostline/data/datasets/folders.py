"""Read a data set that has a folder of images or texts for each class."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

from frostline.codecs.tables.values import IMAGE_ENDINGS
from frostline.codecs.text import MOST_BYTES, read_text
from frostline.data.datasets.indexed import IndexedDataset, by_names
from frostline.data.images import read_image
from frostline.errors import FormatError, some, warn

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r")


def class_folders(folder: Path) -> IndexedDataset:
    """Read the folder. What is hidden, or left by a file manager, is passed over in silence."""
    files = {inner: list(walk(inner)) for inner in entries(folder) if inner.is_dir()}
    has_images = any(any(images_in(paths)) for paths in files.values())
    endings = IMAGE_ENDINGS if has_images else (".txt",)
    kept = {c: [p for p in paths if p.suffix.lower() in endings] for c, paths in files.items()}
    paths = [path for own in kept.values() for path in own]
    if not paths:
        raise FormatError(
            f"{folder}: has no folders with images or texts. Give each class a folder, as in "
            f"{folder.name}/cat/1.jpg."
        )
    others = [p for own in files.values() for p in own if p.suffix.lower() not in endings]
    if left := [str(p.relative_to(folder)) for p in (*others, *images_in(entries(folder)))]:
        warn(f"{folder}: left out, as of another kind or in no class's folder: {some(left, 3)}.")
    if empty := [inner.name for inner, own in kept.items() if not own]:
        warn(f"{folder}: nothing usable is in {some(empty)}, so that is no class.")
    spelt = Counter(printable(inner.name).strip().casefold() for inner, own in kept.items() if own)
    if alike := [c.name for c in kept if spelt[printable(c.name).strip().casefold()] > 1]:
        warn(f"{folder}: {some(alike)} differ only in spelling. If they are one class, join them.")

    def read(key: int) -> object:
        path = paths[key]
        return read_image(path) if has_images else read_text(path, "text", MOST_BYTES)

    names = [printable(inner.name) for inner, own in kept.items() for _ in own]
    found = by_names(str(folder), read, lambda key: str(paths[key]), names)
    inner_paths = [printable(path.relative_to(folder).as_posix()) for path in paths]
    return replace(found, identity=inner_paths.__getitem__)


def printable(name: str) -> str:
    return normalize("NFC", os.fsencode(name).decode(errors="replace"))


def images_in(paths: Iterable[Path]) -> Iterator[Path]:
    return (path for path in paths if path.suffix.lower() in IMAGE_ENDINGS and not path.is_dir())


def entries(folder: Path) -> list[Path]:
    try:
        found = sorted(folder.iterdir(), key=lambda path: normalize("NFC", path.name))
    except OSError as cause:
        raise FormatError(f"{folder}: cannot be listed: {cause.strerror}.") from cause
    return [p for p in found if not p.name.startswith(".") and p.name.lower() not in _CLUTTER]


def walk(folder: Path) -> Iterator[Path]:
    """Yield all files. Links are followed, but never back into a folder already seen."""
    waiting, seen = [folder], {folder.resolve(), folder.parent.resolve()}
    for current in waiting:
        for path in entries(current):
            if not path.is_dir():
                yield path
            elif (real := path.resolve()) not in seen:
                seen.add(real)
                waiting.append(path)
