"""Translate a forward pass into a `Graph` that shares the workspace's memory.

Caffe2 lets an operator overwrite a blob, while a node has one value. So a blob's first writer is
named after it, and each later one has its type added: `conv1`, then `conv1_relu`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from frostline.caffe2._checked_op import CheckedOp
from frostline.caffe2._errors import NetError
from frostline.caffe2._modules import LAYERS, Blob, Operation
from frostline.caffe2._ops import Op
from frostline.caffe2._scoping import device_of
from frostline.caffe2._store import BlobStore
from frostline.caffe2._updates import RateBlob, UpdateSpec
from frostline.nn.graph import Graph
from frostline.plan.dataflow import ancestors
from frostline.plan.model_index import NameIndex
from frostline.plan.rules import Optimize
from frostline.plan.schedules import Schedule
from frostline.plan.selectors import Match, Selector

_RESERVED = {*dir(Graph(["x"], {}, ["x"])), "outputs"}


class NetGraph(Graph):
    """A graph that never copies a node's inputs, since no operator writes to them."""

    def _route(self, wanted: tuple[str, ...]) -> Any:
        is_new = wanted not in self._routes
        route = super()._route(wanted)
        if is_new:
            route.exposed.update(dict.fromkeys(route.exposed, ()))
        return route


@dataclass(frozen=True, repr=False)
class Tensors(Selector):
    """Chooses tensors by their exact names, however many."""

    names: tuple[str, ...]

    def __repr__(self) -> str:
        more = f" and {len(self.names) - 1} more" if len(self.names) > 1 else ""
        return f'"{self.names[0]}"{more}'

    def match(self, name_index: NameIndex) -> Match:
        chosen = frozenset(self.names).intersection(name_index.roles)
        return Match(chosen, lambda: frozenset(name_index.roles) - chosen)


class GraphInput(NamedTuple):
    blob: str
    reader: Op


