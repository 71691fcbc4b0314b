"""Describe one parameter's update: its native optimizer, and the blobs that hold its state.

The state lives in the workspace, where scripts fetch it, feed it and initialise it. It is handed to
the engine for each step.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from frostline.caffe2._store import BlobStore
from frostline.plan.custom_optimizers import YellowFinTuner
from frostline.plan.optimizers import Optimizer
from frostline.plan.schedules import Schedule

ITERATION = "optimizer_iteration"


@dataclass(frozen=True)
class OptimizerSpec:
    """A native optimizer without its learning rate and penalties. Equal specs share a rule."""

    make: Callable[..., Optimizer]
    settings: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, make: Callable[..., Optimizer], **settings: Any) -> "OptimizerSpec":
        return cls(make, tuple(settings.items()))

    def make_optimizer(self, rate: Schedule | None, decay: float, l1: float) -> Optimizer:
        more: dict[str, Any] = {} if rate is None else {"lr": rate}
        more |= {"weight_decay": decay, "decay_on": "*"} if decay else {}
        more |= {"l1": l1, "l1_on": "*"} if l1 else {}
        return self.make(**dict(self.settings), **more)


@dataclass(frozen=True)
class RateBlob:
    """Names the blob that holds a learning rate, and the sign that makes the rate positive."""

    blob: str
    sign: float
    half: bool = False

    def read(self, store: BlobStore) -> float:
        value = store.get(self.blob)
        return self.sign * float(value.half() if self.half else value)


@dataclass(frozen=True)
class UpdateSpec:
    param: str
    grad: str
    spec: OptimizerSpec
    rate: RateBlob | None
    state: Mapping[str, str] = field(default_factory=dict)
    """Maps each key of the optimizer's state to its blob."""
    master: str | None = None
    decay: float = 0.0
    """This is the optimizer's own weight decay, apart from `add_weight_decay`."""
    decays_vectors: bool = True

    def decay_for(self, parameter: Tensor) -> float:
        return self.decay if self.decays_vectors or parameter.ndim != 1 else 0.0

    def load_state(self, store: BlobStore, state: dict[str, Any], device: torch.device) -> None:
        state.update({key: store.share(blob, device) for key, blob in self.state.items()})
        state["step"] = int(store.get(ITERATION)) - 1

    def store_state(self, store: BlobStore, state: dict[str, Any]) -> None:
        """After the step, write back the state that does not share memory with its blob."""


@dataclass(frozen=True)
class MomentumUpdate(UpdateSpec):
    """An SGD update that leaves the amount that it subtracted in `step_blob`."""

    step_blob: str = ""

    def store_state(self, store: BlobStore, state: dict[str, Any]) -> None:
        assert self.rate is not None
        settings, velocity = dict(self.spec.settings), state["momentum_buffer"]
        gradient, rate = store.get(self.grad).to(velocity), self.rate.read(store)
        if not settings["momentum"]:
            velocity.copy_(gradient * rate)
        if settings["nesterov"]:
            velocity = velocity.mul(settings["momentum"]).add_(gradient, alpha=rate)
        store.put(self.step_blob, velocity)


class YellowFinUpdate(UpdateSpec):
    """A YellowFin update, whose optimizer keeps some of its state as plain numbers."""

    def load_state(self, store: BlobStore, state: dict[str, Any], device: torch.device) -> None:
        super().load_state(store, state, device)
        rate, momentum, window, averages = (
            store.get(blob).tolist() for blob in self.scalar_blobs()
        )
        state.update(zip(YellowFinTuner.AVERAGES, averages, strict=True))
        state.update(rate=rate[0], momentum=momentum[0], window=window[: state["step"]][::-1])

    def store_state(self, store: BlobStore, state: dict[str, Any]) -> None:
        window = state["window"][::-1]
        window += [0.0] * (dict(self.spec.settings)["window"] - len(window))
        averages = [state[key] for key in YellowFinTuner.AVERAGES]
        lists = [state["rate"]], [state["momentum"]], window, averages
        for blob, values in zip(self.scalar_blobs(), lists, strict=True):
            store.put(blob, torch.tensor(values, dtype=torch.float32))

    def scalar_blobs(self) -> list[str]:
        """Return the blobs of the rate, the momentum, the window (latest first) and averages."""
        return [f"{self.param}_{n}" for n in ("lr_avg", "mu_avg", "curv_win", "scalars_memory")]
