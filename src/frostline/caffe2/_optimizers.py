"""Caffe2's optimizer classes. Each records, for a parameter, the native rule that updates it."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from frostline.caffe2 import _update_rules, scope
from frostline.caffe2._errors import NetError
from frostline.caffe2._net import make_op, recording_of
from frostline.caffe2._scoping import is_gpu
from frostline.caffe2._updates import (
    ITERATION,
    MomentumUpdate,
    OptimizerSpec,
    RateBlob,
    UpdateSpec,
    YellowFinUpdate,
)
from frostline.caffe2.core import BlobReference, DataType, Net
from frostline.caffe2.modeling.parameter_info import ParameterInfo
from frostline.plan.optimizers import YellowFin

_optimizer_instance_count: defaultdict[str, int] = defaultdict(int)

_ADAPTIVE = {
    "RmsProp": (_update_rules.Caffe2RMSProp, 1, ("mean_squares", "momentum")),
    "Adam": (_update_rules.Caffe2Adam, -1, ("first_moment", "second_moment")),
    "Adagrad": (_update_rules.Caffe2Adagrad, -1, ("squared_sum",)),
}
"""Maps an operator to its update rule, the sign of its rate, and the keys of its state."""


class Optimizer:
    """The base class of optimizers. A subclass records one parameter's operators in `_run`."""

    _lr_multiplier: Any = None

    def __init__(self) -> None:
        name = type(self).__name__
        self._instance_num = _optimizer_instance_count[name]
        _optimizer_instance_count[name] += 1

    def __call__(self, net: Net, param_init_net: Net, param: Any, grad: Any = None) -> None:
        """Record the update of `param`: a `ParameterInfo`, or a blob if `grad` is given."""
        if grad is not None:
            param = ParameterInfo(None, BlobReference(param), grad=BlobReference(grad))
        self._run(net, param_init_net, param)

    def add_lr_multiplier(self, lr_multiplier: Any) -> None:
        """Multiply the learning rate by this blob, or by nothing if it is None."""
        self._lr_multiplier = lr_multiplier

    def get_cpu_blob_name(self, base_str: str, node_name: str = "") -> str:
        return f"{type(self).__name__}_{self._instance_num}_{base_str}{node_name}_cpu"

    def get_gpu_blob_name(self, base_str: str, gpu_id: int, node_name: str = "") -> str:
        return f"{type(self).__name__}_{self._instance_num}_{base_str}{node_name}_gpu{gpu_id}"

    def make_unique_blob_name(self, base_str: str) -> str:
        device = scope.CurrentDeviceScope()
        if is_gpu(device):
            return self.get_gpu_blob_name(base_str, device.device_id)
        return self.get_cpu_blob_name(base_str)

    def build_lr(
        self,
        net: Net,
        param_init_net: Net,
        base_learning_rate: float,
        policy: str = "fixed",
        iter_val: int = 0,
        **kwargs: Any,
    ) -> tuple[BlobReference, BlobReference]:
        """Return the blobs of the learning rate and the iteration. Each is recorded only once."""
        iteration = count_iterations(net, param_init_net, iter_val)
        rate = BlobReference(self.make_unique_blob_name("lr"), net)
        if not net.BlobIsDefined(rate):
            net.LearningRate(iteration, rate, base_lr=base_learning_rate, policy=policy, **kwargs)
        if self._lr_multiplier is None:
            return rate, iteration
        scaled = BlobReference(self.make_unique_blob_name("scaled_lr"), net)
        if not net.BlobIsDefined(scaled):
            net.Mul([rate, self._lr_multiplier], scaled, broadcast=1)
        return scaled, iteration

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs a method _run.")


class _Scheduled(Optimizer):
    def __init__(self, rate: float, policy: str, kwargs: dict[str, Any]) -> None:
        super().__init__()
        if rate < 0:
            raise NetError(f"{type(self).__name__}: the rate is {rate}. Give one of at least 0.")
        if kwargs.get("lars") is not None:
            raise NetError(f"{type(self).__name__}: lars is not supported. Leave it out.")
        self.base_learning_rate, self.policy, self.init_kwargs = rate, policy, kwargs

    def _rate(self, net: Net, init_net: Net, sign: int) -> RateBlob:
        """Return the learning rate's blob. The first parameter decides its sign."""
        base = sign * self.base_learning_rate
        blob, _ = self.build_lr(net, init_net, base, self.policy, **self.init_kwargs)
        base_lr = recording_of(net).writers[self.make_unique_blob_name("lr")].args["base_lr"]
        return RateBlob(str(blob), math.copysign(1, base_lr))

    def _add_adaptive(
        self, net: Net, init_net: Net, info: ParameterInfo, kind: str, **args: float
    ) -> None:
        """Record an update whose state blobs are named after the keys of its rule's state."""
        method, sign, keys = _ADAPTIVE[kind]
        rate, settings = self._rate(net, init_net, sign), dict(args)
        decay = settings.pop("weight_decay", 0.0)
        spec = OptimizerSpec.of(_update_rules.Torch, method=method, **settings)
        state = {key: _zeros(init_net, info, key) for key in keys}
        update = UpdateSpec(info.name, str(info.grad), spec, rate, state, _master_of(info))
        update = replace(update, decay=decay, decays_vectors=False)
        written, counter = [info.name, *state.values()], [ITERATION] if kind == "Adam" else []
        _add_update(
            net, update, kind, [*written, update.grad, rate.blob, *counter], written, **args
        )


