"""Open a recipe's `[data]`: find out what a path holds, and set some aside for validation."""

import copy
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from frostline.codecs.cfg import read_options
from frostline.codecs.tables.arrow import from_dataset, is_plain_dataset
from frostline.codecs.tables.conll import looks_like_conll
from frostline.codecs.tables.formats import is_table, looks_like_table, read_table
from frostline.codecs.tables.table import DataTable
from frostline.codecs.tables.values import IMAGE_ENDINGS
from frostline.codecs.text import MOST_BYTES, decode_text, filled_lines, read_text
from frostline.data.datasets import files, folders
from frostline.data.datasets.chats import is_chat
from frostline.data.datasets.columns import Columns, has_targets
from frostline.data.datasets.indexed import LABEL_SETS, WORDS, IndexedDataset
from frostline.data.datasets.split_column import divide, find_split_column
from frostline.data.datasets.splits import Part, choose_sets, find_splits
from frostline.data.datasets.table_chats import is_for_generation, paragraph_table
from frostline.data.datasets.table_targets import TargetKind
from frostline.data.datasets.table_vectors import with_vector_columns
from frostline.data.datasets.table_words import holds_tags, word_column
from frostline.data.datasets.tables import from_table, listed_kind
from frostline.data.datasets.torch_dataset import from_torch_dataset
from frostline.errors import FormatError, some, warn
from frostline.plan.rng import derived
from frostline.recipes.class_lists import listed_classes
from frostline.recipes.document import Table
from frostline.recipes.networks import source_of
from frostline.recipes.recipe import Override, Recipe, absolute
from frostline.recipes.tasks import target_names
from frostline.sources.darknet.data_file import DataFile
from frostline.sources.user_code import REFERENCE

_SPLIT, _MOST_HELD_OUT = 0.2, 5000
_MOST_CLASSES = 1_000_000
_NO_CLASS = re.compile(r"(?i)image|img|test|unknown|unlabel|^all$")
_COLUMN_KEYS = ("inputs", "target")
_KINDS: dict[str, TargetKind] = {"classify": "classes", "regress": "numbers", "generate": "answers"}
_KINDS |= {"multilabel": "label sets", "tag": "tags"}
_TASKS = {LABEL_SETS: "multilabel", WORDS: "tag"}
_MOST_FILES = 20

Pair = tuple[IndexedDataset, IndexedDataset | None]
"""A set, with the validation set that came with it."""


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


@dataclass(frozen=True)
class _Reading:
    """What is known of a set before it is opened."""

    classes: Sequence[str] | None
    """The recipe names these, or the training set has them."""
    columns: Columns
    kind: TargetKind | None
    kept: Sequence[str] = ()
    """A run that is resumed had these classes."""
    split_column: str | None = None
    """None has one looked for, and "" says that there is none."""
    can_generate: Callable[[], bool] = lambda: False
    may_be_lists: bool = False
    """If so, no task is known, and the data may turn out to have label sets or tags."""

    @property
    def known(self) -> Sequence[str]:
        return self.classes or self.kept


def open_splits(recipe: Recipe, kept: Sequence[str] = ()) -> Splits:
    """`kept` has the classes of the run that is resumed, so that its labels are read as before."""
    keys, table, split = recipe.data, recipe["data"], None
    if keys.train is None:
        raise table.error(
            None, 'there is no data. Add --data FOLDER, or [data] with train = "...".'
        )
    reading = _reading(recipe, named := named_classes(recipe), kept)
    train, valid = _open(recipe, "train", reading)
    if keys.valid is not None:
        is_divided = None if train.split_column else ""
        following = replace(_following(reading, train), split_column=is_divided)
        whole, part = _open(recipe, "valid", following)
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
        found["train.task"] = _TASKS[str(splits.train.kind)]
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
        whole, part = _open(other, "valid", replace(reading, columns=columns, split_column=None))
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


