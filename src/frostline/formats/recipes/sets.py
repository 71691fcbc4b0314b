"""`[data]`: find out what kind of data a path holds, and set some aside for validation."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from frostline.codecs.cfg import read_options
from frostline.codecs.text import MOST_BYTES, filled_lines, read_text
from frostline.data.labelled import folders, stored
from frostline.data.labelled.datasets import of_dataset
from frostline.data.labelled.examples import Examples
from frostline.errors import FormatError, warn
from frostline.formats.darknet.dataset import DataFile
from frostline.formats.naming import REFERENCE
from frostline.formats.recipes import code
from frostline.formats.recipes.document import Table
from frostline.formats.recipes.recipe import Change, Recipe, absolute
from frostline.plan.seeding import derived

_SPLIT, _MOST_HELD_OUT = 0.2, 5000
_MOST_CLASSES = 1_000_000


class Sets(NamedTuple):
    train: Examples
    valid: Examples | None
    classes: Sequence[str] | None
    """None if the targets are no classes."""
    split: float | None
    """The share that was held out, if the data had no validation set."""

    @property
    def fingerprint(self) -> str:
        return f"{derived(self.train.fingerprint, self.valid and self.valid.fingerprint):014x}"

    def summary(self) -> str:
        of = f" of {len(self.classes)} classes" if self.classes else ""
        how = "" if self.split is None else ", held out by a seeded split"
        valid = f"{len(self.valid):,} to validate on{how}" if self.valid else "none to validate on"
        return f"Data: {len(self.train):,} samples{of} to train on, and {valid}."


def open_sets(recipe: Recipe) -> Sets:
    keys, table, split = recipe.data, recipe["data"], None
    if keys.train is None:
        raise table.error(
            None, 'there is no data. Add --data FOLDER, or [data] with train = "...".'
        )
    named = named_classes(recipe)
    train, valid = open_source(recipe, "train", named)
    if keys.valid is not None:
        whole, part = open_source(recipe, "valid", named or train.classes)
        valid = part or whole
    classes = named or train.classes or _numbers(table, train, valid)
    if keys.split is not None or valid is None:
        split = min(_SPLIT, _MOST_HELD_OUT / len(train)) if keys.split is None else keys.split
        train, valid = train.split(split, keys.seed) if split else (train, None)
    train = train.at_most(keys.limit, keys.seed)
    valid = valid.at_most(keys.valid_limit, keys.seed) if valid else None
    if train.labels is None:
        return Sets(train, valid, None, split)
    assert classes is not None
    with table.blaming("classes" if named else "train"):
        if len(classes) < 2:
            raise FormatError(
                f'{train.source}: has only the class "{classes[0]}". Give each class a folder of '
                "its own, directly inside this one."
            )
        return Sets(
            train.numbered_as(classes), valid and valid.numbered_as(classes), classes, split
        )


def to_score(recipe: Recipe, data: Path | None, classes: Sequence[str] | None) -> Examples:
    """The recipe's validation set; or, of other `data`, its validation set or else all of it."""
    table = recipe["data"]
    if data is not None and not _is_same(table, data):
        if held_out := _held_out_of_copy(recipe, data):
            return held_out
        other = recipe.changed(Change("data.valid", absolute(data), "--data"))
        whole, part = open_source(other, "valid", classes)
        return (part or whole).numbered_as(classes) if classes else part or whole
    sets = open_sets(recipe)
    if sets.valid is None:
        warn(f"{sets.train.source}: has no validation set, so these are its training samples.")
    elif recipe.data.fingerprint not in (None, sets.fingerprint):
        warn(
            f"{sets.train.source}: does not have the samples that the run had, so this may "
            "score some that it trained on."
        )
    return sets.valid or sets.train


def _held_out_of_copy(recipe: Recipe, data: Path) -> Examples | None:
    """If `data` has the run's own samples in another place, most of them were trained on."""
    with suppress(FormatError):
        if recipe.data.fingerprint:
            moved = copy.deepcopy(recipe).changed(Change("data.train", absolute(data), "--data"))
            if (sets := open_sets(moved)).fingerprint == recipe.data.fingerprint and sets.split:
                return sets.valid
    return None


def _is_same(table: Table, data: Path) -> bool:
    with suppress(FormatError, OSError):
        return table.get("train", str) == str(data) or table.path("train").samefile(data)
    return False


def named_classes(recipe: Recipe) -> Sequence[str] | None:
    """From a list, or from a file with one on each line."""
    table, given = recipe["data"], recipe.data.classes
    if given is None:
        return None
    names = _lines(table.path("classes")) if isinstance(given, str) else list(given)
    if not names or len(set(names)) < len(names):
        raise table.error("classes", "classes must name each class, and only once.")
    return names


def open_source(
    recipe: Recipe, key: str, labels: Sequence[str] | None
) -> tuple[Examples, Examples | None]:
    """With its validation set, if it comes with one."""
    table = recipe["data"]
    if REFERENCE.fullmatch(text := table.get(key, str)):
        return _made(recipe, key, text)
    path = table.path(key)
    with table.blaming(key):
        if path.suffix.lower() == ".data" and path.is_file():
            return _darknet(path)
        pair = (stored.idx_sets(path) or folders.sets_in(path)) if path.is_dir() else (path, None)
        return _stored(pair[0], labels), _stored(pair[1], labels) if pair[1] else None


def _stored(path: Path, labels: Sequence[str] | None) -> Examples:
    if path.name == "data.mdb" or (path / "data.mdb").is_file():
        return stored.database(path if path.is_dir() else path.parent)
    if path.is_dir():
        return folders.class_folders(path)
    if stored.is_idx(path):
        return stored.idx(path)
    if folders.is_table(path):
        return stored.text_table(path)
    return stored.image_list(path, labels)


def _darknet(path: Path) -> tuple[Examples, Examples | None]:
    files = DataFile(path, read_options(path).integer("classes", None, least=1), 3)
    if not files.has("labels"):
        raise files.options.error(
            None, "has no labels. Add them; or, to train a detector, give a .cfg as the model."
        )
    labels, names = files.names("labels", may_have_more=True), files.names(may_have_more=True)

    def listed(key: str) -> Examples:
        found = stored.image_list(files.find_file(key), labels, [path])
        return replace(found, classes=names) if names and len(set(names)) == len(names) else found

    return listed("train"), listed("valid") if files.has("valid") else None


def _made(recipe: Recipe, key: str, text: str) -> tuple[Examples, Examples | None]:
    table, keys = recipe["data"], recipe.data
    limits = (keys.limit, keys.valid_limit) if key == "train" else (keys.valid_limit,) * 2
    function = code.find(table, key)
    with code.running(table, key, f"reading {text}"):
        made: Any = function(**(keys.arguments or {}))
        first, second = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        train = of_dataset(first, text, limits[0])
        return train, None if second is None else of_dataset(second, text, limits[1])


def _numbers(table: Table, *sets: Examples | None) -> list[str] | None:
    highest = [int(one.labels.max()) for one in sets if one and one.labels is not None]
    if highest and max(highest) >= _MOST_CLASSES:
        raise table.error("train", f"a sample has class {max(highest):,}. Number them from 0.")
    return [str(number) for number in range(max(0, *highest) + 1)] if highest else None


def _lines(path: Path) -> list[str]:
    return [line for _, line in filled_lines(read_text(path, "names file", MOST_BYTES))]
