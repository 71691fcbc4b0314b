"""Train replicas of a model in one process, each on its own batch, and sum their gradients."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from frostline.caffe2 import workspace
from frostline.caffe2._errors import NetError
from frostline.caffe2._net import recording_of
from frostline.caffe2._replicas import Replicas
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
    present = 1 if cpu_device else max(1, workspace.NumCudaDevices())
    numbers = list(range(present) if devices is None else devices)
    if not numbers or len(set(numbers)) < len(numbers):
        raise NetError(f"Parallelize: devices is {devices}. Give one or more different numbers.")
    replicas = Replicas(model, numbers, cpu_device)
    # These names with an underscore are part of Caffe2's interface: scripts read and set them.
    model._devices, model._device_type = numbers, replicas.device_type
    model._device_prefix, model._shared_model = replicas.prefix, bool(options.get("shared_model"))
    losses = replicas.build(input_builder_fun, forward_pass_builder_fun, combine_spatial_bn)
    if not (param_update_builder_fun or optimizer_builder_fun):
        return
    model.AddGradientOperators(_all_losses(losses))
    replicas.sum_gradients()
    if broadcast_computed_params:
        replicas.broadcast(model.net, model.GetComputedParams(""))
    if optimizer_builder_fun:
        model._optimizer = optimizer_builder_fun(model)
    replicas.call_on_each(param_update_builder_fun)
    replicas.broadcast(model.param_init_net, _initialised_blobs(model))
    replicas.call_on_each(post_sync_builder_fun)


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
        return [op.outputs[0] for op in recording_of(model).ops if op.type == "LearningRate"]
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


def _all_losses(returned: Sequence[Any]) -> list[str]:
    if not all(isinstance(losses, list | tuple) for losses in returned):
        raise NetError("forward_pass_builder_fun must return a list of losses, as in [loss].")
    return [loss for losses in returned for loss in losses]


def _initialised_blobs(model: Any) -> list[str]:
    """Return the parameters that the init net writes, and their master copies."""
    infos = [model.get_param_info(param) for param in model.GetAllParams("")]
    blobs = [blob for info in infos for blob in (info.blob, *(info.blob_copy or {}).values())]
    return [blob for blob in blobs if model.param_init_net.BlobIsDefined(blob)]
