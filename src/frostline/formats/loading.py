"""Open a network file by its kind."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from frostline.codecs.files import PathLike, require_file
from frostline.errors import FormatError
from frostline.formats.darknet.job import job as darknet_job
from frostline.formats.darknet.network import Network
from frostline.formats.darknet.weights import load_weights, read_tensors
from frostline.formats.request import Request
from frostline.run.job import Job

_OTHER_KINDS = (".prototxt", ".toml", ".weights", ".data", ".safetensors", ".pt", ".pth")


def load(
    path: PathLike,
    weights: PathLike | None = None,
    inputs: Mapping[str, Sequence[int]] | None = None,
) -> Network:
    """A `Graph` from a Darknet .cfg, in evaluation mode. Its layers are named "0", "1", ...

    `weights` may end after any layer; the layers after it keep their initial values, which are
    drawn from PyTorch's generator. `inputs` is for files that leave their shapes open, which a
    .cfg does not.
    """
    path = _require_network(path)
    if inputs:
        raise FormatError(f"{path}: a .cfg gives its own input shape in [net]. Leave inputs out.")
    if weights is not None:
        weights = require_file(weights, "weights file")
    network = Network(path)
    if weights is not None:
        load_weights(network, weights)
    return network


def is_caffe(path: Path) -> bool:
    return path.suffix.lower() == ".prototxt"


def training_job(request: Request) -> Job:
    _require_network(request.net)
    return darknet_job(request)


def _require_network(path: PathLike) -> Path:
    path = require_file(path, "network file")
    if path.suffix.lower() in _OTHER_KINDS:
        raise FormatError(f"{path}: a {path.suffix} file is not read as a network. Give a .cfg.")
    return path


def reopen(path: Path, weights: Path) -> tuple[Network, Mapping[str, Tensor], Tensor]:
    """A run's network with the weights that it wrote, those weights by name, and its probe."""
    network = load(path)
    tensors, _ = read_tensors(network, weights)
    network.load_state_dict(tensors, strict=False)
    return network, tensors, network.probe()
