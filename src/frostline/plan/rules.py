"""The rules that users and importers write. They take effect only through a `Planner`."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, Union, get_args

import torch
from torch import Tensor

from frostline.errors import PlanError
from frostline.plan.arguments import is_count
from frostline.plan.optimizers import Optimizer
from frostline.plan.rows import RowChoice, as_choice
from frostline.plan.selectors import Selector, as_selector

Stats = Literal["stored", "batch", "adapt"]


class Rule:
    """The base class of rules, which say what runs and what trains."""


Rules = Union[Rule, Iterable["Rules"]]  # noqa: UP007
"""Lists of rules may nest, so that a preset can stand among other rules."""


def flatten(rules: Rules) -> tuple[Rule, ...]:
    if isinstance(rules, Rule):
        return (rules,)
    if isinstance(rules, str | Tensor) or not isinstance(rules, Iterable):
        raise PlanError(f"A rule is fl.Freeze(...), fl.Optimize(...) or the like, not {rules!r}.")
    return tuple(rule for part in rules for rule in flatten(part))


def call_text(rule: Rule, *first: object, **defaults: Any) -> str:
    """Return the rule as it could be typed, without the arguments that have their defaults."""
    named = (f"{k}={v!r}" for k in defaults if (v := getattr(rule, k)) != defaults[k])
    return f"{type(rule).__name__}({', '.join([*map(repr, first), *named])})"


class Freeze(Rule):
    """Keep every bit of the selected tensors, and of their optimizer state.

    The rule applies while `since <= step < until` and `when(step)` is true, where `step` counts
    completed updates. `when` may also be a boolean tensor, which is read at each forward pass and
    update. With `rows`, only those rows of each selected parameter are frozen.

    A module whose parameters are all frozen runs with `training=False`, but gradients still pass
    through it. `dropout=True` keeps its dropout and other training behaviour. Its normalisation
    uses the `"stored"` statistics by default. With `stats="batch"` it uses the batch's and stores
    nothing, and with `"adapt"` it uses the batch's while the stored ones go on moving.
    """

    def __init__(
        self,
        *selectors: Selector | str,
        since: int = 0,
        until: int | None = None,
        when: Callable[[int], object] | Tensor | None = None,
        stats: Stats = "stored",
        dropout: bool = False,
        rows: RowChoice | None = None,
    ) -> None:
        if not selectors:
            raise PlanError('Freeze needs a selector, as in Freeze("layer1") or Freeze("*").')
        if not is_count(since):
            raise PlanError(f"Freeze: since must be a count of updates, got {since!r}.")
        if until is not None and not is_count(until, least=since):
            raise PlanError(
                f"Freeze: until must be a count of updates, no less than since={since}; "
                f"got {until!r}."
            )
        is_switch = isinstance(when, Tensor) and when.dtype == torch.bool and when.numel() == 1
        if when is not None and not callable(when) and not is_switch:
            raise PlanError(
                "Freeze: when must be a function of the step, or a boolean tensor of one element "
                f"such as torch.tensor(True); got {when!r}."
            )
        if rows is not None and (stats != "stored" or dropout):
            raise PlanError(
                "Freeze: rows= leaves the module training, so it does not go with stats= or "
                "dropout=. Give those in a rule of their own."
            )
        if stats not in get_args(Stats):
            raise PlanError(f'Freeze: stats must be "stored", "batch" or "adapt", got {stats!r}.')
        self.selectors = tuple(as_selector(selector) for selector in selectors)
        self.since, self.until, self.when = since, until, when
        self.stats, self.dropout = stats, dropout
        self.rows = None if rows is None else as_choice(rows)
        self.origin = ""
        """Names the line of a file, or the flag, that this rule stands for, if any."""

    def __repr__(self) -> str:
        text = call_text(self, *self.selectors, since=0, until=None, stats="stored", dropout=False)
        more = (
            f", {k}=..." for k, v in (("when", self.when), ("rows", self.rows)) if v is not None
        )
        return f"{text[:-1]}{''.join(more)}){f' from {self.origin}' * bool(self.origin)}"


def with_origin(rule: Freeze, origin: str) -> Freeze:
    """Note, for `explain` and errors, which line of a file or flag the rule stands for."""
    rule.origin = origin
    return rule


def depends_on_step(rule: Freeze) -> bool:
    """Return whether the rule applies at only some steps."""
    return bool(rule.since) or rule.until is not None or rule.when is not None


def is_scheduled(rule: Freeze, step: int) -> bool:
    """Return whether the step lies between the rule's `since` and `until`."""
    return rule.since <= step and (rule.until is None or step < rule.until)


def is_active(rule: Freeze, step: int) -> bool:
    """Return whether the rule freezes at this step. This asks its `when`."""
    if rule.when is None or not is_scheduled(rule, step):
        return is_scheduled(rule, step)
    return bool(rule.when if isinstance(rule.when, Tensor) else rule.when(step))


class Optimize(Rule):
    """Update the selected parameters with this optimizer. Where rules overlap, the later wins."""

    def __init__(self, selector: Selector | str, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise PlanError(
                "Optimize takes one selector and one of fl.SGD(...), fl.Adam(...) and the like, or "
                f"fl.Torch(a torch.optim class, lr=...); got a {type(optimizer).__name__}."
            )
        self.selector = as_selector(selector)
        self.optimizer = optimizer

    def __repr__(self) -> str:
        return f"Optimize({self.selector!r}, {self.optimizer!r})"
