"""Phases: named choices of what trains, each with rules of its own."""

from collections.abc import Collection, Iterable

from frostline.errors import PlanError, nearest
from frostline.plan.model_index import ModelIndex, lineage, parent_of
from frostline.plan.rules import Rules, flatten
from frostline.plan.selectors import Selector, any_of, as_selector, resolve_all
from frostline.plan.update_rules import GlobalRule


def require_phase(name: object, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        remedy = f"Nearest names: {nearest(str(name), known)}."
        remedy = remedy if known else "Add fl.Phase(name, train=[...]) to the rules."
        raise PlanError(f"There is no phase {name!r}. {remedy}")


class Phase(GlobalRule):
    """Inside `with engine.phase(name):`, freeze all but `train`, and apply `rules` as well.

    `train` is one selector or several. An `Optimize` among the `rules` gives the phase an optimizer
    of its own, with its own state.
    """

    def __init__(
        self, name: str, train: Iterable[Selector | str] | Selector | str, rules: Rules = ()
    ) -> None:
        if not isinstance(name, str) or not name:
            raise PlanError(f'A Phase needs a name, as in Phase("head", ["fc"]); got {name!r}.')
        several = isinstance(train, Iterable) and not isinstance(train, str)
        self.name, self.rules = name, flatten(rules)
        self.train = tuple(map(as_selector, train if several else [train]))  # type: ignore[arg-type]
        if not self.train:
            raise PlanError(f'Phase "{name}" has nothing to train. Give train= a selector.')
        for rule in self.rules:
            if isinstance(rule, GlobalRule):
                raise PlanError(
                    f'Phase "{name}" cannot hold {rule!r}. Put that among the Engine\'s own rules.'
                )

    def __repr__(self) -> str:
        rules = f", rules={list(self.rules)}" if self.rules else ""
        return f'Phase("{self.name}", train={list(self.train)}{rules})'


def trained_by(phase: Phase, model_index: ModelIndex) -> frozenset[str]:
    chosen = resolve_all(phase.train, model_index.name_index)
    if not any(ref.is_parameter and name in chosen for name, ref in model_index.refs.items()):
        raise PlanError(f"{phase!r} selects no parameter to train. Correct it or remove it.")
    return chosen


def left_out_by(phase: Phase, model_index: ModelIndex) -> frozenset[str]:
    """Return what the phase freezes. As with `Freeze`, a module without tensors, such as a dropout
    between two layers, is frozen only with a module around it."""
    trained = trained_by(phase, model_index)
    others = any_of(phase.train).match(model_index.name_index).excluded()
    tensors = model_index.refs.keys() - trained
    frozen, training = (
        {outer for name in names for outer in lineage(parent_of(name))}
        for names in (tensors, model_index.refs.keys() & trained)
    )
    frozen -= training
    return frozenset(tensors | {n for n in others if not frozen.isdisjoint(lineage(n))})
