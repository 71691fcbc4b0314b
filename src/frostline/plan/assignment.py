"""Which optimizer each parameter has. This changes with the phase alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from frostline.errors import PlanError
from frostline.plan.inventory import Inventory
from frostline.plan.optimizers import Optimizer
from frostline.plan.rules import Optimize
from frostline.plan.selectors import as_selector

T = TypeVar("T")


@dataclass(frozen=True)
class Assignment:
    optimizer: Optimizer
    decay: float
    phase: str | None = None
    """The phase whose own optimizer this is. Each keeps its own state."""


def assign(
    inventory: Inventory, rules: Sequence[Optimize], phase: str | None = None
) -> dict[str, Assignment]:
    """Assignments by parameter name, for the names that a rule selects."""
    parameters = {name: slot for name, slot in inventory.slots.items() if slot.is_parameter}
    weights = frozenset(name for name, slot in parameters.items() if slot.role == "weight")
    found: dict[str, Assignment] = {}
    for rule in rules:
        optimizer, chosen = rule.optimizer, rule.selector.resolve(inventory.catalog)
        if chosen.isdisjoint(parameters):
            raise PlanError(f"{rule!r} selects no parameter. Correct it or remove it.")
        decayed = weights
        if optimizer.decay_on is not None:
            decayed = as_selector(optimizer.decay_on).resolve(inventory.catalog)
        for name in chosen.intersection(parameters):
            decay = optimizer.weight_decay if name in decayed else 0.0
            found[name] = Assignment(optimizer, decay, phase)
    for tie in inventory.ties:
        named = [name for name in tie if name in found]
        for other in named[1:]:
            first, second = found[named[0]], found[other]
            if first != second:
                raise PlanError(
                    f"{named[0]} and {other} are one tied tensor, but the first is given "
                    f"{first.optimizer!r} with decay {first.decay} and the second "
                    f"{second.optimizer!r} with decay {second.decay}. Select both in one rule."
                )
    return {name: found[name] for name in parameters if name in found}


def under_all_names(inventory: Inventory, named: Mapping[str, T]) -> dict[str, T]:
    """A name of a tied tensor that no rule mentions follows the others."""
    found = dict(named)
    for tie in inventory.ties:
        if given := [named[name] for name in tie if name in named]:
            found.update(dict.fromkeys(tie, given[0]))
    return found
