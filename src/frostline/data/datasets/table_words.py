"""Read a table as sentences: a list of words in each row, and a list with a tag for each word."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from frostline.codecs.error_list import ErrorList
from frostline.codecs.tables.cells import as_list, whole_characters
from frostline.codecs.tables.table import DataTable
from frostline.data.datasets.columns import Columns, find_column, named_columns, quoted_names
from frostline.data.datasets.indexed import WORDS, IndexedDataset
from frostline.data.datasets.table_label_sets import is_flag
from frostline.data.datasets.table_targets import class_lists
from frostline.errors import FormatError

_WORDS, _TEXTS = ("tokens", "words"), ("text", "sentence")
_TAGS = ("ner_tags", "tags", "labels", "ner", "label", "pos_tags", "upos", "pos")
_WITH_COMMAS = re.compile(r"\s*[^\s,]+(,\s*[^\s,]+)+\s*")
_MOST_FAULTS = 1000


def holds_tags(table: DataTable, asked: Columns) -> bool:
    """Return whether most rows have a tag for each of their words."""
    words, tags = _columns(table, asked)
    if not (words and tags):
        return False
    rows = table.trial_rows([words, tags])
    fitting = [len(_items(a)) for a, b in rows if len(_items(a)) == len(_tags(b))]
    if all(as_list(cell) is not None for cell in rows[0]) and find_column(table, "ner_tags"):
        return True
    if len(fitting) <= len(rows) / 2 or max(fitting) < 2:
        return False
    if as_list(rows[0][0]) is not None:
        return True
    # A text may also be as long as its translation, its labels or its multi-hot list.
    lists = [[*map(str, _tags(cell))] for _, cell in rows]
    has_repeats, seen = any(len({*own}) < len(own) for own in lists), set[str]().union(*lists)
    return has_repeats and (tags.lower() in _TAGS or "O" in seen) and not all(map(is_flag, seen))


def from_word_table(table: DataTable, asked: Columns, known: Sequence[str]) -> IndexedDataset:
    words, tags = _columns(table, asked)
    if not (words and tags):
        names = quoted_names(table.columns, 12)
        raise FormatError(
            f"{table.source}: has the columns {names}, and it is not clear which hold the words "
            "and their tags. Name them with --inputs and --target."
        )

    def lists() -> Iterator[list[Any]]:
        faults = []
        for number, (left, right) in enumerate(table.rows([words, tags])):
            if (count := len(_items(left))) != len(own := _tags(right)):
                faults.append(
                    f'{table.place(number)}: "{words}" has {count} words, but "{tags}" has '
                    f"{len(own)} tags. Give each word one tag."
                )
                if len(faults) == _MOST_FAULTS:
                    break
            yield own
        ErrorList(faults).require_none()

    return IndexedDataset(
        source=table.source,
        read=lambda key: (read_words(table, words, key), None),
        name=table.place,
        identity=lambda key: " ".join(read_words(table, words, key)),
        keys=np.arange(len(table)),
        columns=Columns([words], tags),
        kind=WORDS,
        is_checked=True,
    ).with_lists(class_lists(table, tags, lists(), known))


def word_column(table: DataTable, asked: Columns) -> str | None:
    """Return the column that has lists of words, if there is one."""
    named, _ = named_columns(table, Columns(asked.inputs, None, asked.are_required))
    found = filter(None, named or (find_column(table, name) for name in _WORDS))
    return next((name for name in found if _holds_lists(table, name)), None)


def read_words(table: DataTable, column: str, number: int) -> list[str]:
    (cell,) = table.row(number, [column])
    return ["" if word is None else whole_characters(str(word)) for word in _items(cell)]


def _columns(table: DataTable, asked: Columns) -> tuple[str | None, str | None]:
    inputs, target = named_columns(table, asked)
    usual = [*filter(None, (find_column(table, name) for name in (*_WORDS, *_TEXTS)))]
    words = next(iter(inputs or usual), None)
    tags = [name for name in (find_column(table, one) for one in _TAGS) if name and name != words]
    others = [name for name in table.columns if name != words and _holds_lists(table, name)]
    listed = [name for name in tags if name in others] or (others if len(others) == 1 else [])
    return words, target or next(iter(listed or tags), None)


def _holds_lists(table: DataTable, column: str) -> bool:
    listed = as_list(table.row(0, [column])[0])
    return listed is not None and not any(isinstance(one, dict | list) for one in listed)


def _items(cell: Any) -> list[Any]:
    """A cell that is no list has blanks between its items."""
    listed = as_list(cell)
    return listed if listed is not None else [] if cell is None else str(cell).split()


def _tags(cell: Any) -> list[Any]:
    """Tags may also have commas between them."""
    is_joined = isinstance(cell, str) and as_list(cell) is None and _WITH_COMMAS.fullmatch(cell)
    return _items(cell.replace(",", " ") if is_joined else cell)
