"""Decide what a step may change, and in which mode each module runs.

This is the only place that decides. A plan depends on the model, the rules and the step alone.
Frozen parameters are left out of the update altogether: a zero gradient would not do, since
momentum and decay would still move them.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from frostline.errors import PlanError, some
from frostline.plan.assignment import assign
from frostline.plan.inventory import Inventory, parent_of
from frostline.plan.rules import Freeze, Optimize, Rule, Stats


@dataclass(frozen=True)
class Hold:
    """Why something is frozen, and how. Where holds overlap, the higher `rank` speaks."""

    reason: str
    rank: int
    stats: Stats = "stored"
    dropout: bool = False


@dataclass(frozen=True, eq=False)
class Plan:
    """All by name. A tied tensor or shared module is listed under each of its names."""

    frozen: dict[str, Hold]
    """Tensors that keep every bit."""
    evaluating: frozenset[str]
    """Modules that run with `training=False`, whatever the model's mode."""
    batch_normalising: frozenset[str]
    """Frozen norms that use the batch's statistics in training, and store nothing."""


_Claim = tuple[frozenset[str], Hold | None]


class Planner:
    """Turns rules into plans, and refuses at the start the rules that would fail later."""

    def __init__(self, inventory: Inventory, rules: Iterable[Rule], first_step: int = 0) -> None:
        if isinstance(rules, Rule):
            rules = [rules]
        self.rules = tuple(rules)
        for rule in self.rules:
            if not isinstance(rule, Rule):
                raise PlanError(f"A rule is fl.Freeze(...) or fl.Optimize(...), not {rule!r}.")
        self.inventory = inventory
        self._freezes = [rule for rule in self.rules if isinstance(rule, Freeze)]
        self._claims: list[_Claim] = [
            (rule._resolve(inventory.catalog), Hold(repr(rule), rank, rule.stats, rule.dropout))
            for rank, rule in enumerate(self._freezes)
        ]
        self._named = assign(inventory, [r for r in self.rules if isinstance(r, Optimize)])
        self.assignments = dict(self._named)
        for tie in inventory.ties:
            if given := next((self._named[name] for name in tie if name in self._named), None):
                self.assignments.update(dict.fromkeys(tie, given))
        self.found_frozen = frozenset(
            name
            for name, slot in inventory.slots.items()
            if slot.is_parameter and not slot.tensor.requires_grad
        )
        self.unclaimed = self.found_frozen.difference(*(names for names, _ in self._claims))
        """Frozen by their flag alone."""
        self.manual: dict[str, bool] = {}
        self._plans: dict[tuple[bool, ...], Plan] = {}
        self.is_dynamic = any(rule.when for rule in self._freezes)
        for step in self.turning_points(first_step):
            self.certain(step)
            self._plan_for(tuple(rule._spans(step) for rule in self._freezes), step)

    def decide(self, step: int) -> Plan:
        active = (r._spans(step) and (not r.when or bool(r.when(step))) for r in self._freezes)
        return self._plan_for(tuple(active), step)

    def certain(self, step: int) -> Plan:
        """The plan if no `when` holds: what is sure to be frozen at this step."""
        return self._plan_for(tuple(r._spans(step) and not r.when for r in self._freezes), step)

    def turning_points(self, first_step: int) -> list[int]:
        edges = {edge for rule in self._freezes for edge in (rule.since, rule.until)}
        return [first_step, *sorted(edge for edge in edges if edge and edge > first_step)]

    def override(self, manual: dict[str, bool], step: int) -> None:
        """Replace the manual freezes (True) and thaws (False). If refused, nothing changes."""
        before = self.manual, self._plans
        self.manual, self._plans = manual, {}
        try:
            for later in self.turning_points(step):
                self.certain(later)
        except PlanError:
            self.manual, self._plans = before
            raise

    def _plan_for(self, active: tuple[bool, ...], step: int) -> Plan:
        if active not in self._plans:
            by_hand = Hold("engine.freeze()", len(self._claims))
            claims: list[_Claim] = [
                (self.found_frozen, Hold("requires_grad=False", -1)),
                *(claim for claim, on in zip(self._claims, active, strict=True) if on),
                (frozenset(name for name, on in self.manual.items() if on), by_hand),
                (frozenset(name for name, on in self.manual.items() if not on), None),
            ]
            latest = {name: hold for names, hold in claims for name in names}
            self._plans[active] = self._derive({n: h for n, h in latest.items() if h}, step)
        return self._plans[active]

    def _derive(self, holds: dict[str, Hold], step: int) -> Plan:
        slots = self.inventory.slots
        self._settle_ties(holds)
        module_holds = self._hold_modules(holds)
        statistics: dict[str, Hold] = {}
        for name, slot in slots.items():
            owner = parent_of(name)
            if not slot.is_parameter and (hold := holds.get(name) or module_holds.get(owner)):
                holds[name] = hold
                if slot.role == "statistic":
                    statistics[owner] = hold
        frozen = {}
        for name, slot in slots.items():
            # A norm's statistics move together or not at all.
            is_statistic = slot.role == "statistic"
            hold = statistics.get(parent_of(name)) if is_statistic else holds.get(name)
            if hold and not (is_statistic and hold.stats == "adapt"):
                frozen[name] = hold
        for tie in self.inventory.ties:
            if hold := next((frozen[name] for name in tie if name in frozen), None):
                frozen.update({name: frozen.get(name, hold) for name in tie})
        self._require_optimizers(frozen, step)
        evaluating = {name for name, hold in module_holds.items() if not hold.dropout}
        evaluating -= statistics.keys()
        evaluating |= {name for name, hold in statistics.items() if hold.stats == "stored"}
        by_batch = {name for name, hold in statistics.items() if hold.stats == "batch"}
        return Plan(frozen, self._settle_shared(evaluating - {""}), frozenset(by_batch - {""}))

    def _settle_ties(self, holds: dict[str, Hold]) -> None:
        """A name that no rule mentions follows the others; one that is meant to train objects."""
        for tie in self.inventory.ties:
            held = [name for name in tie if name in holds]
            for name in tie:
                if not held or name in holds:
                    continue
                if name in self._named or name in self.manual:
                    raise PlanError(
                        f"{held[0]} and {name} are one tied tensor, but {holds[held[0]].reason} "
                        "freezes the first while the second is set to train. "
                        "Freeze both names or neither."
                    )
                holds[name] = holds[held[0]]

    def _hold_modules(self, holds: dict[str, Hold]) -> dict[str, Hold]:
        """Frozen modules: those whose parameters all are, and selected ones that have none."""
        modules = self.inventory.modules
        inside: dict[str, list[Hold | None]] = defaultdict(list)
        for name, slot in self.inventory.slots.items():
            if slot.is_parameter:
                inside[parent_of(name)].append(holds.get(name))
        found: dict[str, Hold] = {}
        for name in reversed(modules):
            hold = holds.get(name)
            if parts := inside.get(name):
                held = [part for part in parts if part]
                strongest = max(held, key=lambda h: h.rank) if len(held) == len(parts) else None
                hold = strongest and (hold or strongest)
                inside[parent_of(name)].append(strongest)
            if hold:
                found[name] = hold
        for name in modules:  # A parametrization is part of the tensor that it computes.
            parent = parent_of(name)
            if parent in found and isinstance(modules[parent], _PARAMETRIZATIONS):
                found.setdefault(name, found[parent])
        return found

    def _settle_shared(self, evaluating: set[str]) -> frozenset[str]:
        """A module has one mode, however many names it has."""
        aliases: dict[nn.Module, list[str]] = defaultdict(list)
        for name, module in self.inventory.modules.items():
            aliases[module].append(name)
        for module, names in aliases.items():
            off = [name for name in names if name in evaluating]
            on = [name for name in names if name not in evaluating]
            if off and on and (isinstance(module, _DropoutNd) or module._buffers):
                raise PlanError(
                    f"{off[0]} and {on[0]} are one shared {type(module).__name__}, which cannot "
                    "be frozen in one place and train in the other. Freeze both names, or give "
                    "each place a module of its own."
                )
            if on:
                evaluating.difference_update(off)
        return frozenset(evaluating)

    def _require_optimizers(self, frozen: dict[str, Hold], step: int) -> None:
        parameters = self.inventory.parameters
        if bare := [n for n in parameters if n not in frozen and n not in self.assignments]:
            raise PlanError(
                f"{some(bare)} would train at step {step}, but no optimizer is given. Add a rule "
                'such as fl.Optimize("*", fl.SGD(lr=0.01)), or a Freeze that covers this.'
            )


_PARAMETRIZATIONS = nn.utils.parametrize.ParametrizationList
