"""Copy the buffers that an update may change, into the memory that the last update used."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from frostline._torch_compat import foreach_copy, is_transformed
from frostline.engine.watch import TensorWatch
from frostline.engine.write_guard import Snapshot
from frostline.plan.members import TableCheck
from frostline.plan.model_index import ModelIndex
from frostline.plan.planner import Plan


class Statistics(NamedTuple):
    """Holds the running statistics that an update may move, as they were before it and are now."""

    before: dict[str, Tensor]
    now: dict[str, Tensor]

    @classmethod
    def of(cls, snapshots: Mapping[str, Snapshot]) -> "Statistics":
        before = {
            name: snapshot.values[0]
            for name, snapshot in snapshots.items()
            if snapshot.ref.role == "statistic" and snapshot.memory.is_floating_point()
            if snapshot.memory.numel()
        }
        return cls(before, {name: snapshots[name].ref.tensor for name in before})


class BufferCopies:
    """Takes snapshots of the buffers that are not frozen. Each `take` overwrites the last one's."""

    def __init__(self, model_index: ModelIndex) -> None:
        self._refs = model_index.refs
        self._plan: Plan | None = None

    def take(self, plan: Plan) -> tuple[dict[str, Snapshot], TensorWatch]:
        """Return the snapshots, and a watch on their buffers."""
        # A copy that is made in one of these modes cannot be written outside it, or the reverse.
        is_reusable = not (torch.is_inference_mode_enabled() or is_transformed())
        if plan is self._plan and is_reusable and self._is_in_place():
            self._copy_again()
        else:
            self._copy_anew(plan)
            self._plan = plan if is_reusable else None
        return dict(self._snapshots), self._watch

    def statistics(self, snapshots: Mapping[str, Snapshot], watch: TensorWatch) -> Statistics:
        """Return the statistics among an update's snapshots. While it has the watch that `take`
        gave, the snapshots are still those from `take`."""
        is_same = self._plan and watch is self._watch and not watch.moves
        return self._statistics if is_same else Statistics.of(snapshots)

    def _is_in_place(self) -> bool:
        self._watch.record()
        return not self._watch.moves

    def _copy_again(self) -> None:
        for copies, sources in self._by_type.values():
            foreach_copy(copies, sources)
        self._attribute_check.passes(self._copy_attributes)

    def _copy_attributes(self) -> bool:
        for module, attributes in self._attributes.items():
            attributes.clear()
            attributes.update(vars(module))
        return True

    def _copy_anew(self, plan: Plan) -> None:
        refs = {n: r for n, r in self._refs.items() if not (r.is_parameter or n in plan.frozen)}
        self._watch = TensorWatch(refs)
        self._snapshots: dict[str, Snapshot] = {}
        self._attributes: dict[nn.Module, dict[str, Any]] = {}
        for name, ref in refs.items():
            snapshot = Snapshot.of(ref)
            shared = self._attributes.setdefault(ref.module, snapshot.attributes)
            self._snapshots[name] = snapshot._replace(attributes=shared)
        self._attribute_check = TableCheck(map(vars, self._attributes))
        self._statistics = Statistics.of(self._snapshots)
        # A list is copied with one kernel only if all its tensors have one device and type.
        self._by_type: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for snapshot in self._snapshots.values():
            kind = snapshot.memory.device, snapshot.memory.dtype
            copies, sources = self._by_type.setdefault(kind, ([], []))
            copies.extend(snapshot.values)
            sources.append(snapshot.memory)
