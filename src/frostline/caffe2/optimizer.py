"""Add weight decay and optimizers to a model that has gradients. They run in the order added."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from frostline.caffe2 import scope, workspace
from frostline.caffe2._net import recording_of
from frostline.caffe2._optimizers import (
    AdagradOptimizer,
    AdamOptimizer,
    FP16SgdOptimizer,
    MultiPrecisionSgdOptimizer,
    Optimizer,
    RmsPropOptimizer,
    SgdOptimizer,
    YellowFinOptimizer,
    _optimizer_instance_count,
    constant,
)
from frostline.caffe2._scoping import no_device_warning
from frostline.caffe2.core import BlobReference, Net
from frostline.caffe2.model_helper import ModelHelper
from frostline.caffe2.modeling.parameter_info import ParameterInfo
from frostline.caffe2.proto import caffe2_pb2

__all__ = [
    "AdagradOptimizer",
    "AdamOptimizer",
    "FP16SgdOptimizer",
    "MultiPrecisionSgdOptimizer",
    "Optimizer",
    "RmsPropOptimizer",
    "SgdOptimizer",
    "WeightDecayBuilder",
    "YellowFinOptimizer",
    "_optimizer_instance_count",
    "add_weight_decay",
    "build_adagrad",
    "build_adam",
    "build_fp16_sgd",
    "build_multi_precision_sgd",
    "build_rms_prop",
    "build_sgd",
    "build_yellowfin",
    "get_lr_injection",
    "get_param_device",
    "set_lr_injection",
]

_INJECTION = "lr_injection"


class WeightDecayBuilder(Optimizer):
    """Adds `weight_decay * parameter` to the gradient."""

    def __init__(self, weight_decay: float) -> None:
        self.weight_decay = weight_decay

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        one = constant(param_init_net, "ONE", 1.0)
        decay = constant(param_init_net, "wd", self.weight_decay)
        net.WeightedSum([param_info.grad, one, param_info.blob, decay], param_info.grad)


def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Decay the parameters that are tagged WEIGHT, which include the scales of batch norms."""
    _build(model, WeightDecayBuilder(weight_decay), weights_only=True, use_param_info_optim=False)


def _builder(kind: Callable[..., Optimizer]) -> Callable[..., Optimizer]:
    def build(
        model: ModelHelper,
        base_learning_rate: float,
        max_gradient_norm: float | None = None,
        allow_lr_injection: bool = False,
        **kwargs: Any,
    ) -> Optimizer:
        """Update all parameters that no `UseOptimizer` has given another optimizer.

        `max_gradient_norm` and `allow_lr_injection` scale this optimizer's rate.
        """
        optimizer = kind(base_learning_rate, **kwargs)
        return _build(model, optimizer, False, True, max_gradient_norm, allow_lr_injection)

    return build


build_sgd = _builder(SgdOptimizer)
build_multi_precision_sgd = _builder(MultiPrecisionSgdOptimizer)
build_rms_prop = _builder(RmsPropOptimizer)
build_adam = _builder(AdamOptimizer)


def build_adagrad(
    model: ModelHelper, base_learning_rate: float, parameters: Any = None, *more: Any, **kwargs: Any
) -> Optimizer:
    """Add Adagrad, as `build_sgd` adds SGD. `parameters` is ignored, as in Caffe2."""
    return _builder(AdagradOptimizer)(model, base_learning_rate, *more, **kwargs)


def build_fp16_sgd(model: ModelHelper, base_learning_rate: float, **kwargs: Any) -> Optimizer:
    return _build(model, FP16SgdOptimizer(base_learning_rate, **kwargs))


def build_yellowfin(
    model: ModelHelper, base_learning_rate: float = 0.1, **kwargs: Any
) -> Optimizer:
    return _build(model, YellowFinOptimizer(base_learning_rate, **kwargs))


def set_lr_injection(lr_injection_value: float) -> None:
    """Multiply the rates of optimizers built with `allow_lr_injection`."""
    workspace.FeedBlob(_INJECTION, np.array([lr_injection_value], np.float32))


def get_lr_injection() -> Any:
    return workspace.FetchBlob(_INJECTION)


def get_param_device(
    param_name: str,
    grad: Any,
    param_to_device: Mapping[str, Any] | None = None,
    default_device: Any = None,
) -> Any:
    devices = param_to_device or {}
    return next((devices[n] for n in (str(param_name), str(grad)) if n in devices), default_device)


def _get_param_to_device(model: ModelHelper) -> dict[str, Any]:
    """Return the `DeviceOption` of each blob that the model writes."""
    cpu = caffe2_pb2.DeviceOption()
    ops = (op for net in (model.net, model.param_init_net) for op in recording_of(net).placed_ops())
    return {blob: cpu if op.device is None else op.device for op in ops for blob in op.outputs}


def _build(
    model: ModelHelper,
    optimizer: Optimizer,
    weights_only: bool = False,
    use_param_info_optim: bool = True,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
) -> Optimizer:
    model.Validate()
    devices, weights = _get_param_to_device(model), set(model.weights)
    infos = [i for i in model.GetOptimizationParamInfo() if not weights_only or i.blob in weights]
    with scope.NameScope("", reset=True), no_device_warning():
        multiplier = None
        if max_gradient_norm is not None and infos:
            multiplier = _clipping_ratio(model, infos, max_gradient_norm)
        optimizer.add_lr_multiplier(
            _injected(model, multiplier) if allow_lr_injection else multiplier
        )
        for info in infos:
            chosen = (use_param_info_optim and info.optimizer) or optimizer
            with scope.DeviceScope(get_param_device(info.name, info.grad, devices)):
                chosen(model.net, model.param_init_net, info)
    return optimizer


def _clipping_ratio(model: ModelHelper, infos: Iterable[ParameterInfo], limit: float) -> str:
    """Record `limit / max(limit, norm)`, where `norm` is that of all these gradients together."""
    net = model.net
    with scope.NameScope("norm_clipped_grad_update"):
        squares = [net.SumSqrElements(info.grad, f"{info.name}_squared") for info in infos]
        norm = net.Sqrt(net.Sum(squares, "grad_squared_full_sum"), "global_norm")
        most = model.param_init_net.ConstantFill([], "clip_norm", shape=[], value=float(limit))
        return net.Div([most, net.Max([norm, most], "max_norm")], "norm_ratio")


def _injected(model: ModelHelper, multiplier: str | None) -> str:
    blob = model.param_init_net.ConstantFill([], BlobReference(_INJECTION), shape=[1], value=1.0)
    return model.net.Mul([multiplier, blob], "lr_multiplier", broadcast=1) if multiplier else blob
