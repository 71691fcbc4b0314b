"""Divide a table by the column that names each row's split."""

import re
from array import array
from collections import defaultdict
from typing import Any
from unicodedata import normalize

from frostline.codecs.tables.table import DataTable
from frostline.data.datasets.columns import Columns, named_column
from frostline.data.datasets.splits import choose_sets, split_role
from frostline.errors import FormatError, some, warn

_FLAG = re.compile(r"(?i)is[ _]?(train|val|valid|validation|test)")
_NAMES = re.compile(r"(?i)(data[ _]?)?(split|set|subset|partition|usage)")
_MOST_SPLITS, _LONGEST_NAME = 8, 20


def find_split_column(table: DataTable, asked: Columns) -> str | None:
    """Return the column whose values are names such as train and test, if there is one."""
    taken = {name.casefold() for name in asked.expected}
    found = [name for name in table.columns if name.casefold() not in taken and _fits(table, name)]
    if len(found) > 1:
        raise FormatError(
            f"{table.source}: any of {some(found)} could name each row's split. Choose as in "
            f"--set data.split_column={found[0]}."
        )
    return next(iter(found), None)


def divide(table: DataTable, name: str) -> tuple[DataTable, DataTable | None]:
    """Return the rows to train on, and any to validate on."""
    column = named_column(table, name, "data.split_column")
    rows: dict[str, array[int]] = defaultdict(lambda: array("q"))
    for number, (value,) in enumerate(table.rows([column])):
        if not (split := _split(column, value)):
            raise FormatError(
                f'{table.place(number)}: has no split in "{column}". Fill it in, or ignore the '
                'column with --set data.split_column="".'
            )
        rows[split].append(number)
    if sum(split_role(split) == "train" for split in rows) != 1:
        raise FormatError(
            f'{table.source}: "{column}" has the splits {some(rows, 8)}, and it is not clear which '
            'to train on. Call one "train", or ignore the column with --set data.split_column="".'
        )
    train, valid = choose_sets(table.source, sorted(rows))
    is_kept_back = valid and split_role(valid) == "valid"
    others = [split for split in rows if split not in (train, valid)]
    if unused := [split for split in others if not (is_kept_back and split_role(split) == "test")]:
        warn(f'{table.source}: the rows whose "{column}" is {some(unused)} are not used.')

    def part(split: str) -> DataTable:
        kept = [other for other in table.columns if other != column]
        return table.subset(rows[split], kept, f"{table.source} ({split} rows)")

    return part(train), part(valid) if valid else None


def _fits(table: DataTable, column: str) -> bool:
    """The sample rules most columns out. It can miss a split, so the rest are read whole."""

    def may_be(splits: set[str]) -> bool:
        roles = [split_role(one) for one in splits if one]
        is_short = len(splits) <= _MOST_SPLITS and all(len(s) <= _LONGEST_NAME for s in splits)
        return is_short and any(roles) and (all(roles) or bool(_NAMES.fullmatch(column)))

    if not may_be({_split(column, value) for value in table.sample(column)}):
        return False
    splits = set[str]()
    for (value,) in table.rows([column]):
        splits.add(_split(column, value))
        if len(splits) > _MOST_SPLITS:
            return False
    return may_be(splits) and len(splits) > 1 and "train" in map(split_role, splits)


def _split(column: str, value: Any) -> str:
    """A column such as `is_valid` says yes or no."""
    text = "" if value is None else normalize("NFKC", str(value)).strip().removesuffix(".")
    if (flag := _FLAG.fullmatch(column)) and text.lower() in ("true", "false", "1", "0"):
        own = flag[1].lower()
        return own if text.lower() in ("true", "1") else "valid" if own == "train" else "train"
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
