"""The rules that users and importers write. They mean something only through a `Planner`."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, Union, get_args

import torch
from torch import Tensor

from frostline.errors import PlanError
from frostline.plan.arguments import is_count
from frostline.plan.inventory import Catalog
from frostline.plan.optimizers import Optimizer
from frostline.plan.rows import RowChoice, as_choice
from frostline.plan.selectors import Selector, as_selector, resolve_all

Stats = Literal["stored", "batch", "adapt"]


class Rule:
    """Says something about what runs or what trains."""


Rules = Union[Rule, Iterable["Rules"]]  # noqa: UP007
"""Lists may nest, so that a ready-made schedule can stand among other rules."""


def flatten(rules: Rules) -> tuple[Rule, ...]:
    if isinstance(rules, Rule):
        return (rules,)
    if isinstance(rules, str | Tensor) or not isinstance(rules, Iterable):
        raise PlanError(f"A rule is fl.Freeze(...), fl.Optimize(...) or the like, not {rules!r}.")
    return tuple(rule for part in rules for rule in flatten(part))


def call_text(rule: Rule, *first: object, **defaults: Any) -> str:
    """The rule as it could be typed, without the arguments that have their defaults."""
    named = (f"{k}={v!r}" for k in defaults if (v := getattr(rule, k)) != defaults[k])
    return f"{type(rule).__name__}({', '.join([*map(repr, first), *named])})"


class Freeze(Rule):
    """Keep every bit of the selected tensors while `since <= steps < until` and `when(steps)`.

    `when` may also be a boolean tensor, which is read at each forward pass and update. With
    `rows`, only those rows of each selected parameter are frozen.

    `stats` says what frozen normalisation layers use: `"stored"` statistics; those of the
    `"batch"`, storing nothing; or, with `"adapt"`, those of the batch, while the stored ones go
    on moving. `dropout=True` keeps the modules' other training behaviour.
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
        self._rows = None if rows is None else as_choice(rows)
        self._origin = ""

    def __repr__(self) -> str:
        text = call_text(self, *self.selectors, since=0, until=None, stats="stored", dropout=False)
        more = (
            f", {k}=..." for k, v in (("when", self.when), ("rows", self._rows)) if v is not None
        )
        return f"{text[:-1]}{''.join(more)}){self._origin}"

    def _from(self, origin: str) -> "Freeze":
        """Note, for `explain` and errors, which line of a file or flag this rule stands for."""
        self._origin = f" from {origin}"
        return self

    def _spans(self, step: int) -> bool:
        return self.since <= step and (self.until is None or step < self.until)

    def _holds(self, step: int) -> bool:
        if self.when is None or not self._spans(step):
            return self._spans(step)
        return bool(self.when if isinstance(self.when, Tensor) else self.when(step))

    def _resolve(self, catalog: Catalog) -> frozenset[str]:
        return resolve_all(self.selectors, catalog)


class Optimize(Rule):
    """Update the selected parameters with this optimizer. Of two rules, the later wins."""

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
