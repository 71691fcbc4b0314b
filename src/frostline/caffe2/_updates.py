"""One parameter's update: its native rule, and the blobs that hold that rule's state.

The state lives in the workspace, where scripts fetch it, feed it and initialise it. The engine is
lent it for each step.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from frostline.caffe2._store import Store
from frostline.plan.methods import YellowFinTuner
from frostline.plan.optimizers import Optimizer
from frostline.plan.schedules import Schedule

ITERATION = "optimizer_iteration"


@dataclass(frozen=True)
class Recipe:
    """A native optimizer, short of its rate and penalties. Equal ones share a rule."""

    make: Callable[..., Optimizer]
    settings: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, make: Callable[..., Optimizer], **settings: Any) -> "Recipe":
        return cls(make, tuple(settings.items()))

    def rule(self, rate: Schedule | None, decay: float, l1: float = 0.0) -> Optimizer:
        more: dict[str, Any] = {} if rate is None else {"lr": rate}
        more |= {"weight_decay": decay, "decay_on": "*"} if decay else {}
        more |= {"l1": l1, "l1_on": "*"} if l1 else {}
        return self.make(**dict(self.settings), **more)


@dataclass(frozen=True)
class Rate:
    """The blob that holds a rate, and the sign that makes it positive."""

    blob: str
    sign: float
    half: bool = False

    def read(self, store: Store) -> float:
        value = store.get(self.blob)
        return self.sign * float(value.half() if self.half else value)


@dataclass(frozen=True)
class Update:
    param: str
    grad: str
    recipe: Recipe
    rate: Rate | None
    state: Mapping[str, str] = field(default_factory=dict)
    """For each of the rule's tensors, its blob."""
    master: str | None = None
    decay: float = 0.0
    """The optimizer's own."""
    decays_vectors: bool = True

    def decay_for(self, parameter: Tensor) -> float:
        return self.decay if self.decays_vectors or parameter.ndim != 1 else 0.0

    def lend(self, store: Store, state: dict[str, Any], device: torch.device) -> None:
        state.update({key: store.share(blob, device) for key, blob in self.state.items()})
        state["step"] = int(store.get(ITERATION)) - 1

    def collect(self, store: Store, state: dict[str, Any]) -> None:
        """After the step, write what is not a shared tensor."""


@dataclass(frozen=True)
class MomentumUpdate(Update):
    """Leaves the amount that it subtracted in the blob `spent`."""

    spent: str = ""

    def collect(self, store: Store, state: dict[str, Any]) -> None:
        assert self.rate is not None
        settings, velocity = dict(self.recipe.settings), state["momentum_buffer"]
        gradient, rate = store.get(self.grad).to(velocity), self.rate.read(store)
        if not settings["momentum"]:
            velocity.copy_(gradient * rate)
        if settings["nesterov"]:
            velocity = velocity.mul(settings["momentum"]).add_(gradient, alpha=rate)
        store.put(self.spent, velocity)


class TunedUpdate(Update):
    """YellowFin's, whose rule keeps some state as plain numbers."""

    def lend(self, store: Store, state: dict[str, Any], device: torch.device) -> None:
        super().lend(store, state, device)
        rate, momentum, window, averages = (store.get(blob).tolist() for blob in self.numbers())
        state.update(zip(YellowFinTuner._AVERAGES, averages, strict=True))
        state.update(rate=rate[0], momentum=momentum[0], window=window[: state["step"]][::-1])

    def collect(self, store: Store, state: dict[str, Any]) -> None:
        window = state["window"][::-1]
        window += [0.0] * (dict(self.recipe.settings)["window"] - len(window))
        averages = [state[key] for key in YellowFinTuner._AVERAGES]
        lists = [state["rate"]], [state["momentum"]], window, averages
        for blob, values in zip(self.numbers(), lists, strict=True):
            store.put(blob, torch.tensor(values, dtype=torch.float32))

    def numbers(self) -> list[str]:
        """The blobs of the rate, the momentum, the window (latest first) and the averages."""
        return [f"{self.param}_{n}" for n in ("lr_avg", "mu_avg", "curv_win", "scalars_memory")]
