"""Caffe2's learning rate policies, as schedules that give a multiplier of the base rate.

They are functions of the iteration, which is 1 at the first update.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from frostline.caffe2._arguments import Arguments
from frostline.caffe2._ops import Op
from frostline.errors import nearest, warn
from frostline.plan.schedules import (
    Adjusted,
    Constant,
    Inverse,
    Joined,
    Poly,
    Restarts,
    Schedule,
    StepDecay,
    WarmUp,
)

_ONE = Constant(1.0)


@dataclass(frozen=True)
class Alternating:
    active: int
    inactive: int
    active_first: bool

    def __call__(self, step: int) -> float:
        within = step % (self.active + self.inactive)
        return float(within < self.active if self.active_first else within >= self.inactive)


@dataclass(frozen=True)
class Triangles:
    """Goes from 1 to `peak` in `rise` steps and back, each time `decay` times as far."""

    peak: float
    rise: int
    decay: float

    def __call__(self, step: int) -> float:
        cycle, within = divmod(step, 2 * self.rise)
        return 1 + (self.peak - 1) * (1 - abs(within / self.rise - 1)) * self.decay**cycle


@dataclass(frozen=True)
class Line:
    start: float
    slope: float

    def __call__(self, step: int) -> float:
        return self.start + self.slope * step


@dataclass(frozen=True)
class AtLeast:
    floor: float
    inner: Schedule

    def __call__(self, step: int) -> float:
        return max(self.floor, self.inner(step))


def policy(args: Arguments) -> Schedule:
    name = args.text("policy")
    if name not in _POLICIES:
        args.refuse(f"there is no policy {name!r}. Nearest names: {nearest(name, _POLICIES)}.")
    return _POLICIES[name](args)


def warn_of_missing_gamma(op: Op) -> None:
    for key, value in op.args.items():
        gamma = key.removesuffix("policy") + "gamma"
        is_step = key.endswith("policy") and isinstance(value, bytes) and value == b"step"
        if is_step and gamma not in op.args:
            warn(
                f'The "step" policy has no {gamma}, so the rate will become zero at its first '
                f"step. Give a factor, such as {gamma}=0.1."
            )


def _gamma(args: Arguments) -> float:
    """Return gamma rounded to float32, since the rounding shows in its high powers."""
    return float(np.float32(args.number("gamma", 0.0)))


def _inverse(args: Arguments) -> Schedule:
    return Inverse(1.0, _gamma(args), args.number("power", 0.0))


def _poly(args: Arguments) -> Schedule:
    if "max_iter" not in args:
        return _ONE
    return Poly(1.0, args.number("power", 0.0), args.integer("max_iter", least=1), held=False)


def _alter(args: Arguments) -> Schedule:
    active = args.integer("active_period", least=0)
    inactive = args.integer("inactive_period", least=0 if active else 1)
    return Alternating(active, inactive, args.flag("active_first", True))


def _levels(levels: list[float], *starts: int) -> Schedule:
    return Joined(tuple(map(Constant, levels)), tuple(accumulate(starts, max)))


def _gate(args: Arguments) -> Schedule:
    levels = [args.number(f"multiplier_{n}", 1.0) for n in (1, 2)]
    return _levels(levels, args.integer("num_iter", 0))


def _constant_warmup(args: Arguments) -> Schedule:
    return _levels([args.number("multiplier", 0.5), 1.0], args.integer("num_iter", 0))


def _piece_warmup(args: Arguments) -> Schedule:
    levels = [args.number(f"m{n}", 0.5) for n in (1, 2, 3)]
    return _levels(levels, args.integer("n1", 0), args.integer("n2", 0))


def _linear_warmup(args: Arguments) -> Schedule:
    return WarmUp(1.0, args.integer("num_iter", 0), 1, _ONE, args.number("start_multiplier", 0.0))


def _hill(args: Arguments) -> Schedule:
    descent = AtLeast(args.number("end_multiplier", 0.0), _inverse(args))
    return Joined((_linear_warmup(args), descent), (args.integer("num_iter", 0),))


def _slope(args: Arguments) -> Schedule:
    first, second = (args.number(f"multiplier_{n}", 0.0) for n in (1, 2))
    start, end = (args.integer(f"num_iter_{n}", 0) for n in (1, 2))
    line = Line(first, (second - first) / (end - start)) if end != start else Constant(second)
    return Joined((Constant(first), AtLeast(second, line)), (start,))


def _after_warmup(args: Arguments, then: Schedule = _ONE) -> Schedule:
    low = args.number("start_warmup_multiplier", 0.1)
    flat, rising = (args.integer(f"{n}_warmup_num_iter", 10**7) for n in ("constant", "linear"))
    return Joined((Constant(low), WarmUp(1.0, rising, 1, _ONE, low), then), (flat, flat + rising))


def _triangles(args: Arguments, top: float, rise: int, decay: float) -> Schedule:
    base = Arguments(args.op).number("base_lr")
    return Triangles(abs(top / base) if base else 1.0, rise, decay)


def _cyclical(args: Arguments) -> Schedule:
    top, decay = args.number("max_lr", 0.005), args.number("decay", 1.0)
    return _triangles(args, top, args.integer("stepsize", 0, least=1), decay)


def _composite_cyclical(args: Arguments) -> Schedule:
    top, decay = args.number("cyclical_max_lr", 0.05), args.number("cyclical_decay", 1.0)
    rise = args.integer("cyclical_step_size", 10**6, least=1)
    return _after_warmup(args, _triangles(args, top, rise, decay))


def _cosine(args: Arguments) -> Schedule:
    top, floor = args.number("max_lr", 0.5), args.number("min_lr", 0.1)
    period, growth = args.integer("period", 50, least=1), args.number("t_mult", 1.0)
    if growth < 1:
        args.refuse(f"with t_mult={growth} the cycles shrink to nothing. Make it at least 1.0.")
    shrink = args.number("lr_shrink", 0.99)
    return Restarts(top, floor, period, growth, reaches_floor=False, shrink=shrink)


def _composite(args: Arguments) -> Schedule:
    lengths, parts = args.integers("sub_policy_num_iters"), []
    if min(lengths, default=0) < 1:
        args.refuse(f"sub_policy_num_iters is {lengths}. Give each part at least 1 iteration.")
    for index in range(len(lengths)):
        own = args.under(f"sub_policy_{index}_")
        if own.text("policy") == "composite":
            args.refuse("composite policies do not nest. List all the parts in one.")
        parts.append(Adjusted(policy(own), own.number("lr_scale", 1.0)))
    starts = tuple(end + 1 for end in accumulate(lengths[:-1]))
    return Joined(tuple(parts), starts, restart=False)


_POLICIES: dict[str, Callable[[Arguments], Schedule]] = {
    "fixed": lambda args: _ONE,
    "step": lambda args: StepDecay(1.0, _gamma(args), args.integer("stepsize", 0, least=1)),
    "exp": lambda args: StepDecay(1.0, _gamma(args)),
    "inv": _inverse,
    "poly": _poly,
    "alter": _alter,
    "gate": _gate,
    "constantWarmup": _constant_warmup,
    "linearWarmup": _linear_warmup,
    "pieceWarmup": _piece_warmup,
    "hill": _hill,
    "slope": _slope,
    "constantThenLinearWarmup": _after_warmup,
    "cyclical": _cyclical,
    "cosine": _cosine,
    "compositeCyclical": _composite_cyclical,
    "compositeCosine": lambda args: _after_warmup(args, _cosine(args.under("cosine_"))),
    "composite": _composite,
}
