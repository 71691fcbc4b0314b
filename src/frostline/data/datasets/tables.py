"""Make a data set of a table's inputs and targets."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from frostline.codecs.tables.table import DataTable
from frostline.data.datasets.columns import Columns, choose_columns, named_targets, usual_target
from frostline.data.datasets.indexed import LABEL_SETS, IndexedDataset
from frostline.data.datasets.table_chats import from_chat_table
from frostline.data.datasets.table_inputs import TableInputs
from frostline.data.datasets.table_label_sets import holds_flags, holds_label_sets, label_sets
from frostline.data.datasets.table_targets import TargetColumn, TargetKind
from frostline.data.datasets.table_words import from_word_table
from frostline.errors import FormatError, warn

_BOX = re.compile(r"(?i)[xy]_?(min|max|[12])|bbox_?\w+")


def listed_kind(table: DataTable, asked: Columns, known: Sequence[str]) -> TargetKind | None:
    """Return the kind of the targets, if a row has several of them."""
    if len(targets := named_targets(table, asked)) > 1:
        return "label sets" if all(holds_flags(table, name) for name in targets) else "numbers"
    with suppress(FormatError), warnings.catch_warnings(action="ignore"):
        targets = [choose_columns(table, asked)[1]]
    return "label sets" if targets and holds_label_sets(table, targets[0], known) else None


def from_table(
    table: DataTable, asked: Columns, kind: TargetKind | None, known: Sequence[str]
) -> IndexedDataset:
    """Without a `kind`, the targets decide. `known` has classes that the labels may stand for."""
    if kind == "answers":
        return from_chat_table(table, asked)
    if kind == "tags":
        return from_word_table(table, asked, known)
    if kind == "label sets" and not (named_targets(table, asked) or usual_target(table)):
        flags = [name for name in table.columns if holds_flags(table, name)]
        asked = replace(asked, target=",".join(flags)) if len(flags) > 1 else asked
    names, target = choose_columns(table, asked)
    inputs, targets = TableInputs(table, names), named_targets(table, asked) or [target]
    if inputs.images and sum(bool(_BOX.fullmatch(name)) for name in table.columns) >= 4:
        warn(
            f"{table.source}: seems to list boxes, but each row is read as a whole image. To train "
            "a detector, export the data in a YOLO format, and give a .cfg as the model."
        )
    found = IndexedDataset(
        source=table.source,
        read=lambda key: (inputs.read(key), None),
        name=table.place,
        keys=np.arange(len(table)),
    )
    if kind == "label sets":
        found = replace(found, kind=LABEL_SETS).with_lists(label_sets(table, targets, known))
    elif (kind or (column := TargetColumn(table, target)).kind()) == "numbers":
        columns = [TargetColumn(table, name) for name in targets] if kind else [column]
        values = np.stack([one.numbers() for one in columns], 1)
        known_values = replace(found, values=values if len(targets) > 1 else values[:, 0])
        found = replace(known_values, read=lambda key: (inputs.read(key), known_values.target(key)))
    elif len(targets) > 1:
        raise FormatError(
            f"{table.source}: a class is in one column, but --target names {len(targets)}. Name "
            "one, or choose --task multilabel or --task regress."
        )
    else:
        found = (TargetColumn(table, target) if kind else column).dataset(inputs.read, known)
    return replace(
        found,
        identity=inputs.identity,
        columns=Columns(names, ",".join(targets), targets=targets),
        is_checked=not inputs.images,
    )