class GraphBuilder:
    """Turns operators into the nodes of a graph.

    `trained` blobs become parameters and `fixed` ones buffers. A layer's tensors become one or the
    other, as in PyTorch. Every other blob that comes from outside is an input.
    """

    def __init__(
        self,
        ops: Iterable[Op],
        store: BlobStore,
        trained: Collection[str],
        fixed: Collection[str] = (),
    ) -> None:
        self._store, self._trained, self._fixed = store, trained, fixed
        self.before: list[CheckedOp] = []
        """Readers and counters are not nodes, and run before the graph."""
        self.inputs: dict[str, GraphInput] = {}
        self.nodes: dict[str, tuple[Any, ...]] = {}
        self.blobs: dict[str, str] = {}
        """Maps each node that computes something to its blob."""
        self.latest: dict[str, str] = {}
        """Maps each blob to the input or node that has its last value."""
        self.shared: dict[str, Tensor] = {}
        self.tensors: dict[str, Tensor] = {}
        """Maps a blob to the parameter or buffer that shares memory with its `shared` tensor."""
        self.keys: dict[str, str] = {}
        """Maps each blob in `tensors` to its first key in the `state_dict`."""
        self.auxiliary: list[tuple[CheckedOp, list[str]]] = []
        """Lists each operator with auxiliary outputs, with its node and the nodes it reads."""
        self.observers: list[tuple[CheckedOp, list[str | None]]] = []
        """Lists each operator that logs or saves values of the forward pass. With it is the node
        of each of its inputs, or None for one that is in the workspace."""
        self._auxiliary_blobs: set[str] = set()
        for op in ops:
            self._add(CheckedOp(op))

    def node_of(self, blob: str, reader: Op) -> str:
        if blob in self._auxiliary_blobs:
            raise NetError(
                f"{reader} reads {blob}, which is only for bookkeeping. Read it after "
                "AddGradientOperators, or fetch it."
            )
        if blob not in self.latest:
            name = self.latest[blob] = self._free_name(blob, "blob")
            if blob in self._trained or blob in self._fixed:
                value = self._share(blob, f"{name}.value", blob in self._trained, reader)
                self.nodes[name] = (Blob(value),)
            else:
                self.inputs[name] = GraphInput(blob, reader)
        return self.latest[blob]

    def graph(self, outputs: Sequence[str], pruned: bool = False) -> Graph:
        """Return a graph with these nodes as outputs. If `pruned`, it has only what they need."""
        kept: Collection[str] = {*self.inputs, *self.nodes}
        if pruned:
            kept = ancestors(outputs, lambda name: self.nodes.get(name, ())[1:])
        nodes = {name: node for name, node in self.nodes.items() if name in kept}
        return NetGraph([name for name in self.inputs if name in kept], nodes, outputs)

    def expose_sums(self) -> None:
        """Turn each sum of two terms into `torch.add`, which stochastic depth recognises."""
        for name, (module, *sources) in self.nodes.items():
            if isinstance(module, Operation) and module.kind == "Sum" and len(sources) == 2:
                self.nodes[name] = (torch.add, *sources)

    def keys_without_update(self, updates: Mapping[str, UpdateSpec]) -> tuple[str, ...]:
        parameters = (b for b, tensor in self.tensors.items() if isinstance(tensor, nn.Parameter))
        return tuple(self.keys[blob] for blob in parameters if blob not in updates)

    def optimize_rules(
        self,
        updates: Mapping[str, UpdateSpec],
        schedule_of: Callable[[RateBlob], Schedule],
        penalties: Mapping[tuple[str, str], float],
    ) -> list[Optimize]:
        """Return one rule for each group of parameters that are updated alike. `penalties` holds
        extra strengths by gradient blob and kind, which is "decay" or "l1"."""
        groups = defaultdict(list)
        for param, update in updates.items():
            decay, l1 = (penalties.get((update.grad, kind), 0.0) for kind in ("decay", "l1"))
            decay += update.decay_for(self.tensors[param])
            groups[update.spec, update.rate, decay, l1].append(self.keys[param])
        rules = []
        for (spec, rate, decay, l1), keys in groups.items():
            schedule = schedule_of(rate) if rate else None
            rules.append(Optimize(Tensors(tuple(keys)), spec.make_optimizer(schedule, decay, l1)))
        return rules

    def _add(self, checked: CheckedOp) -> None:
        op, kernel = checked.op, checked.kernel
        if op.outputs and not kernel.results:
            observed = {blob for observer, _ in self.observers for blob in observer.op.inputs}
            is_used = any(blob in self.latest for blob in (*op.inputs, *op.outputs))
            if is_used or observed.intersection(op.outputs):
                raise NetError(f"{op} changes state. Add it after AddGradientOperators.")
            self.before.append(checked)
            return
        if kernel.action:
            self._observe(checked)
        if not op.outputs:
            return
        is_layer = op.type in LAYERS and not any(self._is_computed(b) for b in op.inputs[1:])
        sources = [self.node_of(blob, op) for blob in op.inputs[: 1 if is_layer else None]]
        for blob, function in zip(op.outputs, checked.kernel.results, strict=False):
            name = self._free_name(blob, op.type.lower())
            if is_layer:
                function = self._layer(op, name, function)
            module = function if isinstance(function, nn.Module) else Operation(op.type, function)
            self.nodes[name] = (module, *sources)
            self.latest[blob], self.blobs[name] = name, blob
            self._auxiliary_blobs.discard(blob)
        if checked.kernel.auxiliary:
            self.auxiliary.append((checked, [self.latest[op.outputs[0]], *sources]))
            self._auxiliary_blobs.update(
                op.outputs[i] for i in checked.kernel.auxiliary if i < len(op.outputs)
            )

    def _observe(self, checked: CheckedOp) -> None:
        op, made = checked.op, (self.latest, self._auxiliary_blobs)
        nodes = [self.node_of(b, op) if any(b in m for m in made) else None for b in op.inputs]
        if op.outputs or any(nodes) or any(blob in self.tensors for blob in op.inputs):
            self.observers.append((checked, nodes))
        else:
            self.before.append(checked)

    def _is_computed(self, blob: str) -> bool:
        return blob in self.latest and (self.latest[blob] in self.blobs or blob not in self.tensors)

    def _layer(self, op: Op, name: str, function: Any) -> nn.Module:
        kind, attributes = LAYERS[op.type]
        tensors = [
            self._share(blob, f"{name}.{attribute}", not attribute.startswith("running"), op)
            for blob, attribute in zip(op.inputs[1:], attributes, strict=False)
        ]
        if op.type != "SpatialBN" and tensors[0].ndim < 2:
            raise NetError(f"{op}: {op.inputs[1]} has too few axes. Feed it the layer's weights.")
        return kind(function, *tensors)

    def _share(self, blob: str, key: str, trains: bool, reader: Op) -> Tensor:
        if blob not in self.tensors:
            tensor = self.shared[blob] = self._store.share(blob, device_of(reader.device))
            if trains and not tensor.is_floating_point():
                raise NetError(f"The parameter {blob} is {tensor.dtype}. Fill it with floats.")
            self.tensors[blob] = nn.Parameter(tensor) if trains else tensor.detach()
            self.keys[blob] = key
        return self.tensors[blob]

    def _free_name(self, blob: str, kind: str) -> str:
        base = blob.replace(".", "_")
        names = chain([base, f"{base}_{kind}"], (f"{base}_{kind}_{n}" for n in count(2)))
        taken = (_RESERVED, self.inputs, self.nodes)
        return next(name for name in names if not any(name in table for table in taken))
