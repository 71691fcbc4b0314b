"""Replicas of a model in one process, each with its own batch. Their gradients are summed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from frostline.caffe2 import core, workspace
from frostline.caffe2._combining import combine_batch_norms
from frostline.caffe2._errors import NetError
from frostline.caffe2._scoping import revisiting, warn_if_absent
from frostline.caffe2.core import BlobReference
from frostline.caffe2.proto import caffe2_pb2

_Callback = Callable[..., Any]

_SPEED_AND_MEMORY = (
    "net_type",
    "use_nccl",
    "optimize_gradient_memory",
    "dynamic_memory_management",
    "blobs_to_keep",
    "num_threads_per_device",
    "max_concurrent_distributed_ops",
    "barrier_net_timeout_sec",
    "shared_model",
)


def Parallelize(
    model_helper_obj: Any,
    input_builder_fun: _Callback,
    forward_pass_builder_fun: _Callback,
    param_update_builder_fun: _Callback | None = None,
    optimizer_builder_fun: _Callback | None = None,
    post_sync_builder_fun: _Callback | None = None,
    *,
    devices: Sequence[int] | None = None,
    rendezvous: Mapping[str, Any] | None = None,
    broadcast_computed_params: bool = True,
    cpu_device: bool = False,
    combine_spatial_bn: bool = False,
    **options: Any,
) -> None:
    """Build a replica for each device, in the name scope `gpu_<id>` or `cpu_<id>`.

    `forward_pass_builder_fun(model, loss_scale)` applies the scale and returns a list of losses.
    With neither `param_update_builder_fun` nor `optimizer_builder_fun`, nothing trains.
    """
    model = model_helper_obj
    _require_supported(rendezvous, options)
    if param_update_builder_fun and optimizer_builder_fun:
        raise NetError("Give param_update_builder_fun or optimizer_builder_fun, but not both.")
    _choose_devices(model, devices, cpu_device)
    model._shared_model = bool(options.get("shared_model"))
    losses = _build_replicas(model, input_builder_fun, forward_pass_builder_fun, combine_spatial_bn)
    if not (param_update_builder_fun or optimizer_builder_fun):
        return
    model.AddGradientOperators(_all_losses(losses))
    _sum_gradients(model)
    if broadcast_computed_params:
        _broadcast(model, model.net, model.GetComputedParams(""))
    if optimizer_builder_fun:
        model._optimizer = optimizer_builder_fun(model)
    _on_each(model, param_update_builder_fun)
    _broadcast(model, model.param_init_net, _filled(model))
    _on_each(model, post_sync_builder_fun)


Parallelize_GPU = partial(Parallelize, cpu_device=False)
Parallelize_CPU = partial(Parallelize, cpu_device=True)


def RunInitNet(model: Any) -> None:
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, overwrite=True)


def RunNet(model: Any, num_iterations: int) -> None:
    workspace.RunNet(model.net, num_iterations)


def GetLearningRateBlobNames(model: Any) -> list[str]:
    optimizer = getattr(model, "_optimizer", None)
    if optimizer is None:
        return [op.outputs[0] for op in model.net._ops if op.type == "LearningRate"]
    if model._device_type == caffe2_pb2.CPU:
        return [optimizer.get_cpu_blob_name("lr")]
    return [optimizer.get_gpu_blob_name("lr", device) for device in model._devices]


def _require_supported(rendezvous: Mapping[str, Any] | None, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value and name not in _SPEED_AND_MEMORY:
            raise NetError(f"Parallelize: {name} is not supported. Leave it out.")
    if rendezvous and rendezvous["num_shards"] != 1:
        raise NetError(
            "Parallelize: a rendezvous of several shards is not supported. Put all replicas in "
            "devices=[...], in one process."
        )


def _choose_devices(model: Any, devices: Sequence[int] | None, on_cpu: bool) -> None:
    present = 1 if on_cpu else max(1, workspace.NumCudaDevices())
    model._devices = list(range(present) if devices is None else devices)
    if not model._devices or len(set(model._devices)) < len(model._devices):
        raise NetError(f"Parallelize: devices is {devices}. Give one or more different numbers.")
    model._device_type = caffe2_pb2.CPU if on_cpu else caffe2_pb2.CUDA
    model._device_prefix = "cpu" if on_cpu else "gpu"
    warn_if_absent(core.DeviceOption(model._device_type))


@contextmanager
def _replica(model: Any, device: int) -> Iterator[None]:
    option = core.DeviceOption(model._device_type, device)
    with revisiting(), core.DeviceScope(option), core.NameScope(f"{model._device_prefix}_{device}"):
        yield


def _build_replicas(model: Any, inputs: _Callback, forward: _Callback, combine: bool) -> list[Any]:
    """Returns what `forward` did, for each device."""
    ops, returned, replicas = model.net._ops, [], []
    first = len(ops)
    for device in model._devices:
        start = len(ops)
        with _replica(model, device):
            inputs(model)
            returned.append(forward(model, 1 / len(model._devices)))
        replicas.append(ops[start:])
    if combine:
        ops[first:] = combine_batch_norms(replicas)
    return returned


def _on_each(model: Any, callback: _Callback | None) -> None:
    if callback is not None:
        for device in model._devices:
            with _replica(model, device):
                callback(model)


def _all_losses(returned: Sequence[Any]) -> list[str]:
    if not all(isinstance(losses, list | tuple) for losses in returned):
        raise NetError("forward_pass_builder_fun must return a list of losses, as in [loss].")
    return [loss for losses in returned for loss in losses]


def _families(model: Any, blobs: Sequence[str]) -> list[list[BlobReference]]:
    """Each blob of the first replica with its fellows, if all replicas have it."""
    prefixes, known = [f"{model._device_prefix}_{d}/" for d in model._devices], set(blobs)
    own = [blob.removeprefix(prefixes[0]) for blob in blobs if blob.startswith(prefixes[0])]
    families = [[BlobReference(prefix + name) for prefix in prefixes] for name in own]
    return [family for family in families if len(family) > 1 and known.issuperset(family)]


def _sum_gradients(model: Any) -> None:
    gradients = list(model.param_to_grad.values())
    with _replica(model, model._devices[0]):
        for family in _families(model, gradients):
            model.net.Sum(family, family[0])
    _broadcast(model, model.net, gradients)


def _broadcast(model: Any, net: core.Net, blobs: Sequence[str]) -> None:
    for first, *others in _families(model, blobs):
        for device, other in zip(model._devices[1:], others, strict=True):
            with _replica(model, device):
                net.Copy(first, other)


def _filled(model: Any) -> list[str]:
    """The parameters that the init net writes, and their master copies."""
    infos = [model.get_param_info(param) for param in model.GetAllParams("")]
    blobs = [blob for info in infos for blob in (info.blob, *(info.blob_copy or {}).values())]
    return [blob for blob in blobs if model.param_init_net.BlobIsDefined(blob)]
