"""Check that frozen tensors still match the hashes in the ledger.

A write that PyTorch tracks, such as `load_state_dict`, is taken as meant: it is followed and
recorded. Any other change to a frozen tensor is a breach.

Hashing is rationed. A change to a new plan is always hashed and recorded. Phases come back every
few updates, so a return to a known plan is hashed only if that is cheap, or is due again.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from frostline._torch_compat import local_shard
from frostline.engine.executor import Executor, Inputs
from frostline.engine.watch import TensorWatch
from frostline.errors import FrozenChangedError, some
from frostline.plan.model_index import enclosing
from frostline.plan.planner import Plan
from frostline.plan.rows import Rows
from frostline.proof.ledger import Event, Ledger
from frostline.proof.probe import Fingerprint, changed_outputs, fingerprint
from frostline.tensors.changes import ChangeTracker
from frostline.tensors.digests import digest
from frostline.tensors.kernel_settings import without_tf32
from frostline.tensors.shards import whole
from frostline.tensors.storage import storage_of

# Routine checks are spaced so that they hash about this much an update.
_BYTES_PER_STEP = 2**20
_COST_PER_TENSOR = 2**14
_LEAST_INTERVAL_OFF_CPU = 100
_LEAST_INTERVAL_OF_RECORDS = 100


class _FrozenItem(NamedTuple):
    """Describes a frozen tensor, frozen rows of one, or one part of a packed weight."""

    name: str
    """The tensor's name. For a part it is that of its holder, which may be a module."""
    rows: Rows | None
    reason: str


