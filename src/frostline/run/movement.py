"""Measure how far each layer is from its start. This only reads, and never a wholly frozen layer.

Whether a layer moved at all is told by its bytes. The distance is estimated without a copy of the
layer, by a count sketch (Charikar, Chen and Farach-Colton, 2002): each element gets a fixed sign,
and is added to one of 1,021 sums. The distance between two sketches is that between their tensors,
exactly for up to that many elements, and beyond that with a standard error of about 2%. Every
element counts, so a change to one row of an embedding shows, which sampling would miss.
"""

import base64
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from frostline._torch_compat import class_of, submodules
from frostline.nn.graph import Graph
from frostline.plan.model_index import ModelIndex, parent_of
from frostline.plan.planner import Plan
from frostline.tensors.changes import ChangeTracker
from frostline.tensors.digests import whole_checksum
from frostline.tensors.shards import whole

FROZEN, UNMOVED, STATISTICS, MOVED = "frozen", "unmoved", "statistics", "moved"
"""These say what a layer did over some updates. A known distance takes the place of `MOVED`."""

_SKETCH_SIZE = 1021  # This is a prime, so that no layer's rows line up with it.
_BLOCK, _STRIDE = 128 * _SKETCH_SIZE, 7919


def layer_of(tensor: str, in_graph: bool) -> str:
    return tensor.partition(".")[0] if in_graph else parent_of(tensor)


def is_origin(value: Any) -> bool:
    """Return whether a value from a file has the form that `before_update` gives an origin."""
    try:
        return value["length"] >= 0 and len(base64.b64decode(value["sketch"])) == 4 * _SKETCH_SIZE
    except (TypeError, KeyError, ValueError):
        return False


class LayerMovement:
    def __init__(self, model_index: ModelIndex, origins: Mapping[str, Mapping[str, Any]]) -> None:
        """`origins` are those that `before_update` returned before the run was resumed."""
        self._model_index, self._origins = model_index, dict(origins)
        self._in_graph = isinstance(model_index.model, Graph)
        self._weights: dict[str, list[str]] = defaultdict(list)
        self._statistics: dict[str, list[str]] = defaultdict(list)
        for name, ref in model_index.refs.items():
            if ref.is_parameter or ref.role == "statistic":
                kept = self._weights if ref.is_parameter else self._statistics
                kept[layer_of(name, self._in_graph)].append(name)
        self._changes = ChangeTracker[str](whole_checksum)
        for names in self._statistics.values():
            self._changes.record(model_index.tensors(names))
        self._plans: set[Plan] = set()
        self._free: set[str] = set()  # These layers could train since the last `measure`.

    def describe_layers(self) -> dict[str, Any]:
        """Describe a graph's nodes in running order, or the modules with tensors or no children."""
        model, modules = self._model_index.model, self._model_index.modules
        layers: list[dict[str, Any]]
        if isinstance(model, Graph):
            nodes = [name for name in model.node_order if name not in model.input_names]
            layers = [{"name": name, "reads": model.node_inputs[name]} for name in nodes]
        else:
            holders = self._weights.keys() | self._statistics.keys()
            layers = [{"name": n} for n, m in modules.items() if n in holders or not submodules(m)]
        counted = set[int]()
        for layer in layers:
            name = layer["name"]
            layer["kind"] = class_of(modules[name]).__name__ if name in modules else "function"
            weights = [t for _, t in self._model_index.tensors(self._weights.get(name, ()))]
            layer["parameters"] = sum(tensor.numel() for tensor in weights)
            if tied := sum(tensor.numel() for tensor in weights if id(tensor) in counted):
                layer["tied"] = tied
            counted.update(map(id, weights))
        return {"graph": self._in_graph, "layers": layers}

    def before_update(self, plan: Plan) -> dict[str, Any]:
        """Start to follow the layers that this plan trains, and return the new ones' origins."""
        if plan in self._plans:
            return {}
        self._plans.add(plan)
        new = {}
        for layer, names in self._statistics.items():
            self._free |= set() if all(name in plan.frozen for name in names) else {layer}
        for layer, names in self._weights.items():
            if all(name in plan.frozen for name in names):
                continue
            self._free.add(layer)
            unseen = [name for name in names if name not in self._changes]
            self._changes.record(self._model_index.tensors(unseen))
            if layer not in self._origins:
                tensors = self._trainable(layer)
                text = base64.b64encode(sketch(tensors).astype("<f4").tobytes()).decode()
                new[layer] = {"length": _norm(tensors), "sketch": text}
        self._origins |= new
        return new

    def measure(self) -> dict[str, float | str]:
        """Return what each layer did since the last call. Those left out were frozen throughout."""
        found = {layer: self._state(layer) for layer in sorted(self._free)}
        self._plans, self._free = set(), set()
        return found

    def _state(self, layer: str) -> float | str:
        statistics_changed = self._has_changed(self._statistics.get(layer, ()))
        if not self._has_changed(self._weights.get(layer, ())):
            return STATISTICS if statistics_changed else UNMOVED
        origin, tensors = self._origins[layer], self._trainable(layer)
        start = np.frombuffer(base64.b64decode(origin["sketch"]), "<f4")
        share = distance(sketch(tensors), start) / (origin["length"] or _norm(tensors) or 1)
        return float(f"{share:.3g}") if math.isfinite(share) else MOVED

    def _has_changed(self, names: Iterable[str]) -> bool:
        followed = self._model_index.tensors(name for name in names if name in self._changes)
        return bool(self._changes.update(followed))

    def _trainable(self, layer: str) -> list[Tensor]:
        names = (n for n in self._weights[layer] if n not in self._model_index.untrainable)
        return [tensor for _, tensor in self._model_index.tensors(names)]


def sketch(tensors: Iterable[Tensor]) -> NDArray[np.float32]:
    """Return the tensors' sketch. Stored runs depend on these numbers. No generator is used."""
    sums, seen = np.zeros(_SKETCH_SIZE), 0
    for number, block in enumerate(_blocks(tensors)):
        start, count = number * _STRIDE % _BLOCK, len(block)
        signed = (block.float() * _signs()[start : start + count]).numpy()
        filled = count - count % _SKETCH_SIZE
        with np.errstate(all="ignore"):
            part = signed[:filled].reshape(-1, _SKETCH_SIZE).sum(0)
            part[: count - filled] += signed[filled:]
            sums += np.roll(part, seen)
        seen += count
    with np.errstate(all="ignore"):
        return sums.astype(np.float32)


def _norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(block.float().norm()) for block in _blocks(tensors)))


def distance(one: NDArray[np.float32], other: NDArray[np.float32]) -> float:
    with np.errstate(all="ignore"):
        return math.sqrt(np.square(one.astype(np.float64) - other).sum())


def _blocks(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        dense = whole(tensor).detach().cpu().to_dense()
        real = torch.view_as_real(dense) if dense.is_complex() else dense
        yield from real.reshape(-1).split(_BLOCK)


@cache
def _signs() -> Tensor:
    noise = np.frombuffer(hashlib.shake_128(b"frostline").digest(2 * _BLOCK // 8), np.uint8)
    return torch.from_numpy(np.unpackbits(noise).astype(np.float32) * 2 - 1)
