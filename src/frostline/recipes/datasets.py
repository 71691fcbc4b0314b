"""Open a recipe's `[data]`: choose how it is read, and set some aside for validation."""

import copy
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from frostline.codecs.text import MOST_BYTES, filled_lines, read_text
from frostline.data.datasets.columns import Columns
from frostline.data.datasets.indexed import IndexedDataset
from frostline.errors import FormatError, some, warn
from frostline.plan.rng import derived
from frostline.recipes.class_lists import listed_classes
from frostline.recipes.data_sources import KINDS, TASKS, Reading, following, open_set
from frostline.recipes.document import Table
from frostline.recipes.networks import source_of
from frostline.recipes.recipe import Override, Recipe, absolute
from frostline.recipes.tasks import target_names

_SPLIT, _MOST_HELD_OUT = 0.2, 5000
_MOST_CLASSES = 1_000_000
_COLUMN_KEYS = ("inputs", "target")


class Splits(NamedTuple):
    train: IndexedDataset
    valid: IndexedDataset | None
    classes: Sequence[str] | None
    """This is None if the targets are not classes."""
    split: float | None
    """This share was held out, if the data had no validation set."""

    @property
    def fingerprint(self) -> str:
        return f"{derived(self.train.fingerprint, self.valid and self.valid.fingerprint):014x}"


def open_splits(recipe: Recipe, kept: Sequence[str] = ()) -> Splits:
    """`kept` has the classes of the run that is resumed, so that its labels are read as before."""
    keys, table, split = recipe.data, recipe["data"], None
    if keys.train is None:
        raise table.error(
            None, 'there is no data. Add --data FOLDER, or [data] with train = "...".'
        )
    reading = _reading(recipe, named := named_classes(recipe), kept)
    train, valid = open_set(recipe, "train", reading)
    if keys.valid is not None:
        is_divided = None if train.split_column else ""
        alike = replace(following(reading, train), split_column=is_divided)
        whole, part = open_set(recipe, "valid", alike)
        valid = part or whole
    _require_columns_used(recipe, train, valid)
    if valid:
        _require_alike(train, valid)
        if not named and train.classes:
            _note_numbering(valid, train.classes)
    classes = named or train.classes or _numbers(table, train, valid)
    if train.lists and not named:
        classes = listed_classes(recipe, train, valid)
    if keys.split is not None or valid is None:
        split = min(_SPLIT, _MOST_HELD_OUT / len(train)) if keys.split is None else keys.split
        train, valid = train.split(split, keys.seed) if split else (train, None)
    train = train.at_most(keys.limit, keys.seed)
    valid = valid.at_most(keys.valid_limit, keys.seed) if valid else None
    if train.labels is None and not train.lists:
        return Splits(train, valid, named if reading.kind == "label sets" else None, split)
    assert classes is not None
    with table.blaming("classes" if named else "train"):
        if len(classes) < 2:
            raise FormatError(
                f'{train.source}: has only the class "{classes[0]}". '
                + (
                    "Add rows of another class, or choose another column with --target."
                    if train.columns
                    else "Give each class a folder of its own, directly inside this one."
                )
            )
        return Splits(
            train.numbered_as(classes), valid and valid.numbered_as(classes), classes, split
        )


def with_reading(recipe: Recipe, splits: Splits) -> Recipe:
    """Return the recipe with a table's columns, and with the task unless it is `classify`."""
    if not (columns := splits.train.columns):
        return recipe
    target = list(columns.targets) if len(columns.targets) > 1 else columns.target
    found = {"data.inputs": list(columns.inputs), "data.target": target}
    if splits.train.split_column:
        found["data.split_column"] = splits.train.split_column
    if layout := None if splits.train.lists else splits.train.kind:
        if recipe.data.layout not in (None, layout):
            raise recipe["data"].error("layout", f"this data has {layout}. Remove layout.")
        found["data.layout"] = layout
    if splits.classes is None and recipe.train.task is None:
        found["train.task"] = "generate" if layout else "regress"
    if splits.train.lists and recipe.train.task is None:
        found["train.task"] = TASKS[str(splits.train.kind)]
    changes = (Override(key, value, "the data") for key, value in found.items() if value)
    return recipe.changed(*changes)


