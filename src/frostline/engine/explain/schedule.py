"""Summarize what changes from step to step: phases, skipped branches and what rules add."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from torch import nn

from frostline.engine.dropblock_rates import DropBlockRates
from frostline.engine.stepper import Stepper
from frostline.errors import some
from frostline.nn.clock import RandomKey
from frostline.nn.graph import Graph
from frostline.nn.residual import Gate
from frostline.plan.decisions import sentence
from frostline.plan.model_index import parent_of
from frostline.plan.update_rules import EMA, Autocast, Clip, FrozenPrecision, LossScale

_NEARLY_ZERO = 0.01
_UPDATE_RULES = Clip, EMA, Autocast, FrozenPrecision, LossScale


class ScheduleSummary:
    def __init__(self, stepper: Stepper) -> None:
        self._executor = executor = stepper.executor
        self._planner, self._integrity = stepper.planner, stepper.integrity
        self._step = stepper.clock.steps
        self._gates: list[Gate] = []
        self.share: dict[nn.Module, float] = {}
        """For each module in a branch, the share of samples and updates in which it runs."""
        self.skipped: set[nn.Module] = set()
        """The modules that this update skips."""
        in_eval = {executor.model_index.modules[name] for name in executor.plan.evaluating}
        for site in executor.additions.sites:
            is_frozen = isinstance(site.module, Graph) and in_eval.issuperset(site.branches[0])
            if is_frozen or site.name in executor.plan.evaluating:
                continue
            for gate, members in zip(site.gates, site.branches, strict=True):
                self._gates.append(gate)
                modules = {module for member in members for module in member.modules()}
                self.share |= {m: self.share.get(m, 1) * gate.survival for m in modules}
                self.skipped |= modules if self._is_skipped(gate) else set()

    def facts(self) -> dict[str, Any]:
        return {
            "phase": self._executor.plan.phase,
            "phases": [self._phase(name) for name in self._planner.phases],
            "branches": [
                {
                    "name": gate.name,
                    "survival": gate.survival,
                    "per_sample": gate.per_sample,
                    "skipped": self._is_skipped(gate),
                    "skipped_updates": self._integrity.skipped[gate.name],
                }
                for gate in self._gates
            ],
            "drop_blocks": DropBlockRates(self._executor).rates(),
            "stop_gradients": list(self._executor.additions.cuts),
            "unreached": self._unreached(),
            "idle_channels": self._idle_channels(),
            "adaptive": self._adaptive(),
            "update_rules": [repr(r) for r in self._planner.rules if isinstance(r, _UPDATE_RULES)],
        }

    def _adaptive(self) -> dict[str, Any] | None:
        if (decisions := self._planner.decisions) is None:
            return None
        return {
            "rule": repr(decisions.rule),
            "summary": decisions.summary(),
            "stages": [stage.label for stage in decisions.stages],
            "decisions": deepcopy(decisions.in_force(self._step)),
        }

    def _unreached(self) -> list[str]:
        """Return the parameters that an `UpdateUnreached` decays, with or without a gradient."""
        plan = self._executor.plan
        given = ((name, plan.assignments.get(name)) for name in self._planner.unreached)
        return [n for n, a in given if n not in plan.frozen and a and (a.decay or a.l1)]

    def _idle_channels(self) -> dict[str, list[int]]:
        """Return the channels whose scale an L1 penalty has driven to nearly zero."""
        refs = self._executor.model_index.refs
        scopes = self._planner.assignments
        found = {
            parent_of(name): (ref.tensor.flatten().abs() < _NEARLY_ZERO).nonzero()[:, 0].tolist()
            for name, ref in refs.items()
            if ref.role == "norm_scale" and any(name in s and s[name].l1 for s in scopes)
        }
        return {name: channels for name, channels in found.items() if channels}

    def _is_skipped(self, gate: Gate) -> bool:
        if gate.per_sample or gate.clock is None:
            return False
        return not gate.is_open(RandomKey(gate.clock.seed, self._step, gate.name, 0, ()))

    def _phase(self, name: str) -> dict[str, Any]:
        plan = self._planner.decide(self._step, name, sure=False)
        live = {
            n: p for n, p in self._planner.model_index.parameters.items() if n not in plan.frozen
        }
        kinds = (plan.assignments[n] for n in live)
        return {
            "name": name,
            "train": ", ".join(map(repr, self._planner.phases[name].train)),
            "parameters": sum(parameter.numel() for parameter in live.values()),
            "optimizers": sorted({a.optimizer.kind + " (own)" * bool(a.phase) for a in kinds}),
            "updates": self._integrity.phases[name],
        }


def schedule_notes(data: dict[str, Any]) -> Iterator[str]:
    if data["update_rules"]:
        yield f"Also in force: {', '.join(data['update_rules'])}."
    if adaptive := data["adaptive"]:
        yield adaptive["summary"] + " None has settled so far." * (not adaptive["decisions"])
        yield from map(sentence, adaptive["decisions"])
    if data["unreached"]:
        yield (
            f"Warning: {some(data['unreached'])} will decay even though no loss reaches them "
            "(UpdateUnreached, as in Caffe). To keep them as they are, freeze them."
        )
    for name, channels in data["idle_channels"].items():
        listed = some(map(str, channels), most=16)
        yield f"Channels of {name} with a scale under {_NEARLY_ZERO}: {listed}."
    if data["stop_gradients"]:
        yield f"StopGradient: no gradient passes back through {some(data['stop_gradients'])}."
    if data["drop_blocks"]:
        rates = (f"{rate:.1%} at {name}" for name, rate in data["drop_blocks"].items())
        yield f"DropBlock now drops {some(rates)}."
