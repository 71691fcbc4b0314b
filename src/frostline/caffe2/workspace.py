"""Feed and fetch the blobs that all models share, and run nets on them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline.caffe2._checked_op import CheckedOp
from frostline.caffe2._errors import NetError
from frostline.caffe2._net import BlobReference, recording_of
from frostline.caffe2._operators.logs import start_logs
from frostline.caffe2._operators.readers import as_blob
from frostline.caffe2._ops import Op, external_inputs
from frostline.caffe2._recording import results_of
from frostline.caffe2._running import CreatedNet
from frostline.caffe2._scoping import device_of
from frostline.caffe2._store import STORE, BlobStore
from frostline.caffe2.proto import caffe2_pb2
from frostline.codecs.files import PathLike, writing

GpuDeviceType = caffe2_pb2.CUDA
has_gpu_support = has_cuda_support = torch.cuda.is_available()

_nets: dict[str, CreatedNet] = {}


def GlobalInit(argv: Sequence[str]) -> bool:
    """Do nothing. Caffe2's flags concern logging, threads and memory, and have no effect here."""
    return True


def NumCudaDevices() -> int:
    return torch.cuda.device_count()


NumGpuDevices = NumCudaDevices


def ResetWorkspace(root_folder: PathLike | None = None) -> bool:
    """Forget all blobs and created nets. Logs and checkpoints go into `root_folder`, which is made
    if need be; if it is not given, it stays as it is."""
    if root_folder is not None:
        with writing(Path(root_folder)):
            Path(root_folder).mkdir(parents=True, exist_ok=True)
        STORE.root = os.fspath(root_folder) or "."
    STORE.clear()
    _nets.clear()
    return True


def RootFolder() -> str:
    return STORE.root


def Blobs() -> list[str]:
    return sorted(STORE.blobs)


def Nets() -> list[str]:
    return sorted(_nets)


def HasBlob(name: str) -> bool:
    return _blob_name(name) in STORE.blobs


def FeedBlob(name: str, arr: Any, device_option: Any = None) -> bool:
    """Store a copy of the array under this name. The name scope is not applied."""
    _feed(STORE, _blob_name(name), arr, device_option)
    return True


def FetchBlob(name: str) -> Any:
    """Return a copy of the blob, as a NumPy array."""
    return _fetch(STORE, _blob_name(name))


def FetchBlobs(names: Iterable[str]) -> list[Any]:
    return [FetchBlob(name) for name in names]


class _Blobs:
    """Makes `blobs[name]` fetch a blob, and `blobs[name] = array` feed one."""

    def __getitem__(self, name: str) -> Any:
        return FetchBlob(name)

    def __setitem__(self, name: str, value: Any) -> None:
        FeedBlob(name, value)

    def __contains__(self, name: str) -> bool:
        return HasBlob(name)

    def __iter__(self) -> Iterator[str]:
        return iter(Blobs())

    def __len__(self) -> int:
        return len(STORE.blobs)


blobs = _Blobs()


def CreateNet(net: Any, overwrite: bool = False, input_blobs: Iterable[str] | None = None) -> bool:
    """Check a net's operators and inputs, and keep it under its name for `RunNet`."""
    net = recording_of(net)
    if net.name in _nets and not overwrite:
        raise NetError(f"The net {net} was already created. Give overwrite=True to replace it.")
    _nets[net.name] = CreatedNet(net, STORE, input_blobs or ())
    return True


def RunNet(name: Any, num_iter: int = 1, allow_fail: bool = False) -> bool:
    """Run a created net, given as itself or by name. `allow_fail` turns an error into False."""
    key = name if isinstance(name, str) else recording_of(name).name
    if key not in _nets:
        raise NetError(f"The net {key} has not been created. Call workspace.CreateNet first.")
    try:
        for _ in range(num_iter):
            _nets[key].run()
    except RuntimeError:
        if not allow_fail:
            raise
        return False
    return True


def RunNetOnce(net: Any) -> bool:
    CreatedNet(recording_of(net), STORE).run()
    return True


def RunOperatorOnce(operator: Any) -> bool:
    checked = CheckedOp(Op.of(operator))
    start_logs([checked.op], STORE)
    checked.run(STORE)
    return True


class Predictor:
    """Runs `predict_net` in a workspace of its own, which `init_net` fills. Each of the two is a
    `NetDef` or its bytes."""

    def __init__(self, init_net: Any, predict_net: Any) -> None:
        self._store, net = BlobStore(), recording_of(predict_net)
        CreatedNet(recording_of(init_net), self._store).run()
        self._inputs = net.inputs or list(external_inputs(net.ops))
        self._net = CreatedNet(net, self._store, self._inputs)
        self._outputs = net.outputs or results_of(net.ops)

    def run(self, inputs: Mapping[str, Any] | Sequence[Any]) -> list[Any]:
        """Return the outputs. `inputs` are given by name, or in the order of `external_input`."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(self._inputs, inputs, strict=False))
        for name, value in inputs.items():
            _feed(self._store, _blob_name(name), value)
        self._net.run()
        return [_fetch(self._store, name) for name in self._outputs]


def _blob_name(name: str) -> str:
    return str(BlobReference(name))


def _feed(store: BlobStore, name: str, value: Any, device_option: Any = None) -> None:
    value = value.detach().cpu().numpy() if isinstance(value, Tensor) else value
    blob = as_blob(np.array(value, order="C"))
    store.put(name, blob.to(device_of(device_option)) if isinstance(blob, Tensor) else blob)


def _fetch(store: BlobStore, name: str) -> Any:
    value = store.get(name)
    value = value.cpu().numpy() if isinstance(value, Tensor) else value
    return value.copy() if isinstance(value, np.ndarray) else value
