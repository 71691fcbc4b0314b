"""Load blobs by the names of their layers, as Caffe does when it fine-tunes, and save them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from frostline.codecs.caffemodel import (
    LEGACY_AXES,
    Blob,
    StoredLayer,
    read_caffemodel,
    shaped,
)
from frostline.codecs.error_list import ErrorList
from frostline.codecs.prototxt import Block, quoted
from frostline.codecs.tensor_files import read_model_tensors
from frostline.errors import FormatError, some
from frostline.sources.caffe.layout import Layout, NetLayer
from frostline.tensors.shards import whole


class HasBlobs(Protocol):
    """The part of a `Net` that loading and saving use."""

    layout: Layout

    def state_dict(self) -> Mapping[str, Tensor]: ...


class LoadReport(NamedTuple):
    """Sorts the names of the layers that have blobs by what loading did with them."""

    loaded: list[str]
    new: list[str]
    left_over: list[str]

    def lines(self) -> list[str]:
        labels = "Loaded", "New, from their fillers", "Left over in the weights"
        return [
            f"{label} ({len(names)}): {some(names, most=12) or 'none'}"
            for label, names in zip(labels, self, strict=True)
        ]


def load_weights(net: HasBlobs, paths: Sequence[Path], must_match: bool = True) -> LoadReport:
    """Load .caffemodel files or checkpoints. Where files overlap, the later one wins."""
    layers = [layer for layer in net.layout.layers if layer.spec.blobs]
    done, left_over = set[str](), dict[str, None]()
    for path in paths:
        tensors, others = read_tensors(net, path)
        if must_match and layers and not tensors:
            raise FormatError(
                f"{path}: none of its layers ({some(others) or 'it has no blobs'}) is named like "
                f"one of {net.layout.net.path} ({some(layer.block['name'] for layer in layers)}). "
                "Check that these files belong together."
            )
        copy_into(net, tensors)
        done.update(tensors)
        left_over |= dict.fromkeys(others)
    done.update(key for s in net.layout.stored if not done.isdisjoint(s.keys) for key in s.keys)
    names: dict[bool, list[str]] = {True: [], False: []}
    for layer in layers:
        is_loaded = done.issuperset(layer.keys) or "blobs" in layer.block
        names[is_loaded].append(layer.block["name"] or layer.node)
    return LoadReport(names[True], names[False], list(left_over))


def read_tensors(net: HasBlobs, path: Path) -> tuple[dict[str, Tensor], list[str]]:
    """Return the file's tensors in its order, by the net's keys, and its layers the net lacks."""
    stored = _from_checkpoint(net, path) if is_checkpoint(path) else read_caffemodel(path)
    return _match_layers(net, stored, path)


def copy_trained_blobs(net: HasBlobs, trained: HasBlobs) -> None:
    """Give a test net the blobs of the training net's layers of the same names."""
    layers = [layer for layer in stored_layers(trained) if layer.blobs]
    copy_into(net, _match_layers(net, layers, trained.layout.net.path)[0])


def _match_layers(
    net: HasBlobs, stored: Sequence[StoredLayer], path: Path
) -> tuple[dict[str, Tensor], list[str]]:
    layers: dict[str, list[NetLayer]] = defaultdict(list)
    for layer in net.layout.layers:
        if layer.spec.blobs:
            layers[layer.block["name"]].append(layer)
    with_blobs = {name for name, blobs, _ in stored if blobs}
    found, others, errors = dict[str, Tensor](), [], ErrorList()
    state, seen = net.state_dict(), defaultdict[str, int](int)
    for name, blobs, _ in stored:
        if name not in layers:
            others += [name] if blobs else []
        elif blobs or name not in with_blobs:
            # Caffe would give all layers of one name to the first, and so lose what it had saved.
            layer = layers[name][seen[name] % len(layers[name])]
            seen[name] += 1
            if layer.type == "Python" and not blobs:  # The user's module is new.
                continue
            with errors.catching():
                found |= _as_tensors(layer, blobs, path, state)
    errors.require_none()
    return found, others


def is_checkpoint(path: Path) -> bool:
    return path.suffix.lower() in (".safetensors", ".pt", ".pth")


def copy_into(net: HasBlobs, tensors: Mapping[str, Tensor]) -> None:
    state = net.state_dict()
    for key, tensor in tensors.items():
        state[key].copy_(tensor)


def load_inline_blobs(net: HasBlobs) -> None:
    """Load the blobs that are written in the net's own text."""
    state = net.state_dict()
    for layer in [layer for layer in net.layout.layers if "blobs" in layer.block]:
        blobs = list(map(_inline_blob, layer.block["blobs"]))
        for key, tensor in _as_tensors(layer, blobs, layer.block.where("blobs"), state).items():
            state[key].copy_(tensor)


def stored_layers(net: HasBlobs) -> list[StoredLayer]:
    state = net.state_dict()
    return [
        StoredLayer(
            layer.block["name"],
            [
                Blob(whole(state[key]).float().cpu().numpy().reshape(spec.shape))
                for key, spec in zip(layer.keys, layer.spec.blobs, strict=True)
            ],
            layer.type,
        )
        for layer in net.layout.layers
    ]


def _as_tensors(
    layer: NetLayer, blobs: Sequence[Blob], origin: Path | str, state: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    shapes = [spec.shape for spec in layer.spec.blobs]
    if len(blobs) != len(shapes) or not all(map(Blob.fits, blobs, shapes)):
        raise FormatError(
            f"{origin}: layer {quoted(layer.block['name'])} has blobs of "
            f"{_as_text(blob.values.shape for blob in blobs)}, but at {layer.block.where()} it "
            f"needs {_as_text(shapes)}. To train it anew, as for other classes, give it another "
            "name in the net; otherwise check its settings and the size of the input."
        )
    pairs = zip(layer.keys, blobs, strict=True)
    return {key: torch.from_numpy(blob.values).view(state[key].shape) for key, blob in pairs}


def _as_text(shapes: Iterable[Sequence[int]]) -> str:
    return some(str(list(shape)) for shape in shapes) or "none"


def _from_checkpoint(net: HasBlobs, path: Path) -> list[StoredLayer]:
    saved, found = read_model_tensors(path), []
    nodes = dict.fromkeys(key.partition(".")[0] for key in saved)
    state = net.state_dict()
    for layer in [layer for layer in net.layout.layers if layer.node in nodes]:
        del nodes[layer.node]
        blobs = [
            saved[key].view(spec.shape) if saved[key].shape == state[key].shape else saved[key]
            for key, spec in zip(layer.keys, layer.spec.blobs, strict=True)
            if key in saved
        ]
        found.append(StoredLayer(layer.block["name"], [Blob(b.float().numpy()) for b in blobs]))
    return found + [StoredLayer(node, [Blob(np.zeros(0, np.float32))]) for node in nodes]


def _inline_blob(block: Block) -> Blob:
    is_legacy = any(name in block for name in LEGACY_AXES)
    dims = [block[name] for name in LEGACY_AXES] if is_legacy else block["shape"]["dim"]
    return shaped(np.array(block["double_data"] or block["data"]), dims, is_legacy, block.where())
