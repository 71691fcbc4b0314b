"""A folder for each class, holding its images or its texts."""

import os
from collections.abc import Iterator
from dataclasses import replace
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
_TRAIN, _VALID = ("train", "training"), ("val", "dev", "test")


def sets_in(folder: Path) -> tuple[Path, Path | None]:
    """The folder itself, unless it has a `train` that is a set, and not a class of vehicles."""
    inner = {p.name.lower(): p for p in _entries(folder) if p.is_dir()}
    inner |= {p.stem.lower(): p for p in _entries(folder) if is_table(p)}
    train = next((inner[name] for name in _TRAIN if name in inner), None)
    named = [p for start in _VALID for name, p in inner.items() if name.startswith(start)]
    others = [p for p in inner.values() if p != train]
    if train is None or not _is_labelled(train) or (others and not named and train.is_dir()):
        return folder, None
    valid = next(filter(_is_labelled, named), None)
    if unused := [p.name for p in others if p != valid and not (valid and p in named)]:
        warn(f"{folder}: {train.name} is the set to train on, and {some(unused)} is not used.")
    return train, valid


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") and path.is_file()


def _is_labelled(path: Path) -> bool:
    return is_table(path) or any(p.is_dir() or p.name == "data.mdb" for p in _entries(path))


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
    found = by_names(str(folder), read, lambda key: str(paths[key]), names)
    inner_paths = [_printable(path.relative_to(folder).as_posix()) for path in paths]
    return replace(found, identity=inner_paths.__getitem__)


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
