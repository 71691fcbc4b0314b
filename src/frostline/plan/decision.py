"""Decide what a step may change, by which optimizer, and in which mode each module runs.

This is the only place that decides. A plan depends on the model, the rules, the phase and the step
alone. Frozen parameters are left out of the update altogether: a zero gradient would not do, since
momentum and decay would still move them.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from frostline.errors import PlanError, some
from frostline.plan.additions import Addition
from frostline.plan.assignment import Assignment, assign, multiply, parameters_of, under_all_names
from frostline.plan.holds import Hold, spread
from frostline.plan.inventory import Inventory
from frostline.plan.phases import Phase
from frostline.plan.rows import Rows, choose
from frostline.plan.rules import Freeze, Optimize, Rule, Rules, flatten
from frostline.plan.selectors import any_of
from frostline.plan.updating import (
    EMA,
    Autocast,
    Clip,
    LossScale,
    Multiply,
    OnThaw,
    UpdateUnreached,
)

R = TypeVar("R", bound=Rule)
S = TypeVar("S", OnThaw, EMA, UpdateUnreached)
_KEPT_PLANS = 256


class Part(NamedTuple):
    rows: Rows
    reason: str


@dataclass(frozen=True, eq=False)
class Plan:
    """All by name. A tied tensor or shared module is listed under each of its names."""

    frozen: dict[str, Hold]
    """Tensors that keep every bit."""
    evaluating: frozenset[str]
    """Modules that run with `training=False`, whatever the model's mode."""
    batch_normalising: frozenset[str]
    """Frozen norms that use the batch's statistics in training, and store nothing."""
    parts: dict[str, Part]
    """Parameters that train, but for some rows."""
    assignments: dict[str, Assignment]
    unassigned: tuple[str, ...]
    """Parameters that have an optimizer only in a phase, so that this plan cannot train."""
    additions: tuple[Addition, ...]
    clips: Mapping[Clip, Container[str]]
    phase: str | None
    lasting: Container[str]
    """What is frozen whatever the phase."""


class _Scope(NamedTuple):
    """What applies in one phase, or outside all. Its own rules come before the Engine's."""

    phase: Phase | None
    own_freezes: int
    freezes: list[Freeze]
    meant: frozenset[str]
    assignments: dict[str, Assignment]
    additions: tuple[Addition, ...]
    clips: Mapping[Clip, Container[str]]


def _of_kind(kind: type[R], rules: Iterable[Rule]) -> list[R]:
    return [rule for rule in rules if isinstance(rule, kind)]


