"""Stochastic depth (Huang et al., 2016) that leaves a dropped branch uncalled."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from frostline.errors import PlanError
from frostline.nn.attachments import Attachments, Setting
from frostline.nn.clock import Clock, Clocked, Moment
from frostline.nn.samples import add_to, take
from frostline.plan import arguments

Gather = Callable[[Tensor], Tensor] | None
"""Takes the kept rows of a batch. None if all are kept."""


class Outcome(NamedTuple):
    """What a branch gave: nothing if it was dropped, else values for all samples or for `rows`."""

    value: Tensor | None
    rows: Tensor | None = None
    divisor: float = 1.0

    def added_to(self, shortcut: Tensor) -> Tensor:
        """Always new memory, since an activation may follow in place."""
        if self.value is None:
            return shortcut.clone()
        if self.rows is None and self.divisor == 1:
            return shortcut + self.value
        return add_to(shortcut, self.rows, self.value, self.divisor)

    def padded(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """A value for every sample, with zeros for the dropped. `shape` is what it would have."""
        zero = like.new_zeros(())
        if self.value is None:
            return zero.expand(shape)
        return self.added_to(zero.expand(len(like), *self.value.shape[1:]))


@dataclass(frozen=True, eq=False)
class Gate(Setting):
    """Decides whether one branch runs, and for which samples."""

    name: str
    survival: float
    per_sample: bool
    clock: Clock | None
    rescales: bool = True

    def is_open(self, moment: Moment, position: int | None = None) -> bool:
        return moment.uniform(position) < self.survival

    def through(
        self,
        user: object,
        samples: Tensor | None,
        branch: Callable[[Gather], Tensor],
        modules: Iterable[nn.Module],
    ) -> Outcome:
        """Draw, and call `branch` if any sample is kept. `samples` is its input, and `modules`
        are those that it calls."""
        if self.survival == 1:
            return Outcome(branch(None))
        clock, batch = self.clock, len(samples) if self.per_sample and samples is not None else 1
        moment = clock._moment(user, self.name, batch) if clock else Moment.without_clock(batch)
        places = moment.positions if self.per_sample else [None]
        kept = [row for row, place in enumerate(places) if self.is_open(moment, place)]
        if clock:
            clock._note_draw(self.name, bool(kept))
        if not kept:
            return Outcome(None)
        rows, alone = None, self.per_sample and len(kept) == 1
        with _tolerating_one_sample(modules, clock) if alone else nullcontext():
            if samples is None or len(kept) == batch:
                value = branch(None)
            else:
                rows = torch.tensor(kept, device=samples.device)
                positions = [moment.positions[row] for row in kept]
                with clock._among(positions) if clock else nullcontext():
                    value = branch(partial(take, rows=rows))
        return Outcome(value, rows, self.survival if self.rescales else 1)


@contextmanager
def _tolerating_one_sample(modules: Iterable[nn.Module], clock: Clock | None) -> Iterator[None]:
    """One value a channel has no variance, so such a batch norm uses its stored statistics. One
    that stores none is given the sample twice. With a clock this lasts until the update, for the
    sake of recomputation."""
    modes: dict[nn.Module, bool] = {}

    def enter(norm: _BatchNorm, args: Any, kwargs: Any) -> Any:
        if not args or args[0].numel() != norm.num_features:
            return None
        modes[norm], norm.training = norm.training, False
        return ((torch.cat(args * 2),), kwargs) if norm.running_mean is None else None

    def leave(norm: _BatchNorm, args: Any, output: Any) -> Any:
        if norm not in modes:
            return None
        norm.training = modes.pop(norm)
        return output[:1] if norm.running_mean is None and output is not None else None

    hooks = clock._until_step if clock else Attachments()
    for norm in {m for module in modules for m in module.modules() if isinstance(m, _BatchNorm)}:
        hooks.before(norm, enter)
        hooks.after(norm, leave, always=True)
    try:
        yield
    finally:
        if clock is None:
            hooks.remove()


class Residual(Clocked):
    """`shortcut(x) + branch(x)`. In training the branch runs with chance `survival`, drawn once
    an update or, with `per_sample`, for each sample.

    With `scaling="train"` a kept branch is divided by `survival`. With `"test"`, as in the paper,
    evaluation multiplies it by `survival` instead.
    """

    _gate: Gate | None = None
    """Set by a `StochasticDepth` rule, in place of the layer's own arguments."""

    def __init__(
        self,
        branch: Callable[[Tensor], Tensor],
        shortcut: Callable[[Tensor], Tensor] | None = None,
        survival: float = 1.0,
        per_sample: bool = False,
        *,
        scaling: Literal["train", "test"] = "train",
    ) -> None:
        super().__init__()
        if not callable(branch) or not (shortcut is None or callable(shortcut)):
            raise PlanError(
                "Residual takes modules as its branch and shortcut, got "
                f"{branch!r} and {shortcut!r}. Give survival by name."
            )
        if scaling not in ("train", "test"):
            raise PlanError(f'Residual: scaling must be "train" or "test", got {scaling!r}.')
        self.branch, self.shortcut = branch, shortcut
        self.survival = arguments.fraction("Residual", "survival", survival)
        self.per_sample, self.scaling = per_sample, scaling

    def extra_repr(self) -> str:
        return f"survival={self.survival}, per_sample={self.per_sample}, scaling={self.scaling!r}"

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            outcome = self._current_gate().through(
                self,
                x,
                lambda gather: self.branch(gather(x) if gather else _own(x, self.branch)),
                (self,),
            )
        else:
            value = self.branch(_own(x, self.branch))
            outcome = Outcome(value * self.survival if self.scaling == "test" else value)
        return outcome.added_to(x if self.shortcut is None else self.shortcut(x))

    def _current_gate(self) -> Gate:
        survival = arguments.fraction("Residual", "survival", self.survival)
        rescales = self.scaling == "train"
        clock = self._running_clock()
        return self._gate or Gate(self._name, survival, self.per_sample, clock, rescales)


def _own(x: Tensor, branch: object) -> Tensor:
    """A branch that may open with an activation in place must not write to the shortcut's input."""
    while isinstance(branch, nn.Sequential) and len(branch):
        branch = branch[0]
    layers = branch.modules() if isinstance(branch, nn.Module) else ()
    return x.clone() if any(getattr(layer, "inplace", False) for layer in layers) else x
