"""Apply gradients: take their mean, check for overflow, clip, penalize, optimize and average.

A parameter without a gradient is left out, with all its state. One that has never had a gradient
holds no optimizer memory. Of a sharded parameter, only this rank's rows are seen here.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import ExitStack
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline._torch_compat import local_shard
from frostline.errors import PlanError
from frostline.optim import gradients
from frostline.optim.copies import HALVES, Averages, Masters
from frostline.optim.frozen_rows import clear_gradient, keeping_rows
from frostline.optim.loss_scaler import LossScaler
from frostline.optim.spikes import Spike
from frostline.optim.thaws import Thaws
from frostline.optim.wrapper import GroupUpdate, OptimizerWrapper
from frostline.plan.assignment import Assignment
from frostline.plan.custom_optimizers import InnerSGD
from frostline.plan.optimizers import Optimizer
from frostline.plan.planner import Planner
from frostline.plan.rows import Rows
from frostline.plan.update_rules import Clip
from frostline.tensors.shards import Key, is_shard, own_part, sharded_like
from frostline.tensors.transfers import to_host

Bound = Callable[[Mapping[str, Tensor], Mapping[str, float]], Spike | None]
_Key = tuple[str, str | None]
"""This pairs a parameter with the phase that has its own optimizer for it."""
_dtype_of, _shape_of = attrgetter("dtype"), attrgetter("shape")


class _Group(NamedTuple):
    """Holds parameters that have the same optimizer, learning rate and penalties at every step."""

    given: Assignment
    names: list[str]
    keys: list[_Key]
    sgd_gain: float | None
    """Under SGD, momentum multiplies a gradient's effect by this over later steps."""


class _Selection(NamedTuple):
    """Holds the parameters of an update. Most updates have the same as the one before."""

    assignments: Mapping[str, Assignment]
    parameters: dict[str, Tensor]
    groups: list[_Group]


