"""Caffe2's optimizer classes. Each records, for a parameter, the native rule that updates it."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from frostline.caffe2 import _methods, scope
from frostline.caffe2._errors import NetError
from frostline.caffe2._net import make_op
from frostline.caffe2._scoping import is_gpu
from frostline.caffe2._updates import ITERATION, MomentumUpdate, Rate, Recipe, TunedUpdate, Update
from frostline.caffe2.core import BlobReference, DataType, Net
from frostline.caffe2.modeling.parameter_info import ParameterInfo
from frostline.plan.optimizers import YellowFin

_optimizer_instance_count: defaultdict[str, int] = defaultdict(int)


class Optimizer:
    """Subclasses record their operators in `_run`."""

    _lr_multiplier: Any = None

    def __init__(self) -> None:
        name = type(self).__name__
        self._instance_num = _optimizer_instance_count[name]
        _optimizer_instance_count[name] += 1

    def __call__(self, net: Net, param_init_net: Net, param: Any, grad: Any = None) -> None:
        """`param` is a `ParameterInfo`, or a blob if `grad` is given."""
        if grad is not None:
            param = ParameterInfo(None, BlobReference(param), grad=BlobReference(grad))
        self._run(net, param_init_net, param)

    def add_lr_multiplier(self, lr_multiplier: Any) -> None:
        """A blob to multiply the rate by, or None."""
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
        """The blobs of the rate and the iteration. Each is recorded once."""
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

    def _rate(self, net: Net, init_net: Net, sign: int) -> Rate:
        """The first parameter decides the blob's sign."""
        base = sign * self.base_learning_rate
        blob, _ = self.build_lr(net, init_net, base, self.policy, **self.init_kwargs)
        recorded = net._written[self.make_unique_blob_name("lr")].args["base_lr"]
        return Rate(str(blob), math.copysign(1, recorded))


class SgdOptimizer(_Scheduled):
    """The rate is inside the momentum. At a rate of 0, parameters are left alone."""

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
        update = Update(info.name, str(info.grad), self._recipe(0.0, master=False), rate)
        _add(net, update, "WeightedSum", [info.name, one, update.grad, rate.blob], [info.name])

    def _recipe(self, momentum: float, master: bool) -> Recipe:
        nesterov = bool(self.nesterov and momentum)
        return Recipe.of(
            _methods.SGD, momentum=momentum, nesterov=nesterov, rate_inside=True, master=master
        )

    def _update(
        self, net: Net, init_net: Net, info: ParameterInfo, velocity: str, master: str | None = None
    ) -> MomentumUpdate:
        recipe, rate = self._recipe(self.momentum, bool(master)), self._rate(net, init_net, 1)
        grad, state = str(info.grad), {"momentum_buffer": velocity}
        spent = f"{grad}_fp32" if master else grad
        return MomentumUpdate(info.name, grad, recipe, rate, state, master, spent=spent)

    def _with_momentum(self, net: Net, kind: str, update: MomentumUpdate, **args: Any) -> None:
        assert update.rate is not None
        velocity, target = update.state["momentum_buffer"], update.master or update.param
        inputs = [update.grad, velocity, update.rate.blob, target]
        outputs = [update.spent, velocity, *dict.fromkeys([target, update.param])]
        args |= {"momentum": self.momentum, "nesterov": self.nesterov}
        _add(net, update, kind, inputs, outputs, **args)


class MultiPrecisionSgdOptimizer(SgdOptimizer):
    """Updates a parameter's float32 master copy, if it has one, and rounds that."""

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
    """Decays every parameter, and updates float16 ones in float16, leaving their masters."""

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
            recipe, rate = self._recipe(momentum, master=False), replace(update.rate, half=True)
            update = replace(update, recipe=recipe, rate=rate, decay=decay)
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
        rate, keys = self._rate(net, param_init_net, 1), ("mean_squares", "momentum")
        update = _adaptive(param_init_net, param_info, _methods.Caffe2RMSProp, args, rate, keys)
        _add_adaptive(net, update, "RmsProp", args)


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
            rate, keys = self._rate(net, param_init_net, -1), ("first_moment", "second_moment")
            update = _adaptive(param_init_net, param_info, _methods.Caffe2Adam, args, rate, keys)
            _add_adaptive(net, update, "Adam", args, ITERATION)


