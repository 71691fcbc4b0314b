"""Open a .cfg with its weights."""

import re
from pathlib import Path

from frostline.codecs.text import MOST_BYTES, read_text
from frostline.codecs.weight_folders import is_run
from frostline.errors import FormatError
from frostline.sources.darknet.head_sections import HEADS
from frostline.sources.darknet.network import Network
from frostline.sources.darknet.weights import load_weights


def is_detector(path: Path) -> bool:
    """Return whether the .cfg has a detection head, without making the network."""
    text = re.sub(r"[^\S\n]", "", read_text(path, "network file", MOST_BYTES)).lower()
    return any(f"\n[{name}]" in text for name in HEADS)


def require_kind(network: Network, kind: str) -> None:
    """Check that the network suits the command that was typed, "detector" or "classifier"."""
    really = "detector" if network.head_names else "classifier"
    if kind != really:
        has = "a" if network.head_names else "no"
        raise FormatError(
            f"{network.path}: has {has} [yolo] or other detection head, so it is not a {kind}. "
            f"Use `frostline {really}`."
        )


def open_network(path: Path, weights: Path | None = None, whole: bool = False) -> Network:
    if path.suffix.lower() in (".data", ".weights", ".names"):
        raise FormatError(
            f"{path}: a {path.suffix} file stands where the .cfg belongs. Check the order."
        )
    network = Network(path)
    if weights is not None:
        load_weights(network, weights, whole=whole)
    return network


def open_trained(path: Path, weights: Path | None) -> Network:
    """Open a network for inference. A run wrote even the layers that are `dontload`, so its files
    are read whole. Other files are read as Darknet reads them."""
    return open_network(path, weights, whole=weights is not None and is_run(weights.parent))
