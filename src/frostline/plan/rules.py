"""The rules that users and importers write. They mean something only through a `Planner`."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Literal, get_args

from frostline.errors import PlanError
from frostline.plan.inventory import Catalog
from frostline.plan.optimizers import Optimizer
from frostline.plan.selectors import Selector, as_selector

Stats = Literal["stored", "batch", "adapt"]


def is_count(value: Any, least: int = 0) -> bool:
    return isinstance(value, Integral) and int(value) >= least


class Freeze:
    """Keep every bit of the selected tensors while `since <= steps < until` and `when(steps)`.

    `stats` says what frozen normalisation layers use: `"stored"` statistics; those of the
    `"batch"`, storing nothing; or, with `"adapt"`, those of the batch, while the stored ones go
    on moving. `dropout=True` keeps the modules' other training behaviour.
    """

    def __init__(
        self,
        *selectors: Selector | str,
        since: int = 0,
        until: int | None = None,
        when: Callable[[int], object] | None = None,
        stats: Stats = "stored",
        dropout: bool = False,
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
        if when is not None and not callable(when):
            raise PlanError(f"Freeze: when must be a function of the step, got {when!r}.")
        if stats not in get_args(Stats):
            raise PlanError(f'Freeze: stats must be "stored", "batch" or "adapt", got {stats!r}.')
        self.selectors = tuple(as_selector(selector) for selector in selectors)
        self.since, self.until, self.when = since, until, when
        self.stats, self.dropout = stats, dropout
        self._origin = ""

    def __repr__(self) -> str:
        defaults = {"since": 0, "until": None, "stats": "stored", "dropout": False}
        parts = [repr(selector) for selector in self.selectors]
        parts += [f"{k}={v!r}" for k in defaults if (v := getattr(self, k)) != defaults[k]]
        parts += ["when=..."] if self.when else []
        return f"Freeze({', '.join(parts)}){self._origin}"

    def _from(self, origin: str) -> "Freeze":
        """Note, for `explain` and errors, which line of a file or flag this rule stands for."""
        self._origin = f" from {origin}"
        return self

    def _spans(self, step: int) -> bool:
        return self.since <= step and (self.until is None or step < self.until)

    def _resolve(self, catalog: Catalog) -> frozenset[str]:
        return frozenset().union(*(selector.resolve(catalog) for selector in self.selectors))


class Optimize:
    """Update the selected parameters with this optimizer. Of two rules, the later wins."""

    def __init__(self, selector: Selector | str, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise PlanError(
                "Optimize takes one selector and one of fl.SGD(...), fl.Adam(...) or "
                f"fl.AdamW(...), got a {type(optimizer).__name__}."
            )
        self.selector = as_selector(selector)
        self.optimizer = optimizer

    def __repr__(self) -> str:
        return f"Optimize({self.selector!r}, {self.optimizer!r})"


Rule = Freeze | Optimize