def split_to_score(
    recipe: Recipe, data: Path | None, classes: Sequence[str] | None
) -> IndexedDataset:
    """Return the recipe's validation set. Of other `data`, return its own, or else all of it."""
    table = recipe["data"]
    if data is not None and not _is_same(table, data):
        if held_out := _held_out_of_copy(recipe, data):
            return held_out
        other = recipe.changed(Override("data.valid", absolute(data), "--data"))
        reading = _reading(other, classes)
        is_typed = any(table.where(key).startswith("--") for key in _COLUMN_KEYS if key in table)
        columns = replace(reading.columns, are_required=is_typed)
        whole, part = open_set(other, "valid", replace(reading, columns=columns, split_column=None))
        if is_typed:
            _require_columns_used(other, whole)
        if classes:
            _note_numbering(part or whole, classes)
        return (part or whole).numbered_as(classes) if classes else part or whole
    splits = open_splits(recipe)
    if splits.valid is None:
        warn(f"{splits.train.source}: has no validation set, so these are its training samples.")
    elif recipe.data.fingerprint not in (None, splits.fingerprint):
        warn(
            f"{splits.train.source}: does not have the samples that the run had, so this may "
            "score some that it trained on."
        )
    return splits.valid or splits.train


def _held_out_of_copy(recipe: Recipe, data: Path) -> IndexedDataset | None:
    """If `data` is a copy of the run's own samples, return those that were not trained on."""
    with suppress(FormatError), warnings.catch_warnings(action="ignore"):
        if recipe.data.fingerprint and recipe.data.valid is None:
            moved = copy.deepcopy(recipe).changed(Override("data.train", absolute(data), "--data"))
            if (
                splits := open_splits(moved)
            ).fingerprint == recipe.data.fingerprint and splits.split:
                return splits.valid
    return None


def _is_same(table: Table, data: Path) -> bool:
    with suppress(FormatError, OSError):
        return table.get("train", str) == str(data) or table.path("train").samefile(data)
    return False


def named_classes(recipe: Recipe) -> Sequence[str] | None:
    """Return the classes that the recipe lists, or names a file of."""
    table, given = recipe["data"], recipe.data.classes
    if given is None:
        return None
    names = _lines(table.path("classes")) if isinstance(given, str) else list(given)
    if not names or len(set(names)) < len(names):
        raise table.error("classes", "classes must name each class, and only once.")
    return names


def asked_columns(recipe: Recipe) -> Columns:
    inputs, targets = recipe.data.inputs or (), target_names(recipe)
    listed = [inputs] if isinstance(inputs, str) else inputs
    return Columns(listed, ",".join(targets) or None, targets=targets)


def _reading(recipe: Recipe, classes: Sequence[str] | None, kept: Sequence[str] = ()) -> Reading:
    task = (
        recipe.train.task or ("classify" if recipe.data.fingerprint and classes else "")
    ).lower()
    kind = KINDS.get(task, "classes" if classes or kept else None)
    column = recipe.data.split_column
    if column is None and recipe.data.fingerprint:  # A run names the column if it used one.
        column = ""
    can_generate = cache(partial(_can_generate, recipe))
    return Reading(
        classes, asked_columns(recipe), kind, kept, column, can_generate, task not in KINDS
    )


def _can_generate(recipe: Recipe) -> bool:
    with recipe["model"].running("source", f"loading {recipe.model.source}"):
        return bool((source := source_of(recipe)) and source.can_generate())


def _note_numbering(found: IndexedDataset, classes: Sequence[str]) -> None:
    if found.classes and found.has_only_numbers_for(classes):
        pairs = (f"{number} as {name!r}" for number, name in enumerate(classes))
        warn(
            f"{found.source}: has numbers where the model has other classes, so it reads "
            f"{some(pairs, 3)}. If they mean something else, write the classes' names there."
        )


def _require_columns_used(recipe: Recipe, *sets: IndexedDataset | None) -> None:
    table = recipe["data"]
    for key in (key for key in _COLUMN_KEYS if key in table):
        if not any(one and one.columns for one in sets):
            raise table.error(key, f"{key} names a column, but this data is no table. Remove it.")


def _require_alike(train: IndexedDataset, valid: IndexedDataset) -> None:
    if train.is_deterministic and valid.is_deterministic:
        ours, theirs = (type(one.read(int(one.keys[0]))[0]) for one in (train, valid))
        if ours is not theirs or (train.labels is None) != (valid.labels is None):
            raise FormatError(
                f"{valid.source}: has another kind of inputs or targets than {train.source}. "
                "Validate on the same kind of data."
            )


def _numbers(table: Table, *splits: IndexedDataset | None) -> list[str] | None:
    highest = [int(one.labels.max()) for one in splits if one and one.labels is not None]
    if highest and max(highest) >= _MOST_CLASSES:
        raise table.error("train", f"a sample has class {max(highest):,}. Number them from 0.")
    return [str(number) for number in range(max(0, *highest) + 1)] if highest else None


def _lines(path: Path) -> list[str]:
    return [line for _, line in filled_lines(read_text(path, "names file", MOST_BYTES))]
