"""Count updates with one clock, and derive all schedules and random masks from it.

A mask is a function of the seed, the count of completed updates, the module's name, which use of
it this is, and the sample's position in the update. So it does not matter how an update is cut
into batches, or what else draws random numbers.
"""

import hashlib
import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from frostline._torch_compat import inside_autograd_function, is_recomputing, saved_tensor_hooks
from frostline.errors import TrainingError
from frostline.nn.attachments import Attachments
from frostline.plan import arguments
from frostline.tensors.transfers import send

_WORD = 2**32 - 1


class RandomKey(NamedTuple):
    """Holds everything that the randomness of one use of one module depends on."""

    seed: int
    steps: int
    name: str
    use: int
    positions: Sequence[int]

    def uniform(self, position: int | None = None) -> float:
        """Return a number in [0, 1), for the sample at `position` or else for the whole update."""
        return self._hash(position) % 2**53 / 2**53

    def generator(self, position: int) -> np.random.Generator:
        return np.random.Generator(np.random.PCG64(self._hash(position)))

    def uniforms(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        """Return numbers in [0, 1) of this shape for each sample, made on the device by hashing
        the sample's position and each number's index."""
        key, places = self._hash(None), self.positions
        if isinstance(places, range):
            samples = torch.arange(places.start, places.stop, places.step, device=device)
        else:
            samples = send(torch.tensor(places, device="cpu"), device)
        samples = _mix(_mix(samples ^ (key & _WORD)) ^ (key >> 32 & _WORD))
        cells = _mix(torch.arange(math.prod(shape), device=device) ^ (key >> 64 & _WORD))
        return (_mix(samples[:, None] ^ cells) >> 8).float().mul_(2**-24).view(-1, *shape)

    def _hash(self, position: int | None) -> int:
        key = f"{self.seed} {self.steps} {self.use} {position} {self.name}".encode()
        return int.from_bytes(hashlib.blake2b(key, digest_size=16).digest())


def _mix(words: torch.Tensor) -> torch.Tensor:
    """Scramble words of 32 bits, one to one. They are held in int64, so no product overflows."""
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        words = (words ^ (words >> shift)).mul_(factor).bitwise_and_(_WORD)
    return words ^ (words >> 15)


class ClockState:
    """Holds what a `Clock` counts, for the layers and the engine that work with it."""

    def __init__(self, seed: int, steps: int) -> None:
        self.seed, self.is_stopped = seed, False
        self.place: tuple[int, int] | None = None
        """The rank and the number of processes. If None, `torch.distributed` is asked."""
        self._hooks, self.hooks_until_step = Attachments(), Attachments()
        self._thread = threading.local()
        self.set_steps(steps)

    def count_calls_of(self, model: nn.Module) -> None:
        self._hooks.remove()
        self._hooks.before(model, self._begin_call)

    def set_steps(self, steps: int) -> None:
        self.hooks_until_step.remove()
        self.steps, self._call, self._begun = steps, 0, False
        self._uses: dict[int, int] = defaultdict(int)
        self._keys_by_tag: dict[tuple[int, int], RandomKey] = {}
        self._keys_of_batch: dict[int, list[RandomKey]] = {}
        self._ran: dict[str, bool] = {}
        """Says for each branch that was drawn in this update whether it ever ran."""
        self.dropped_a_branch = False

    @property
    def skipped(self) -> list[str]:
        return [name for name, ran in self._ran.items() if not ran]

    def note_draw(self, name: str, kept: bool) -> None:
        if not is_recomputing():
            self._ran[name] = self._ran.get(name, False) or kept
            self.dropped_a_branch |= not kept and torch.is_grad_enabled()

    def stop(self) -> None:
        self.is_stopped = True
        self.hooks_until_step.remove()
        self._hooks.remove()

    def _begin_call(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if model.training and not is_recomputing():
            self._call, self._begun = self._call + self._begun, True
            self._uses.clear()

    def end_batch(self) -> None:
        """End a call at a backward pass too, since a loop may call submodules directly."""
        self._call, self._begun = self._call + (self._begun or bool(self._uses)), False
        self._uses.clear()
        self._keys_of_batch.clear()

    def next_key(self, user: object, name: str, batch: int) -> RandomKey:
        """Return the key for this use of `user`. A recomputed pass gets the key that it had."""
        if is_recomputing():
            return self._repeated_key(user, name)
        positions = getattr(self._thread, "positions", None)
        if positions is None or len(positions) != batch:
            rank, world = self.place or _rank_and_world()
            start = (self._call * world + rank) * batch
            positions = range(start, start + batch)
        key = RandomKey(self.seed, self.steps, name, self._uses[id(user)], positions)
        self._uses[id(user)] += 1
        if _may_be_recomputed():
            # Checkpointing puts PyTorch's generator back, so the same tag will be drawn again.
            self._keys_by_tag[id(user), _draw_tag()] = key
            self._keys_of_batch.setdefault(id(user), []).append(key)
        return key

    def _repeated_key(self, user: object, name: str) -> RandomKey:
        if key := self._keys_by_tag.get((id(user), _draw_tag())):
            return key
        keys = self._keys_of_batch.get(id(user), [])
        if len(keys) != 1:
            raise TrainingError(
                f"{name or 'A layer'} is being recomputed, and cannot tell which of its uses this "
                "repeats. Checkpoint with preserve_rng_state=True, and finish the backward pass "
                "before the update."
            )
        return keys[0]

    @contextmanager
    def only_samples(self, positions: Sequence[int]) -> Iterator[None]:
        """Run only the samples at these positions in the update, which keep their random keys."""
        before = getattr(self._thread, "positions", None)
        self._thread.positions = positions
        try:
            yield
        finally:
            self._thread.positions = before


class Clock:
    """Counts completed updates for `DropBlock` and `Residual`. An `Engine` brings its own.

    In a loop without one, call `clock = fl.Clock().bind(model)` once, and `clock.step()` after
    each step of the optimizer.
    """

    def __init__(self, seed: int = 0, steps: int = 0) -> None:
        seed = arguments.count("Clock", "seed", seed)
        self.state = ClockState(seed, arguments.count("Clock", "steps", steps))

    @property
    def seed(self) -> int:
        return self.state.seed

    @property
    def steps(self) -> int:
        """Return the count of completed updates."""
        return self.state.steps

    def bind(self, model: nn.Module) -> Self:
        """Give this clock to the model's layers, and count the model's forward passes."""
        for name, module in model.named_modules():
            if isinstance(module, Clocked):
                module.clock, module.clock_name = self, name
        self.state.count_calls_of(model)
        return self

    def step(self) -> None:
        """Count one completed update."""
        self.state.set_steps(self.steps + 1)

    def __repr__(self) -> str:
        return f"Clock(seed={self.seed}, steps={self.steps})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the clock as None, since an unpickled one would stand still."""
        return type(None), ()


class Clocked(nn.Module):
    """A layer whose schedule or randomness follows a `Clock`."""

    clock_name = ""
    """The layer's name in its model, which keys its random draws."""

    def __init__(self) -> None:
        super().__init__()
        self.clock: Clock | None = None

    def _running_clock(self) -> Clock | None:
        return None if self.clock is None or self.clock.state.is_stopped else self.clock

    def _steps(self) -> int:
        if clock := self._running_clock():
            return clock.steps
        raise TrainingError(
            f"This {type(self).__name__} has a schedule but no clock, so its rate would stand "
            "still. Train it with an fl.Engine, or call clock = fl.Clock().bind(model) once and "
            "clock.step() after each update."
        )

    def _random_key(self, batch: int) -> RandomKey:
        return next_key(self._running_clock(), self, self.clock_name, batch)


def next_key(clock: Clock | None, user: object, name: str, batch: int) -> RandomKey:
    """Return the key for this use of a layer or a branch.

    Without a clock it is drawn from PyTorch's generator, which activation checkpointing replays.
    """
    if clock is None:
        return RandomKey(_draw_tag(), 0, "", 0, range(batch))
    return clock.state.next_key(user, name, batch)


def _rank_and_world() -> tuple[int, int]:
    in_group = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if in_group else (0, 1)


def _may_be_recomputed() -> bool:
    return inside_autograd_function() or saved_tensor_hooks() is not None


def _draw_tag() -> int:
    return int(torch.randint(2**62, (), device="cpu"))
