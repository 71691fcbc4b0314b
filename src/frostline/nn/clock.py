"""One clock for all schedules and masks, and randomness that is keyed by it.

A mask is a function of the seed, the count of completed updates, the module's name, which use of
it this is, and the sample's position in the update. So it does not matter how an update is cut
into batches, or what else draws random numbers.
"""

import hashlib
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from frostline.errors import TrainingError
from frostline.nn.attachments import Attachments
from frostline.nn.autograd_state import inside_autograd_function, is_recomputing, saved_tensor_hooks
from frostline.plan import arguments


class Moment(NamedTuple):
    """One use of one module: all that its randomness depends on."""

    seed: int
    steps: int
    name: str
    use: int
    positions: Sequence[int]

    def uniform(self, position: int | None = None) -> float:
        """In [0, 1), for the sample at `position`, or else for the whole update."""
        return self._hash(position) % 2**53 / 2**53

    def generator(self, position: int) -> np.random.Generator:
        return np.random.Generator(np.random.PCG64(self._hash(position)))

    def _hash(self, position: int | None) -> int:
        key = f"{self.seed} {self.steps} {self.use} {position} {self.name}".encode()
        return int.from_bytes(hashlib.blake2b(key, digest_size=16).digest())

    @classmethod
    def without_clock(cls, batch: int) -> "Moment":
        """Seeded by PyTorch's generator, which activation checkpointing replays."""
        return cls(_ticket(), 0, "", 0, range(batch))


class Clock:
    """Counts completed updates for `DropBlock` and `Residual`. An `Engine` brings its own.

    In a loop without one, call `clock = fl.Clock().bind(model)` once, and `clock.step()` after
    each step of the optimizer.
    """

    def __init__(self, seed: int = 0, steps: int = 0) -> None:
        self._seed = arguments.count("Clock", "seed", seed)
        self._stopped = False
        self._place: tuple[int, int] | None = None
        """The rank and the count of processes, if not those of `torch.distributed`."""
        self._hooks, self._until_step = Attachments(), Attachments()
        self._thread = threading.local()
        self._set(arguments.count("Clock", "steps", steps))

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def steps(self) -> int:
        """The count of completed updates."""
        return self._steps

    def bind(self, model: nn.Module) -> Self:
        """Give this clock to the model's layers, and count the model's forward passes."""
        for name, module in model.named_modules():
            if isinstance(module, Clocked):
                module._bind(self, name)
        self._hooks.remove()
        self._hooks.before(model, self._begin_call)
        return self

    def step(self) -> None:
        """Count one completed update."""
        self._set(self._steps + 1)

    def __repr__(self) -> str:
        return f"Clock(seed={self._seed}, steps={self._steps})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """An unpickled clock would stand still, so an unpickled layer has none."""
        return type(None), ()

    def _set(self, steps: int) -> None:
        self._until_step.remove()
        self._steps, self._call, self._begun = steps, 0, False
        self._uses: Counter[int] = Counter()
        self._tickets: dict[tuple[int, int], Moment] = {}
        self._recent: dict[int, list[Moment]] = {}
        self._ran: dict[str, bool] = {}
        """For each branch that was drawn in this update, whether it was ever called."""
        self._dropped_a_branch = False

    @property
    def _skipped(self) -> list[str]:
        return [name for name, ran in self._ran.items() if not ran]

    def _note_draw(self, name: str, kept: bool) -> None:
        if not is_recomputing():
            self._ran[name] = self._ran.get(name, False) or kept
            self._dropped_a_branch |= not kept and torch.is_grad_enabled()

    def _stop(self) -> None:
        self._stopped = True
        self._until_step.remove()
        self._hooks.remove()

    def _begin_call(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if model.training and not is_recomputing():
            self._call, self._begun = self._call + self._begun, True
            self._uses.clear()

    def _end_batch(self) -> None:
        """A backward pass ends a call too, for those who call submodules directly."""
        self._call, self._begun = self._call + (self._begun or bool(self._uses)), False
        self._uses.clear()
        self._recent.clear()

    def _moment(self, user: object, name: str, batch: int) -> Moment:
        """The next use by `user` or, while a pass is recomputed, the use that is repeated."""
        if is_recomputing():
            return self._recall(user, name)
        positions = getattr(self._thread, "positions", None)
        if positions is None or len(positions) != batch:
            rank, world = self._place or _place_in_group()
            start = (self._call * world + rank) * batch
            positions = range(start, start + batch)
        moment = Moment(self._seed, self._steps, name, self._uses[id(user)], positions)
        self._uses[id(user)] += 1
        if _may_be_recomputed():
            # Checkpointing puts PyTorch's generator back, so the same ticket will be drawn again.
            self._tickets[id(user), _ticket()] = moment
            self._recent.setdefault(id(user), []).append(moment)
        return moment

    def _recall(self, user: object, name: str) -> Moment:
        if moment := self._tickets.get((id(user), _ticket())):
            return moment
        recent = self._recent.get(id(user), [])
        if len(recent) != 1:
            raise TrainingError(
                f"{name or 'A layer'} is being recomputed, and cannot tell which of its uses this "
                "repeats. Checkpoint with preserve_rng_state=True, and finish the backward pass "
                "before the update."
            )
        return recent[0]

    @contextmanager
    def _among(self, positions: Sequence[int]) -> Iterator[None]:
        """While only some samples run, each keeps the position that it has in the update."""
        before = getattr(self._thread, "positions", None)
        self._thread.positions = positions
        try:
            yield
        finally:
            self._thread.positions = before


class Clocked(nn.Module):
    """A layer whose schedule or randomness follows a `Clock`."""

    def __init__(self) -> None:
        super().__init__()
        self.clock: Clock | None = None
        self._name = ""

    def _bind(self, clock: Clock, name: str) -> None:
        self.clock, self._name = clock, name

    def _running_clock(self) -> Clock | None:
        return None if self.clock is None or self.clock._stopped else self.clock

    def _steps(self) -> int:
        if clock := self._running_clock():
            return clock.steps
        raise TrainingError(
            f"This {type(self).__name__} has a schedule but no clock, so its rate would stand "
            "still. Train it with an fl.Engine, or call clock = fl.Clock().bind(model) once and "
            "clock.step() after each update."
        )

    def _moment(self, batch: int) -> Moment:
        clock = self._running_clock()
        return clock._moment(self, self._name, batch) if clock else Moment.without_clock(batch)


def _place_in_group() -> tuple[int, int]:
    in_group = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if in_group else (0, 1)


def _may_be_recomputed() -> bool:
    return inside_autograd_function() or saved_tensor_hooks() is not None


def _ticket() -> int:
    return int(torch.randint(2**62, (), device="cpu"))
