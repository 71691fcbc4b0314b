"""The blobs that all models share, and the running of nets on them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline.caffe2._calls import Call
from frostline.caffe2._errors import NetError
from frostline.caffe2._graph import results_of
from frostline.caffe2._net import BlobReference, as_net
from frostline.caffe2._operators.readers import as_blob
from frostline.caffe2._ops import Op, external_inputs
from frostline.caffe2._running import Created
from frostline.caffe2._scoping import device_of
from frostline.caffe2._store import STORE, Store
from frostline.caffe2.proto import caffe2_pb2

GpuDeviceType = caffe2_pb2.CUDA
has_gpu_support = has_cuda_support = torch.cuda.is_available()

_nets: dict[str, Created] = {}


def GlobalInit(argv: Sequence[str]) -> bool:
    """Caffe2's flags concern logging, threads and memory, so none has an effect here."""
    return True


def NumCudaDevices() -> int:
    return torch.cuda.device_count()


NumGpuDevices = NumCudaDevices


def ResetWorkspace(root_folder: str | None = None) -> bool:
    """Forget all blobs and created nets."""
    STORE.clear()
    _nets.clear()
    return True


def Blobs() -> list[str]:
    return sorted(STORE.blobs)


def Nets() -> list[str]:
    return sorted(_nets)


def HasBlob(name: str) -> bool:
    return _full(name) in STORE.blobs


def FeedBlob(name: str, arr: Any, device_option: Any = None) -> bool:
    """Store a copy. The name scope is not applied."""
    _feed(STORE, _full(name), arr, device_option)
    return True


def FetchBlob(name: str) -> Any:
    """A copy, as a NumPy array."""
    return _fetch(STORE, _full(name))


def FetchBlobs(names: Iterable[str]) -> list[Any]:
    return [FetchBlob(name) for name in names]


def CreateNet(net: Any, overwrite: bool = False, input_blobs: Iterable[str] | None = None) -> bool:
    """Check a net's operators and inputs, and keep it under its name for `RunNet`."""
    net = as_net(net)
    if net.Name() in _nets and not overwrite:
        raise NetError(f"The net {net} was already created. Give overwrite=True to replace it.")
    _nets[net.Name()] = Created(net, STORE, input_blobs or ())
    return True


def RunNet(name: Any, num_iter: int = 1, allow_fail: bool = False) -> bool:
    """Run a created net, given as itself or by name. `allow_fail` turns an error into False."""
    key = name if isinstance(name, str) else as_net(name).Name()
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
    Created(as_net(net), STORE).run()
    return True


def RunOperatorOnce(operator: Any) -> bool:
    Call(Op.of(operator)).run(STORE)
    return True


class Predictor:
    """Runs `predict_net` in a workspace of its own, which `init_net` fills. Each is a `NetDef` or
    its bytes."""

    def __init__(self, init_net: Any, predict_net: Any) -> None:
        self._store, net = Store(), as_net(predict_net)
        Created(as_net(init_net), self._store).run()
        self._inputs = net._inputs or list(external_inputs(net._ops))
        self._net = Created(net, self._store, self._inputs)
        self._outputs = net._outputs or results_of(net._ops)

    def run(self, inputs: Mapping[str, Any] | Sequence[Any]) -> list[Any]:
        """`inputs` are by name, or in the order of `external_input`."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(self._inputs, inputs, strict=False))
        for name, value in inputs.items():
            _feed(self._store, _full(name), value)
        self._net.run()
        return [_fetch(self._store, name) for name in self._outputs]


def _full(name: str) -> str:
    return str(BlobReference(name))


def _feed(store: Store, name: str, value: Any, device_option: Any = None) -> None:
    value = value.detach().cpu().numpy() if isinstance(value, Tensor) else value
    blob = as_blob(np.array(value, order="C"))
    store.put(name, blob.to(device_of(device_option)) if isinstance(blob, Tensor) else blob)


def _fetch(store: Store, name: str) -> Any:
    value = store.get(name)
    value = value.cpu().numpy() if isinstance(value, Tensor) else value
    return value.copy() if isinstance(value, np.ndarray) else value
