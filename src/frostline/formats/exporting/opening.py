"""From what the user named to a network with trained weights. Random ones are never exported."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from frostline.codecs.files import require_file
from frostline.codecs.tensor_files import read_model_tensors
from frostline.codecs.weight_folders import is_run, weights_file
from frostline.errors import FormatError
from frostline.formats.caffe.network import Net
from frostline.formats.darknet.network import Network
from frostline.formats.exporting.caffe import open_caffe
from frostline.formats.exporting.darknet import open_darknet
from frostline.formats.exporting.subject import Deployed, Native, Subject
from frostline.formats.loading import _require_network
from frostline.formats.naming import is_caffe, is_model_name, is_recipe, network_in
from frostline.formats.recipes.trained import open_trained

_OWN_ENDINGS = {Network: ".weights", Net: ".caffemodel"}


def find_weights(net: Path, weights: Path | None) -> Path:
    if net.is_dir() and not is_run(net):
        raise FormatError(f"{net}: holds no run. Give the folder that was passed as --out.")
    if not net.is_dir() and not is_model_name(net):
        require_file(net, "network file")
    if weights is None and not net.is_dir():
        raise FormatError(
            f"{net}: describes a network but holds no trained weights, so it would be exported "
            "with random ones. Add --weights FILE, or give a run's folder."
        )
    return weights_file(weights or net)


def open_subject(net: Path, weights: Path) -> Subject:
    if net.is_dir():
        try:
            net = network_in(net)
        except FormatError as error:  # A run of `fit` still has tensors to give.
            return Subject(read_model_tensors(weights), partial(_refuse, error))
    if not is_recipe(net):
        return (open_caffe if is_caffe(net) else open_darknet)(_require_network(net), weights)
    trained = open_trained(net, weights)
    if isinstance(trained, Path):
        subject = open_subject(trained, weights)
        return replace(subject, sources=[trained, *subject.sources])
    model, save = trained.model, trained.save_native
    about = {"classes": trained.classes, "preprocessing": trained.preprocessing}
    known = {key: value for key, value in about.items() if value}
    names = {"inputs": ["images"], "outputs": ["output"]} if isinstance(model, Network) else {}
    return Subject(
        model.state_dict(),
        partial(Deployed, model, trained.example, about=known, **names),
        Native(_OWN_ENDINGS.get(type(model), ""), save) if save else None,
    )


def _refuse(error: FormatError) -> NoReturn:
    raise error
