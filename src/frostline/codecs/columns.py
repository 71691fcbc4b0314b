"""Rows of words as aligned text."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], sides: str) -> str:
    """Columns of text; `sides` has a `<` or `>` for each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(f"{c:{s}{w}}" for c, s, w in zip(row, sides, widths, strict=True)).rstrip()
        for row in rows
    )
