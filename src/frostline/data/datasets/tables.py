"""Make a data set of a table's inputs and targets."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from frostline.codecs.tables.table import DataTable
from frostline.data.datasets.columns import Columns, choose_columns
from frostline.data.datasets.indexed import IndexedDataset, by_names
from frostline.data.datasets.table_chats import from_chat_table
from frostline.data.datasets.table_inputs import TableInputs
from frostline.data.datasets.table_targets import TargetColumn, TargetKind
from frostline.errors import warn

_BOX = re.compile(r"(?i)[xy]_?(min|max|[12])|bbox_?\w+")


def from_table(
    table: DataTable, asked: Columns, kind: TargetKind | None, known: Sequence[str]
) -> IndexedDataset:
    """Without a `kind`, the targets decide. `known` has classes that the labels may stand for."""
    if kind == "answers":
        return from_chat_table(table, asked)
    names, target = choose_columns(table, asked)
    inputs, targets = TableInputs(table, names), TargetColumn(table, target)
    if inputs.images and sum(bool(_BOX.fullmatch(name)) for name in table.columns) >= 4:
        warn(
            f"{table.source}: seems to list boxes, but each row is read as a whole image. To train "
            "a detector, export the data in a YOLO format, and give a .cfg as the model."
        )
    if (kind or targets.kind()) == "numbers":
        values = targets.numbers()
        found = IndexedDataset(
            source=table.source,
            read=lambda key: (inputs.read(key), float(values[key])),
            name=table.place,
            keys=np.arange(len(table)),
            values=values,
        )
    else:
        spelt, codes = targets.classes(known)
        found = by_names(table.source, inputs.read, table.place, spelt)
        assert found.labels is not None
        found = replace(found, keys=np.arange(len(table)), labels=found.labels[codes])
        if stored := targets.stored_classes():
            is_renamed = bool(known) and set(known).isdisjoint(stored)
            found = replace(found.numbered_as(stored), classes=None if is_renamed else stored)
    return replace(
        found,
        identity=inputs.identity,
        columns=Columns(names, target),
        is_checked=not inputs.images,
    )
