"""A folder for each class, holding its images or its texts."""

import os
from collections.abc import Iterator
from pathlib import Path
from unicodedata import normalize

from frostline.codecs.text import MOST_BYTES, read_text
from frostline.data.images import read_image
from frostline.data.labelled.examples import Examples, by_names
from frostline.errors import FormatError, some, warn

_IMAGES = (
    *(".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif"),
)
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r")
_TRAIN, _VALID = ("train", "training"), ("valid", "val", "validation", "dev", "test", "testing")


def sets_in(folder: Path) -> tuple[Path, Path | None]:
    """The folder itself, unless it has `train/` with folders or a database in it."""
    inner = {path.name.lower(): path for path in _entries(folder) if path.is_dir()}
    train = next((inner[name] for name in _TRAIN if name in inner), None)
    if train is None or not any(p.is_dir() or p.name == "data.mdb" for p in _entries(train)):
        return folder, None
    if not inner.keys() & set(_VALID) and len(inner) > 1 and any(_images(_entries(train))):
        return folder, None  # A class of vehicles, with folders of its own.
    return train, next((inner[name] for name in _VALID if name in inner), None)


def class_folders(folder: Path) -> Examples:
    """What is hidden, or left by a file manager, is passed over in silence."""
    files = {inner: list(_walk(inner)) for inner in _entries(folder) if inner.is_dir()}
    has_images = any(any(_images(paths)) for paths in files.values())
    endings = _IMAGES if has_images else (".txt",)
    kept = {c: [p for p in paths if p.suffix.lower() in endings] for c, paths in files.items()}
    paths = [path for own in kept.values() for path in own]
    if not paths:
        raise FormatError(
            f"{folder}: has no folders with images or texts. Give each class a folder, as in "
            f"{folder.name}/cat/1.jpg."
        )
    others = [p for own in files.values() for p in own if p.suffix.lower() not in endings]
    if left := [str(p.relative_to(folder)) for p in (*others, *_images(_entries(folder)))]:
        warn(f"{folder}: left out, as of another kind or in no class's folder: {some(left, 3)}.")
    if empty := [inner.name for inner, own in kept.items() if not own]:
        warn(f"{folder}: nothing usable is in {some(empty)}, so that is no class.")

    def read(key: int) -> object:
        path = paths[key]
        return read_image(path) if has_images else read_text(path, "text", MOST_BYTES)

    names = [_printable(inner.name) for inner, own in kept.items() for _ in own]
    return by_names(str(folder), read, lambda key: str(paths[key]), names)


def _printable(name: str) -> str:
    return normalize("NFC", os.fsencode(name).decode(errors="replace"))


def _images(paths: list[Path]) -> Iterator[Path]:
    return (path for path in paths if path.suffix.lower() in _IMAGES and not path.is_dir())


def _entries(folder: Path) -> list[Path]:
    try:
        found = sorted(folder.iterdir(), key=lambda path: normalize("NFC", path.name))
    except OSError as cause:
        raise FormatError(f"{folder}: cannot be listed: {cause.strerror}.") from cause
    return [p for p in found if not p.name.startswith(".") and p.name.lower() not in _CLUTTER]


def _walk(folder: Path) -> Iterator[Path]:
    """Links are followed, but never back into a folder already seen."""
    waiting, seen = [folder], {folder.resolve(), folder.parent.resolve()}
    for current in waiting:
        for path in _entries(current):
            if not path.is_dir():
                yield path
            elif (real := path.resolve()) not in seen:
                seen.add(real)
                waiting.append(path)
