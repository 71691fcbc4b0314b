"""Which optimizer each parameter has. This changes with the phase alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from frostline.errors import PlanError
from frostline.plan.inventory import Inventory
from frostline.plan.optimizers import Optimizer
from frostline.plan.rules import Optimize, Rule
from frostline.plan.selectors import Selector, as_selector
from frostline.plan.updating import Multiply

T = TypeVar("T")


@dataclass(frozen=True)
class Assignment:
    optimizer: Optimizer
    decay: float
    l1: float
    phase: str | None = None
    """The phase whose own optimizer this is. Each keeps its own state."""
    factor: float = 1.0
    """Of the optimizer's rate."""


def parameters_of(inventory: Inventory, selector: Selector, rule: Rule) -> list[str]:
    chosen = selector.resolve(inventory.catalog)
    if found := [n for n, slot in inventory.slots.items() if slot.is_parameter and n in chosen]:
        return found
    raise PlanError(f"{rule!r} selects no parameter. Correct it or remove it.")


def assign(
    inventory: Inventory, rules: Sequence[Optimize], phase: str | None = None
) -> dict[str, Assignment]:
    """Assignments by parameter name, for the names that a rule selects."""
    weights = frozenset(name for name, slot in inventory.slots.items() if slot.role == "weight")
    found: dict[str, Assignment] = {}
    for rule in rules:
        optimizer = rule.optimizer
        decayed, penalised = (
            weights if selector is None else as_selector(selector).resolve(inventory.catalog)
            for selector in (optimizer.decay_on, optimizer.l1_on)
        )
        for name in parameters_of(inventory, rule.selector, rule):
            decay = optimizer.weight_decay if name in decayed else 0.0
            l1 = optimizer.l1 if name in penalised else 0.0
            found[name] = Assignment(optimizer, decay, l1, phase)
    _require_agreement(inventory, found)
    return found


def multiply(
    inventory: Inventory, assignments: Mapping[str, Assignment], rules: Sequence[Multiply]
) -> dict[str, Assignment]:
    found = dict(assignments)
    for rule in rules:
        for name in found.keys() & set(parameters_of(inventory, rule.selector, rule)):
            old = found[name]
            found[name] = replace(
                old, factor=old.factor * rule.lr, decay=old.decay * rule.weight_decay
            )
    _require_agreement(inventory, found)
    return found


def _require_agreement(inventory: Inventory, found: Mapping[str, Assignment]) -> None:
    def words(given: Assignment) -> str:
        factor = "" if given.factor == 1 else f" at {given.factor:g} times its rate"
        return f"{given.optimizer!r}{factor} with decay {given.decay}"

    for tie in inventory.ties:
        named = [name for name in tie if name in found]
        for other in named[1:]:
            if found[named[0]] != found[other]:
                raise PlanError(
                    f"{named[0]} and {other} are one tied tensor, but the first is given "
                    f"{words(found[named[0]])} and the second {words(found[other])}. "
                    "Select both in one rule."
                )


def under_all_names(inventory: Inventory, named: Mapping[str, T]) -> dict[str, T]:
    """A name of a tied tensor that no rule mentions follows the others."""
    found = dict(named)
    for tie in inventory.ties:
        if given := [named[name] for name in tie if name in named]:
            found.update(dict.fromkeys(tie, given[0]))
    return found
