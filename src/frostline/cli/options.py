"""Declare the arguments and options that several commands share."""

import re
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

Net = Annotated[
    Path,
    typer.Argument(
        metavar="NET", help="A recipe, timm:NAME, hf:NAME, module:function, a .cfg or a .prototxt."
    ),
]
Data = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH",
        help="Class folders, a table, IDX files, an LMDB, a list, a .data file or a YOLO export.",
    ),
]
Valid = Annotated[
    Path | None, typer.Option(metavar="PATH", help="Data to validate on, of the same kind.")
]
InputColumns = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="A table's input. Repeat it, or use a comma, for a pair."),
]
TargetColumn = Annotated[
    str | None,
    typer.Option(metavar="COLUMN", help="A table's column of labels, numbers or answers."),
]
TaskOption = Annotated[
    str | None,
    typer.Option("--task", metavar="TASK", help="classify, multilabel, regress, tag or generate."),
]
Trained = Annotated[Path, typer.Argument(metavar="NET", help="A run's folder, or as for train.")]
Run = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")]
Weights = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Weights or a checkpoint; by default a run's final ones."),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe's key. May be repeated."),
]
FreezeOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SEL", help='Freeze these layers too, as in "~last(2)" or "0..22". May be repeated.'
    ),
]


class Precision(StrEnum):
    int8 = "int8"
    bfloat16 = "bfloat16"
    float32 = "float32"


FrozenPrecisionOption = Annotated[
    Precision | None,
    typer.Option(metavar="P", help="Compute frozen layers in int8 or bfloat16, which is inexact."),
]
Device = Annotated[
    str,
    typer.Option(
        metavar="DEV",
        help="cpu, cuda, cuda:N, mps or xpu; auto takes the accelerator if there is one.",
    ),
]
Fast = Annotated[bool, typer.Option(help="Fold, fuse and slice the frozen part.")]
SpikeGuard = Annotated[
    bool, typer.Option(help="Scale down or skip wild updates, and stop a run that diverges.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Seed = Annotated[
    int | None, typer.Option(min=0, max=2**32 - 1, metavar="S", help="Seeds all randomness: 0.")
]
Start = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Weights to start from, whole or partial.")
]

_COMMA = re.compile(r",(?![\d:,]*\])")  # A comma between rows, as in fc.weight[0:3,7:8], is none.


def new_app(**settings: Any) -> typer.Typer:
    """Return a group of commands with plain help and plain tracebacks."""
    return typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
        **settings,
    )


def selectors(options: Sequence[str] | None) -> list[str]:
    """Return an option's selectors. It may be repeated, or hold several between commas."""
    return [part.strip() for option in options or () for part in _COMMA.split(option)]
