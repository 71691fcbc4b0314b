"""Schedules for `lr=` or DropBlock's `rate=`: pure functions of the count of completed updates."""

from collections.abc import Sequence
from itertools import pairwise

from frostline.errors import PlanError
from frostline.plan import schedules as _curves
from frostline.plan.arguments import amount, count, fraction
from frostline.plan.schedules import Schedule

__all__ = [
    "cosine",
    "exp",
    "fixed",
    "inv",
    "join",
    "multistep",
    "one_cycle",
    "poly",
    "restarts",
    "sigmoid",
    "step",
    "warm_up",
]


def fixed(lr: float) -> Schedule:
    """Keep the rate at `lr`."""
    return _curves.Constant(amount("fixed", "lr", lr))


def step(lr: float, every: int, gamma: float = 0.1) -> Schedule:
    """Start at `lr`, and multiply it by `gamma` every `every` updates."""
    _require_amounts("step", lr=lr, gamma=gamma)
    return _curves.StepDecay(lr, gamma, count("step", "every", every, 1))


def multistep(lr: float, milestones: Sequence[int], gamma: float = 0.1) -> Schedule:
    """Start at `lr`, and multiply it by `gamma` at each of the `milestones`, in rising order."""
    _require_amounts("multistep", lr=lr, gamma=gamma)
    return _curves.MultiStep(lr, tuple((at, gamma) for at in _rising("multistep", milestones)))


def exp(lr: float, gamma: float) -> Schedule:
    """Decay the rate as `lr * gamma ** step`."""
    _require_amounts("exp", lr=lr, gamma=gamma)
    return _curves.StepDecay(lr, gamma)


def inv(lr: float, gamma: float, power: float) -> Schedule:
    """Decay the rate as `lr * (1 + gamma * step) ** -power`."""
    _require_amounts("inv", lr=lr, gamma=gamma, power=power)
    return _curves.Inverse(lr, gamma, power)


def poly(lr: float, steps: int, power: float = 1.0) -> Schedule:
    """Decay the rate as `lr * (1 - step / steps) ** power`, and keep it constant after `steps`."""
    _require_amounts("poly", lr=lr, power=power)
    return _curves.Poly(lr, power, count("poly", "steps", steps, 1))


def sigmoid(lr: float, middle: int, steepness: float) -> Schedule:
    """Follow `lr / (1 + exp(steepness * (step - middle)))`, which falls if `steepness > 0`."""
    return _curves.Sigmoid(
        amount("sigmoid", "lr", lr), steepness, count("sigmoid", "middle", middle)
    )


def cosine(lr: float, steps: int, floor: float = 0.0) -> Schedule:
    """Follow half a cosine from `lr` down to `floor` in `steps` updates, and stay there."""
    _require_amounts("cosine", lr=lr, floor=floor)
    return _curves.Cosine(lr, floor, count("cosine", "steps", steps, 1))


def restarts(lr: float, steps: int, growth: int = 1, floor: float = 0.0) -> Schedule:
    """Follow half cosines from `lr` down to `floor`. The first takes `steps` updates, and each
    further one is `growth` times as long as the one before."""
    _require_amounts("restarts", lr=lr, floor=floor)
    lengths = count("restarts", "steps", steps, 1), count("restarts", "growth", growth, 1)
    return _curves.Restarts(lr, floor, *lengths, reaches_floor=False)


def one_cycle(
    lr: float, steps: int, rise: float = 0.3, start: float = 0.04, end: float = 4e-6
) -> Schedule:
    """Go from `start * lr` up to `lr` in the first fraction `rise` of the `steps`, then down to
    `end * lr`. These are the rates of PyTorch's `OneCycleLR`; the momentum is left alone."""
    _require_amounts("one_cycle", lr=lr, start=start, end=end)
    last = count("one_cycle", "steps", steps, 2) - 1
    top = min(fraction("one_cycle", "rise", rise) * steps - 1, last - 1)
    return _curves.OneCycle(start * lr, lr, end * lr, max(0, top), last)


def warm_up(schedule: float | Schedule, steps: int, start: float = 0.0) -> Schedule:
    """Rise linearly for `steps` updates, from `start` times the schedule's first rate up to that
    rate. Then follow the schedule from its beginning."""
    after, length = _as_schedule(schedule), count("warm_up", "steps", steps)
    peak, later = after(0), _curves.Adjusted(after, ahead=-length)
    return _curves.WarmUp(peak, length, 1, later, fraction("warm_up", "start", start) * peak)


def join(*schedules: float | Schedule, at: Sequence[int]) -> Schedule:
    """Follow the schedules in turn, each from its beginning. `at` has the steps of the changes."""
    starts = _rising("join", at)
    if len(starts) != len(schedules) - 1:
        raise PlanError(
            f"join: at needs one step for each schedule but the first, so {len(schedules) - 1}; "
            f"got {at!r}."
        )
    return _curves.Joined(tuple(map(_as_schedule, schedules)), starts)


def _as_schedule(value: float | Schedule) -> Schedule:
    return value if callable(value) else fixed(value)


def _require_amounts(owner: str, **values: float) -> None:
    for name, value in values.items():
        amount(owner, name, value)


def _rising(owner: str, steps: Sequence[int]) -> tuple[int, ...]:
    if isinstance(steps, Sequence):
        found = tuple(count(owner, "each step", at) for at in steps)
        if all(earlier < later for earlier, later in pairwise(found)):
            return found
    raise PlanError(f"{owner} needs a list of steps in rising order, got {steps!r}.")
