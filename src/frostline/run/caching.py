"""Turn the cache on where it pays. That is judged from shapes and from the data, never from timing,
so a run and its resumption decide alike."""

import math
from bisect import bisect_right
from functools import cached_property

from frostline.engine.engine import Engine
from frostline.fast.caching.features import Features
from frostline.fast.caching.settings import Cache
from frostline.plan.rules import Freeze
from frostline.run.feeds import Batch, Repeats
from frostline.run.job import Job

_LEAST_PARAMETERS = 20_000
_LEAST_FLOPS = 20e6  # Of a sample. Below this, a lookup is not much quicker than the work.
_FLOPS_A_BYTE = 50
_LEAST_HITS = 0.45  # A miss, computed alone, costs up to half as much again.


class Advisor:
    """Decides anew whenever `since` or `until` changes the plan."""

    def __init__(self, job: Job, engine: Engine, cache: Cache, first: Batch) -> None:
        self._job, self._engine, self._cache, self._first = job, engine, cache, first
        self._turns = engine._planner.turning_points(job.first_step)
        self._stage = -1

    def follow(self) -> str | None:
        """Before an update. Returns the decision, if there is a new one."""
        engine = self._engine
        if (stage := bisect_right(self._turns, engine.steps)) == self._stage:
            return None
        self._stage, executor = stage, engine._executor
        end = self._job.planned_step or self._job.last_step or math.inf
        updates = min([*self._turns[stage : stage + 1], end]) - self._turns[stage - 1]
        pays, why = self._verdict(updates)
        executor.features = (executor.features or Features(self._cache)) if pays else None
        return f"Cache {'on' if pays else 'off'}: {why}." if executor.plan.frozen else None

    def _verdict(self, updates: float) -> tuple[bool, str]:
        engine, plan = self._engine, self._engine._executor.plan
        parameters, rules = engine._inventory.parameters, engine._planner.rules
        if engine._executor.fast is None or engine._planner.autocast:
            return False, "it needs the fast path, without autocast"
        if self._job.phases or any(isinstance(r, Freeze) and r.when is not None for r in rules):
            return False, "what is frozen may change at any update"
        if any(hold.dropout or hold.stats != "stored" for hold in plan.frozen.values()):
            return False, "the frozen part is not a fixed function of one sample"
        if sum(p.numel() for n, p in parameters.items() if n in plan.frozen) < _LEAST_PARAMETERS:
            return False, "the frozen part is too small to gain"
        if isinstance(repeats := self._repeats, str):
            return False, repeats
        if (hits := repeats.share(updates, engine.world_size)) < _LEAST_HITS:
            return False, f"only {hits:.0%} of the samples would have been seen before"
        flops, read, stored = self._survey()
        if flops < max(_LEAST_FLOPS, _FLOPS_A_BYTE * (read + stored)):
            return False, "too little frozen work depends on the input alone"
        size, budget = stored * repeats.distinct / (1 + self._cache.half), self._cache._budget
        if (hits := hits * min(1, budget / size)) < _LEAST_HITS:
            return False, f"it would take {size / 1e9:.3g} GB, and may have {budget / 1e9:.3g}"
        lossy = ", in half precision (lossy)" if self._cache.half else ""
        return True, (
            f"{repeats.distinct:,} inputs, {min(size, budget) / 1e6:,.0f} MB of memory{lossy}; "
            f"about {hits:.0%} of the samples will skip the frozen part"
        )

    @cached_property
    def _repeats(self) -> Repeats | str:
        return self._job.feed.repeats(self._first, self._engine.world_size)

    def _survey(self) -> tuple[int, int, int]:
        """For a sample: FLOPs saved, bytes hashed and bytes stored. What the model itself makes
        random shows in two passes with different seeds."""
        engine = self._engine
        try:
            inputs = engine._placed(self._first.inputs)
            first, second = (engine._executor.survey(inputs, seed) for seed in (0, 1))
        except Exception:  # Its code need not cope with the zeros that stand in for values.
            return 0, 0, 0
        finally:
            engine._clock._set(engine.steps)
        if first != second:
            return 0, 0, 0
        steps = {digest: flops for crossing in first for digest, flops in crossing.steps.items()}
        read = max((crossing.read for crossing in first), default=0)
        stored = sum(crossing.stored * len(crossing.keys) for crossing in first)
        return sum(steps.values()), read, stored // self._first.size
