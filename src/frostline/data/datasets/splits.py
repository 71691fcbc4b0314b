"""Find the sets in a folder. Its structure tells splits from classes, and names tell which trains.

Folders that hold the same classes are splits whatever they are called, and so never become classes
unless the recipe lists them as such.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from frostline.codecs.tables.formats import is_table
from frostline.codecs.tables.values import IMAGE_ENDINGS
from frostline.data.datasets.folders import entries, printable
from frostline.errors import FormatError, some, warn

Part = Sequence[Path]
"""A set is one folder or file, or the several files of one table."""

_ROLES = {
    "train": r"train(ing)?|trn",
    "valid": r"val|valid|validation|validate|dev|development|eval|evaluation",
    "test": r"test(ing)?|tst|holdout|heldout",
}
_PLAIN = ("train", "training")
_METADATA = re.compile(r"metadata\.(csv|jsonl|parquet)")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SHARD = re.compile(r"[-_.]?\d+-of-\d+.*|[-_.]?(part|shard|chunk)[-_.]?\d+.*|(^|[-_.])\d{4,5}$")
_NO_DATA = re.compile(r"dataset[-_](infos?|dict|metadata)\.json|.*submission.*", re.IGNORECASE)


def find_splits(folder: Path, classes: Collection[str] = ()) -> tuple[Part, Part | None]:
    """Return the training set and any validation set. Folders named as `classes` are classes."""
    seen = set[Path]()
    while folder.resolve() not in seen and not _is_whole(folder):
        seen.add(folder.resolve())
        folders, tables = _folders(folder), _tables(folder)
        if sum(printable(one.name) in classes for one in folders) >= (min(2, len(folders)) or 1):
            break
        if len(folders) == 1 and not tables and _is_labelled(folders[0]):
            folder = folders[0]  # An archive is often unpacked into a folder of its own.
            continue
        labelled = {one.name: [one] for one in folders if _is_labelled(one)}
        notes = [one for (one,) in labelled.values() if _holds_the_tables(one)]
        if len(notes) == len(labelled) == 1 and not tables:
            folder = notes[0]  # It lies beside the folders of its images.
            continue
        if _are_splits(folders, labelled) and "train" not in map(split_role, tables):
            others = {one.name: [one] for one in folders} | tables
            train, valid = _by_roles(folder, labelled | _with_roles(tables), others)
            return _inside(train, classes), valid and _inside(valid, classes)
        may_be_classes = sum(not split_role(one.name) for one in folders) > 1
        if tables and (not may_be_classes or any(name.lower() in _PLAIN for name in tables)):
            parts = tables | _with_roles(labelled)
            train, valid = _by_roles(folder, parts, parts)
            return train, valid and _inside(valid, classes)
        _require_classes(folder, folders)
        break
    return [folder], None


def choose_sets(source: str, names: Sequence[str]) -> tuple[str, str | None]:
    """Return which of these named sets is to train on, and which to validate on."""
    trains, held = _candidates(names)
    if len(trains) != 1:
        raise FormatError(
            f"{source}: gives the sets {some(names, 8)}, and it is not clear which to train on. "
            "Return one, or a pair for training and validation."
        )
    return trains[0], next(iter(held), None)


def _candidates(names: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the sets that could be the one to train on, and those to validate on, best first."""
    named = {role: [name for name in names if split_role(name) == role] for role in (*_ROLES, None)}
    plain = [name for name in named["train"] if name.lower() in _PLAIN]
    trains = plain[:1] or named["train"] or named[None] or list(names)
    return trains, [name for name in (*named["valid"], *named["test"]) if name not in trains]


def _inside(part: Part, classes: Collection[str]) -> Part:
    """Return what a split's folder holds: a table, or the classes, perhaps further in."""
    while part[0].is_dir() and not _is_whole(part[0]):
        folders, tables = _folders(part[0]), _tables(part[0])
        if len(tables) == 1 and len(folders) < 2:
            return next(iter(tables.values()))
        if not _is_wrapper(part[0]) or printable(folders[0].name) in classes:
            break
        part = folders
    return part


def _are_splits(folders: Sequence[Path], labelled: Mapping[str, Part]) -> bool:
    inner = {name: _class_names(path) for name, (path,) in labelled.items()}
    roles = [split_role(one.name) for one in folders]
    if {"valid", "test"} & set(roles) and any(name.lower() in _PLAIN for name in labelled):
        return True
    if labelled and not any(inner.values()):
        has_roles = sum(map(bool, roles)) > len(roles) / 2
        return has_roles or (
            len(labelled) > 1 and all(_is_table_set(p) for (p,) in labelled.values())
        )
    if not any(len(names) > 1 for names in inner.values()):
        return "train" in map(split_role, labelled) and all(roles)
    counts = Counter(name for names in inner.values() for name in names)
    shared = {name for name, count in counts.items() if count > 1 and not split_role(name)}
    common = {name for own in inner.values() if len(own & shared) >= len(own) / 2 for name in own}
    alike = [names for names in inner.values() if names & common]
    return len(alike) >= max(2, len(folders) / 2) or sum(map(bool, roles)) >= len(roles) / 2


