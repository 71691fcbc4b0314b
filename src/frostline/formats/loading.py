"""Open a network file by its kind."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from frostline.codecs.files import PathLike, require_file
from frostline.errors import FormatError
from frostline.formats.caffe import opening as caffe
from frostline.formats.caffe.job import job as caffe_job
from frostline.formats.darknet.job import job as darknet_job
from frostline.formats.darknet.network import Network
from frostline.formats.darknet.weights import load_weights, read_tensors
from frostline.formats.naming import is_caffe
from frostline.formats.request import Request
from frostline.nn.graph import Graph
from frostline.run.job import Job

_OTHER_KINDS = (
    *(".toml", ".weights", ".data", ".safetensors", ".pt", ".pth"),
    *(".caffemodel", ".binaryproto", ".solverstate"),
)


def load(
    path: PathLike,
    weights: PathLike | None = None,
    inputs: Mapping[str, Sequence[int]] | None = None,
    *,
    phase: str = "TEST",
    stages: Sequence[str] = (),
    level: int | None = None,
) -> Any:
    """A `Graph` from a Darknet .cfg or a Caffe .prototxt, in evaluation mode.

    Darknet's layers are named "0", "1", ..., and its `weights` may end after any layer. Caffe's
    keep their names, and take the `weights` of the same names. Layers that get none keep their
    initial values, which are drawn from PyTorch's generator.

    The other arguments are for Caffe. `inputs` maps blob names to shapes, where the file leaves
    them to a database. `phase`, `stages` and `level` choose the layers.
    """
    path = _require_network(path)
    if weights is not None:
        weights = require_file(weights, "weights file")
    if is_caffe(path):
        return caffe.load(path, weights, inputs, phase, stages, level)
    if inputs:
        raise FormatError(f"{path}: a .cfg gives its own input shape in [net]. Leave inputs out.")
    if (phase, tuple(stages), level) != ("TEST", (), None):
        raise FormatError(f"{path}: a .cfg has no phases, stages or levels. Leave them out.")
    network = Network(path)
    if weights is not None:
        load_weights(network, weights)
    return network


def training_job(request: Request) -> Job:
    return (caffe_job if is_caffe(_require_network(request.net)) else darknet_job)(request)


def _require_network(path: PathLike) -> Path:
    if not os.path.lexists(path) and re.fullmatch(r"[\w-]+(/[\w-]+)?", str(path)):
        raise FormatError(
            f"{path}: this network file does not exist. Check the path; or, for a pretrained "
            f"model, give the command hf:{path} or timm:{path}."
        )
    path = require_file(path, "network file")
    if path.suffix.lower() in _OTHER_KINDS:
        raise FormatError(
            f"{path}: a {path.suffix} file is not read as a network. Give a .cfg or a .prototxt."
        )
    return path


def reopen(path: Path, weights: Path) -> tuple[Graph, Mapping[str, Tensor], Any]:
    """A run's network with the weights that it wrote, those weights by name, and its probe."""
    if is_caffe(path):
        return caffe.reopen(path, weights)
    network = Network(_require_network(path))
    tensors, _ = read_tensors(network, weights)
    network.load_state_dict(tensors, strict=False)
    return network, tensors, network.probe()
