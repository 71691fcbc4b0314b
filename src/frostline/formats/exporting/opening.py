"""From what the user named to a network with trained weights. Random ones are never exported."""

from pathlib import Path

from frostline.codecs.files import require_file
from frostline.codecs.weight_folders import is_run, weights_file
from frostline.errors import FormatError
from frostline.formats.exporting.caffe import open_caffe
from frostline.formats.exporting.darknet import open_darknet
from frostline.formats.exporting.subject import Subject
from frostline.formats.loading import _require_network, is_caffe

_DESCRIPTIONS = ("net.cfg", "net.prototxt", "recipe.toml")


def find_files(net: Path, weights: Path | None) -> tuple[Path, Path]:
    """The file that describes the network, and that of its weights."""
    if net.is_dir():
        return _description_in(net), weights_file(weights or net)
    require_file(net, "network file")
    if weights is None:
        raise FormatError(
            f"{net}: describes a network but holds no trained weights, so it would be exported "
            "with random ones. Add --weights FILE, or give a run's folder."
        )
    return net, weights_file(weights)


def open_subject(net: Path, weights: Path) -> Subject:
    return (open_caffe if is_caffe(net) else open_darknet)(_require_network(net), weights)


def _description_in(folder: Path) -> Path:
    if not is_run(folder):
        raise FormatError(f"{folder}: holds no run. Give the folder that was passed as --out.")
    for name in _DESCRIPTIONS:
        if (folder / name).is_file():
            return folder / name
    raise FormatError(
        f"{folder}: a run of fit does not describe its model. Write a recipe whose model is "
        f"package.module:function, and run: frostline export RECIPE.toml --weights {folder}"
    )