def _reading(recipe: Recipe, classes: Sequence[str] | None, kept: Sequence[str] = ()) -> _Reading:
    task = (
        recipe.train.task or ("classify" if recipe.data.fingerprint and classes else "")
    ).lower()
    kind = _KINDS.get(task, "classes" if classes or kept else None)
    column = recipe.data.split_column
    if column is None and recipe.data.fingerprint:  # A run names the column if it used one.
        column = ""
    can_generate = cache(partial(_can_generate, recipe))
    return _Reading(
        classes, asked_columns(recipe), kind, kept, column, can_generate, task not in _KINDS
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


def _following(reading: _Reading, train: IndexedDataset) -> _Reading:
    """A validation set is read as its training set was."""
    columns = replace(train.columns or reading.columns, are_required=not train.columns)
    kind: TargetKind = "answers" if train.kind else "numbers" if train.labels is None else "classes"
    kind = _KINDS[_TASKS[str(train.kind)]] if train.lists else kind
    classes = reading.classes or train.classes
    return replace(reading, classes=classes, columns=columns, kind=kind, may_be_lists=False)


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


def _open(recipe: Recipe, key: str, reading: _Reading) -> Pair:
    """Return the data that the key names, with its validation set if it comes with one."""
    table = recipe["data"]
    if REFERENCE.fullmatch(text := table.get(key, str)):
        return _from_function(recipe, key, text, reading)
    path = table.path(key)
    with table.blaming(key):
        if path.suffix.lower() == ".data" and path.is_file():
            return _from_data_file(path)
        if sentences := _conll_files(path, reading):
            rows, *rest = (read_table([one], is_conll=True) for one in sentences)
            train = _from_table(rows, replace(reading, kind="tags", may_be_lists=False))
            return train, _validation(rest[0], reading, train) if rest else None
        if texts := _text_files(path, reading):
            return from_table(paragraph_table(texts), Columns(), "answers", ()), None
        if not path.is_dir():
            return _with_own_splits([path], reading)
        if idx := files.idx_sets(path):
            return files.idx(idx[0]), files.idx(idx[1]) if idx[1] else None
        first, second = find_splits(path, reading.known)
        train, own = _with_own_splits(first, reading)
        if own or not second:
            return train, own
        if is_table(second[0]):
            return train, _validation(read_table(second, reading.columns.expected), reading, train)
        valid = _from_part(second, _following(reading, train))
        only, *others = valid.classes or [""]
        if not others and only not in (train.classes or ()) and _NO_CLASS.search(only):
            warn(
                f"{valid.source}: has no folders for the classes, so it is not used to validate on."
            )
            return train, None
        return train, valid


def _conll_files(path: Path, reading: _Reading) -> list[Path]:
    """Return a CoNLL file of any ending, or those of a folder to train on and to validate on."""
    found = folders.entries(path) if path.is_dir() else [path]
    is_asked = reading.kind == "tags"
    if reading.kind == "answers" or len(found) > _MOST_FILES:
        return []
    others = (".csv", ".json", ".jsonl", ".parquet", ".arrow", ".gz", ".md", *IMAGE_ENDINGS)
    texts = (one for one in found if one.is_file() and one.suffix.lower() not in others)
    if not (sets := {one.name: one for one in texts if looks_like_conll(one, is_asked)}):
        return []
    return [sets[name] for name in choose_sets(str(path), sorted(sets)) if name]


def _text_files(path: Path, reading: _Reading) -> list[Path]:
    """Return a language model's .txt file, or those of a folder that has nothing else."""
    found = sorted(folders.entries(path)) if path.is_dir() else [path]
    are_texts = bool(found) and all(one.suffix.lower() == ".txt" for one in found)
    if not are_texts or (
        reading.kind != "answers" and (reading.kind or not reading.can_generate())
    ):
        return []
    return [] if len(found) == 1 and _has_header(found[0], reading) else found


def _has_header(path: Path, reading: _Reading) -> bool:
    """A sentence with a comma looks like a row, so a table must name a column that is expected."""
    with path.open("rb") as file:
        first = decode_text(file.read(4096)).strip().partition("\n")[0].lower()
    names = {cell.strip('" \r') for cell in re.split("[\t,;]", first)}
    expected = {name.lower() for name in reading.columns.expected}
    return first.startswith(('{"', "[{")) or (len(names) > 1 and bool(names & expected))


def _with_own_splits(part: Part, reading: _Reading) -> Pair:
    if _is_any_table(part[0]):
        return _divided(read_table(part, reading.columns.expected), reading)
    return _from_part(part, reading), None


def _divided(table: DataTable, reading: _Reading) -> Pair:
    """Read a table, which may have a column that names each row's split."""
    column = reading.split_column
    if column is None:
        column = find_split_column(table, reading.columns)
    first, second = divide(table, column) if column else (table, None)
    train = _from_table(first, reading)
    valid = _validation(second, reading, train) if second else None
    return replace(train, split_column=column or None), valid


def _from_table(table: DataTable, reading: _Reading) -> IndexedDataset:
    columns, kind = reading.columns, reading.kind
    if kind in (None, "numbers"):
        table, columns = with_vector_columns(table, columns, kind == "numbers")
    is_tagged = reading.may_be_lists and holds_tags(table, columns)
    if is_tagged or (not kind and is_for_generation(table, columns, reading.can_generate)):
        kind = "tags" if is_tagged else "answers"
    elif reading.may_be_lists:
        kind = listed_kind(table, columns, reading.known) or kind
    return from_table(table, columns, kind, reading.known)


def _is_any_table(path: Path) -> bool:
    is_other = path.name == "data.mdb" or files.is_idx(path)
    return not is_other and (is_table(path) or looks_like_table(path))


def _from_part(part: Part, reading: _Reading) -> IndexedDataset:
    path = part[0]
    if path.name == "data.mdb" or (path / "data.mdb").is_file():
        return files.database(path if path.is_dir() else path.parent)
    if files.is_idx(path):
        return files.idx(path)
    if _is_any_table(path):
        return _from_table(read_table(part, reading.columns.expected), reading)
    return folders.class_folders(path) if path.is_dir() else files.image_list(path, reading.classes)


def _validation(
    table: DataTable, reading: _Reading, train: IndexedDataset
) -> IndexedDataset | None:
    """Read a table that came with the training set, unless it is one to predict on."""
    reading = _following(reading, train)
    target = reading.columns.target
    if reading.kind == "numbers":
        table, _ = with_vector_columns(table, reading.columns, is_regression=True)
    if (train.kind and not target) or has_targets(table, target or ""):
        return _from_table(table, reading)
    warn(f"{table.source}: has no labels, so it is not used to validate on.")
    return None


def _from_data_file(path: Path) -> Pair:
    data = DataFile(path, read_options(path).integer("classes", None, least=1), 3)
    if not data.has("labels"):
        raise data.options.error(
            None, "has no labels. Add them; or, to train a detector, give a .cfg as the model."
        )
    labels, names = data.names("labels", may_have_more=True), data.names(may_have_more=True)

    def listed(key: str) -> IndexedDataset:
        found = files.image_list(data.find_file(key), labels, [path])
        return replace(found, classes=names) if names and len(set(names)) == len(names) else found

    return listed("train"), listed("valid") if data.has("valid") else None


def _from_function(recipe: Recipe, key: str, text: str, reading: _Reading) -> Pair:
    table, keys = recipe["data"], recipe.data
    limits = (keys.limit, keys.valid_limit) if key == "train" else (keys.valid_limit,) * 2
    function = table.function(key)

    def as_table(dataset: Any, source: str) -> DataTable | None:
        """A `datasets.Dataset` is a table, unless its rows are a model's input as they are."""
        if not is_plain_dataset(dataset):
            return None
        found = from_dataset(dataset, source, recipe.document.folder)
        has_arrays = "list" in found.kinds.values() and not {"text", "image"} & {
            *found.kinds.values()
        }
        has_arrays &= not any(is_chat(one) for n in found.columns for one in found.sample(n)[:1])
        has_arrays &= not word_column(found, Columns())
        is_encoded = has_arrays or "input_ids" in found.columns
        return None if is_encoded and not reading.columns.inputs else found

    with table.running(key, f"reading {text}"):
        made: Any = function(**(keys.arguments or {}))
        names = text, text
        if isinstance(made, Mapping) and made and all(isinstance(name, str) for name in made):
            chosen = choose_sets(text, list(made))
            made = made[chosen[0]], chosen[1] and made[chosen[1]]
            names = f"{text} ({chosen[0]})", f"{text} ({chosen[1]})"
        first, second = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        if rows := as_table(first, names[0]):
            train, own = _divided(rows, reading)
            if own:
                return train, own
        else:
            train = from_torch_dataset(first, names[0], limits[0])
        if rows := as_table(second, names[1]):
            return train, _validation(rows, reading, train)
        return train, None if second is None else from_torch_dataset(second, names[1], limits[1])


def _numbers(table: Table, *splits: IndexedDataset | None) -> list[str] | None:
    highest = [int(one.labels.max()) for one in splits if one and one.labels is not None]
    if highest and max(highest) >= _MOST_CLASSES:
        raise table.error("train", f"a sample has class {max(highest):,}. Number them from 0.")
    return [str(number) for number in range(max(0, *highest) + 1)] if highest else None


def _lines(path: Path) -> list[str]:
    return [line for _, line in filled_lines(read_text(path, "names file", MOST_BYTES))]