class AdagradOptimizer(_Scheduled):
    """Its `weight_decay` reaches all parameters but vectors, whatever their tags."""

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
            rate, keys = self._rate(net, param_init_net, -1), ("squared_sum",)
            update = _adaptive(param_init_net, param_info, _methods.Caffe2Adagrad, args, rate, keys)
            update = replace(update, decay=self.weight_decay, decays_vectors=False)
            _add_adaptive(net, update, "Adagrad", args | {"weight_decay": self.weight_decay})


class YellowFinOptimizer(Optimizer):
    """Tunes a rate and a momentum for each parameter, so it ignores `policy` and `nesterov`."""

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
        recipe = Recipe.of(
            YellowFin, lr=self.alpha, momentum=self.mu, window=width, eps=self.epsilon, **shared
        )
        ends = {"momentum_buffer": "moment", "mean": "g_avg"}
        state = {key: _zeros(param_init_net, param_info, end) for key, end in ends.items()}
        update = TunedUpdate(param_info.name, str(param_info.grad), recipe, None, state)
        starts = (1, self.alpha), (1, self.mu), (width, 0), (5, 0)
        for blob, (size, value) in zip(update.numbers(), starts, strict=True):
            param_init_net.ConstantFill([], BlobReference(blob), shape=[size], value=float(value))
        written = [update.param, *state.values(), *update.numbers()]
        args = shared | {"curv_win_width": width, "epsilon": self.epsilon}
        _add(net, update, "YellowFin", [*written, update.grad, ITERATION], written, **args)


def count_iterations(net: Net, init_net: Net, start: int) -> BlobReference:
    """The model's one counter, which is on the CPU."""
    iteration = BlobReference(ITERATION, net)
    if not net.BlobIsDefined(iteration):
        with scope.DeviceScope(None):
            init_net.ConstantFill([], iteration, shape=[1], value=start, dtype=DataType.INT64)
            mutex = init_net.CreateMutex([], BlobReference("iteration_mutex"))
            net.AtomicIter([mutex, iteration], iteration)
    return iteration


def constant(init_net: Net, base: str, value: float) -> BlobReference:
    """The current device's blob of this name. The latest value counts for all its readers."""
    device = scope.CurrentDeviceScope()
    where = "0_0" if device is None else f"{device.device_type}_{device.device_id}"
    name = BlobReference(f"{base}_{where}", init_net)
    known = init_net._written.get(name)
    if known is None or known.args.get("value") != value:
        init_net.ConstantFill([], name, shape=[1], value=value)
    return name


def _master_of(info: ParameterInfo) -> str | None:
    master = (info.blob_copy or {}).get(DataType.FLOAT)
    return None if master is None else str(master)


def _zeros(init_net: Net, info: ParameterInfo, end: str) -> str:
    return str(init_net.ConstantFill([info.blob], info.blob + f"_{end}", value=0.0))


def _adaptive(
    init_net: Net,
    info: ParameterInfo,
    method: type,
    args: dict[str, float],
    rate: Rate,
    keys: tuple[str, ...],
) -> Update:
    """State blobs are named after the method's own keys."""
    recipe = Recipe.of(_methods.Torch, method=method, **args)
    state = {key: _zeros(init_net, info, key) for key in keys}
    return Update(info.name, str(info.grad), recipe, rate, state, _master_of(info))


def _add_adaptive(net: Net, update: Update, kind: str, args: dict[str, float], *more: str) -> None:
    assert update.rate is not None
    written = [update.param, *update.state.values()]
    _add(net, update, kind, [*written, update.grad, update.rate.blob, *more], written, **args)


def _add(
    net: Net, update: Update, kind: str, inputs: list[str], outputs: list[str], **args: Any
) -> None:
    reads, writes = ([BlobReference(blob) for blob in blobs] for blobs in (inputs, outputs))
    net._append(replace(make_op(kind, reads, writes, args), update=update))
