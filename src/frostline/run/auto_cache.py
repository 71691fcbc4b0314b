"""Turn the cache on where it saves time. That is judged from shapes and from the data, never from
timing or from what the cache holds, so a run decides the same when it is resumed."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import xxhash

from frostline.data.pipeline import Batch
from frostline.engine.executor import Inputs
from frostline.engine.managed import ManagedEngine
from frostline.engine.own_loss import own_loss
from frostline.fast.cache.features import FeatureCache
from frostline.fast.cache.settings import Cache, budget_of
from frostline.plan.adaptive_rules import SampleBlocks
from frostline.plan.decisions import Decision
from frostline.plan.rules import Freeze
from frostline.run.batches import Repeats
from frostline.run.job import Job

_LEAST_PARAMETERS = 20_000
_LEAST_FLOPS = 20e6  # For a sample with less work than this, a lookup is not much quicker.
_FLOPS_PER_BYTE = 50
_LEAST_HIT_RATE = 0.45  # A miss, computed alone, costs up to half as much again.
_MOST_KEYS, _KEY_BITS = 256, 48
_JUDGED_FROM_SHARE, _JUDGED_FROM_REPEATS = 1 / 3, 8
_LEAST_SHARE_OF_EXPECTED = 0.25


@dataclass
class _Lookups:
    """Counts how often the cache is asked for each of a small, fair sample of its keys."""

    stage: int = 0
    processes: int = 0
    updates: int = 0
    limit: int = 2**_KEY_BITS
    """The sample has the keys whose hash is below this."""
    counts: Counter[int] = field(default_factory=Counter)

    def add(self, computation: str, key: str) -> None:
        number = xxhash.xxh3_64_intdigest(f"{computation}{key}".encode()) % 2**_KEY_BITS
        if number < self.limit:
            self.counts[number] += 1
        while len(self.counts) > _MOST_KEYS:
            self.limit //= 2
            self.counts = Counter({n: c for n, c in self.counts.items() if n < self.limit})

    def fall_short_of(self, share: float) -> bool:
        """Return whether it is clear by now that far less than this share came back."""
        total = self.counts.total()
        is_clear = share >= _JUDGED_FROM_SHARE and share * total >= _JUDGED_FROM_REPEATS
        return is_clear and total - len(self.counts) < _LEAST_SHARE_OF_EXPECTED * share * total


class AutoCache:
    """Decides whether to cache, and again whenever the plan changes for a long time. If the
    keys then do not come back as the data promised, it gives up for the rest of the run."""

    def __init__(self, job: Job, engine: ManagedEngine, cache: Cache, first: Batch) -> None:
        self._job, self._engine, self._cache, self._first = job, engine, cache, first
        self._stages = engine.planner.turning_points(job.first_step)
        self._stage, self._decided, self._next_measurement = -1, 0, 0
        self._lookups = _Lookups()
        self._off_after: int | None = None

    def before_update(self) -> str | None:
        """Turn the cache on or off for the next update. Return a message if it was decided anew."""
        engine = self._engine
        if (decisions := engine.planner.decisions) and len(decisions.settled) != self._decided:
            self._follow(decisions.settled)
        if (stage := bisect_right(self._stages, engine.steps)) == self._stage:
            return None
        self._stage, executor = stage, engine.executor
        end = self._job.planned_step or self._job.last_step or math.inf
        updates = min([*self._stages[stage : stage + 1], end]) - self._stages[stage - 1]
        pays, why = self._decide(updates)
        executor.features = (executor.features or FeatureCache(self._cache)) if pays else None
        if (self._lookups.stage, self._lookups.processes) != (stage, engine.world_size):
            self._lookups = _Lookups(stage, engine.world_size)
        # Rank 0, which writes the checkpoints, judges for all. An older run never gives up.
        if executor.features and engine.communicator.is_main and executor.skips_rows:
            executor.features.on_lookup = self._lookups.add
        return f"Cache {'on' if pays else 'off'}: {why}." if executor.plan.frozen else None

    def count_update(self) -> bool:
        """Count an update whose forward passes are done. Return whether to give up after it."""
        lookups, features = self._lookups, self._engine.executor.features
        if not (features and features.on_lookup) or isinstance(self._repeats, str):
            return False
        lookups.updates += 1
        return lookups.fall_short_of(self._repeats.share(lookups.updates, lookups.processes))

    def give_up(self) -> str:
        """Turn the cache off for good, and return a message."""
        self._off_after, self._engine.executor.features = self._engine.steps, None
        return f"Cache off: {self._why_given_up()}."

    def state_dict(self) -> dict[str, Any]:
        if self._off_after is not None:
            return {"off_after": self._off_after}
        lookups = self._lookups
        return vars(lookups) | {"counts": sorted(lookups.counts.items())} if lookups.updates else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._off_after = state.get("off_after")
        if "counts" in state:
            self._lookups = _Lookups(**{**state, "counts": Counter(dict(state["counts"]))})

    def _follow(self, settled: list[Decision]) -> None:
        """Begin a stage at each decision, and at the next measurement. That one often freezes more,
        which makes what was cached until then useless."""
        steps = {step for made in settled for step in (made["step"], made["next"]) if step}
        self._stages = sorted({*self._stages, *steps})
        self._decided, self._next_measurement = len(settled), settled[-1]["next"] or 0

    def _why_given_up(self) -> str:
        return f"it did not hit, as the inputs were still new in update {self._off_after}"

    def _decide(self, updates: float) -> tuple[bool, str]:
        engine, plan = self._engine, self._engine.executor.plan
        parameters, rules = engine.model_index.parameters, engine.planner.rules
        if self._off_after is not None:
            return False, self._why_given_up()
        if engine.executor.fast is None:
            return False, "it needs the fast path"
        if engine.executor.device.type != "cpu":
            return False, "on an accelerator a lookup may cost more than it saves"
        if self._job.phases or any(isinstance(r, Freeze) and r.when is not None for r in rules):
            return False, "what is frozen may change at any update"
        if any(isinstance(rule, SampleBlocks) for rule in rules):
            return False, "what is frozen changes with each draw"
        if any(hold.dropout or hold.stats != "stored" for hold in plan.frozen.values()):
            return False, "the frozen part is not a fixed function of one sample"
        if sum(p.numel() for n, p in parameters.items() if n in plan.frozen) < _LEAST_PARAMETERS:
            return False, "the frozen part is too small to gain"
        if isinstance(repeats := self._repeats, str):
            return False, repeats
        if (hits := repeats.share(updates, engine.world_size)) < _LEAST_HIT_RATE:
            if engine.steps < self._next_measurement:
                return False, f"more may have settled by update {self._next_measurement}"
            return False, f"only {hits:.0%} of the samples would have been seen before"
        flops, read, stored = self._measure()
        if flops < max(_LEAST_FLOPS, _FLOPS_PER_BYTE * (read + stored)):
            return False, "too little frozen work depends on the input alone"
        size, budget = stored * repeats.distinct / (1 + self._cache.half), budget_of(self._cache)
        if (hits := hits * min(1, budget / size)) < _LEAST_HIT_RATE:
            return False, f"it would take {size / 1e9:.3g} GB, and may have {budget / 1e9:.3g}"
        lossy = ", in half precision (lossy)" if self._cache.half else ""
        return True, (
            f"{repeats.distinct:,} inputs, {min(size, budget) / 1e6:,.0f} MB of memory{lossy}; "
            f"about {hits:.0%} of the samples will skip the frozen part"
        )

    @cached_property
    def _repeats(self) -> Repeats | str:
        return self._job.batches.repeats(self._first, self._engine.world_size)

    def _measure(self) -> tuple[int, int, int]:
        """Return a sample's FLOPs saved, bytes hashed and bytes stored. Two passes with different
        seeds show whether the model itself makes its features random."""
        engine = self._engine
        try:
            inputs = engine.to_device(self._first.inputs)
            (targets,) = engine.to_device(Inputs((self._first.targets,))).args
            select = self._job.selection(targets) if self._job.loss else own_loss
            first, second = (engine.executor.estimate_cache(inputs, n, select) for n in (0, 1))
        except Exception:  # A model need not cope with the zeros that stand in for values.
            return 0, 0, 0
        finally:
            engine.clock.set_steps(engine.steps)
        if first != second:
            return 0, 0, 0
        steps = {digest: flops for crossing in first for digest, flops in crossing.steps.items()}
        read = max((crossing.read for crossing in first), default=0)
        stored = sum(crossing.stored * len(crossing.keys) for crossing in first)
        return sum(steps.values()), read, stored // self._first.size