class Planner:
    """Turns rules into plans, and refuses at the start the rules that would fail later."""

    def __init__(self, inventory: Inventory, rules: Rules, first_step: int = 0) -> None:
        self.inventory, self.rules = inventory, flatten(rules)
        self.phases: dict[str, Phase] = {}
        for phase in _of_kind(Phase, self.rules):
            if self.phases.setdefault(phase.name, phase) is not phase:
                raise PlanError(f'Two phases are named "{phase.name}". Rename one.')
        self._scopes: dict[str | None, _Scope] = {None: self._scope(None)}
        self._scopes |= {name: self._scope(phase) for name, phase in self.phases.items()}
        self._freezes = [rule for scope in self._scopes.values() for rule in scope.freezes]
        self.edges = {edge for r in self._freezes for edge in (r.since, r.until) if edge}
        self._selected = {rule: rule._resolve(inventory.catalog) for rule in self._freezes}
        self.rows = {r: self._rows_of(r) for r in self._selected if r._rows is not None}
        self.thaws, self.averages = self._by_parameter(OnThaw), self._by_parameter(EMA)
        self.unreached = self._by_parameter(UpdateUnreached)
        self.autocast = next(reversed(_of_kind(Autocast, self.rules)), None)
        needed = LossScale() if self.autocast and self.autocast.dtype == torch.float16 else None
        self.loss_scale = next(reversed(_of_kind(LossScale, self.rules)), needed)
        self.found_frozen = frozenset(
            name
            for name, slot in inventory.slots.items()
            if slot.is_parameter and not slot.tensor.requires_grad
        )
        claimed = (self._selected[rule] for rule in self._scopes[None].freezes)
        self.unclaimed = self.found_frozen.difference(*claimed)
        """Frozen by their flag alone."""
        self.manual: dict[str, bool] = {}
        self._manual_key: frozenset[tuple[str, bool]] = frozenset()
        self._answers: dict[Freeze, bool] = {}
        self._plans: dict[object, Plan] = {}
        for step in self.turning_points(first_step):
            for name in self._scopes:
                self.certain(step, name)
                self._plan_for(lambda _: True, step, name)

    @property
    def assignments(self) -> list[dict[str, Assignment]]:
        """Outside all phases, and then in each."""
        return [scope.assignments for scope in self._scopes.values()]

    @property
    def additions(self) -> list[Addition]:
        return list(dict.fromkeys(a for scope in self._scopes.values() for a in scope.additions))

    def decide(self, step: int, phase: str | None = None, *, sure: bool = True) -> Plan:
        """Unless the step is `sure` to come, a `when` that has no answer for it keeps its last."""
        for rule in self._scopes[phase].freezes:
            with nullcontext() if sure else suppress(Exception):
                self._answers[rule] = rule._holds(step)
        return self._plan_for(lambda rule: self._answers.get(rule, False), step, phase)

    def certain(self, step: int, phase: str | None = None) -> Plan:
        """The plan if no `when` holds: what is sure to be frozen at this step."""
        return self._plan_for(lambda _: False, step, phase)

    def turning_points(self, first_step: int) -> list[int]:
        return [first_step, *sorted(edge for edge in self.edges if edge > first_step)]

    def override(self, manual: dict[str, bool], step: int) -> None:
        """Replace the manual freezes (True) and thaws (False). If refused, nothing changes."""
        before = self.manual, self._manual_key
        self.manual, self._manual_key = manual, frozenset(manual.items())
        try:
            for later in self.turning_points(step):
                for phase in self._scopes:
                    self.certain(later, phase)
        except PlanError:
            self.manual, self._manual_key = before
            raise

    def _scope(self, phase: Phase | None) -> _Scope:
        inventory, own = self.inventory, phase.rules if phase else ()
        common = assign(inventory, _of_kind(Optimize, self.rules))
        private = assign(inventory, _of_kind(Optimize, own), phase.name if phase else None)
        assignments = under_all_names(inventory, common) | under_all_names(inventory, private)
        rules = *self.rules, *own
        return _Scope(
            phase,
            len(_of_kind(Freeze, own)),
            _of_kind(Freeze, (*own, *self.rules)),
            phase._trained(inventory) if phase else frozenset(common),
            multiply(inventory, assignments, _of_kind(Multiply, rules)),
            tuple(_of_kind(Addition, rules)),
            {
                rule: under_all_names(
                    inventory, dict.fromkeys(parameters_of(inventory, rule.selector, rule))
                )
                for rule in _of_kind(Clip, rules)
            },
        )

    def _by_parameter(self, kind: type[S]) -> dict[str, S]:
        rules, inventory = _of_kind(kind, self.rules), self.inventory
        found = {name: r for r in rules for name in parameters_of(inventory, r.selector, r)}
        return under_all_names(inventory, found)

    def _rows_of(self, rule: Freeze) -> dict[str, Rows]:
        assert rule._rows is not None
        names = parameters_of(self.inventory, any_of(rule.selectors), rule)
        return {name: choose(rule._rows, name, self.inventory.slots[name].tensor) for name in names}

    def _plan_for(self, when: Callable[[Freeze], bool], step: int, phase: str | None) -> Plan:
        scope = self._scopes[phase]
        active = tuple(r._spans(step) and (r.when is None or when(r)) for r in scope.freezes)
        key = phase, active, self._manual_key
        if key not in self._plans:
            outside = None if phase is None else self._plan_for(when, step, None)
            if len(self._plans) == _KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = self._derive(scope, active, step, outside)
        return self._plans[key]

    def _derive(
        self, scope: _Scope, active: Sequence[bool], step: int, outside: Plan | None
    ) -> Plan:
        meant = scope.meant | self.manual.keys()
        held = spread(self.inventory, self._holds(scope, active), meant)
        rules = [rule for rule, on in zip(scope.freezes, active, strict=True) if on]
        bare = self.inventory.parameters.keys() - held.frozen.keys() - scope.assignments.keys()
        unassigned = tuple(name for name in self.inventory.parameters if name in bare)
        if unassigned and (scope.phase or not self.phases):
            where = f' in phase "{scope.phase.name}"' if scope.phase else ""
            raise PlanError(
                f"{some(unassigned)} would train at step {step}{where}, but no optimizer is given. "
                'Add a rule such as fl.Optimize("*", fl.SGD(lr=0.01)), or a Freeze for this.'
            )
        return Plan(
            *held,
            parts=self._parts(rules, held.frozen, meant),
            assignments=scope.assignments,
            unassigned=unassigned,
            additions=scope.additions,
            clips=scope.clips,
            phase=scope.phase.name if scope.phase else None,
            lasting=(outside or held).frozen,
        )

    def _holds(self, scope: _Scope, active: Sequence[bool]) -> dict[str, Hold]:
        """Each name's strongest claim: the phase, its own rules, the flags, the rules, the hand."""
        claims: list[tuple[Iterable[str], str, Freeze | None]] = [
            (self._selected[rule] if on and rule not in self.rows else (), repr(rule), rule)
            for rule, on in zip(scope.freezes, active, strict=True)
        ]
        claims.insert(scope.own_freezes, (self.found_frozen, "requires_grad=False", None))
        if phase := scope.phase:
            claims.insert(0, (phase._left_out(self.inventory), f'Phase("{phase.name}")', None))
        claims.append(([name for name, on in self.manual.items() if on], "engine.freeze()", None))
        holds: dict[str, Hold] = {}
        for rank, (names, reason, rule) in enumerate(claims):
            hold = Hold(reason, rank, rule.stats, rule.dropout) if rule else Hold(reason, rank)
            holds.update(dict.fromkeys(names, hold))
        return {name: hold for name, hold in holds.items() if self.manual.get(name, True)}

    def _parts(
        self, rules: Iterable[Freeze], frozen: Container[str], meant: Container[str]
    ) -> dict[str, Part]:
        parts: dict[str, Part] = {}
        for rule in rules:
            for name, rows in self.rows.get(rule, {}).items():
                if name not in frozen and name not in self.manual:
                    parts[name] = Part(
                        parts[name].rows | rows if name in parts else rows, repr(rule)
                    )
        slots = self.inventory.slots
        for tie in self.inventory.ties:
            for held in [name for name in tie if name in parts][:1]:
                for name in tie:
                    agrees = (
                        parts[name].rows == parts[held].rows if name in parts else name not in meant
                    )
                    if not agrees or not slots[name].tensor.is_set_to(slots[held].tensor):
                        raise PlanError(
                            f"{held} and {name} are one tied tensor, but {parts[held].reason} does "
                            "not freeze the same rows of both. Select both names in one rule."
                        )
                    parts.setdefault(name, parts[held])
        return parts
