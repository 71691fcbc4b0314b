"""Read two files of weights under common names, without building a net, which may have changed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from frostline.codecs.caffemodel import Blob, read_caffemodel
from frostline.codecs.files import require_file
from frostline.codecs.tensor_files import is_tensor_file, read_model_tensors
from frostline.plan.model_index import NameIndex
from frostline.sources.caffe.layout import NodeNames
from frostline.sources.caffe.modules import BatchNorm
from frostline.sources.caffe.opening import read_net


def is_caffemodel(path: Path) -> bool:
    return ".caffemodel" in path.name.lower() or path.suffix.lower() == ".solverstate"


def read_pair(
    files: Sequence[Path], net: Path | None
) -> tuple[list[Mapping[str, Tensor]], NameIndex]:
    """Return both files' tensors and names. A `net` adds the names of its layers without
    blobs, so that selectors may have them."""
    first, second = map(_named_blobs, files)
    tensors: list[Mapping[str, Tensor]] = [
        {key: _tensor(blob, other.get(key)) for key, blob in own.items()}
        for own, other in ((first, second), (second, first))
    ]
    name_index = NameIndex.of_keys([*first, *second])
    layers = read_net(require_file(net, "network file"), "TRAIN")[0].net["layer"] if net else []
    names = (layer["name"].replace(".", "_") for layer in layers)
    return tensors, replace(name_index, modules=tuple(dict.fromkeys([*name_index.modules, *names])))


def _named_blobs(path: Path) -> dict[str, Blob]:
    """Return the blobs under the keys that their net would give them."""
    if is_tensor_file(path) and not is_caffemodel(path):
        return {key: Blob(t.float().numpy()) for key, t in read_model_tensors(path).items()}
    layers = [layer for layer in read_caffemodel(path) if layer.blobs]
    names, found = NodeNames(layer.name for layer in layers), dict[str, Blob]()
    for name, blobs, _ in layers:
        is_norm = len(blobs) == 3 and blobs[2].values.size == 1
        usual = BatchNorm.BLOBS if is_norm else ("weight", "bias")
        node = names.claim(name or "layer")
        found |= {f"{node}.{usual[n] if n < len(usual) else n}": b for n, b in enumerate(blobs)}
    return found


def _tensor(blob: Blob, other: Blob | None) -> Tensor:
    """Return the blob in the other's shape if it fits, since old files give all four axes."""
    fits = other is not None and blob.fits(other.values.shape)
    return torch.from_numpy(
        blob.values.reshape(other.values.shape) if other and fits else blob.values
    )
