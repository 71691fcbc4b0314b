"""A network with a head detects; any other classifies."""

from pathlib import Path

from frostline.codecs.files import require_file
from frostline.codecs.weight_folders import is_run
from frostline.errors import FormatError
from frostline.formats.darknet.classifier import Classifier
from frostline.formats.darknet.detector import Detector
from frostline.formats.darknet.network import Network
from frostline.formats.darknet.weights import load_weights

Task = Detector | Classifier


def task_of(network: Network) -> Task:
    return Detector(network) if network.head_names else Classifier(network)


def require_kind(network: Network, kind: str) -> None:
    """`kind` is the command that was typed."""
    really = "detector" if network.head_names else "classifier"
    if kind != really:
        has = "a" if network.head_names else "no"
        raise FormatError(
            f"{network.path}: has {has} [yolo] or [region] head, so it is not a {kind}. "
            f"Use `frostline {really}`."
        )


def open_network(path: Path, weights: Path | None = None) -> Network:
    if path.suffix.lower() in (".data", ".weights", ".names"):
        raise FormatError(
            f"{path}: a {path.suffix} file stands where the .cfg belongs. Check the order."
        )
    network = Network(path)
    if weights is not None:
        load_weights(network, require_file(weights, "weights file"))
    return network


def open_trained(path: Path, weights: Path | None) -> Network:
    """To be used as it is. A run wrote even the layers that are `dontload`, so its files are read
    whole; others are read as Darknet would."""
    network = open_network(path)
    if weights is not None:
        load_weights(network, require_file(weights, "weights file"), whole=is_run(weights.parent))
    return network
