"""Find the splits and the class names of detection data, as labelling tools export it.

That is Ultralytics' data.yaml, or folders of images with YOLO label files, as Roboflow has them.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from frostline.codecs.text import MOST_BYTES, filled_lines, read_text
from frostline.data.datasets.folders import entries, images_in, walk
from frostline.data.datasets.splits import split_role
from frostline.errors import FormatError, some, warn

_YAML = (".yaml", ".yml")
_NAMES_FILES = ("_darknet.labels", "classes.txt", "labels.txt")
_NOTHING = ("", "null", "~")


@dataclass(frozen=True)
class Export:
    path: Path
    splits: dict[str, list[Path]]
    """Each split has folders of images, or lists of them."""
    names: list[str] | None = None
    names_file: Path | None = None

    def train(self) -> str | None:
        found = self._named("train") or (list(self.splits) if len(self.splits) == 1 else [])
        if not any(map(split_role, self.splits)):
            found = list(self.splits)
        plain = [name for name in found if name.lower() == "train"]
        return self._only(plain or found, "to train on", "--data")

    def valid(self) -> str | None:
        train = self.train()
        named = ([n for n in self._named(role) if n != train] for role in ("valid", "test", None))
        return self._only(next(filter(None, named), []), "to score on", "--valid")

    def _named(self, role: str | None) -> list[str]:
        return [name for name in self.splits if split_role(name) == role]

    def _only(self, found: list[str], purpose: str, flag: str) -> str | None:
        if len(found) > 1:
            raise FormatError(
                f"{self.path}: any of {some(found)} could be the set {purpose}. Give one with "
                f"{flag}, as in {flag} {self.splits[found[0]][0]}."
            )
        return next(iter(found), None)


def describing_file(path: Path) -> Path:
    """Return a folder's data.yaml or .data file, or else the path itself."""
    inner = entries(path) if path.is_dir() else []
    found = [p for p in inner if p.is_file() and (p.suffix.lower() == ".data" or _is_data_yaml(p))]
    if len(found) > 1:
        raise FormatError(
            f"{path}: any of {some(p.name for p in found)} could describe the data. Give one of "
            "those files in place of the folder."
        )
    if len(inner) == 1 and inner[0].is_dir() and not inner[0].is_symlink():  # It was unpacked so.
        nested = describing_file(inner[0])
        return nested if nested.is_file() else path
    return found[0] if found else path


def is_export(path: Path) -> bool:
    return os.path.isdir(path) or path.suffix.lower() in _YAML  # noqa: PTH112


def read_export(path: Path) -> Export:
    """Read a data.yaml, a folder of splits, or one split: a folder or a list of images."""
    if path.suffix.lower() in _YAML and not path.is_dir():
        return _from_yaml(path)
    splits = _splits(path) if path.is_dir() else {path.name: [path]}
    folders = [place for (place,) in splits.values() if place.is_dir()]
    named = {file: read_class_names(file) for file in _names_files(path, folders)}
    first = next(iter(named), None)
    for file, names in named.items():
        if first and names != named[first]:
            raise FormatError(
                f"{file}: names other classes than {first}, or the same in another order, so the "
                "labels' numbers have two meanings. Export all splits together."
            )
    return Export(path, splits, named[first] if first else None, first)


def read_class_names(path: Path) -> list[str] | None:
    """Read the names of a data.yaml, or of a file with one on each line."""
    if path.suffix.lower() in _YAML:
        return _names(path, _read_yaml(path))
    return [line for _, line in filled_lines(read_text(path, "names file", MOST_BYTES))]


def _splits(folder: Path) -> dict[str, list[Path]]:
    inner = {p.name: p for p in entries(folder) if p.is_dir() and any(images_in(walk(p)))}
    has_own = any(images_in(entries(folder)))
    wrappers = [p for p in inner.values() if not (split_role(p.name) or p.is_symlink())]
    if len(inner) == 1 and wrappers and not has_own:
        return _splits(wrappers[0])
    if not inner and not has_own:
        raise FormatError(
            f"{folder}: has no images. Give the folder of an export in a YOLO format, with its "
            "images, or its data.yaml or .data file."
        )
    is_split = has_own or split_role(folder.name)
    if is_split and not any(split_role(name) for name in inner):
        return {folder.name: [folder]}
    return {name: [path] for name, path in inner.items()}


