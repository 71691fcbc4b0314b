"""Decide what a step may change, by which optimizer, and in which mode each module runs.

This is the only place that decides. A plan depends on the model, the rules, the phase, the step and
the decisions on record alone. Frozen parameters are left out of the update altogether: a zero
gradient would not do, since momentum and decay would still move them.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from frostline.errors import PlanError, some
from frostline.plan.adaptive_rules import AdaptiveRule, SampleBlocks
from frostline.plan.assignment import Assignment, assign, multiply, parameters_of, under_all_names
from frostline.plan.decisions import Decisions, Held, adaptive_rule
from frostline.plan.forward_rules import ForwardRule
from frostline.plan.freezing import FreezeCause, propagate
from frostline.plan.model_index import ModelIndex
from frostline.plan.phases import Phase, left_out_by, trained_by
from frostline.plan.rows import Rows, choose_rows
from frostline.plan.rules import (
    Freeze,
    Optimize,
    Rule,
    Rules,
    depends_on_step,
    is_active,
    is_scheduled,
)
from frostline.plan.selectors import any_of, resolve_all
from frostline.plan.stages import with_stages
from frostline.plan.update_rules import (
    EMA,
    Autocast,
    Clip,
    FrozenPrecision,
    LossScale,
    Multiply,
    OnThaw,
    UpdateUnreached,
)

R = TypeVar("R", bound=Rule)
S = TypeVar("S", OnThaw, EMA, UpdateUnreached, FrozenPrecision)
_MAX_CACHED_PLANS = 256


class FrozenRows(NamedTuple):
    rows: Rows
    reason: str


@dataclass(frozen=True, eq=False)
class Plan:
    """Says what one step may change. What is tied or shared is listed under each of its names."""

    frozen: dict[str, FreezeCause]
    """These tensors keep every bit."""
    evaluating: frozenset[str]
    """These modules run with `training=False`, whatever the model's mode."""
    batch_normalising: frozenset[str]
    """These frozen norms use the batch's statistics in training, and store nothing."""
    packed: dict[str, FreezeCause]
    """These parts of packed weights, listed by their keys in the ledger, keep every bit."""
    parts: dict[str, FrozenRows]
    """These parameters train, apart from some rows."""
    training: tuple[str, ...]
    """These are the parameters that are not frozen, each under its first name."""
    assignments: dict[str, Assignment]
    unassigned: tuple[str, ...]
    """These parameters have an optimizer only in a phase, so this plan cannot train them."""
    additions: tuple[ForwardRule, ...]
    clips: Mapping[Clip, Container[str]]
    phase: str | None
    outside: "Plan | None"
    """This is the plan without the phase and without flags cleared later, if that differs."""

    @property
    def outermost(self) -> "Plan":
        return self.outside or self

    @property
    def lasting(self) -> Container[str]:
        """Return the names that are frozen whatever the phase."""
        return self.outermost.frozen


class _PhaseRules(NamedTuple):
    """Holds what applies in one phase, or outside all. Its own rules come before the Engine's."""

    phase: Phase | None
    own_freezes: int
    freezes: list[Freeze]
    trained: frozenset[str]
    assignments: dict[str, Assignment]
    additions: tuple[ForwardRule, ...]
    clips: Mapping[Clip, Container[str]]


