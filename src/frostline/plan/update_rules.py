"""Rules about how an update is made, apart from the choice of optimizer."""

import torch

from frostline.errors import PlanError
from frostline.plan import arguments
from frostline.plan.rules import Rule, call_text
from frostline.plan.selectors import Selector, as_selector

FROZEN_PRECISIONS = "int8", "bfloat16"


class Multiply(Rule):
    """Multiply the learning rate and the weight decay of these parameters. Rules compound."""

    def __init__(
        self, selector: Selector | str, lr: float = 1.0, weight_decay: float = 1.0
    ) -> None:
        if lr == 0:
            raise PlanError("Multiply: a rate of 0 would let statistics move. Use fl.Freeze.")
        self.selector = as_selector(selector)
        self.lr = arguments.amount("Multiply", "lr", lr)
        self.weight_decay = arguments.amount("Multiply", "weight_decay", weight_decay)

    def __repr__(self) -> str:
        return call_text(self, self.selector, lr=1, weight_decay=1)


class Clip(Rule):
    """Limit each element of the selected gradients to `value`, and then their joint L2 `norm`."""

    def __init__(
        self,
        selector: Selector | str = "*",
        *,
        norm: float | None = None,
        value: float | None = None,
    ) -> None:
        limits = {k: v for k, v in (("norm", norm), ("value", value)) if v is not None}
        if not limits:
            raise PlanError("Clip needs a limit, as in Clip(norm=1.0) or Clip(value=0.5).")
        for name, limit in limits.items():
            arguments.amount("Clip", name, limit, may_be_zero=False)
        self.selector, self.norm, self.value = as_selector(selector), norm, value

    def __repr__(self) -> str:
        return call_text(self, self.selector, norm=None, value=None)


class GlobalRule(Rule):
    """A rule that cannot belong to a phase."""


class OnThaw(GlobalRule):
    """Say what happens at the first update of these parameters after they have been frozen.

    `reset` drops their optimizer state. Their learning rate then climbs linearly for `warmup_steps`
    updates. Being left out by a phase, or skipped, does not count as having been frozen.
    """

    def __init__(
        self, selector: Selector | str, *, reset: bool = False, warmup_steps: int = 0
    ) -> None:
        self.selector, self.reset = as_selector(selector), reset
        self.warmup_steps = arguments.count("OnThaw", "warmup_steps", warmup_steps)

    def __repr__(self) -> str:
        return call_text(self, self.selector, reset=False, warmup_steps=0)


class UpdateUnreached(GlobalRule):
    """Update these parameters with a zero gradient when they train but no loss reaches them, so
    that their decay and momentum go on, as in Caffe."""

    def __init__(self, selector: Selector | str = "*") -> None:
        self.selector = as_selector(selector)

    def __repr__(self) -> str:
        return call_text(self, self.selector)


class EMA(GlobalRule):
    """Keep an exponential moving average of these parameters, for `engine.averaged()`.

    It starts from their values after `since` updates, and keeps `decay` of itself at each update.
    Update number `until` replaces the parameters by their average, and ends the averaging.
    """

    def __init__(
        self,
        selector: Selector | str = "*",
        *,
        decay: float = 0.999,
        since: int = 0,
        until: int | None = None,
    ) -> None:
        self.selector = as_selector(selector)
        self.decay = arguments.fraction("EMA", "decay", decay)
        self.since = arguments.count("EMA", "since", since)
        self.until = None if until is None else arguments.count("EMA", "until", until, since + 1)

    def __repr__(self) -> str:
        return call_text(self, self.selector, decay=None, since=0, until=None)


class Autocast(GlobalRule):
    """Run forward passes under `torch.autocast`. With float16, the loss is scaled as well."""

    def __init__(self, dtype: torch.dtype | str) -> None:
        known = {"bfloat16": torch.bfloat16, "float16": torch.float16}
        if dtype not in (*known, *known.values()):
            raise PlanError(f"Autocast takes torch.bfloat16 or torch.float16, got {dtype!r}.")
        self.dtype = known[dtype] if isinstance(dtype, str) else dtype

    def __repr__(self) -> str:
        return call_text(self, self.dtype)


class FrozenPrecision(GlobalRule):
    """Compute the selected linear layers and convolutions in "int8" or "bfloat16" while they are
    frozen. Their stored weights stay as they are. Where rules overlap, the later wins.

    The first batch shows which layers would suffer, and those stay in floating point.
    """

    def __init__(self, precision: str | torch.dtype, selector: Selector | str = "*") -> None:
        name = str(precision).removeprefix("torch.")
        if name not in FROZEN_PRECISIONS:
            raise PlanError(f'FrozenPrecision takes "int8" or "bfloat16", got {precision!r}.')
        self.precision, self.selector = name, as_selector(selector)

    def __repr__(self) -> str:
        return f'FrozenPrecision("{self.precision}", {self.selector!r})'


class LossScale(GlobalRule):
    """Multiply the loss by a factor, so that float16 gradients do not vanish. The factor starts at
    `initial`, halves at each overflow, and doubles after `growth_interval` updates without one."""

    def __init__(self, initial: float = 2.0**16, growth_interval: int = 2000) -> None:
        self.initial = arguments.amount("LossScale", "initial", initial, may_be_zero=False)
        self.growth_interval = arguments.count("LossScale", "growth_interval", growth_interval, 1)

    def __repr__(self) -> str:
        return call_text(self, initial=2.0**16, growth_interval=2000)
