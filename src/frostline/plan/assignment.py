"""Assign an optimizer to each parameter. Only a change of phase changes the assignments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from frostline.errors import PlanError
from frostline.plan.model_index import ModelIndex
from frostline.plan.optimizers import Optimizer
from frostline.plan.rules import Optimize, Rule
from frostline.plan.selectors import Selector, as_selector
from frostline.plan.update_rules import Multiply

T = TypeVar("T")


@dataclass(frozen=True)
class Assignment:
    optimizer: Optimizer
    decay: float
    l1: float
    phase: str | None = None
    """Names the phase that owns this optimizer, if any. Each phase keeps its own state."""
    factor: float = 1.0
    """The optimizer's learning rate is multiplied by this."""


def parameters_of(model_index: ModelIndex, selector: Selector, rule: Rule) -> list[str]:
    chosen, refs = selector.resolve(model_index.name_index), model_index.refs
    if found := [name for name in chosen if name in refs and refs[name].is_parameter]:
        return sorted(found, key=model_index.name_index.names.__getitem__)
    raise PlanError(f"{rule!r} selects no parameter. Correct it or remove it.")


def assign(
    model_index: ModelIndex, rules: Sequence[Optimize], phase: str | None = None
) -> dict[str, Assignment]:
    """Return the assignment of each parameter name that a rule selects."""
    weights = frozenset(name for name, ref in model_index.refs.items() if ref.role == "weight")
    found: dict[str, Assignment] = {}
    for rule in rules:
        optimizer = rule.optimizer
        decayed, penalised = (
            weights if selector is None else as_selector(selector).resolve(model_index.name_index)
            for selector in (optimizer.decay_on, optimizer.l1_on)
        )
        for name in parameters_of(model_index, rule.selector, rule):
            decay = optimizer.weight_decay if name in decayed else 0.0
            l1 = optimizer.l1 if name in penalised else 0.0
            found[name] = Assignment(optimizer, decay, l1, phase)
    _require_agreement(model_index, found)
    return found


def multiply(
    model_index: ModelIndex, assignments: Mapping[str, Assignment], rules: Sequence[Multiply]
) -> dict[str, Assignment]:
    found = dict(assignments)
    for rule in rules:
        for name in found.keys() & set(parameters_of(model_index, rule.selector, rule)):
            old = found[name]
            found[name] = replace(
                old, factor=old.factor * rule.lr, decay=old.decay * rule.weight_decay
            )
    _require_agreement(model_index, found)
    return found


def _require_agreement(model_index: ModelIndex, found: Mapping[str, Assignment]) -> None:
    def describe(given: Assignment) -> str:
        factor = "" if given.factor == 1 else f" at {given.factor:g} times its rate"
        return f"{given.optimizer!r}{factor} with decay {given.decay}"

    for tie in model_index.ties:
        named = [name for name in tie if name in found]
        for other in named[1:]:
            if found[named[0]] != found[other]:
                raise PlanError(
                    f"{named[0]} and {other} are one tied tensor, but the first is given "
                    f"{describe(found[named[0]])} and the second {describe(found[other])}. "
                    "Select both in one rule."
                )


def under_all_names(model_index: ModelIndex, named: Mapping[str, T]) -> dict[str, T]:
    """Give each tied tensor's value to all its names, including those that no rule mentions."""
    found = dict(named)
    for tie in model_index.ties:
        if given := [named[name] for name in tie if name in named]:
            found.update(dict.fromkeys(tie, given[0]))
    return found