def _are_one(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or a.is_set_to(b)


def _of_kind(kind: type[R], rules: Iterable[Rule]) -> list[R]:
    return [rule for rule in rules if isinstance(rule, kind)]


class Planner:
    """Turns rules into plans, and refuses at the start the rules that would fail later."""

    def __init__(self, model_index: ModelIndex, rules: Rules, first_step: int = 0) -> None:
        self.model_index, self.rules = model_index, with_stages(rules, model_index.name_index)
        self.phases: dict[str, Phase] = {}
        for phase in _of_kind(Phase, self.rules):
            if self.phases.setdefault(phase.name, phase) is not phase:
                raise PlanError(f'Two phases are named "{phase.name}". Rename one.')
        self._scopes: dict[str | None, _PhaseRules] = {None: self._scope(None)}
        self._scopes |= {name: self._scope(phase) for name, phase in self.phases.items()}
        self._freezes = [rule for scope in self._scopes.values() for rule in scope.freezes]
        self.edges = {edge for r in self._freezes for edge in (r.since, r.until) if edge}
        self._selected = {
            rule: resolve_all(rule.selectors, model_index.name_index) for rule in self._freezes
        }
        self.rows = {r: self._rows_of(r) for r in self._selected if r.rows is not None}
        self.thaws, self.averages = self._by_parameter(OnThaw), self._by_parameter(EMA)
        self.unreached = self._by_parameter(UpdateUnreached)
        self.precisions = self._by_parameter(FrozenPrecision)
        self.autocast = next(reversed(_of_kind(Autocast, self.rules)), None)
        needed = LossScale() if self.autocast and self.autocast.dtype == torch.float16 else None
        self.loss_scale = next(reversed(_of_kind(LossScale, self.rules)), needed)
        self.found_frozen = frozenset(
            name
            for name, ref in model_index.refs.items()
            if ref.is_parameter and not ref.tensor.requires_grad
        )
        claimed = (self._selected[rule] for rule in self._scopes[None].freezes)
        self.unclaimed = self.found_frozen.difference(*claimed)
        """These are frozen only because they had `requires_grad=False` at the start."""
        self.flags: dict[str, bool] = {}
        """These are the values of `requires_grad` that the user has changed since the start."""
        self.frozen_by_flag = self.found_frozen
        self.manual: dict[str, bool] = {}
        self._manual_key: frozenset[tuple[str, bool]] = frozenset()
        self._last_active: dict[Freeze, bool] = {}
        self._plans: dict[object, Plan] = {}
        self._constant: dict[str | None, Plan] = {}
        """These are the plans of the phases in which no rule depends on the step."""
        self.decisions: Decisions | None = None
        for step in self.turning_points(first_step):
            for name in self._scopes:
                self.certain(step, name)
                self._plan_for(lambda _: True, step, name)
        if rule := adaptive_rule(self.rules):
            self._add_decisions(rule, first_step)

    @property
    def assignments(self) -> list[dict[str, Assignment]]:
        """Return the assignments outside all phases, and then those of each phase."""
        return [scope.assignments for scope in self._scopes.values()]

    @property
    def additions(self) -> list[ForwardRule]:
        return list(dict.fromkeys(a for scope in self._scopes.values() for a in scope.additions))

    def decide(self, step: int, phase: str | None = None, *, sure: bool = True) -> Plan:
        """Return the step's plan. Unless the step is `sure` to come, a `when` that raises for it
        keeps its last value."""
        if phase in self._constant:
            return self._constant[phase]
        freezes = self._scopes[phase].freezes
        for rule in freezes:
            with nullcontext() if sure else suppress(Exception):
                self._last_active[rule] = is_active(rule, step)
        plan = self._plan_for(lambda rule: self._last_active.get(rule, False), step, phase)
        if not self.decisions and not any(map(depends_on_step, freezes)):
            self._constant[phase] = plan
        return plan

    def certain(self, step: int, phase: str | None = None) -> Plan:
        """Return the plan if every `when` is false, which has what is sure to be frozen."""
        return self._plan_for(lambda _: False, step, phase)

    @property
    def drawn_names(self) -> frozenset[str]:
        """Return all names in the blocks that `SampleBlocks` draws from, if that is a rule."""
        if self.decisions is None or not isinstance(self.decisions.rule, SampleBlocks):
            return frozenset()
        return frozenset[str]().union(*(stage.names for stage in self.decisions.stages))

    def steady(self, step: int) -> Plan:
        """Return the `certain` plan without the draw of `SampleBlocks`, which does not last."""
        return self._plan_for(lambda _: False, step, None, with_draw=False)

    def turning_points(self, first_step: int) -> list[int]:
        """Return the steps at which `since` and `until` change the plan, after the first."""
        return [first_step, *sorted(edge for edge in self.edges if edge > first_step)]

    @property
    def unfrozen(self) -> list[str]:
        """Return the names that the user has thawed by a call or a flag, whatever was planned."""
        by_call = [name for name, is_frozen in self.manual.items() if not is_frozen]
        return [*by_call, *(name for name, trains in self.flags.items() if trains)]

    def follow_flags(self, changed: Mapping[str, bool], step: int) -> None:
        """Treat later values of `requires_grad` as if they had been found at the start. A tensor
        that no optimizer could update stays frozen, and clearing a flag takes back `unfreeze`."""
        refs, fixed = self.model_index.refs, self.model_index.untrainable
        given = {id(refs[name].tensor): trains for name, trains in changed.items()}
        flags = {name: given[id(s.tensor)] for name, s in refs.items() if id(s.tensor) in given}
        cleared = {name for name, trains in flags.items() if not trains}
        updatable = {name for scope in self.assignments for name in scope} - fixed
        flags = {name: trains for name, trains in flags.items() if name in updatable or not trains}
        manual = {name: on for name, on in self.manual.items() if on or name not in cleared}
        self.override(manual, self.flags | flags, step)

    def override(self, manual: dict[str, bool], flags: dict[str, bool], step: int) -> None:
        """Replace the manual freezes (True) and thaws (False), and the changed values of
        `requires_grad`. If that is refused, nothing changes."""
        self._constant.clear()
        before = self.manual, self._manual_key, self.flags, self.frozen_by_flag
        self.manual, self._manual_key = manual, frozenset(manual.items())
        self.flags = {n: on for n, on in flags.items() if not on or n in self.found_frozen}
        cleared = {name for name, trains in flags.items() if not trains}
        self.frozen_by_flag = self.found_frozen.difference(flags) | cleared
        try:
            for later in self.turning_points(step):
                for phase in self._scopes:
                    self.certain(later, phase)
        except PlanError:
            self.manual, self._manual_key, self.flags, self.frozen_by_flag = before
            raise

    def _add_decisions(self, rule: AdaptiveRule, step: int) -> None:
        """Find the rule's stages, and refuse now any that could not be frozen later."""
        scope, flagged = self._scopes[None], self.found_frozen
        untimed = [not depends_on_step(freeze) for freeze in scope.freezes]
        causes = self._causes(scope, untimed, flagged, ())
        fixed = propagate(self.model_index, causes, ()).frozen
        self.decisions = Decisions(rule, self.model_index, fixed)
        for scope in self._scopes.values():
            active = [is_scheduled(r, step) and r.when is None for r in scope.freezes]
            for held in self.decisions.hardest_cases():
                self._build_plan(scope, active, flagged, held, step, None)

    def _scope(self, phase: Phase | None) -> _PhaseRules:
        model_index, own = self.model_index, phase.rules if phase else ()
        common = assign(model_index, _of_kind(Optimize, self.rules))
        private = assign(model_index, _of_kind(Optimize, own), phase.name if phase else None)
        assignments = under_all_names(model_index, common) | under_all_names(model_index, private)
        rules = *self.rules, *own
        return _PhaseRules(
            phase,
            len(_of_kind(Freeze, own)),
            _of_kind(Freeze, (*own, *self.rules)),
            trained_by(phase, model_index) if phase else frozenset(common),
            multiply(model_index, assignments, _of_kind(Multiply, rules)),
            tuple(_of_kind(ForwardRule, rules)),
            {
                rule: under_all_names(
                    model_index, dict.fromkeys(parameters_of(model_index, rule.selector, rule))
                )
                for rule in _of_kind(Clip, rules)
            },
        )

    def _by_parameter(self, kind: type[S]) -> dict[str, S]:
        rules, model_index = _of_kind(kind, self.rules), self.model_index
        found = {name: r for r in rules for name in parameters_of(model_index, r.selector, r)}
        return under_all_names(model_index, found)

    def _rows_of(self, rule: Freeze) -> dict[str, Rows]:
        assert rule.rows is not None
        names = parameters_of(self.model_index, any_of(rule.selectors), rule)
        refs = self.model_index.refs
        return {name: choose_rows(rule.rows, name, refs[name].tensor) for name in names}

    def _plan_for(
        self,
        when: Callable[[Freeze], bool],
        step: int,
        phase: str | None,
        flagged: frozenset[str] | None = None,
        with_draw: bool = True,
    ) -> Plan:
        """Return a cached plan, or build it. Like a phase, a flag that was cleared later does not
        count as lasting: it may be set again within the update, as by PEFT's `disable_adapter`."""
        scope = self._scopes[phase]
        flagged = self.frozen_by_flag if flagged is None else flagged
        active = tuple(is_scheduled(r, step) and (r.when is None or when(r)) for r in scope.freezes)
        lasting = self.found_frozen.difference(self.flags) if self.flags else self.found_frozen
        held = self.decisions.held(step, with_draw) if self.decisions else ()
        key = phase, active, self._manual_key, flagged, lasting, held
        if key not in self._plans:
            is_outermost = phase is None and lasting == flagged
            outside = None if is_outermost else self._plan_for(when, step, None, lasting, with_draw)
            if len(self._plans) == _MAX_CACHED_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = self._build_plan(scope, active, flagged, held, step, outside)
        return self._plans[key]

    def _build_plan(
        self,
        scope: _PhaseRules,
        active: Sequence[bool],
        flagged: frozenset[str],
        held: Held,
        step: int,
        outside: Plan | None,
    ) -> Plan:
        trained = scope.trained | self.manual.keys()
        state = propagate(self.model_index, self._causes(scope, active, flagged, held), trained)
        rules = [rule for rule, on in zip(scope.freezes, active, strict=True) if on]
        bare = self.model_index.parameters.keys() - state.frozen.keys() - scope.assignments.keys()
        unassigned = tuple(name for name in self.model_index.parameters if name in bare)
        if unassigned and (scope.phase or not self.phases):
            where = f' in phase "{scope.phase.name}"' if scope.phase else ""
            raise PlanError(
                f"{some(unassigned)} would train at step {step}{where}, but no optimizer is given. "
                'Add a rule such as fl.Optimize("*", fl.SGD(lr=0.01)), or a Freeze for this.'
            )
        return Plan(
            *state,
            parts=self._frozen_rows(rules, state.frozen, trained),
            training=tuple(n for n in self.model_index.parameters if n not in state.frozen),
            assignments=scope.assignments,
            unassigned=unassigned,
            additions=scope.additions,
            clips=scope.clips,
            phase=scope.phase.name if scope.phase else None,
            outside=outside,
        )

    def _causes(
        self, scope: _PhaseRules, active: Sequence[bool], flagged: frozenset[str], held: Held
    ) -> dict[str, FreezeCause]:
        """Return each name's strongest cause. From weak to strong, these are the phase, its own
        rules, `requires_grad`, the Engine's rules, the decisions and `engine.freeze()`."""
        claims: list[tuple[Iterable[str], str, Freeze | None]] = [
            (self._selected[rule] if on and rule not in self.rows else (), repr(rule), rule)
            for rule, on in zip(scope.freezes, active, strict=True)
        ]
        claims.insert(scope.own_freezes, (flagged, "requires_grad=False", None))
        if phase := scope.phase:
            claims.insert(0, (left_out_by(phase, self.model_index), f'Phase("{phase.name}")', None))
        if self.decisions:
            claims += [(self.decisions.stages[n].names, reason, None) for n, reason in held]
        claims.append(([name for name, on in self.manual.items() if on], "engine.freeze()", None))
        causes: dict[str, FreezeCause] = {}
        for priority, (names, reason, rule) in enumerate(claims):
            options = (rule.stats, rule.dropout) if rule else ()
            causes.update(dict.fromkeys(names, FreezeCause(reason, priority, *options)))
        thawed = {name for name, on in self.manual.items() if not on} - self.model_index.untrainable
        return {name: cause for name, cause in causes.items() if name not in thawed}

    def _frozen_rows(
        self, rules: Iterable[Freeze], frozen: Container[str], trained: Container[str]
    ) -> dict[str, FrozenRows]:
        parts: dict[str, FrozenRows] = {}
        for rule in rules:
            for name, rows in self.rows.get(rule, {}).items():
                if name not in frozen and name not in self.manual:
                    parts[name] = FrozenRows(
                        parts[name].rows | rows if name in parts else rows, repr(rule)
                    )
        refs = self.model_index.refs
        for tie in self.model_index.ties:
            for first in [name for name in tie if name in parts][:1]:
                for name in tie:
                    rows = parts[first].rows
                    agrees = parts[name].rows == rows if name in parts else name not in trained
                    if not agrees or not _are_one(refs[name].tensor, refs[first].tensor):
                        raise PlanError(
                            f"{first} and {name} are one tied tensor, but {parts[first].reason} "
                            "does not freeze the same rows of both. Select both names in one rule."
                        )
                    parts.setdefault(name, parts[first])
        return parts
