"""Read two files of weights, of any format, under names that can be compared."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from frostline.codecs.tensor_files import is_tensor_file, open_model_tensors
from frostline.errors import FormatError
from frostline.plan.model_index import ModelIndex, NameIndex
from frostline.sources.caffe import comparing as caffe
from frostline.sources.caffe.modules import BatchNorm
from frostline.sources.caffe.source import CaffeSource
from frostline.sources.darknet.weights import read_tensors
from frostline.sources.loading import load
from frostline.sources.registry import is_recipe, model_file_of, source_class

STATISTICS = ("running_mean", "running_var", "num_batches_tracked", *BatchNorm.BLOBS)
"""Without the model, only these usual names tell a statistic from a weight."""


class WeightPair(NamedTuple):
    tensors: Sequence[Mapping[str, Tensor]]
    names: NameIndex
    may_omit_ties: bool = True
    """A .caffemodel omits none, since it stores a shared blob under each of its layers."""


def read_pair(files: Sequence[Path], net: Path | None) -> WeightPair:
    """`net` is a network file, a run or a recipe, whose tensors have their names in the files."""
    net = model_file_of(net) if net and net.is_dir() else net
    net = None if net and is_recipe(net) else net
    if source_class(net.name) is CaffeSource if net else any(map(caffe.is_caffemodel, files)):
        return WeightPair(*caffe.read_pair(files, net), may_omit_ties=False)
    if net is None and not all(map(is_tensor_file, files)):
        net = _cfg_beside(files)
    network = None if net is None else load(net)
    tensors = [
        open_model_tensors(path)
        if network is None or is_tensor_file(path)
        else read_tensors(network, path)[0]
        for path in files
    ]
    names = NameIndex.of_keys(key for each in tensors for key in each)
    if network and names.roles.keys() <= network.state_dict().keys():
        names = ModelIndex(network).name_index
    return WeightPair(tensors, names)


def _cfg_beside(files: Sequence[Path]) -> Path:
    """Return the network that a run keeps beside its weights."""
    for path in reversed(files):
        if (found := path.parent / "net.cfg").is_file():
            return found
    bare = next(path for path in files if not is_tensor_file(path))
    raise FormatError(f"{bare}: a Darknet weights file has no names or shapes. Add --net NET.cfg.")
