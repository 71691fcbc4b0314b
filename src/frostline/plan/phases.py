"""A phase: a named choice of what trains, with rules of its own."""

from collections.abc import Collection, Iterable

from frostline.errors import PlanError, nearest
from frostline.plan.inventory import Inventory, lineage, parent_of
from frostline.plan.rules import Rules, flatten
from frostline.plan.selectors import Selector, any_of, as_selector, resolve_all
from frostline.plan.updating import WholeRun


def require_phase(name: object, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        remedy = f"Nearest names: {nearest(str(name), known)}."
        remedy = remedy if known else "Add fl.Phase(name, train=[...]) to the rules."
        raise PlanError(f"There is no phase {name!r}. {remedy}")


class Phase(WholeRun):
    """Inside `with engine.phase(name):`, all but `train` is frozen, and `rules` apply too.

    An `Optimize` among them gives the phase an optimizer, and state, of its own.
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
            if isinstance(rule, WholeRun):
                raise PlanError(
                    f'Phase "{name}" cannot hold {rule!r}. Put that among the Engine\'s own rules.'
                )

    def __repr__(self) -> str:
        rules = f", rules={list(self.rules)}" if self.rules else ""
        return f'Phase("{self.name}", train={list(self.train)}{rules})'

    def _trained(self, inventory: Inventory) -> frozenset[str]:
        chosen = resolve_all(self.train, inventory.catalog)
        if not any(slot.is_parameter and name in chosen for name, slot in inventory.slots.items()):
            raise PlanError(f"{self!r} selects no parameter to train. Correct it or remove it.")
        return chosen

    def _left_out(self, inventory: Inventory) -> frozenset[str]:
        """All else. As with `Freeze`, a module without tensors, such as a dropout between two
        layers, is frozen only with a module around it."""
        trained = self._trained(inventory)
        others = any_of(self.train)._judge(inventory.catalog).no
        tensors = inventory.slots.keys() - trained
        idle, busy = (
            {outer for name in names for outer in lineage(parent_of(name))}
            for names in (tensors, inventory.slots.keys() & trained)
        )
        idle -= busy
        return frozenset(tensors | {n for n in others if not idle.isdisjoint(lineage(n))})
