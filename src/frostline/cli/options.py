"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Net = Annotated[Path, typer.Argument(metavar="NET", help="A Darknet .cfg or a Caffe .prototxt.")]
Data = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="A Darknet .data file; for Caffe, an LMDB or a list of images."
    ),
]
Weights = Annotated[
    Path, typer.Option(metavar="FILE", help="A .weights or .caffemodel file, or a checkpoint.")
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
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="S", help="Seeds all randomness.")]
