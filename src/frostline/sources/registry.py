"""Find the source that a model's name or file belongs to. A new source is one line in `SOURCES`."""

import os
import re
from pathlib import Path
from pkgutil import resolve_name

from frostline.codecs.files import PathLike, require_file
from frostline.codecs.weight_folders import is_run
from frostline.errors import FormatError
from frostline.sources.base import ModelSource
from frostline.sources.experiment import NetworkSource
from frostline.sources.user_code import REFERENCE

# The first pattern that matches the whole name wins. A download may have added a `.txt`.
SOURCES = {
    r"timm:.*": "frostline.sources.timm:TimmSource",
    r"hf:.*": "frostline.sources.hf:TransformersSource",
    REFERENCE.pattern: "frostline.sources.function:FunctionSource",
    r"(?i).*\.(prototxt|pbtxt)(\.txt)?": "frostline.sources.caffe.source:CaffeSource",
    r"(?i).*\.cfg(\.txt)?": "frostline.sources.darknet.source:DarknetSource",
}

RUN_RECIPE = "recipe.toml"
"""A run keeps its recipe under this name, with every override and choice written out."""

_NOT_NETWORKS = (
    *(".toml", ".weights", ".data", ".safetensors", ".pt", ".pth"),
    *(".caffemodel", ".binaryproto", ".solverstate"),
)


def source_class(name: PathLike) -> type[ModelSource] | None:
    found = (target for pattern, target in SOURCES.items() if re.fullmatch(pattern, str(name)))
    return next(map(resolve_name, found), None)


def is_network_file(name: PathLike) -> bool:
    """Return whether the name is that of a file that describes a network, such as a .cfg."""
    return issubclass(source_class(name) or object, NetworkSource)


def is_model_name(name: PathLike) -> bool:
    """Return whether this names a model in a library or in the user's code, and not a file."""
    is_named = source_class(name) is not None and not is_network_file(name)
    return is_named and not os.path.exists(name)  # noqa: PTH110


def is_recipe(net: Path) -> bool:
    """Return whether `net` is a recipe, a run that was made from one, or a model's name."""
    is_toml = net.name.lower().removesuffix(".txt").endswith(".toml")
    return is_toml or is_model_name(net) or os.path.isfile(net / RUN_RECIPE)  # noqa: PTH113


def open_network_file(path: PathLike) -> NetworkSource:
    """Return the source of a network file. As in Darknet, a .cfg may have any other ending."""
    if not os.path.lexists(path) and re.fullmatch(r"[\w-]+(/[\w-]+)?", str(path)):
        raise FormatError(
            f"{path}: this network file does not exist. Check the path; or, for a pretrained "
            f"model, give the command hf:{path} or timm:{path}."
        )
    path = require_file(path, "network file")
    if path.suffix.lower() in _NOT_NETWORKS:
        raise FormatError(
            f"{path}: a {path.suffix} file is not read as a network. Give a .cfg or a .prototxt."
        )
    kind = source_class(path.name if is_network_file(path.name) else ".cfg")
    assert kind is not None and issubclass(kind, NetworkSource)
    return kind(str(path), Path())


def model_file_of(run: Path) -> Path:
    """Return the file that describes a run's model."""
    for path in (*filter(is_network_file, sorted(run.glob("net.*"))), run / RUN_RECIPE):
        if path.is_file():
            return path
    if not is_run(run):
        raise FormatError(f"{run}: holds no run. Give the folder that was passed as --out.")
    raise FormatError(
        f"{run}: a run of fit does not describe its model. Give package.module:function, which "
        f"makes it, or a recipe; and add --weights {run}."
    )
