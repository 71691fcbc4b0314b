"""Read a regression's target that has a list of numbers in each cell as several columns."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from frostline.codecs.tables.cells import as_list
from frostline.codecs.tables.table import DataTable
from frostline.data.datasets.columns import Columns, find_column, usual_target
from frostline.errors import FormatError

_FIRST = re.compile(r"(.+?)\[0\],")


def with_vector_columns(
    table: DataTable, asked: Columns, is_regression: bool
) -> tuple[DataTable, Columns]:
    """Put `label[0]`, `label[1]` and so on in the place of `label`, if that has such lists. Unless
    the task is known, they must have fractions, since whole numbers may be labels."""
    spread = _FIRST.match(asked.target or "")
    name = spread[1] if spread else asked.target
    column = find_column(table, name) if name else usual_target(table)
    if not column or not len(table):
        return table, asked
    lists = [as_list(cell) or [] for (cell,) in table.trial_rows([column])]
    numbers, width = [_number(one) for own in lists for one in own], len(lists[0])
    has_fractions = any(one % 1 for one in numbers if one is not None)
    is_vector = is_regression or (has_fractions and len({*map(len, lists)}) == 1)
    if width < 2 or not is_vector or None in numbers[:width]:
        return table, asked
    others = [one for one in table.columns if one != column]
    names = [f"{column}[{at}]" for at in range(width)]

    def row(number: int) -> list[Any]:
        cell, *rest = table.row(number, [column, *others])
        if len(own := as_list(cell) or []) != width:
            raise FormatError(
                f'{table.place(number)}: "{column}" lists {len(own)} numbers, where the first row '
                f"has {width}. Give each row the same count."
            )
        return [*rest, *own]

    wide = replace(table, columns=[*others, *names], read=lambda a, b: [*map(row, range(a, b))])
    return wide, asked if spread else replace(asked, target=",".join(names), targets=names)


def _number(value: Any) -> float | None:
    with suppress(ValueError, TypeError, OverflowError):
        return float(value)
    return None
