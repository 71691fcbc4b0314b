"""Apply stochastic depth (Huang et al., 2016) without calling a dropped branch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from frostline._torch_compat import BatchNormBase
from frostline.errors import PlanError
from frostline.nn.attachments import AttachedValue, Attachments
from frostline.nn.clock import Clock, Clocked, RandomKey, next_key
from frostline.nn.samples import add_to, take
from frostline.plan import arguments
from frostline.tensors.transfers import send

SelectSamples = Callable[[Tensor], Tensor] | None
"""Selects the kept samples of a batch. It is None if all are kept."""


class BranchResult(NamedTuple):
    """Holds a branch's output for all samples or for `rows`, or no value if it was dropped."""

    value: Tensor | None
    rows: Tensor | None = None
    divisor: float = 1.0

    def added_to(self, shortcut: Tensor) -> Tensor:
        """Return the sum, always in new memory, since an activation may follow in place."""
        if self.value is None:
            return shortcut.clone()
        if self.rows is None and self.divisor == 1:
            return shortcut + self.value
        return add_to(shortcut, self.rows, self.value, self.divisor)

    def padded(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Return the whole output, of this `shape`, with zeros for the dropped samples."""
        zero = like.new_zeros(())
        if self.value is None:
            return zero.expand(shape)
        return self.added_to(zero.expand(len(like), *self.value.shape[1:]))


@dataclass(frozen=True, eq=False)
class Gate(AttachedValue):
    """Decides whether one branch runs, and for which samples."""

    name: str
    survival: float
    per_sample: bool
    clock: Clock | None
    rescales: bool = True

    def is_open(self, key: RandomKey, position: int | None = None) -> bool:
        return key.uniform(position) < self.survival

    def run_branch(
        self,
        user: object,
        samples: Tensor | None,
        branch: Callable[[SelectSamples], Tensor],
        modules: Iterable[nn.Module],
    ) -> BranchResult:
        """Draw which samples are kept, and call `branch` if there are any. `samples` is its input,
        and `modules` are those that it calls."""
        if self.survival == 1:
            return BranchResult(branch(None))
        clock, batch = self.clock, len(samples) if self.per_sample and samples is not None else 1
        key = next_key(clock, user, self.name, batch)
        places = key.positions if self.per_sample else [None]
        kept = [row for row, place in enumerate(places) if self.is_open(key, place)]
        if clock:
            clock.state.note_draw(self.name, bool(kept))
        if not kept:
            return BranchResult(None)
        rows, alone = None, self.per_sample and len(kept) == 1
        with _tolerating_one_sample(modules, clock) if alone else nullcontext():
            if samples is None or len(kept) == batch:
                value = branch(None)
            else:
                rows = send(torch.tensor(kept, device="cpu"), samples.device)
                positions = [key.positions[row] for row in kept]
                with clock.state.only_samples(positions) if clock else nullcontext():
                    value = branch(partial(take, rows=rows))
        return BranchResult(value, rows, self.survival if self.rescales else 1)


@contextmanager
def _tolerating_one_sample(modules: Iterable[nn.Module], clock: Clock | None) -> Iterator[None]:
    """Let batch norms take one value for each channel, although that has no variance.

    Such a norm uses its stored statistics, or is given the sample twice if it stores none. With a
    clock this lasts until the update, so that it also holds when the pass is recomputed.
    """
    modes: dict[nn.Module, bool] = {}

    def enter(norm: BatchNormBase, args: Any, kwargs: Any) -> Any:
        if not args or args[0].numel() != norm.num_features:
            return None
        modes[norm], norm.training = norm.training, False
        return ((torch.cat(args * 2),), kwargs) if norm.running_mean is None else None

    def leave(norm: BatchNormBase, args: Any, output: Any) -> Any:
        if norm not in modes:
            return None
        norm.training = modes.pop(norm)
        return output[:1] if norm.running_mean is None and output is not None else None

    hooks = clock.state.hooks_until_step if clock else Attachments()
    for norm in {m for module in modules for m in module.modules() if isinstance(m, BatchNormBase)}:
        hooks.before(norm, enter)
        hooks.after(norm, leave, always=True)
    try:
        yield
    finally:
        if clock is None:
            hooks.remove()


class Residual(Clocked):
    """Returns `shortcut(x) + branch(x)`. In training the branch runs with chance `survival`, drawn
    once an update or, with `per_sample`, for each sample.

    With `scaling="train"` a kept branch is divided by `survival`. With `"test"`, as in the paper,
    evaluation multiplies it by `survival` instead.
    """

    _gate: Gate | None = None
    """A `StochasticDepth` rule sets this, and it takes the place of the layer's own arguments."""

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
            result = self.current_gate().run_branch(
                self,
                x,
                lambda select: self.branch(select(x) if select else _branch_input(x, self.branch)),
                (self,),
            )
        else:
            value = self.branch(_branch_input(x, self.branch))
            result = BranchResult(value * self.survival if self.scaling == "test" else value)
        return result.added_to(x if self.shortcut is None else self.shortcut(x))

    def current_gate(self) -> Gate:
        survival = arguments.fraction("Residual", "survival", self.survival)
        rescales = self.scaling == "train"
        clock = self._running_clock()
        return self._gate or Gate(self.clock_name, survival, self.per_sample, clock, rescales)


def _branch_input(x: Tensor, branch: object) -> Tensor:
    """Return the branch's input. It is a copy if the branch may start by writing to it."""
    while isinstance(branch, nn.Sequential) and len(branch):
        branch = branch[0]
    layers = branch.modules() if isinstance(branch, nn.Module) else ()
    return x.clone() if any(getattr(layer, "inplace", False) for layer in layers) else x
