"""Find out what a path or a function of `[data]` holds, and read it as one set or as two."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from frostline.codecs.cfg import read_options
from frostline.codecs.tables.arrow import from_dataset, is_plain_dataset
from frostline.codecs.tables.conll import looks_like_conll
from frostline.codecs.tables.formats import is_table, looks_like_table, read_table
from frostline.codecs.tables.table import DataTable
from frostline.codecs.tables.values import IMAGE_ENDINGS
from frostline.codecs.text import decode_text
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
from frostline.errors import warn
from frostline.recipes.recipe import Recipe
from frostline.sources.darknet.data_file import DataFile
from frostline.sources.user_code import REFERENCE

_NO_CLASS = re.compile(r"(?i)image|img|test|unknown|unlabel|^all$")
KINDS: dict[str, TargetKind] = {"classify": "classes", "regress": "numbers", "generate": "answers"}
KINDS |= {"multilabel": "label sets", "tag": "tags"}
TASKS = {LABEL_SETS: "multilabel", WORDS: "tag"}
_MOST_FILES = 20

Pair = tuple[IndexedDataset, IndexedDataset | None]
"""A set, with the validation set that came with it."""


@dataclass(frozen=True)
class Reading:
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


def following(reading: Reading, train: IndexedDataset) -> Reading:
    """A validation set is read as its training set was."""
    columns = replace(train.columns or reading.columns, are_required=not train.columns)
    kind: TargetKind = "answers" if train.kind else "numbers" if train.labels is None else "classes"
    kind = KINDS[TASKS[str(train.kind)]] if train.lists else kind
    classes = reading.classes or train.classes
    return replace(reading, classes=classes, columns=columns, kind=kind, may_be_lists=False)


def open_set(recipe: Recipe, key: str, reading: Reading) -> Pair:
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
        valid = _from_part(second, following(reading, train))
        only, *others = valid.classes or [""]
        if not others and only not in (train.classes or ()) and _NO_CLASS.search(only):
            warn(
                f"{valid.source}: has no folders for the classes, so it is not used to validate on."
            )
            return train, None
        return train, valid


def _conll_files(path: Path, reading: Reading) -> list[Path]:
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


def _text_files(path: Path, reading: Reading) -> list[Path]:
    """Return a language model's .txt file, or those of a folder that has nothing else."""
    found = sorted(folders.entries(path)) if path.is_dir() else [path]
    are_texts = bool(found) and all(one.suffix.lower() == ".txt" for one in found)
    if not are_texts or (
        reading.kind != "answers" and (reading.kind or not reading.can_generate())
    ):
        return []
    return [] if len(found) == 1 and _has_header(found[0], reading) else found


def _has_header(path: Path, reading: Reading) -> bool:
    """A sentence with a comma looks like a row, so a table must name a column that is expected."""
    with path.open("rb") as file:
        first = decode_text(file.read(4096)).strip().partition("\n")[0].lower()
    names = {cell.strip('" \r') for cell in re.split("[\t,;]", first)}
    expected = {name.lower() for name in reading.columns.expected}
    return first.startswith(('{"', "[{")) or (len(names) > 1 and bool(names & expected))


def _with_own_splits(part: Part, reading: Reading) -> Pair:
    if _is_any_table(part[0]):
        return _divided(read_table(part, reading.columns.expected), reading)
    return _from_part(part, reading), None


def _divided(table: DataTable, reading: Reading) -> Pair:
    """Read a table, which may have a column that names each row's split."""
    column = reading.split_column
    if column is None:
        column = find_split_column(table, reading.columns)
    first, second = divide(table, column) if column else (table, None)
    train = _from_table(first, reading)
    valid = _validation(second, reading, train) if second else None
    return replace(train, split_column=column or None), valid


def _from_table(table: DataTable, reading: Reading) -> IndexedDataset:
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


def _from_part(part: Part, reading: Reading) -> IndexedDataset:
    path = part[0]
    if path.name == "data.mdb" or (path / "data.mdb").is_file():
        return files.database(path if path.is_dir() else path.parent)
    if files.is_idx(path):
        return files.idx(path)
    if _is_any_table(path):
        return _from_table(read_table(part, reading.columns.expected), reading)
    return folders.class_folders(path) if path.is_dir() else files.image_list(path, reading.classes)


def _validation(table: DataTable, reading: Reading, train: IndexedDataset) -> IndexedDataset | None:
    """Read a table that came with the training set, unless it is one to predict on."""
    reading = following(reading, train)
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


def _from_function(recipe: Recipe, key: str, text: str, reading: Reading) -> Pair:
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
