"""Optimizers as stateless values that name a `torch.optim` class and its arguments."""

import inspect
import math
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Real
from typing import Any, ClassVar

import torch

from frostline.errors import PlanError
from frostline.plan import arguments, custom_optimizers
from frostline.plan.schedules import Schedule
from frostline.plan.selectors import Selector, as_selector

_COMMON = ("lr", "weight_decay", "decay_on", "decoupled_weight_decay", "l1", "l1_on", "master")


@dataclass(frozen=True, repr=False)
class Optimizer:
    """The base class of optimizers, with the arguments that all of them take.

    `lr` is a number, or a function of the count of completed updates. `weight_decay` and the `l1`
    penalty apply to tensors of role `weight`, unless `decay_on` and `l1_on` select others.
    `decoupled_weight_decay` shrinks the weights directly, as AdamW does. With `master`, a
    half-precision parameter is updated in a float32 copy.
    """

    # A subclass names the fields of its own whose range is to be checked.
    _non_negative: ClassVar[tuple[str, ...]] = ()
    _below_one: ClassVar[tuple[str, ...]] = ()

    lr: float | Schedule = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    decay_on: Selector | str | None = None
    decoupled_weight_decay: bool = False
    l1: float = 0.0
    l1_on: Selector | str | None = None
    master: bool = True

    def __post_init__(self) -> None:
        if not callable(self.lr):
            self._require("lr", self.lr)
        for name in ("weight_decay", "l1", *self._non_negative, *self._below_one):
            self._require(name, getattr(self, name), 1 if name in self._below_one else math.inf)
        for selector in (self.decay_on, self.l1_on):
            if selector is not None:
                as_selector(selector)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._settings())})"

    @property
    def implementation(self) -> type[torch.optim.Optimizer]:
        raise NotImplementedError

    @property
    def kind(self) -> str:
        return type(self).__name__

    def rate(self, step: int) -> float:
        rate = self.lr(step) if callable(self.lr) else self.lr
        if not (type(rate) is float and 0 <= rate < math.inf):
            self._require(f"lr at step {step}", rate)
        return float(rate)

    def arguments(self) -> dict[str, Any]:
        """Return the arguments of `implementation`, apart from the learning rate and the decay."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _COMMON}

    def _settings(self) -> list[str]:
        return [
            f"{f.name}={value!r}"
            for f in fields(self)
            if f.repr and ((value := getattr(self, f.name)) != f.default or f.name == "lr")
        ]

    def _require(self, name: str, value: Any, below: float = math.inf) -> None:
        if not (isinstance(value, Real | torch.Tensor) and 0 <= float(value) < below):
            limit = "" if below == math.inf else f" and below {below}"
            raise PlanError(
                f"{type(self).__name__}: {name} must be a number of at least 0{limit}, "
                f"got {value!r}."
            )


@dataclass(frozen=True, repr=False)
class _Stock(Optimizer):
    _: KW_ONLY
    maximize: bool = False
    foreach: bool | None = None


@dataclass(frozen=True, repr=False)
class SGD(_Stock):
    """Stochastic gradient descent, with the arguments and results of `torch.optim.SGD`.

    With `rate_inside`, as in Caffe and Caffe2, a change of learning rate does not affect the
    momentum that has already built up.
    """

    _non_negative = ("momentum", "dampening")

    momentum: float = 0.0
    dampening: float = 0.0
    _: KW_ONLY
    nesterov: bool = False
    rate_inside: bool = False
    fused: bool | None = None

    @property
    def implementation(self) -> type[torch.optim.Optimizer]:
        return custom_optimizers.InnerSGD if self.rate_inside else torch.optim.SGD

    def arguments(self) -> dict[str, Any]:
        return {key: value for key, value in super().arguments().items() if key != "rate_inside"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rate_inside and self.dampening:
            raise PlanError("SGD: rate_inside=True has no dampening. Leave one of them out.")
        if self.nesterov and (not self.momentum or self.dampening):
            raise PlanError("SGD: nesterov=True needs a momentum above 0 and no dampening.")


@dataclass(frozen=True, repr=False)
class Adam(_Stock):
    """Adam, with the arguments and results of `torch.optim.Adam`."""

    implementation: ClassVar[type[torch.optim.Optimizer]] = torch.optim.Adam
    _non_negative = ("eps",)

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    _: KW_ONLY
    amsgrad: bool = False
    fused: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise PlanError(f"{type(self).__name__}: betas must be a pair, got {self.betas!r}.")
        for beta in self.betas:
            self._require("each of betas", beta, below=1)


@dataclass(frozen=True, repr=False)
class AdamW(Adam):
    """Adam with decoupled weight decay, with the arguments and results of `torch.optim.AdamW`."""

    implementation = torch.optim.AdamW

    _: KW_ONLY
    weight_decay: float = 0.01


@dataclass(frozen=True, repr=False)
class RMSProp(_Stock):
    """RMSProp, with the arguments and results of `torch.optim.RMSprop`."""

    implementation = torch.optim.RMSprop
    _non_negative, _below_one = ("eps", "momentum"), ("alpha",)

    lr: float | Schedule = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    _: KW_ONLY
    momentum: float = 0.0
    centered: bool = False


@dataclass(frozen=True, repr=False)
class AdaGrad(_Stock):
    """AdaGrad, with the arguments and results of `torch.optim.Adagrad`."""

    implementation = torch.optim.Adagrad
    _non_negative = ("lr_decay", "initial_accumulator_value", "eps")

    lr: float | Schedule = 1e-2
    lr_decay: float = 0.0
    _: KW_ONLY
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    fused: bool | None = None


@dataclass(frozen=True, repr=False)
class AdaDelta(_Stock):
    """AdaDelta, with the arguments and results of `torch.optim.Adadelta`."""

    implementation = torch.optim.Adadelta
    _non_negative, _below_one = ("eps",), ("rho",)

    lr: float | Schedule = 1.0
    rho: float = 0.9
    eps: float = 1e-6


@dataclass(frozen=True, repr=False)
class YellowFin(Optimizer):
    """SGD in which each tensor tunes its own learning rate and momentum, as in Caffe2.

    They start at `lr` and `momentum`. `beta` is the decay of the running averages, which
    `zero_debias` corrects for their start at 0. Curvature is judged over `window` updates.
    """

    implementation = custom_optimizers.YellowFinTuner
    _non_negative, _below_one = ("eps",), ("momentum", "beta")

    lr: float | Schedule = 0.1
    momentum: float = 0.0
    _: KW_ONLY
    beta: float = 0.999
    window: int = 20
    zero_debias: bool = True
    eps: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        if callable(self.lr):
            raise PlanError("YellowFin tunes its own rate. Give lr as a number, to start from.")
        arguments.count("YellowFin", "window", self.window, least=1)


@dataclass(frozen=True, repr=False, init=False)
class Torch(Optimizer):
    """Use any `torch.optim.Optimizer` subclass, as in `Torch(torch.optim.NAdam, lr=0.002)`.

    Keywords that all of frostline's optimizers take keep their meaning, and the others go to
    `method`. Its `step` must not need a closure, and only its per-parameter `state` is saved.
    """

    method: Any = field(default=None, repr=False)
    keywords: dict[str, Any] = field(default_factory=dict, repr=False)

    def __init__(
        self, method: type[torch.optim.Optimizer], lr: float | Schedule, **keywords: Any
    ) -> None:
        if not (isinstance(method, type) and issubclass(method, torch.optim.Optimizer)):
            raise PlanError(
                f"Torch takes a class, as in fl.Torch(torch.optim.NAdam, lr=0.002); got {method!r}."
            )
        closure = inspect.signature(method.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise PlanError(
                f"{method.__name__} needs to compute the loss again within a step, which an "
                "Engine cannot do. Choose another optimizer."
            )
        usual = inspect.signature(method).parameters.get("weight_decay")
        if usual is not None and isinstance(usual.default, Real):
            keywords.setdefault("weight_decay", usual.default)
        common = {key: keywords.pop(key) for key in _COMMON if key in keywords}
        vars(self).update(method=method, keywords=keywords)
        super().__init__(lr, **common)

    @property
    def implementation(self) -> type[torch.optim.Optimizer]:
        return self.method

    @property
    def kind(self) -> str:
        return self.method.__name__

    def arguments(self) -> dict[str, Any]:
        return dict(self.keywords)

    def _settings(self) -> list[str]:
        return [self.kind, *super()._settings(), *(f"{k}={v!r}" for k, v in self.keywords.items())]
