"""Find a command's work by the kind of network, and import only that."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from frostline.codecs.weight_folders import weights_file
from frostline.errors import FormatError
from frostline.formats.naming import is_caffe, is_network, is_recipe, network_in

_DARKNET = {
    "evaluate": "inference",
    "predict": "inference",
    "explain": "training",
    "check": "checking",
}


def command(name: str, net: Path) -> Any:
    home = "recipes" if is_recipe(net) else "caffe" if is_caffe(net) else _DARKNET[name]
    return getattr(import_module(f"frostline.cli.{home}"), name)


def trained(net: Path, weights: Path | None) -> tuple[Path, Path]:
    """A run's folder stands for its network, and for its final weights."""
    if weights is None and not net.is_dir():
        raise FormatError(f"{net}: has no trained weights. Add --weights, or give a run's folder.")
    described = net if is_recipe(net) or not net.is_dir() else network_in(net)
    return described, weights_file(weights or net)


def needs_recipe(net: Path, data: Path | None, settings: Sequence[str] | None) -> bool:
    """A network's file gets an empty one, if it is asked for what only a recipe can do."""
    has_other_data = data is not None and data.is_dir() and not is_caffe(net)
    return is_recipe(net) or bool(settings) or (is_network(net) and has_other_data)
