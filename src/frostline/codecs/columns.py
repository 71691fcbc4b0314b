"""Lay out rows of words as aligned text."""

import textwrap
from collections.abc import Sequence
from datetime import timedelta
from itertools import zip_longest
from typing import NamedTuple

Rows = Sequence[Sequence[str]]


class TextTable(NamedTuple):
    rows: Rows
    sides: str
    """Each column has a `<` or `>` here, to align it left or right."""


def table(rows: Rows, sides: str) -> str:
    """Return the rows as aligned columns. `sides` has a `<` or `>` for each column."""
    widths = _widths(rows)
    return "\n".join(_line(row, sides, widths, gap=2) for row in rows)


def width_of(rows: Rows, gap: int) -> int:
    return sum(width + gap for width in _widths(rows)) - gap


def fitted(content: TextTable, width: int) -> list[str]:
    """Return the table as lines no longer than `width`. Columns move closer, and then the widest
    cells wrap. A row of one cell is a heading, which spans all columns."""
    full = [row for row in content.rows if len(row) > 1]
    widths, gap = _widths(full), 2 if width_of(full, gap=2) <= width else 1
    widths = [min(own, width) for own in widths]
    while sum(widths) + gap * (len(widths) - 1) > width:
        widths[widths.index(max(widths))] -= 1
    lines = []
    for row in content.rows:
        if len(row) == 1:
            lines += _wrap(row[0], width)
        else:
            parts = zip_longest(*map(_wrap, row, widths), fillvalue="")
            lines += [_line(cells, content.sides, widths, gap) for cells in parts]
    return lines


def _wrap(cell: str, width: int) -> list[str]:
    return [cell] if len(cell) <= width else textwrap.wrap(cell, width, subsequent_indent="  ")


def _widths(rows: Rows) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def _line(row: Sequence[str], sides: str, widths: Sequence[int], gap: int) -> str:
    cells = (f"{c:{s}{w}}" for c, s, w in zip(row, sides, widths, strict=True))
    return (" " * gap).join(cells).rstrip()


def short_count(count: float | None) -> str:
    """Return a count in a short form such as "23.5M", or "" for 0 or None."""
    if not count:
        return ""
    power = sum(count >= 1000**n for n in range(1, 5))
    return f"{count / 1000**power:.1f}{'kMGT'[power - 1]}" if power else str(count)


def short_bytes(count: float) -> str:
    return f"{count / 1e9:.3g} GB" if count >= 0.9995e9 else f"{count / 1e6:.3g} MB"


def short_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 100 else str(timedelta(seconds=round(seconds)))


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
