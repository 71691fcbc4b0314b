"""Translate a forward pass into a `Graph` that shares the workspace's memory.

Caffe2 lets an operator overwrite a blob, while a node has one value. So a blob's first writer is
named after it, and each later one has its type added: `conv1`, then `conv1_relu`.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from frostline.caffe2._calls import Call
from frostline.caffe2._errors import NetError
from frostline.caffe2._modules import LAYERS, Blob, Operation
from frostline.caffe2._operators import OPERATORS, kernel_for
from frostline.caffe2._ops import Op
from frostline.caffe2._scoping import device_of
from frostline.caffe2._store import Store
from frostline.nn.graph import Graph, _Route
from frostline.plan.dataflow import ancestors
from frostline.plan.inventory import Catalog
from frostline.plan.selectors import Selector, _Verdict

_RESERVED = {*dir(Graph(["x"], {}, ["x"])), "outputs"}


class NetGraph(Graph):
    """No operator writes to its inputs, so none is given copies."""

    def _route(self, wanted: tuple[str, ...]) -> _Route:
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

    def _judge(self, catalog: Catalog) -> _Verdict:
        chosen = frozenset(self.names).intersection(catalog.roles)
        return _Verdict(chosen, frozenset(catalog.roles) - chosen)


class Input(NamedTuple):
    blob: str
    reader: Op


class Translation:
    """`trained` blobs become parameters and `fixed` ones buffers, as do the tensors of layers.
    Every other blob that comes from outside is an input."""

    def __init__(
        self, ops: Iterable[Op], store: Store, trained: Collection[str], fixed: Collection[str] = ()
    ) -> None:
        self._store, self._trained, self._fixed = store, trained, fixed
        self.before: list[Call] = []
        """Readers and counters, which run before the graph."""
        self.inputs: dict[str, Input] = {}
        self.nodes: dict[str, tuple[Any, ...]] = {}
        self.blobs: dict[str, str] = {}
        """For each node that computes something, its blob."""
        self.latest: dict[str, str] = {}
        """For each blob, the input or node with its last value."""
        self.shared: dict[str, Tensor] = {}
        self.held: dict[str, Tensor] = {}
        """By blob: the store's tensor, and the parameter or buffer in the same memory."""
        self.keys: dict[str, str] = {}
        """For each held blob, its first key in the `state_dict`."""
        self.notes: list[tuple[Call, list[str]]] = []
        """Operators with bookkeeping outputs, each with its node and those that it reads."""
        self._noted: set[str] = set()
        for op in ops:
            self._add(Call(op))

    def node_of(self, blob: str, reader: Op) -> str:
        if blob in self._noted:
            raise NetError(
                f"{reader} reads {blob}, which is only for bookkeeping. Read it after "
                "AddGradientOperators, or fetch it."
            )
        if blob not in self.latest:
            name = self.latest[blob] = self._free_name(blob, "blob")
            if blob in self._trained or blob in self._fixed:
                value = self._hold(blob, f"{name}.value", blob in self._trained, reader)
                self.nodes[name] = (Blob(value),)
            else:
                self.inputs[name] = Input(blob, reader)
        return self.latest[blob]

    def graph(self, outputs: Sequence[str], pruned: bool = False) -> Graph:
        """`outputs` are nodes. With `pruned`, what they do not need is left out."""
        kept: Collection[str] = {*self.inputs, *self.nodes}
        if pruned:
            kept = ancestors(outputs, lambda name: self.nodes.get(name, ())[1:])
        nodes = {name: node for name, node in self.nodes.items() if name in kept}
        return NetGraph([name for name in self.inputs if name in kept], nodes, outputs)

    def open_sums(self) -> None:
        """Make sums of two plain additions, which stochastic depth knows."""
        for name, (module, *sources) in self.nodes.items():
            if isinstance(module, Operation) and module.kind == "Sum" and len(sources) == 2:
                self.nodes[name] = (torch.add, *sources)

    def _add(self, call: Call) -> None:
        op = call.op
        if call.kernel.effect:
            if any(blob in self.latest for blob in (*op.inputs, *op.outputs)):
                raise NetError(f"{op} changes state. Add it after AddGradientOperators.")
            self.before.append(call)
            return
        is_layer = op.type in LAYERS and not any(self._is_computed(b) for b in op.inputs[1:])
        sources = [self.node_of(blob, op) for blob in op.inputs[: 1 if is_layer else None]]
        for blob, function in zip(op.outputs, call.kernel.results, strict=False):
            name = self._free_name(blob, op.type.lower())
            if is_layer:
                function = self._layer(op, name, function)
            module = function if isinstance(function, nn.Module) else Operation(op.type, function)
            self.nodes[name] = (module, *sources)
            self.latest[blob], self.blobs[name] = name, blob
            self._noted.discard(blob)
        if call.kernel.notes:
            self.notes.append((call, [self.latest[op.outputs[0]], *sources]))
            self._noted.update(op.outputs[i] for i in call.kernel.notes if i < len(op.outputs))

    def _is_computed(self, blob: str) -> bool:
        return blob in self.latest and (self.latest[blob] in self.blobs or blob not in self.held)

    def _layer(self, op: Op, name: str, function: Any) -> nn.Module:
        kind, attributes = LAYERS[op.type]
        tensors = [
            self._hold(blob, f"{name}.{attribute}", not attribute.startswith("running"), op)
            for blob, attribute in zip(op.inputs[1:], attributes, strict=False)
        ]
        if op.type != "SpatialBN" and tensors[0].ndim < 2:
            raise NetError(f"{op}: {op.inputs[1]} has too few axes. Feed it the layer's weights.")
        return kind(function, *tensors)

    def _hold(self, blob: str, key: str, trains: bool, reader: Op) -> Tensor:
        if blob not in self.held:
            tensor = self.shared[blob] = self._store.share(blob, device_of(reader.device))
            if trains and not tensor.is_floating_point():
                raise NetError(f"The parameter {blob} is {tensor.dtype}. Fill it with floats.")
            self.held[blob] = nn.Parameter(tensor) if trains else tensor.detach()
            self.keys[blob] = key
        return self.held[blob]

    def _free_name(self, blob: str, kind: str) -> str:
        base = blob.replace(".", "_")
        names = chain([base, f"{base}_{kind}"], (f"{base}_{kind}_{n}" for n in count(2)))
        taken = (_RESERVED, self.inputs, self.nodes)
        return next(name for name in names if not any(name in table for table in taken))


def results_of(ops: Iterable[Op]) -> list[str]:
    """The blobs whose last values nothing reads, bookkeeping aside."""
    unread: dict[str, None] = {}
    for op in ops:
        for blob in op.inputs:
            unread.pop(blob, None)
        results = len(kernel_for(op).results) if op.type in OPERATORS else 1
        unread |= dict.fromkeys(op.outputs[:results])
    return list(unread)
