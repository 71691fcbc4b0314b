"""All-reduce gradients across ranks that each hold the whole model.

The ranks first tell each other which gradients they have, and then sum those that any has. So
what is frozen, skipped or unused everywhere sends nothing, and the set may change at every update.

A rank that knows its last backward pass asks for an early round, with the gradients it expects.
The others join in from wherever they are. The final round, in `step`, has the real gradients, and
sends what the early one missed.
"""

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import or_
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from frostline.engine.distributed import agreement
from frostline.engine.distributed.buckets import GradientBuckets, sparse_sum
from frostline.engine.distributed.communicator import Message
from frostline.engine.distributed.strategy import Strategy
from frostline.engine.enforcement import FreezeEnforcer
from frostline.engine.plan_history import leaves_of
from frostline.engine.update import PendingUpdate
from frostline.plan import descriptions, rng
from frostline.plan.planner import Plan, Planner
from frostline.plan.rows import Rows
from frostline.plan.rules import Rules
from frostline.tensors.changes import ChangeTracker, content_key
from frostline.tensors.shards import is_shard
from frostline.tensors.storage import version_key
from frostline.tensors.transfers import has_float64, on_host, send

_UPDATING = "making an update"
_UPDATES_BETWEEN_COMPARISONS = 100


class DataParallel(Strategy):
    """Keeps a whole replica in each process. Rank 0 saves alone, so after each exchange it must
    be able to fetch the random generators of the others."""

    def prepare(self, model: nn.Module, rules: Rules, step: int, seed: int) -> tuple[Planner, int]:
        self._planner, _ = super().prepare(model, rules, step, seed)
        self._index = model_index = self._planner.model_index
        self._parameters, self._refs = model_index.parameters, model_index.refs
        self._replicated = [name for name, ref in self._refs.items() if not is_shard(ref.tensor)]
        self._bits = {name: 1 << number for number, name in enumerate(self._refs)}
        self._summaries: WeakKeyDictionary[Plan, str] = WeakKeyDictionary()
        self._early: GradientBuckets | None = None
        return self._planner, agreement.broadcast_model(self.communicator, model_index, seed)

    def start(self, enforcer: FreezeEnforcer, doing: str) -> None:
        self._enforcer = enforcer
        self._post_generators()
        self._contents: ChangeTracker[str] | None = None
        """It has the other buffers as all ranks have them, unless that may have changed."""
        self.end_step()
        self.communicator.exchange(doing)

    def end_step(self) -> None:
        """Record the tensors, which are now the same on all ranks."""
        self._versions = ChangeTracker(version_key, self._index.tensors(self._replicated))
        names = self._other_buffers()
        if self._contents is None or list(self._contents.signatures) != names:
            tensors = on_host([self._refs[name].tensor for name in names])
            self._contents = ChangeTracker(content_key, zip(names, tensors, strict=True))

    def during_backward(self, loss: Tensor, step: int, last: bool) -> AbstractContextManager[None]:
        if not last:
            return nullcontext()
        plan, leaves = self._enforcer.plan, leaves_of(loss)
        awaited = {name for name, p in self._parameters.items() if id(p) in leaves}
        awaited -= plan.frozen.keys()
        expected = [
            name
            for name, tensor in self._parameters.items()
            if name in awaited or tensor.grad is not None
            if name not in plan.parts and not getattr(self._refs[name].module, "sparse", False)
        ]
        messages = self._exchange(step, early=self._mask(expected))
        return self._start_early(messages).during_backward(awaited)

    def reduce(
        self, update: PendingUpdate, step: int, ours: Message, after_writes: Callable[[], None]
    ) -> list[Message]:
        self._post_generators()
        while True:
            messages = self._exchange(step, **self._report(update), **ours)
            if not any("early" in message for message in messages):
                break
            self._start_early(messages).send_all()
        is_compared = step % _UPDATES_BETWEEN_COMPARISONS == 0
        if is_compared or any("others" in message for message in messages):
            self._contents = None
        early, self._early = self._early, None
        sums = dict(early.results()) if early else {}
        names = self._union(messages, "have")
        sums |= {n: total for n in names if (total := self._summed_already(n)) is not None}
        sparse = set(self._union(messages, "sparse"))
        stale = set(self._union(messages, "stale"))
        late = [n for n in names if n not in sparse and (n not in sums or n in stale)]
        rest = self._buckets(late)
        rest.send_all()
        sums |= rest.results()
        sums |= {
            n: sparse_sum(self.communicator, self._parameters[n]) for n in names if n in sparse
        }
        owners = {
            name: self._planner.decide(step, phase or None)
            for message in reversed(messages)
            for phase, mask in message.get("phases", {}).items()
            for name in self._names(mask)
        }
        rows = [
            (name, Rows(tuple(map(tuple, runs))))
            for message in messages
            for name, runs in message.get("rows", {}).items()
        ]
        plan = self._enforcer.plan
        update.set_reduced(
            {name: (sums[name], owners.get(name, plan)) for name in names},
            rows,
            sum(message["weight"] for message in messages),
        )
        agreement.equalize(self.communicator, self._refs, messages, "written")
        after_writes()
        return messages

    def sync_buffers(self, messages: Sequence[Message], step: int) -> None:
        """Give a statistic its mean over the ranks that moved it, and a count its maximum. Other
        buffers are those of the lowest rank that changed them. Now and then all that trains is
        compared too, since PyTorch does not track a write through `.data`."""
        movers = [set(self._names(message.get("moved", "0"))) for message in messages]
        if names := self._union(messages, "moved"):
            self._average(names, movers)
        agreement.equalize(self.communicator, self._refs, messages, "others")
        if step % _UPDATES_BETWEEN_COMPARISONS == 0:
            live = {n: s for n, s in self._refs.items() if n not in self._enforcer.plan.frozen}
            agreement.copy_from_main(self.communicator, live, "comparing tensors")

    def _summed_already(self, name: str) -> Tensor | None:
        """Return the sum of a gradient over the ranks, if the backward passes have made it."""
        return None

    def _post_generators(self) -> None:
        self.communicator.post(lambda: rng.capture(self._index.devices()))

    def _other_buffers(self) -> list[str]:
        """Return the buffers that are neither frozen nor a norm's statistics."""
        return [
            name
            for name, ref in self._refs.items()
            if not ref.is_parameter and ref.role != "statistic"
            if name not in self._enforcer.plan.frozen
        ]

    def _average(self, names: Sequence[str], movers: Sequence[Container[str]]) -> None:
        """Average in float64, so that values that all ranks share stay as they are. For a device
        that lacks the type, that is done on the host."""
        rank, world_size = self.communicator.rank, self.communicator.world_size
        tensors = [self._refs[name].tensor.data for name in names]
        devices, parts = {tensor.device for tensor in tensors}, []
        stays = len(devices) == 1 and has_float64(*devices)
        for name, tensor in zip(names, tensors if stays else on_host(tensors), strict=True):
            floats = tensor.is_floating_point()
            part = tensor.new_zeros(
                1 if floats else world_size, tensor.numel(), dtype=torch.float64
            )
            if name in movers[rank]:
                part[0 if floats else rank] = tensor.flatten()
            parts.append(part.flatten())
        flat = torch.cat(parts)
        self.communicator.all_reduce(flat)()
        totals = flat.split([len(part) for part in parts])
        for name, tensor, total in zip(names, tensors, totals, strict=True):
            if tensor.is_floating_point():
                value = total.view(tensor.shape) / sum(name in moved for moved in movers)
            else:
                value = total.view(world_size, *tensor.shape).amax(0)
            tensor.copy_(send(value.to(tensor.dtype), tensor.device))

    def _report(self, update: PendingUpdate) -> Message:
        plan, refs = self._enforcer.plan, self._refs
        gradients = {n: p.grad for n, p in self._parameters.items() if p.grad is not None}
        sparse = {n for n, g in gradients.items() if g.is_sparse and g.sparse_dim() == 1}
        phases: dict[str, list[str]] = {}
        for name, owner in update.gradient_plans().items():
            if owner.phase != plan.phase:
                phases.setdefault(owner.phase or "", []).append(name)
        others, known = self._other_buffers(), self._contents or ChangeTracker(content_key)
        buffers = zip(others, on_host(list(map(update.committed_value, others))), strict=True)
        fields = {
            "have": self._mask(gradients),
            "stale": self._mask(self._early.stale() if self._early else ()),
            "sparse": self._mask(sparse),
            "moved": self._mask(update.moved_statistics(plan)),
            "phases": {phase: self._mask(names) for phase, names in phases.items()},
            "rows": {
                name: rows.runs
                for name, rows in update.frozen_rows(plan).items()
                if name not in plan.parts or rows != plan.parts[name].rows
            },
            "others": known.changed(buffers),
            "written": {name: content_key(refs[name].tensor) for name in self._written()},
        }
        return {k: v for k, v in fields.items() if v and v != "0"}

    def _written(self) -> Iterable[str]:
        """Return what someone else wrote to since the last update, perhaps on this rank only."""
        frozen, guarded = self._enforcer.plan.frozen, self._enforcer.guard.suspects
        names = (n for n in self._replicated if self._refs[n].is_parameter or n in frozen)
        unguarded = self._index.tensors(name for name in names if name not in guarded)
        return self._versions.changed(unguarded)

    def _exchange(self, step: int, **content: Any) -> list[Message]:
        plan, planner = self._enforcer.plan, self._planner
        if plan not in self._summaries:
            self._summaries[plan] = agreement.summary(descriptions.describe_plan(planner, plan))
        ours = agreement.summary([step, self._summaries[plan], descriptions.rates(plan, step)])
        messages = self.communicator.exchange(_UPDATING, plan=ours, **content)
        if not any("early" in message for message in messages):
            plans = [message["plan"] for message in messages]
            agreement.require_same(
                self.communicator, plans, lambda: self._describe(step), "the plan"
            )
        return messages

    def _describe(self, step: int) -> Message:
        plan = self._enforcer.plan
        fields = {"the count of updates": f"is {step}"}
        return fields | descriptions.describe_plan(self._planner, plan, step)

    def _start_early(self, messages: Sequence[Message]) -> GradientBuckets:
        if self._early:
            self._early.results()
        self._early = self._buckets(self._union(messages, "early", "have"))
        return self._early

    def _buckets(self, names: Iterable[str]) -> GradientBuckets:
        return GradientBuckets(self.communicator, {name: self._parameters[name] for name in names})

    def _union(self, messages: Sequence[Message], *keys: str) -> list[str]:
        masks = (int(message.get(key, "0"), 16) for message in messages for key in keys)
        return self._names(f"{functools.reduce(or_, masks):x}")

    def _mask(self, names: Iterable[str]) -> str:
        return f"{sum(self._bits[name] for name in names):x}"

    def _names(self, mask: str) -> list[str]:
        bits = int(mask, 16)
        return [name for name, bit in self._bits.items() if bits & bit] if bits else []