class SgdOptimizer(_Scheduled):
    """SGD with the learning rate inside the momentum. A rate of 0 leaves parameters alone."""

    def __init__(
        self,
        base_learning_rate: float = 0.01,
        policy: str = "fixed",
        momentum: float = 0.0,
        nesterov: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(base_learning_rate, policy, kwargs)
        self.momentum, self.nesterov = momentum, nesterov

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        if self.base_learning_rate:
            self._record(net, param_init_net, param_info)

    def _record(self, net: Net, init_net: Net, info: ParameterInfo) -> None:
        if self.momentum:
            velocity = _zeros(init_net, info, "momentum")
            self._with_momentum(
                net, "MomentumSGDUpdate", self._update(net, init_net, info, velocity)
            )
            return
        rate, one = self._rate(net, init_net, -1), constant(init_net, "ONE", 1.0)
        update = UpdateSpec(info.name, str(info.grad), self._spec(0.0, master=False), rate)
        _add_update(
            net, update, "WeightedSum", [info.name, one, update.grad, rate.blob], [info.name]
        )

    def _spec(self, momentum: float, master: bool) -> OptimizerSpec:
        nesterov = bool(self.nesterov and momentum)
        return OptimizerSpec.of(
            _update_rules.SGD, momentum=momentum, nesterov=nesterov, rate_inside=True, master=master
        )

    def _update(
        self, net: Net, init_net: Net, info: ParameterInfo, velocity: str, master: str | None = None
    ) -> MomentumUpdate:
        spec, rate = self._spec(self.momentum, bool(master)), self._rate(net, init_net, 1)
        grad, state = str(info.grad), {"momentum_buffer": velocity}
        step_blob = f"{grad}_fp32" if master else grad
        return MomentumUpdate(info.name, grad, spec, rate, state, master, step_blob=step_blob)

    def _with_momentum(self, net: Net, kind: str, update: MomentumUpdate, **args: Any) -> None:
        assert update.rate is not None
        velocity, target = update.state["momentum_buffer"], update.master or update.param
        inputs = [update.grad, velocity, update.rate.blob, target]
        outputs = [update.step_blob, velocity, *dict.fromkeys([target, update.param])]
        args |= {"momentum": self.momentum, "nesterov": self.nesterov}
        _add_update(net, update, kind, inputs, outputs, **args)


class MultiPrecisionSgdOptimizer(SgdOptimizer):
    """SGD that updates a parameter's float32 master copy, if it has one, and rounds that."""

    def __init__(
        self,
        base_learning_rate: float = 0.1,
        momentum: float = 0.0,
        policy: str = "fixed",
        nesterov: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(base_learning_rate, policy, momentum, nesterov, **kwargs)

    def _record(self, net: Net, init_net: Net, info: ParameterInfo) -> None:
        if (master := _master_of(info)) is None:
            super()._record(net, init_net, info)
        else:
            update = self._update(net, init_net, info, _zeros(init_net, info, "momentum"), master)
            self._with_momentum(net, "MomentumSGDUpdate", update)


class FP16SgdOptimizer(SgdOptimizer):
    """SGD that decays every parameter, and updates float16 ones without their master copies."""

    def __init__(
        self,
        base_learning_rate: float = 0.1,
        momentum: float = 0.0,
        policy: str = "fixed",
        nesterov: bool = True,
        weight_decay: float = 1e-4,
        **kwargs: Any,
    ) -> None:
        super().__init__(base_learning_rate, policy, momentum, nesterov, **kwargs)
        self.weight_decay = weight_decay

    def _record(self, net: Net, init_net: Net, info: ParameterInfo) -> None:
        master, wide = _master_of(info), _zeros(init_net, info, "momentum_fp32")
        if master is None or "spatbn" in info.name:
            update = self._update(net, init_net, info, wide, master)
            kind, update = "FP32MomentumSGDUpdate", replace(update, decay=self.weight_decay)
        else:
            half = init_net.FloatToHalf(BlobReference(wide), info.blob + "_momentum")
            kind, update = "FP16MomentumSGDUpdate", self._update(net, init_net, info, str(half))
            assert update.rate is not None
            momentum, decay = (float(np.float16(n)) for n in (self.momentum, self.weight_decay))
            spec, rate = self._spec(momentum, master=False), replace(update.rate, half=True)
            update = replace(update, spec=spec, rate=rate, decay=decay)
        self._with_momentum(net, kind, update, weight_decay=self.weight_decay)


class RmsPropOptimizer(_Scheduled):
    def __init__(
        self,
        alpha: float = 0.01,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-5,
        policy: str = "fixed",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, kwargs)
        self.alpha, self.decay, self.momentum, self.epsilon = alpha, decay, momentum, epsilon

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        args = {"decay": self.decay, "momentum": self.momentum, "epsilon": self.epsilon}
        self._add_adaptive(net, param_init_net, param_info, "RmsProp", **args)


class AdamOptimizer(_Scheduled):
    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        policy: str = "fixed",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, kwargs)
        self.alpha, self.beta1, self.beta2, self.epsilon = alpha, beta1, beta2, epsilon

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        if self.alpha:
            args = {"beta1": self.beta1, "beta2": self.beta2, "epsilon": self.epsilon}
            self._add_adaptive(net, param_init_net, param_info, "Adam", **args)


class AdagradOptimizer(_Scheduled):
    """Adagrad. Its `weight_decay` applies to all parameters but vectors, whatever their tags."""

    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 1,
        weight_decay: float = 0.0,
        policy: str = "fixed",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, kwargs)
        self.alpha, self.epsilon, self.decay = alpha, epsilon, decay
        self.weight_decay = weight_decay

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        if self.alpha:
            args = {"epsilon": self.epsilon, "decay": float(self.decay)}
            args["weight_decay"] = self.weight_decay
            self._add_adaptive(net, param_init_net, param_info, "Adagrad", **args)


