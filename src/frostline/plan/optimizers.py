"""Optimizers as values, with no state: which `torch.optim` rule to use, with which arguments."""

import math
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Any, ClassVar

import torch

from frostline.errors import PlanError
from frostline.plan.schedules import Schedule
from frostline.plan.selectors import Selector, as_selector


@dataclass(frozen=True, repr=False)
class Optimizer:
    """`lr` is a number, or a function of the count of completed updates.

    `weight_decay` reaches tensors of role `weight`, unless `decay_on` selects others.
    """

    implementation: ClassVar[type[torch.optim.Optimizer]]

    lr: float | Schedule = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    decay_on: Selector | str | None = None
    maximize: bool = False
    foreach: bool | None = None
    fused: bool | None = None

    def __post_init__(self) -> None:
        if not callable(self.lr):
            self._require("lr", self.lr)
        self._require("weight_decay", self.weight_decay)
        if self.decay_on is not None:
            as_selector(self.decay_on)

    def __repr__(self) -> str:
        shown = (
            f"{field.name}={value!r}"
            for field in fields(self)
            if (value := getattr(self, field.name)) != field.default or field.name == "lr"
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    def rate(self, step: int) -> float:
        rate = self.lr(step) if callable(self.lr) else self.lr
        self._require(f"lr at step {step}", rate)
        return float(rate)

    def arguments(self) -> dict[str, Any]:
        """What `implementation` is given, apart from the rate and the decay."""
        ours = ("lr", "weight_decay", "decay_on")
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in ours}

    def _require(self, name: str, value: Any, below: float = math.inf) -> None:
        if not (isinstance(value, Real | torch.Tensor) and 0 <= float(value) < below):
            limit = "" if below == math.inf else f" and below {below}"
            raise PlanError(
                f"{type(self).__name__}: {name} must be a number of at least 0{limit}, "
                f"got {value!r}."
            )


@dataclass(frozen=True, repr=False)
class SGD(Optimizer):
    """Stochastic gradient descent, with the arguments and numbers of `torch.optim.SGD`."""

    implementation = torch.optim.SGD

    momentum: float = 0.0
    dampening: float = 0.0
    _: KW_ONLY
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("momentum", self.momentum)
        self._require("dampening", self.dampening)
        if self.nesterov and (not self.momentum or self.dampening):
            raise PlanError("SGD: nesterov=True needs a momentum above 0 and no dampening.")


@dataclass(frozen=True, repr=False)
class Adam(Optimizer):
    """Adam, with the arguments and numbers of `torch.optim.Adam`."""

    implementation: ClassVar[type[torch.optim.Optimizer]] = torch.optim.Adam

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    _: KW_ONLY
    amsgrad: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise PlanError(f"{type(self).__name__}: betas must be a pair, got {self.betas!r}.")
        for beta in self.betas:
            self._require("each of betas", beta, below=1)
        self._require("eps", self.eps)


@dataclass(frozen=True, repr=False)
class AdamW(Adam):
    """Adam with decoupled decay, with the arguments and numbers of `torch.optim.AdamW`."""

    implementation = torch.optim.AdamW

    _: KW_ONLY
    weight_decay: float = 0.01
