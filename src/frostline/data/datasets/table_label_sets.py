"""Read a table's targets as sets of labels: lists, multi-hot lists, or columns of 0 and 1."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from frostline.codecs.tables.cells import as_list
from frostline.codecs.tables.table import DataTable
from frostline.codecs.tables.values import NUMBER
from frostline.data.datasets.indexed import ClassLists
from frostline.data.datasets.table_targets import class_lists
from frostline.errors import FormatError, warn

_SEPARATORS = "|;,"
_MAY_LIST = re.compile(r"[][{}()|;,]")
_AMOUNT = re.compile(r"\D{0,2}\d{1,3}(,\d{3})+(\.\d+)?\D{0,2}")
_FLAGS = {"0": False, "0.": False, "0.0": False, "false": False, "no": False}
_FLAGS |= {"1": True, "1.": True, "1.0": True, "true": True, "yes": True}
_RARE = 0.1
_CHOICE = "Choose with --task classify or --task multilabel."


def is_flag(value: Any) -> bool:
    return _flag(value) is not None


def holds_flags(table: DataTable, column: str) -> bool:
    values = table.sample(column)
    return bool(values) and all(map(is_flag, values))


def holds_label_sets(table: DataTable, column: str, known: Collection[str]) -> bool:
    """A separator shows a list if the same labels recur in other combinations. Otherwise it is
    part of a class's name, as in `Food, drink`."""
    if not any(_MAY_LIST.search(str(value)) for value in table.sample(column)):
        return False
    texts = Counter[str]()
    for (value,) in table.rows([column]):
        if (listed := as_list(value)) is not None and len(listed) != 1 and str(value) not in known:
            return all(isinstance(one, str | int) or is_flag(one) for one in listed)
        if isinstance(value, str) and value.strip() not in known:
            texts[value.strip()] += 1
    words = [text for text in texts if not NUMBER.fullmatch(text) and not _AMOUNT.fullmatch(text)]
    if not (mark := next((m for m in _SEPARATORS if any(m in text for text in words)), None)):
        return False
    sets = {text: frozenset(_split(text.casefold(), mark)) for text in texts}
    distinct = {*sets.values(), *(frozenset([name.casefold()]) for name in known)}
    uses = Counter(label for labels in distinct for label in labels)
    several = [labels for labels in distinct if len(labels) > 1]
    shared = [labels for labels in several if min(uses[label] for label in labels) > 1]
    if not shared:
        return False
    # In `Hotel, cheap` and `Flight, dear`, each label has its place, and no row has just one.
    places = {pair for text in texts for pair in enumerate(_split(text.casefold(), mark))}
    is_grid = len(places) == len(uses) and len(several) == len(distinct)
    if len(shared) >= len(several) / 2 and (len(shared) > 1 or "" in texts) and not is_grid:
        return True
    listing = [text for text in texts if sets[text] in shared]
    doubt = f'{table.source}: "{column}" has values such as {listing[0][:60]!r}'
    if is_grid:
        warn(f"{doubt}, which may list several labels, but are read as classes. {_CHOICE}")
    elif sum(map(texts.__getitem__, listing)) > max(2, _RARE * len(table)):
        raise FormatError(f"{doubt}, which could be one class or several labels. {_CHOICE}")
    return False


def label_sets(table: DataTable, columns: Sequence[str], known: Sequence[str]) -> ClassLists:
    """`known` has classes that the labels may stand for."""
    if len(columns) > 1:
        rows = _marked(table, columns, table.rows(columns))
        return class_lists(table, columns[0], rows, known, columns)
    (column,) = columns
    stored, mark = table.class_names.get(column), _separator(table, column, known)

    def lists() -> Iterator[list[Any]]:
        for number, (value,) in enumerate(table.rows(columns)):
            if value is None and table.kinds[column] == "list":
                raise FormatError(
                    f'{table.place(number)}: has no "{column}". Write [] if it has no label.'
                )
            if isinstance(value, str) and value.strip() in known:
                yield [value]
            elif (listed := as_list(value)) is not None:
                yield [one for one in listed if one != ""]
            elif isinstance(value, str):
                yield _split(value, mark)
            else:
                yield [] if value is None or value != value else [value]

    if not (width := _multi_hot_width(lists(), bool(stored))):
        return class_lists(table, column, lists(), known)
    if known and len(known) != width:
        raise FormatError(
            f'{table.source}: "{column}" has a 0 or 1 for each of {width} labels, but there are '
            f"{len(known)} classes. Make them agree."
        )
    names = (
        stored
        if stored and len(stored) == width
        else known or [str(number) for number in range(width)]
    )
    return class_lists(table, column, _marked(table, [column] * width, lists()), known, names)


def _multi_hot_width(lists: Iterator[list[Any]], has_names: bool) -> int | None:
    """A list of class numbers has none twice, and the lists differ in length."""
    widths, has_repeats = Counter[int](), False
    for listed in lists:
        if None in (flags := [*map(_flag, listed)]):
            return None
        widths[len(flags)] += 1
        has_repeats |= len(set(flags)) < len(flags)
    width = widths.most_common(1)[0][0]
    return width if width > 1 and (has_repeats or (len(widths) == 1 and not has_names)) else None


def _marked(
    table: DataTable, columns: Sequence[str], rows: Iterator[list[Any]]
) -> Iterator[list[int]]:
    """Yield the positions of each row's ones."""
    for number, row in enumerate(rows):
        if len(row) != len(columns):
            raise FormatError(
                f'{table.place(number)}: "{columns[0]}" has {len(row)} values, where the other '
                f"rows have {len(columns)}. Give a 0 or 1 for each label."
            )
        if None in (flags := [*map(_flag, row)]):
            at = flags.index(None)
            raise FormatError(
                f'{table.place(number)}: "{columns[at]}" is {str(row[at] or "")[:60]!r}, where a '
                "label's column has 0 or 1. Correct it; or, for numbers, add --task regress."
            )
        yield [at for at, flag in enumerate(flags) if flag]


def _separator(table: DataTable, column: str, known: Collection[str]) -> str:
    """Blanks divide labels only if that leaves fewer of them, or just those that are known."""
    texts = {value.strip() for (value,) in table.rows([column]) if isinstance(value, str)}
    texts -= {"", *known}
    if mark := next((m for m in _SEPARATORS if any(m in text for text in texts)), None):
        return mark
    words = {word for text in texts for word in text.split()}
    are_numbers = all(map(str.isdecimal, words))
    return " " if are_numbers or (words <= {*known} if known else len(words) < len(texts)) else "|"


def _split(text: str, mark: str) -> list[str]:
    return [part.strip() for part in text.split(mark) if part.strip()]


def _flag(value: Any) -> bool | None:
    return _FLAGS.get(str(value).strip().lower())
