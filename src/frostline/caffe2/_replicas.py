"""Record a replica of a model for each device, and the operators that keep them equal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from frostline.caffe2._errors import NetError
from frostline.caffe2._net import BlobReference, Net, recording_of
from frostline.caffe2._ops import Op
from frostline.caffe2._scoping import no_device_warning, warn_if_no_cuda
from frostline.caffe2.core import DeviceOption, DeviceScope, NameScope
from frostline.caffe2.proto import caffe2_pb2


class Replicas:
    def __init__(self, model: Any, devices: Sequence[int], on_cpu: bool) -> None:
        self._model, self._devices = model, devices
        self.device_type = caffe2_pb2.CPU if on_cpu else caffe2_pb2.CUDA
        self.prefix = "cpu" if on_cpu else "gpu"
        warn_if_no_cuda(DeviceOption(self.device_type))

    def build(
        self, inputs: Callable[..., Any], forward: Callable[..., Any], combine_norms: bool
    ) -> list[Any]:
        """Record each replica's forward pass, and return what `forward` returned for each."""
        ops, returned, replicas = recording_of(self._model).ops, [], []
        first = len(ops)
        for device in self._devices:
            start = len(ops)
            with self._scope(device):
                inputs(self._model)
                returned.append(forward(self._model, 1 / len(self._devices)))
            replicas.append(ops[start:])
        if combine_norms:
            ops[first:] = _interleave(replicas)
        return returned

    def call_on_each(self, callback: Callable[..., Any] | None) -> None:
        if callback is not None:
            for device in self._devices:
                with self._scope(device):
                    callback(self._model)

    def sum_gradients(self) -> None:
        net, gradients = self._model.net, list(self._model.param_to_grad.values())
        with self._scope(self._devices[0]):
            for copies in self._copies(gradients):
                net.Sum(copies, copies[0])
        self.broadcast(net, gradients)

    def broadcast(self, net: Net, blobs: Sequence[str]) -> None:
        for first, *others in self._copies(blobs):
            for device, other in zip(self._devices[1:], others, strict=True):
                with self._scope(device):
                    net.Copy(first, other)

    @contextmanager
    def _scope(self, device: int) -> Iterator[None]:
        option = DeviceOption(self.device_type, device)
        with no_device_warning(), DeviceScope(option), NameScope(f"{self.prefix}_{device}"):
            yield

    def _copies(self, blobs: Sequence[str]) -> list[list[BlobReference]]:
        """Group each blob of the first replica with its copies, if all replicas have one."""
        prefixes, known = [f"{self.prefix}_{device}/" for device in self._devices], set(blobs)
        names = [blob.removeprefix(prefixes[0]) for blob in blobs if blob.startswith(prefixes[0])]
        groups = [[BlobReference(prefix + name) for prefix in prefixes] for name in names]
        return [group for group in groups if len(group) > 1 and known.issuperset(group)]


def _interleave(replicas: Sequence[Sequence[Op]]) -> list[Op]:
    """Interleave the replicas' operators, so that batch norm can use all their batches. Each
    replica normalises the joined batch with its own parameters, and keeps its own rows."""
    if len({tuple(op.type for op in ops) for ops in replicas}) > 1:
        raise NetError("combine_spatial_bn needs equal replicas. Build the same layers in each.")
    found: list[Op] = []
    for peers in zip(*replicas, strict=True):
        trains = peers[0].type == "SpatialBN" and not peers[0].args.get("is_test")
        found += _combined_batch_norm(peers) if trains else peers
    return found


def _combined_batch_norm(norms: Sequence[Op]) -> list[Op]:
    batches, joined = tuple(op.inputs[0] for op in norms), f"{norms[0].outputs[0]}_joined"
    found = [Op("Concat", batches, (joined,), {"axis": 0}, norms[0].device)]
    for index, op in enumerate(norms):
        whole = f"{op.outputs[0]}_combined"
        found += [
            replace(op, inputs=(joined, *op.inputs[1:]), outputs=(whole, *op.outputs[1:])),
            Op("ReplicaRows", (whole, *batches[: index + 1]), op.outputs[:1], {}, op.device),
        ]
    return found
