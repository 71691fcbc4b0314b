"""Rows of words as aligned text."""

import textwrap
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

Rows = Sequence[Sequence[str]]


class Table(NamedTuple):
    rows: Rows
    sides: str
    """A `<` or `>` for each column."""


def table(rows: Rows, sides: str) -> str:
    """Columns of text; `sides` has a `<` or `>` for each."""
    widths = _widths(rows)
    return "\n".join(_line(row, sides, widths, gap=2) for row in rows)


def width_of(rows: Rows, gap: int) -> int:
    return sum(width + gap for width in _widths(rows)) - gap


def fitted(content: Table, width: int) -> list[str]:
    """Lines no longer than `width`: columns move closer, and then the widest cells wrap. A row of
    one cell is a heading, and runs across."""
    full = [row for row in content.rows if len(row) > 1]
    widths, gap = _widths(full), 2 if width_of(full, gap=2) <= width else 1
    widths = [min(own, width) for own in widths]
    while sum(widths) + gap * (len(widths) - 1) > width:
        widths[widths.index(max(widths))] -= 1
    lines = []
    for row in content.rows:
        if len(row) == 1:
            lines += _pieces(row[0], width)
        else:
            parts = zip_longest(*map(_pieces, row, widths), fillvalue="")
            lines += [_line(cells, content.sides, widths, gap) for cells in parts]
    return lines


def _pieces(cell: str, width: int) -> list[str]:
    return [cell] if len(cell) <= width else textwrap.wrap(cell, width, subsequent_indent="  ")


def _widths(rows: Rows) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def _line(row: Sequence[str], sides: str, widths: Sequence[int], gap: int) -> str:
    cells = (f"{c:{s}{w}}" for c, s, w in zip(row, sides, widths, strict=True))
    return (" " * gap).join(cells).rstrip()


def amount(count: float | None) -> str:
    """As in 23.5M. Nothing for none."""
    if not count:
        return ""
    unit, size = next(
        (u, 1000**n)
        for n, u in reversed(list(enumerate(("", "k", "M", "G", "T"))))
        if count >= 1000**n
    )
    return f"{count / size:.1f}{unit}" if unit else str(count)