class Updater:
    def __init__(self, planner: Planner, fast: bool) -> None:
        self._model_parameters = parameters = planner.model_index.parameters
        self._parameters = {name: local_shard(tensor) for name, tensor in parameters.items()}
        self._sharded = {name: tensor for name, tensor in parameters.items() if is_shard(tensor)}
        self.whole_norms: gradients.WholeNorms | None = None
        self.thaws, self.scale = Thaws(planner.thaws), LossScaler(planner.loss_scale)
        self.masters, self.averages = Masters(), Averages(planner.averages)
        self._optimizers: dict[_Key, OptimizerWrapper] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._selection = _Selection({}, {}, [])
        self._state: dict[_Key, dict[str, Any]] = defaultdict(dict)
        members: dict[object, dict[str, Assignment]] = defaultdict(dict)
        for scope in planner.assignments:
            for name in [name for name in parameters if name in scope]:
                members[id(scope[name].optimizer), scope[name].phase][name] = scope[name]
        for group in members.values():
            given = next(iter(group.values()))
            tensors = [parameters[n] for n in group if n not in planner.model_index.untrainable]
            optimizer = OptimizerWrapper(given.optimizer, tensors or [torch.zeros(1, 1)], fast)
            self._optimizers.update({(name, given.phase): optimizer for name in group})

    def step(
        self,
        steps: int,
        total_weight: float,
        assignments: Mapping[str, Assignment],
        frozen_rows: Mapping[str, Rows],
        clips: Mapping[Clip, Container[str]],
        bound: Bound | None = None,
        checks_overflow: bool = True,
    ) -> tuple[bool, Spike | None]:
        """Update these parameters, from gradients summed over batches of this total weight.

        Return whether the update was made, and any spike that `bound` found in the clipped
        gradients. After an overflow, or a spike that must be skipped, nothing has changed. Without
        `checks_overflow`, it is for `bound` to skip an update that overflowed.
        """
        if self._sharded:
            self._follow_shards()
            frozen_rows = self._own_rows(frozen_rows)
        _, parameters, groups = self._select(assignments)
        rates = self._rates_of(groups, steps)  # This may raise, so nothing has changed yet.
        self._require_same_shapes(parameters)
        for name in parameters.keys() & frozen_rows.keys() if frozen_rows else ():
            clear_gradient(parameters[name], frozen_rows[name])
        targets, divisor = parameters, total_weight * self.scale.value
        has_halves = not set(map(_dtype_of, parameters.values())).isdisjoint(HALVES)
        if checks_overflow and (has_halves or self.scale.rule):
            risky = self.may_overflow(parameters)
            if not gradients.are_finite(risky, self.whole_norms):
                return False, None
        if has_halves:
            targets = {name: self._target(name, given) for name, given in assignments.items()}
        if divisor != 1:
            gradients.divide(targets.values(), divisor)
        for rule, names in clips.items():
            gradients.clip(rule, {n: t for n, t in targets.items() if n in names}, self.whole_norms)
        by_sgd = _sgd_rates(groups, rates) if bound else {}
        if (spike := bound(targets, by_sgd) if bound else None) and spike.is_skipped:
            for master in self.masters.values.values():
                master.grad = None
            return False, spike
        restarted = assignments if spike and spike.restarts else ()
        if reset := [*self.thaws.begin(assignments, steps), *restarted]:
            self.drop_state(set(reset))
        averaged = [name for name in self.averages.rules if name in targets]
        for name in averaged:
            self.averages.before_update(name, targets[name], steps)
        self._optimize(targets, groups, rates, frozen_rows)
        for name in averaged:
            self.averages.after_update(name, targets[name], frozen_rows.get(name), steps)
        for name, tensor in targets.items() if has_halves else ():
            if tensor is not parameters[name]:
                parameters[name].detach().copy_(tensor)
                tensor.grad = None
        self.scale.count_success()
        self.forget_gradients()
        return True, spike

    def drop_state(self, names: Container[str]) -> None:
        """Forget these parameters' optimizer state. Their master copies and averages stay."""
        for key in [key for key in self._state if key[0] in names]:
            del self._state[key]

    def may_overflow(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Return those of these parameters whose gradients are scaled, or are in float16."""
        tensors, is_scaled = self._parameters, bool(self.scale.rule)
        return {n: tensors[n] for n in names if is_scaled or tensors[n].dtype is torch.float16}

    def gradient_peaks(self, names: Iterable[str]) -> dict[str, Tensor]:
        return gradients.unread_peaks({n: gradients.elements(self._parameters[n]) for n in names})

    def non_finite(self, names: Iterable[str], clips: Iterable[Clip]) -> list[str]:
        """Return the names whose gradient is not finite, but for overflows that will be handled."""
        if self.scale.rule:
            return []
        self._follow_shards()
        tensors = {n: self._parameters[n] for n in names}
        found = {n: gradients.elements(t) for n, t in tensors.items() if t.dtype != torch.float16}
        sums = to_host([g.sum().float() for g in found.values()])
        is_clamped = any(rule.value is not None for rule in clips)
        flags = {
            name: not math.isfinite(total)
            and bool((g.isnan() if is_clamped else ~g.isfinite()).any())
            for (name, g), total in zip(found.items(), sums, strict=True)
        }
        return gradients.on_any_rank(flags, self.whole_norms)

    def rates(self, steps: int, assignments: Mapping[str, Assignment]) -> dict[str, float]:
        groups = self._select(assignments).groups
        rates = zip(groups, self._rates_of(groups, steps), strict=True)
        return {name: rate for group, rate in rates for name in group.names}

    def highest_rate(self, steps: int, assignments: Mapping[str, Assignment]) -> float:
        return max(self._rates_of(self._select(assignments).groups, steps), default=0.0)

    def forget_gradients(self) -> None:
        for parameter in (*self._parameters.values(), *self._sharded.values()):
            parameter.grad = None

    def state(self) -> dict[str, dict[str, Any]]:
        """Return the optimizer state by parameter name, that of frozen parameters included."""
        return {
            _label(*key): {part: self.find_shard(["state", *key, part]) for part in state}
            if key[0] in self._sharded
            else state
            for key, state in self._state.items()
            if state
        }

    def state_of(self, name: str) -> dict[str, Any]:
        """Return a parameter's optimizer state outside phases, to read or to change in place."""
        return self._state[name, None]

    def copies(self) -> dict[str, Tensor]:
        kinds = {"master": self.masters.values, "average": self.averages.values}
        return {
            f"{kind}/{name}": self.find_shard([kind, name])
            for kind, table in kinds.items()
            for name in table
        }

    def find_shard(self, key: Key) -> Any:
        """Return a part of a parameter's `state`, its `master`, its `average`, or that average
        `rounded` to its own type. It is sharded if the parameter is."""
        kind, name, *rest = key
        parameter = self._model_parameters[name]
        if kind == "state":
            value = self._state[name, rest[0]][rest[1]]
        else:
            value = (self.masters if kind == "master" else self.averages).values[name]
        return sharded_like(
            parameter, value.to(parameter.dtype) if kind == "rounded" else value, key
        )

    def kinds(self) -> dict[str, str]:
        return {_label(*key): o.rule.implementation.__name__ for key, o in self._optimizers.items()}

    def restore(
        self,
        state: Mapping[str, Mapping[str, Any]],
        copies: Mapping[str, Tensor],
        scale: list[float] | None,
    ) -> None:
        self._state.clear()
        for key, wrapper in self._optimizers.items():
            for part, value in state.get(_label(*key), {}).items():
                if isinstance(value, Tensor):
                    value = own_part(self._model_parameters[key[0]], value)
                self._state[key][part] = wrapper.place_state(part, value, self._parameters[key[0]])
        tables: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for label in copies:
            kind, _, name = label.partition("/")
            if kind in ("master", "average"):
                like = self._parameters[name]
                value = own_part(self._model_parameters[name], copies[label])
                tables[kind][name] = torch.empty_like(like, dtype=value.dtype).copy_(value)
        self.masters.values = tables["master"]
        self.averages.restore(tables["average"])
        self.scale.restore(scale)

    def _follow_shards(self) -> None:
        """Give this rank's rows of each sharded parameter their part of its gradient."""
        for name, tensor in self._sharded.items():
            if (part := local_shard(tensor)) is not self._parameters[name]:
                self._parameters[name], self._selection = part, _Selection({}, {}, [])
            part.grad = None if tensor.grad is None else local_shard(tensor.grad)

    def _own_rows(self, frozen: Mapping[str, Rows]) -> dict[str, Rows]:
        found = {
            name: rows.in_shard(self._sharded[name]) if name in self._sharded else rows
            for name, rows in frozen.items()
        }
        return {name: rows for name, rows in found.items() if rows}

    def _select(self, assignments: Mapping[str, Assignment]) -> _Selection:
        if assignments != self._selection.assignments:
            groups: dict[object, _Group] = {}
            for name, given in assignments.items():
                own_ramp = name in self.thaws.rules and name
                key = (
                    id(given.optimizer),
                    given.phase,
                    given.factor,
                    given.decay,
                    given.l1,
                    own_ramp,
                )
                if (group := groups.get(key)) is None:
                    group = groups[key] = _Group(given, [], [], _sgd_gain(given.optimizer))
                group.names.append(name)
                group.keys.append((name, given.phase))
            parameters = {name: self._parameters[name] for name in assignments}
            self._selection = _Selection(dict(assignments), parameters, list(groups.values()))
        return self._selection

    def _rates_of(self, groups: list[_Group], steps: int) -> list[float]:
        rules = {id(group.given.optimizer): group.given.optimizer for group in groups}
        rates = {key: rule.rate(steps) for key, rule in rules.items()}
        return [
            rates[id(given.optimizer)] * given.factor * self.thaws.factor(names[0], steps)
            for given, names, *_ in groups
        ]

    def _require_same_shapes(self, parameters: Mapping[str, Tensor]) -> None:
        if list(map(_shape_of, parameters.values())) == list(map(self._shapes.get, parameters)):
            return
        for name, tensor in parameters.items():
            if (first := self._shapes.setdefault(name, tensor.shape)) != tensor.shape:
                if any(state for key, state in self._state.items() if key[0] == name):
                    raise PlanError(
                        f"{name} had shape {list(first)} and now has {list(tensor.shape)}, which "
                        "its optimizer state does not fit. Make a new Engine after resizing it."
                    )
                self._shapes[name] = tensor.shape

    def _target(self, name: str, given: Assignment) -> Tensor:
        """Return the parameter or its master copy, with the gradient."""
        tensor = self._parameters[name]
        gradient = tensor.grad
        assert gradient is not None
        if given.optimizer.master and tensor.dtype in HALVES:
            tensor = self.masters.follow(name, tensor)
            tensor.grad = gradient.float()
        return tensor

    def _optimize(
        self,
        targets: Mapping[str, Tensor],
        groups: list[_Group],
        rates: list[float],
        frozen_rows: Mapping[str, Rows],
    ) -> None:
        by_optimizer: dict[OptimizerWrapper, list[GroupUpdate]] = defaultdict(list)
        for (given, names, keys, _), rate in zip(groups, rates, strict=True):
            tensors, states = [targets[n] for n in names], [self._state[key] for key in keys]
            optimizer, update = (
                self._optimizers[keys[0]],
                GroupUpdate(tensors, states, rate, given.decay),
            )
            optimizer.prepare(update)
            for tensor in tensors if given.l1 else ():
                gradients.add_l1(tensor, given.l1)
            by_optimizer[optimizer].append(update)
        with ExitStack() as stack:
            for name in (name for name in frozen_rows if name in targets):
                state = self._state[name, self._selection.assignments[name].phase]
                stack.enter_context(keeping_rows(targets[name], frozen_rows[name], state))
            for optimizer, updates in by_optimizer.items():
                optimizer.step(updates)


def _sgd_rates(groups: list[_Group], rates: list[float]) -> dict[str, float]:
    """Return the rates of the parameters under SGD, times what momentum adds over later steps."""
    found: dict[str, float] = {}
    for group, rate in zip(groups, rates, strict=True):
        if group.sgd_gain is not None:
            found |= dict.fromkeys(group.names, rate * group.sgd_gain)
    return found


def _sgd_gain(rule: Optimizer) -> float | None:
    if rule.implementation not in (torch.optim.SGD, InnerSGD):
        return None
    momentum, dampening = (rule.arguments().get(key, 0) for key in ("momentum", "dampening"))
    return (1 - dampening) / max(1 - momentum, 0.01)


def _label(name: str, phase: str | None) -> str:
    return name if phase is None else f"{name}@{phase}"