def _names_files(path: Path, splits: list[Path]) -> list[Path]:
    """Return the nearest files that name the classes. A lone split may have them above it."""
    above = [Path(os.path.normpath(path / up)) for up in ("..", "../..")]
    is_part = path.is_file() or split_role(f"{path.parent.name} {path.name}")
    own = [path, path / "labels", *splits, *(split / "labels" for split in splits)]
    for folders in (own, *([folder] for folder in above if is_part)):
        inner = [p for folder in dict.fromkeys(folders) if folder.is_dir() for p in entries(folder)]
        found = [
            p for p in inner if p.name.lower() in _NAMES_FILES or p.name.lower() == "data.yaml"
        ]
        if found := found or [p for p in inner if p.suffix.lower() == ".names"]:
            return found
    return []


def _is_data_yaml(path: Path) -> bool:
    is_yaml = path.suffix.lower() in _YAML
    return is_yaml and bool(re.search(r"\b(names|train)\W? *:", read_text(path, "YAML file"), re.I))


def _read_yaml(path: Path) -> dict[str, Any]:
    """Every value stays text, so that `no` and `007` can be classes, and nothing is run."""
    text = read_text(path, "data.yaml", MOST_BYTES).replace("\t", "  ")
    try:
        found = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as cause:
        mark, why = (
            getattr(cause, "problem_mark", None),
            getattr(cause, "problem", "it is not YAML"),
        )
        where = f"{path}:{mark.line + 1}" if mark else path
        raise FormatError(f"{where}: cannot be read: {why}. Correct the file.") from cause
    if not isinstance(found, dict):
        raise FormatError(f"{path}: has no keys. Give train, val and names, as in train: images.")
    return {key.lower(): value for key, value in found.items() if value not in _NOTHING}


def _from_yaml(path: Path) -> Export:
    keys, splits = _read_yaml(path), dict[str, list[Path]]()
    if "kpt_shape" in keys:
        raise FormatError(f"{path}: has kpt_shape, so its labels are poses. Export boxes instead.")
    for key, value in keys.items():
        if not (role := key.isalpha() and split_role(key)):
            continue
        typed = value if isinstance(value, list) else [value]
        if not all(isinstance(entry, str) for entry in (*typed, keys.get("path", ""))):
            raise FormatError(f"{path}: {key} or path is not a path. Write {key}: images/{key}.")
        places = {entry: _locate(entry, keys.get("path", "."), path) for entry in typed}
        if not (missing := [entry for entry, place in places.items() if not place]):
            splits |= {key: list(filter(None, places.values()))} if places else {}
            continue
        problem = f"{path}: {key}: {missing[0][:200]} is not found from {path.absolute().parent}."
        if role == "valid" and "roboflow" in keys:  # It also lists splits that are empty.
            warn(f"{problem} It is left out.")
        elif role != "test":
            raise FormatError(f"{problem} Correct it, or the key path. Nothing is downloaded.")
    if not splits:
        raise FormatError(f"{path}: names no images. Add a line such as train: images/train.")
    return Export(path, splits, _names(path, keys), path)


def _locate(entry: str, root: str, holder: Path) -> Path | None:
    """Roboflow's paths begin with a `../` too many. `root` may be where the data once was."""
    here, entry, root = holder.parent, entry.replace("\\", "/"), root.replace("\\", "/")
    roots = here / root, here / "datasets" / root, here, Path(root)
    parts = entry.split("/")[-64:]
    places = [folder / spelt for folder in roots for spelt in (entry.removeprefix("../"), entry)]
    places += [here.joinpath(*parts[dropped:]) for dropped in range(1, len(parts) - 1)]
    places += [here / parts[-1]] if len(parts) > 2 and parts[-1] not in ("", "images") else []
    return next(filter(os.path.exists, places), None)


def _names(path: Path, keys: dict[str, Any]) -> list[str] | None:
    names = keys.get("names")
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if names is None:
        return None
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise FormatError(
            f"{path}: cannot read names. Write a list, as in [cat, dog], or number them from 0 "
            "with no gap."
        )
    if keys.get("nc", str(len(names))) != str(len(names)):
        raise FormatError(f"{path}: nc is not {len(names)}, the count of names. Make them agree.")
    return [" ".join(name.split()) for name in names]