class YellowFinOptimizer(Optimizer):
    """Tunes a learning rate and a momentum for each parameter. Ignores `policy` and `nesterov`."""

    def __init__(
        self,
        alpha: float = 0.1,
        mu: float = 0.0,
        beta: float = 0.999,
        curv_win_width: int = 20,
        zero_debias: bool = True,
        epsilon: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.alpha, self.mu, self.beta, self.epsilon = alpha, mu, beta, epsilon
        self.curv_win_width, self.zero_debias = curv_win_width, bool(zero_debias)

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        count_iterations(net, param_init_net, 0)
        shared = {"beta": self.beta, "zero_debias": self.zero_debias}
        width = self.curv_win_width
        spec = OptimizerSpec.of(
            YellowFin, lr=self.alpha, momentum=self.mu, window=width, eps=self.epsilon, **shared
        )
        suffixes = {"momentum_buffer": "moment", "mean": "g_avg"}
        state = {
            key: _zeros(param_init_net, param_info, suffix) for key, suffix in suffixes.items()
        }
        update = YellowFinUpdate(param_info.name, str(param_info.grad), spec, None, state)
        starts = (1, self.alpha), (1, self.mu), (width, 0), (5, 0)
        for blob, (size, value) in zip(update.scalar_blobs(), starts, strict=True):
            param_init_net.ConstantFill([], BlobReference(blob), shape=[size], value=float(value))
        written = [update.param, *state.values(), *update.scalar_blobs()]
        args = shared | {"curv_win_width": width, "epsilon": self.epsilon}
        _add_update(net, update, "YellowFin", [*written, update.grad, ITERATION], written, **args)


def count_iterations(net: Net, init_net: Net, start: int) -> BlobReference:
    """Return the model's one iteration counter, which is on the CPU."""
    iteration = BlobReference(ITERATION, net)
    if not net.BlobIsDefined(iteration):
        with scope.DeviceScope(None):
            init_net.ConstantFill([], iteration, shape=[1], value=start, dtype=DataType.INT64)
            mutex = init_net.CreateMutex([], BlobReference("iteration_mutex"))
            net.AtomicIter([mutex, iteration], iteration)
    return iteration


def constant(init_net: Net, base: str, value: float) -> BlobReference:
    """Return the current device's constant of this name. All its readers see the latest value."""
    device = scope.CurrentDeviceScope()
    where = "0_0" if device is None else f"{device.device_type}_{device.device_id}"
    name = BlobReference(f"{base}_{where}", init_net)
    known = recording_of(init_net).writers.get(name)
    if known is None or known.args.get("value") != value:
        init_net.ConstantFill([], name, shape=[1], value=value)
    return name


def _master_of(info: ParameterInfo) -> str | None:
    master = (info.blob_copy or {}).get(DataType.FLOAT)
    return None if master is None else str(master)


def _zeros(init_net: Net, info: ParameterInfo, suffix: str) -> str:
    return str(init_net.ConstantFill([info.blob], info.blob + f"_{suffix}", value=0.0))


def _add_update(
    net: Net, update: UpdateSpec, kind: str, inputs: list[str], outputs: list[str], **args: Any
) -> None:
    reads, writes = ([BlobReference(blob) for blob in blobs] for blobs in (inputs, outputs))
    recording_of(net).append(replace(make_op(kind, reads, writes, args), update=update))
