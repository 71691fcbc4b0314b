"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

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
        metavar="PATH", help="Class folders, IDX files, an LMDB, a list, or a Darknet .data file."
    ),
]
Trained = Annotated[Path, typer.Argument(metavar="NET", help="A run's folder, or as for train.")]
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
    typer.Option(metavar="SEL", help='Freeze these layers too, as in "0..22". May be repeated.'),
]
Device = Annotated[
    str, typer.Option(metavar="DEV", help="cpu, cuda or cuda:N; auto takes CUDA if there is one.")
]
Fast = Annotated[bool, typer.Option(help="Fold, fuse and slice the frozen part.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Seed = Annotated[
    int | None, typer.Option(min=0, max=2**32 - 1, metavar="S", help="Seeds all randomness: 0.")
]
Start = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Weights to start from, whole or partial.")
]
