"""Read a table's rows as a model's inputs: an image, a text or a pair of texts."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from frostline.codecs.tables.cells import whole_characters
from frostline.codecs.tables.formats import read_table
from frostline.codecs.tables.table import DataTable
from frostline.data.datasets.columns import Columns, choose_inputs, is_image_column
from frostline.data.datasets.table_images import ImageColumn
from frostline.data.images import Pixels
from frostline.errors import FormatError

Text = str | tuple[str, str]
"""A tokenizer takes a list of either."""


class TableInputs:
    def __init__(self, table: DataTable, columns: Sequence[str]) -> None:
        self.table, self.columns = table, columns
        images = [name for name in columns if is_image_column(table, name)]
        if len(columns) > (1 if images else 2):
            raise FormatError(
                f"{table.source}: a sample is an image, a text or a pair of texts, but --inputs "
                f"names {', '.join(columns)}. Name fewer, or join them in the table."
            )
        self.images = ImageColumn(table, columns[0]) if images else None

    def __len__(self) -> int:
        return len(self.table)

    def read(self, number: int) -> Pixels | Text:
        return self.images.read(number) if self.images else self.text(number)

    def text(self, number: int) -> Text:
        cells = zip(self.table.row(number, self.columns), self.columns, strict=True)
        first, *rest = (cell_text(self.table, value, column, number) for value, column in cells)
        return (first, rest[0]) if rest else first

    def identity(self, number: int) -> str:
        """Return what stays the same when the table is moved or sorted."""
        found = self.images.identity(number) if self.images else self.text(number)
        if isinstance(found, bytes):
            return xxhash.xxh3_64_hexdigest(found)
        return found if isinstance(found, str) else "\t".join(found)


def cell_text(table: DataTable, value: Any, column: str, number: int) -> str:
    if isinstance(value, str):
        return whole_characters(value)
    if isinstance(value, list | dict | bytes):
        raise FormatError(
            f'{table.place(number)}: "{column}" holds a {type(value).__name__}, and not a '
            "text or an image. Choose another column with --inputs."
        )
    if value is None and table.delimiter:
        raise FormatError(
            f'{table.place(number)}: ends before the column "{column}". Complete the row, '
            "or put double quotes around a text that has several lines."
        )
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


def read_inputs(path: Path, asked: Columns) -> TableInputs:
    """Open a table that may have no target."""
    table = read_table([path], asked.expected)
    return TableInputs(table, choose_inputs(table, asked))


def is_text(value: Any) -> bool:
    parts = value if isinstance(value, tuple) and len(value) == 2 else (value,)
    return all(isinstance(part, str) for part in parts)