def _by_roles(
    folder: Path, parts: Mapping[str, Part], present: Mapping[str, Part]
) -> tuple[Part, Part | None]:
    """`parts` can be trained on. Of all that is `present`, the rest is named in a warning."""
    trains, held = _candidates(parts)
    are_folders = all(part[0].is_dir() and _class_names(part[0]) for part in parts.values())
    if len(trains) != 1 or (are_folders and len(parts) > 1 and not held):
        first, second, *_ = dict.fromkeys(parts[name][0] for name in (*trains, *parts))
        other = (
            ' If they are the classes, list them: --set \'data.classes=["...", "..."]\'.'
            if first.is_dir()
            else ""
        )
        raise FormatError(
            f"{folder}: holds several sets, {some(parts, 8)}"
            f"{', each with folders for the same classes' * are_folders}, and it is not clear "
            f"which to train on. Choose as in --data {first} --valid {second}.{other}"
        )
    if unused := [name for name in present if name not in (*trains, *held)]:
        warn(f"{folder}: {trains[0]} is the set to train on, and {some(unused)} is not used.")
    return parts[trains[0]], parts[held[0]] if held else None


def _require_classes(folder: Path, folders: Sequence[Path]) -> None:
    roles = {split_role(one.name) for one in folders}
    if len(folders) > 1 and "train" in roles and None not in roles and len(roles) > 1:
        raise FormatError(
            f"{folder}: {some(one.name for one in folders)} look like splits, but have no folder "
            "for each class. Sort their files into such folders, or give a table of paths and "
            "labels. If they are the classes, list them in data.classes."
        )
    if folders and all({"train"} < {*map(split_role, _class_names(one))} for one in folders):
        warn(
            f"{folder}: the splits inside each class, {some(sorted(_class_names(folders[0])))}, "
            f"are joined. To keep them, put the splits outside: train/{folders[0].name}/."
        )


def split_role(name: str) -> str | None:
    words = [word.lower() for word in _WORD.findall(name)]
    found = (
        role
        for role, pattern in _ROLES.items()
        if any(re.fullmatch(f"({pattern})(s|set|data|dir|split|images|imgs)?", w) for w in words)
    )
    return next(found, None)


def _with_roles(parts: Mapping[str, Part]) -> dict[str, Part]:
    return {name: part for name, part in parts.items() if split_role(name)}


def _tables(folder: Path) -> dict[str, Part]:
    """Return the tables by name. Files like `train-00000-of-00002.parquet` are one table."""
    files = [
        p for p in entries(folder) if p.is_file() and is_table(p) and not _NO_DATA.fullmatch(p.name)
    ]
    found = defaultdict[tuple[str, str], list[Path]](list)
    for path in files:
        stem = Path(path.name.removesuffix(".gz")).stem
        found[_SHARD.sub("", stem) or "data", path.name[len(stem) :]].append(path)
    stems = Counter(stem for stem, _ in found)
    return {
        stem if stems[stem] == 1 or ending.lower() == ".csv" else stem + ending: paths
        for (stem, ending), paths in found.items()
    }


def _folders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def _class_names(folder: Path) -> set[str]:
    inner = _folders(folder)
    return {one.name.lower() for one in (_folders(inner[0]) if _is_wrapper(folder) else inner)}


def _is_wrapper(folder: Path) -> bool:
    """Return whether all that the folder holds is one folder of folders, or of the same name."""
    inner = _folders(folder)
    is_single = len(inner) == 1 and not folder.resolve().is_relative_to(inner[0].resolve())
    return is_single and (inner[0].name == folder.name or len(_folders(inner[0])) > 1)


def _is_whole(folder: Path) -> bool:
    return is_table(folder) or (folder / "data.mdb").is_file()


def _is_table_set(folder: Path) -> bool:
    """A table that lies among a class's images is no set, unless it describes them."""
    paths = [] if _is_whole(folder) else entries(folder)
    has_samples = any(path.suffix.lower() in (*IMAGE_ENDINGS, ".txt") for path in paths)
    return not has_samples or any(_METADATA.fullmatch(path.name) for path in paths)


def _holds_the_tables(folder: Path) -> bool:
    is_other = split_role(folder.name) or _is_whole(folder) or not _is_table_set(folder)
    return not is_other and any(name.lower() in _PLAIN for name in _tables(folder))


def _is_labelled(folder: Path) -> bool:
    if _is_whole(folder):
        return True
    inner = _folders(folder)
    if len(inner) == 1 and _is_wrapper(folder):
        return _is_labelled(inner[0])
    return bool(inner) or len(_tables(folder)) == 1 or bool(_with_roles(_tables(folder)))
