"""Measure which stages have settled, for the rule `FreezeSettled`.

The measure reads weights and not gradients, so it is the same whatever the optimizer, the clipping,
the loss scale or the number of batches in an update. A stage's distance from its start is estimated
from a fixed sample of its elements, which is all that is kept. It is read only when a measurement
is due, in one transfer from the device.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline._torch_compat import local_shard
from frostline.engine.distributed.strategy import Strategy
from frostline.plan.adaptive_rules import FreezeSettled
from frostline.plan.decisions import FORMAT, Decision, Decisions, Stage
from frostline.plan.planner import Plan, Planner
from frostline.tensors.shards import is_shard, own_rows
from frostline.tensors.transfers import on_host

_SAMPLE_SIZE, _JITTER = 2**14, 7919
_LEAST_INTERVAL_AS_SHARE = 1 / 8  # Over less, chance would outweigh a distance's growth.
_FALLEN_RATE, _LEAST_UPDATES_AT_FULL_RATE = 0.8, 100
_MEASURING = "measuring which stages have settled"


@dataclass
class _Progress:
    """Describes how far one stage has come. Checkpoints store the names of the fields."""

    updates: int = 0
    """It has trained in this many updates since its origin was sampled."""
    measured_after: int = 0
    distance: float = 0.0
    slow_since: int = 0
    """Its growth has been under the threshold since it had this many updates."""
    highest_rate: float = 0.0


class Settling:
    def __init__(self, planner: Planner, decisions: Decisions, strategy: Strategy) -> None:
        assert isinstance(decisions.rule, FreezeSettled)
        self._planner, self._decisions, self._strategy = planner, decisions, strategy
        self._rule, self._stages = decisions.rule, decisions.stages
        self._plan: Plan | None = None
        self._live: list[int] = []
        """These are the numbers of the stages that train under that plan."""
        self._start_again()

    def _start_again(self) -> None:
        self.origins: dict[int, Tensor] = {}
        self._updates, self._due = 0, self._rule.every
        self._progress = [_Progress() for _ in self._stages]

    def after_update(self, step: int, plan: Plan) -> Decision | None:
        """Count an update that was made under this plan, and return what has now settled."""
        first = sum(len(decision["stages"]) for decision in self._decisions.settled)
        if first >= len(self._stages):
            return None
        if plan is not self._plan:
            trains = (any(n not in plan.lasting for n in s.parameters) for s in self._stages)
            self._plan, self._live = plan, [number for number, on in enumerate(trains) if on]
        for number in self._live if self.origins else ():
            self._progress[number].updates += 1
        self._updates += 1
        if self._updates < self._due:
            return None
        samples = self._sample(range(first, len(self._stages)))
        # The origins are taken late, since an optimizer's first few steps are out of the ordinary.
        self.origins = self.origins or samples
        distances = self._strategy.communicator.run_on_main(
            _MEASURING, lambda: [_distance(t, self.origins[n]) for n, t in samples.items()]
        )
        self._due += self._interval(self._updates - self._rule.every)
        growths = [self._measure(n, d, step) for n, d in zip(samples, distances, strict=True)]
        return self._decide(step, first, growths) if step >= self._rule.since else None

    def state(self) -> dict[str, Any]:
        progress = [asdict(each) for each in self._progress]
        return {"updates": self._updates, "due": self._due, "progress": progress}

    def restore(self, state: Mapping[str, Any], origins: Mapping[int, Tensor]) -> None:
        """Go on from a saved state, or start again if that was measured on other stages."""
        self._start_again()
        sizes = [sum(self._counts(stage).values()) for stage in self._stages]
        is_alike = len(state.get("progress", ())) == len(sizes)
        if is_alike and all(len(origin) == sizes[n] for n, origin in origins.items()):
            self.origins = {number: origin.clone() for number, origin in origins.items()}
            self._updates, self._due = state["updates"], state["due"]
            self._progress = [_Progress(**fields) for fields in state["progress"]]

    def _interval(self, updates: int) -> int:
        return max(self._rule.every, int(updates * _LEAST_INTERVAL_AS_SHARE))

    def _measure(self, number: int, distance: float, step: int) -> float | None:
        """Note a stage's distance, and return its growth if it has settled."""
        old = self._progress[number]
        if (updates := old.updates) < old.measured_after + self._interval(old.measured_after):
            return None
        growth, rate = math.inf, self._rate(self._stages[number], step - 1)
        if 0 < old.distance < math.inf and 0 < distance < math.inf:
            exact = math.log(distance / old.distance) / math.log(updates / old.measured_after)
            growth = round(abs(exact), 4)
        is_slow = growth < self._rule.threshold
        since, highest = old.slow_since if is_slow else updates, max(rate, old.highest_rate)
        self._progress[number] = _Progress(updates, updates, distance, since, highest)
        # At its full rate a run may only be on a plateau, so there the slow pace has to last.
        has_lasted = updates >= max(2 * since, _LEAST_UPDATES_AT_FULL_RATE)
        return growth if is_slow and (has_lasted or rate <= _FALLEN_RATE * highest) else None

    def _rate(self, stage: Stage, step: int) -> float:
        scopes = self._planner.assignments
        given = (scope[name] for name in stage.parameters for scope in scopes if name in scope)
        return next((float(each.optimizer.rate(step)) for each in given), 0.0)

    def _decide(self, step: int, first: int, growths: list[float | None]) -> Decision | None:
        """Freeze the settled stages at the bottom, but little over half of those that still train:
        the others then get an interval in which to make up for them."""
        waiting = [n for n in range(first, len(self._stages)) if not self._is_passed_over(n, step)]
        end = first
        for number in waiting[: len(waiting) // 2 + 1]:
            if growths[number - first] is None or not self._leaves_training(number + 1, step):
                break
            end = number + 1
        if end == first:
            return None
        growths = growths[: end - first]
        figures = ", ".join(f"{growth:.2f}" for growth in growths if growth is not None)
        reason = f"the growth of the distance from the start fell to {figures}"
        return {
            "format": FORMAT,
            "step": step,
            "stages": [stage.label for stage in self._stages[first:end]],
            "reason": f"{reason}, which is under {self._rule.threshold:g}",
            "growth": growths,
            "next": step + self._due - self._updates if end <= waiting[-1] else None,
        }

    def _is_passed_over(self, number: int, step: int) -> bool:
        """Return whether a stage is frozen for good, or has trained without moving at all."""
        progress, planner = self._progress[number], self._planner
        if progress.measured_after and not progress.distance:
            return True
        plans = map(planner.certain, planner.turning_points(step))
        return all(n in plan.frozen for plan in plans for n in self._stages[number].parameters)

    def _leaves_training(self, count: int, step: int) -> bool:
        """Return whether each plan to come has something to train besides this many stages."""
        planner = self._planner
        names = frozenset[str]().union(*(stage.names for stage in self._stages[:count]))
        return not any(
            plan.training and names.issuperset(plan.training)
            for later in planner.turning_points(step)
            for plan in (planner.certain(later, phase) for phase in planner.phases or [None])
        )

    def _counts(self, stage: Stage) -> dict[str, int]:
        """Return how many of each parameter's elements are in the stage's sample."""
        sizes = {n: t.numel() for n, t in self._planner.model_index.tensors(stage.parameters)}
        total = max(_SAMPLE_SIZE, sum(sizes.values()))
        return {name: -(-size * _SAMPLE_SIZE // total) for name, size in sizes.items() if size}

    def _sample(self, numbers: range) -> dict[int, Tensor]:
        """Return the stages' samples on the host. They do not depend on how a model is sharded."""
        refs, communicator = self._planner.model_index.refs, self._strategy.communicator
        counts = [self._counts(self._stages[number]) for number in numbers]
        is_adding = self._strategy.is_sharded and communicator.world_size > 1
        gives_whole = communicator.is_main or not is_adding
        parts = [
            _elements(refs[name].tensor, count, gives_whole)
            for stage in counts
            for name, count in stage.items()
        ]
        flat = torch.cat([torch.zeros(0, device="cpu"), *on_host(parts)])
        if is_adding:
            self._strategy.wait(_MEASURING)
            communicator.all_reduce(flat)()
        samples = flat.split([sum(stage.values()) for stage in counts])
        return {number: part.clone() for number, part in zip(numbers, samples, strict=True)}


def _elements(tensor: Tensor, count: int, gives_whole: bool) -> Tensor:
    """Return one element from each of `count` equal stretches, or zero where another rank gives it.
    Checkpoints depend on these places."""
    size, numbers = tensor.numel(), torch.arange(count, device="cpu")
    places = numbers * size // count + numbers * _JITTER % (size // count)
    own = local_shard(tensor).detach().to_dense().reshape(-1)
    if is_shard(tensor):
        places -= own_rows(tensor).start * (size // len(tensor))
    is_ours = (places >= 0) & (places < len(own)) & (gives_whole or is_shard(tensor))
    before, given = int((places < 0).sum()), own[places[is_ours].to(own.device)]
    return torch.nn.functional.pad(given.real.float(), (before, count - before - len(given)))


def _distance(one: Tensor, other: Tensor) -> float:
    with np.errstate(all="ignore"):
        return math.sqrt(np.square(one.double().numpy() - other.double().numpy()).sum())
