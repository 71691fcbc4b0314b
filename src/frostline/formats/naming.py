"""Tell the kinds of network apart by their names. This imports no PyTorch."""

import os
import re
from pathlib import Path

from frostline.codecs.weight_folders import is_run
from frostline.errors import FormatError

KEPT = "recipe.toml"
"""In a run's folder: its recipe, with every override and choice written out."""

HUBS = ("timm:", "hf:")
REFERENCE = re.compile(r"(.+\.py|[^\W\d][\w.]*):([^\W\d][\w.]*)")
"""`package.module:function`, or `file.py:function`."""


def is_model_name(net: Path) -> bool:
    is_named = str(net).startswith(HUBS) or REFERENCE.fullmatch(str(net))
    return bool(is_named) and not os.path.exists(net)  # noqa: PTH110


def is_recipe(net: Path) -> bool:
    """Also a run that was made from one, and a model's name."""
    is_toml = net.name.lower().removesuffix(".txt").endswith(".toml")
    return is_toml or is_model_name(net) or os.path.isfile(net / KEPT)  # noqa: PTH113


def is_caffe(path: Path) -> bool:
    """By its ending, which a download may have given a further `.txt`."""
    return path.name.lower().removesuffix(".txt").endswith((".prototxt", ".pbtxt"))


def is_network(path: Path) -> bool:
    return is_caffe(path) or path.name.lower().removesuffix(".txt").endswith(".cfg")


def network_in(run: Path) -> Path:
    """The file that describes a run's model."""
    for name in ("net.cfg", "net.prototxt", KEPT):
        if (run / name).is_file():
            return run / name
    if not is_run(run):
        raise FormatError(f"{run}: holds no run. Give the folder that was passed as --out.")
    raise FormatError(
        f"{run}: a run of fit does not describe its model. Give package.module:function, which "
        f"makes it, or a recipe; and add --weights {run}."
    )


def is_function(source: str | None) -> bool:
    return bool(source and REFERENCE.fullmatch(source) and not source.startswith(HUBS))