class IntegrityChecker:
    def __init__(self, executor: Executor, steady: Plan, probe: Inputs | None, step: int) -> None:
        """`steady` is the plan without phases and `when`. The probe covers what that freezes."""
        self._executor, self._probe = executor, probe
        self._refs, self._packed = executor.model_index.refs, executor.model_index.packed
        self._packed_bytes = {key: part.read().nbytes for key, part in self._packed.items()}
        self._checksums: list[int] | None = None
        self.ledger = Ledger()
        self.allows_rewrites = True
        self.restart("start", steady, step)

    @property
    def count(self) -> int:
        """Return the number of frozen tensors whose digest is known."""
        return len(self._digests.signatures)

    def restart(self, event: Event, steady: Plan, step: int, **more: Any) -> None:
        """Take the model as it now is, and count phases and skipped branches from zero."""
        self._steady, self._last_check = steady, step
        self._digests = ChangeTracker[str](digest)
        self._recorded: set[str] = set()
        """The keys that the ledger's entries have as frozen."""
        self._unfrozen: set[str] = set()
        self._record_due: WeakKeyDictionary[Plan, int] = WeakKeyDictionary()
        self.phases: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        self._track_plan()
        self.ledger.add(event, step, self._record(step), self._free(), **self._reprobe(), **more)

    def follow(self, step: int, everything: bool = False) -> None:
        """Accept tracked writes to frozen tensors or, with `everything`, all of them."""
        keys = list(self._items) if everything else self._written()
        if not keys:
            return
        if not self.allows_rewrites:
            self._require_unwritten(keys, step)
        self._executor.follow({self._items[key].name for key in keys} & self._refs.keys())
        self._accept_writes()
        self._checksums = None
        new = self._digests.update(self._values(keys))
        if new or everything:
            self._recorded |= new.keys()
            self.ledger.add("rewrite", step, new, {}, **self._reprobe())

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        """Surround a pass, and call `end_pass` after it."""
        try:
            yield
        finally:
            self.end_pass(step)

    def end_pass(self, step: int) -> None:
        """Call this after a pass, even one that raised. A write that the guard has undone is
        accepted; one that it missed is a breach, and must not be taken for one of the user's."""
        if written := self._written():
            guarded = self._executor.guard.suspects
            self._require_unwritten(
                [k for k in written if self._items[k].name not in guarded], step
            )
            self._accept_writes()

    def must_follow_before_step(self, step: int) -> bool:
        """Return whether a write that was not followed would be taken for a breach: tensors are
        about to be hashed, or the optimizer's own write to some rows would hide it."""
        is_record_due = step >= self._record_due[self._executor.plan]
        is_check_due = step + 1 >= self._last_check + self._interval
        return is_record_due or is_check_due or bool(self._with_rows.changed())

    def count_update(self, phases: Iterable[str], skipped: Iterable[str]) -> None:
        for name in phases:
            self.phases[name] += 1
        for name in skipped:
            self.skipped[name] += 1
        self._with_rows.record()

    def check_if_due(self, step: int) -> None:
        if step + 1 >= self._last_check + self._interval:
            self._check_routinely(step + 1)
        if step >= self._record_due[self._executor.plan]:
            self.record(step)

    def check(self, step: int) -> dict[str, Any]:
        """Check all frozen tensors and the probe, and return the probe's part of an entry."""
        self._check_digests(step)
        if self._probe is None:
            return {}
        now = self._take_probe(self._probe)
        if moved := changed_outputs(self._probed, now):
            self.ledger.add("breach", step, {}, {}, probe=now)
            raise FrozenChangedError(
                f"At step {step}, frozen module {some(moved)} no longer gives the same output on "
                "the probe input, though its tensors are unchanged. Look for a changed attribute "
                "or hook; if the change is meant, call engine.refresh() after it."
            )
        return {"probe": now}

    def change(
        self, plan: Plan, steady: Plan, step: int, scheduled: bool, unfrozen: Collection[str]
    ) -> None:
        """Move the executor to another plan. A `scheduled` change is always recorded, and so are
        the names that the user has `unfrozen`, which the run's plan does not show."""
        known, items = self._digests.signatures, self._items_of(plan)
        thawed = [key for key in known if key not in items]
        is_lasting = steady is not self._steady
        if is_lasting and self._probe is not None:
            self.check(step)
        else:
            self._require_unchanged(thawed, step)
        free = {key: known[key] for key in thawed if key in self._recorded}
        self._digests.forget(thawed)
        self._recorded.difference_update(thawed)
        self._executor.apply(plan)
        self._steady, frozen = steady, {}
        self._track_plan()
        if (is_lasting and scheduled) or step >= self._record_due.get(plan, 0):
            frozen = self._record(step)
        elif self._updates_to_hash(items.keys() - known.keys()) < 1:
            self._hash_new()
        more = self._reprobe() if is_lasting else {}
        if unfrozen and (new := self._newly_unfrozen({*unfrozen}, steady)):
            more["unfrozen"] = new
        self._add_change(step, frozen, free, **more)

    def record(self, step: int, **more: Any) -> None:
        """Add these facts to the ledger, with the digests of all that is frozen and not in it."""
        self._add_change(step, self._record(step), {}, **more)

    def full_entry(self, step: int) -> dict[str, Any]:
        """Check, then return the fields of a ledger entry that covers every tensor."""
        more = self.check(step)
        self.record(step)
        counts = {"phases": self.phases, "skipped": self.skipped}
        more |= {key: dict(sorted(count.items())) for key, count in counts.items() if count}
        frozen = dict(self._digests.signatures)
        return {"step": step, "frozen": frozen, "free": self._free(), **more}

    def _newly_unfrozen(self, by_user: set[str], steady: Plan) -> list[str]:
        """Return the names that the ledger does not yet have as unfrozen. A thaw also frees a
        tensor's other names, and the buffers of the modules around it."""
        chosen = {id(ref.tensor) for name, ref in self._refs.items() if name in by_user}
        new = [
            name
            for name, ref in self._refs.items()
            if id(ref.tensor) in chosen or not (ref.is_parameter or name in steady.frozen)
            if name not in self._unfrozen
        ]
        self._unfrozen.update(new)
        return new

    def _add_change(
        self, step: int, frozen: dict[str, str], free: dict[str, str], **more: Any
    ) -> None:
        if frozen or free or more:
            more |= {"phase": phase} if (phase := self._executor.plan.phase) else {}
            self.ledger.add("change", step, frozen, free, **more)

    def _check_routinely(self, step: int) -> None:
        """Check all frozen items. Tensors that have the checksums with which they last passed need
        no new digest."""
        checksums = self._whole.checksums()
        if checksums is None or checksums != self._checksums:
            self._check_digests(step)
            self._checksums = checksums
        elif self._parts:
            self._require_unchanged(self._parts, step)
        self._last_check = step

    def _written(self) -> list[str]:
        return self._whole.changed() + self._with_rows.changed()

    def _accept_writes(self) -> None:
        self._whole.record()
        self._with_rows.record()

    def _check_digests(self, step: int) -> None:
        self._require_unchanged(self._digests.signatures, step)
        self._last_check = step
        self._hash_new()

    def _hash_new(self) -> None:
        self._digests.record(self._values(key for key in self._items if key not in self._digests))

    def _record(self, step: int) -> dict[str, str]:
        """Return the digests of frozen items that the ledger lacks, for the caller's entry."""
        self._hash_new()
        new = {k: d for k, d in self._digests.signatures.items() if k not in self._recorded}
        self._recorded |= new.keys()
        wait = max(self._interval, _LEAST_INTERVAL_OF_RECORDS)
        self._record_due[self._executor.plan] = step + wait
        return new

    def _track_plan(self) -> None:
        self._items = self._items_of(self._executor.plan)
        names = {key: item.name for key, item in self._items.items()}
        self._watched = {key: self._refs[name] for key, name in names.items() if name in self._refs}
        """The tensor of each item. The key of frozen rows is not their tensor's name."""
        rows = {key: ref for key, ref in self._watched.items() if self._items[key].rows}
        others = {key: ref for key, ref in self._watched.items() if key not in rows}
        self._whole, self._with_rows = TensorWatch(others), TensorWatch(rows)
        self._parts = [*rows, *(key for key in self._items if key in self._packed)]
        self._checksums = None
        self._interval = max(1, self._updates_to_hash(self._items))

    def _updates_to_hash(self, keys: Collection[str]) -> int:
        sizes = [self._packed_bytes[key] for key in keys if key in self._packed]
        tensors = [self._watched[key].tensor for key in keys if key not in self._packed]
        sizes += [
            0 if storage_of(local_shard(t)).has_parts else t.numel() * t.element_size()
            for t in tensors
        ]
        cost = sum(sizes) + _COST_PER_TENSOR * len(sizes)
        least = 0 if all(t.is_cpu for t in tensors) else _LEAST_INTERVAL_OFF_CPU
        return max(least, cost // _BYTES_PER_STEP)

    def _values(self, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield what the digests of these items cover."""
        for key in keys:
            if key in self._packed:
                yield key, self._packed[key].read()
            elif (ref := self._watched[key]).is_plain:
                rows = self._items[key].rows
                yield key, rows.read(whole(ref.tensor)) if rows else ref.tensor

    def _free(self) -> dict[str, str]:
        stored = self._executor.model_index.stored()
        return {name: digest(t) for name, t in stored.items() if name not in self._digests}

    def _require_unwritten(self, keys: list[str], step: int) -> None:
        """Check written items. With no digest any write is a breach, unless other rows train."""
        checked = [key for key in keys if key in self._digests or not self._items[key].rows]
        self._require_unchanged(checked, step)

    def _require_unchanged(self, keys: Iterable[str], step: int) -> None:
        if not (found := self._digests.changed(self._values(keys))):
            return
        self.ledger.add("breach", step, found, {})
        reason = self._items[next(iter(found))].reason
        remedy = "If that was meant, call engine.refresh() straight after the write."
        names = (key if len(key) < 200 else f"{self._items[key].name}[...]" for key in found)
        raise FrozenChangedError(
            f"At step {step}, frozen tensor {some(names)} is found changed, in spite of {reason}. "
            "Something outside the engine wrote to it, for instance through .data. "
            + (remedy if self.allows_rewrites else "Remove the write, or do not freeze it.")
        )

    def _reprobe(self) -> dict[str, Any]:
        if self._probe is None:
            return {}
        self._probed = self._take_probe(self._probe)
        return {"probe": self._probed}

    def _take_probe(self, probe: Inputs) -> dict[str, Fingerprint]:
        executor, plan = self._executor, self._steady
        modules = executor.model_index.modules
        changing = enclosing(name for name in self._refs if name not in plan.frozen)
        fixed = {n: modules[n] for n in modules if n in plan.evaluating and n not in changing}
        if not fixed:
            return {}
        with torch.inference_mode(False), torch.enable_grad(), without_tf32(executor.device):
            inputs = probe.map(Tensor.clone)
            given = inputs.args, inputs.kwargs
            found = fingerprint(fixed, given, lambda: executor.inspect(inputs, fast=True))
        self._accept_writes()
        return found

    def _items_of(self, plan: Plan) -> dict[str, _FrozenItem]:
        holder_of = self._executor.model_index.holder_of
        items = {name: _FrozenItem(name, None, hold.reason) for name, hold in plan.frozen.items()}
        items |= {k: _FrozenItem(holder_of(k), None, h.reason) for k, h in plan.packed.items()}
        return items | {p.rows.key(name): _FrozenItem(name, *p) for name, p in plan.parts.items()}
