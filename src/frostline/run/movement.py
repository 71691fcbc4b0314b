"""Follow how far each layer is from its start. This only reads, and never a wholly frozen layer.

Whether a layer moved at all is told by its bytes. Only the distance is an estimate.
"""

import base64
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from frostline.codecs.tensor_bytes import checksum
from frostline.nn.graph import Graph
from frostline.plan.decision import Plan
from frostline.plan.inventory import Inventory, parent_of
from frostline.run.sketch import SIZE, distance, length, sketch

FROZEN, UNMOVED, STATISTICS, MOVED = "frozen", "unmoved", "statistics", "moved"
"""What a layer did over some updates. A distance takes the place of `MOVED`, if it is known."""


def layer_of(tensor: str, in_graph: bool) -> str:
    return tensor.partition(".")[0] if in_graph else parent_of(tensor)


def is_origin(value: Any) -> bool:
    """Whether what was read from a file is as `Movement.meet` gave it."""
    try:
        return value["length"] >= 0 and len(base64.b64decode(value["sketch"])) == 4 * SIZE
    except (TypeError, KeyError, ValueError):
        return False


class Movement:
    def __init__(self, inventory: Inventory, origins: Mapping[str, Mapping[str, Any]]) -> None:
        """`origins` are those that `meet` gave before the run was resumed."""
        self._inventory, self._origins = inventory, dict(origins)
        self._in_graph = isinstance(inventory.model, Graph)
        self._weights: dict[str, list[str]] = defaultdict(list)
        self._statistics: dict[str, list[str]] = defaultdict(list)
        for name, slot in inventory.slots.items():
            if slot.is_parameter or slot.role == "statistic":
                kept = self._weights if slot.is_parameter else self._statistics
                kept[layer_of(name, self._in_graph)].append(name)
        self._weight_sums: dict[str, list[str]] = {}
        self._statistic_sums = {n: self._sums(names) for n, names in self._statistics.items()}
        self._plans: set[Plan] = set()
        self._free: set[str] = set()
        """Layers of which something was not frozen, since the last `measure`."""

    def network(self) -> dict[str, Any]:
        """A graph's nodes in running order, or else the modules with tensors or no children."""
        model, modules = self._inventory.model, self._inventory.modules
        layers: list[dict[str, Any]]
        if isinstance(model, Graph):
            nodes = [name for name in model._order if name not in model.input_names]
            layers = [{"name": name, "reads": model._wiring[name]} for name in nodes]
        else:
            holders = self._weights.keys() | self._statistics.keys()
            layers = [{"name": n} for n, m in modules.items() if n in holders or not m._modules]
        for layer in layers:
            name = layer["name"]
            layer["kind"] = type(modules[name]).__name__ if name in modules else "function"
            layer["parameters"] = sum(t.numel() for t in self._read(self._weights.get(name, ())))
        return {"graph": self._in_graph, "layers": layers}

    def meet(self, plan: Plan) -> dict[str, Any]:
        """Before an update is made under this plan. Returns the origins of newly thawed layers."""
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
            if layer not in self._weight_sums:
                self._weight_sums[layer] = self._sums(names)
            if layer not in self._origins:
                tensors = self._read(names)
                text = base64.b64encode(sketch(tensors).astype("<f4").tobytes()).decode()
                new[layer] = {"length": length(tensors), "sketch": text}
        self._origins |= new
        return new

    def measure(self) -> dict[str, float | str]:
        """What each layer did since the last call. Those left out were frozen all that time."""
        found = {layer: self._state(layer) for layer in sorted(self._free)}
        self._plans, self._free = set(), set()
        return found

    def _state(self, layer: str) -> float | str:
        adapted = self._has_changed(layer, self._statistics, self._statistic_sums)
        if not self._has_changed(layer, self._weights, self._weight_sums):
            return STATISTICS if adapted else UNMOVED
        origin, tensors = self._origins[layer], self._read(self._weights[layer])
        start = np.frombuffer(base64.b64decode(origin["sketch"]), "<f4")
        scale = origin["length"] or length(tensors) or 1
        share = distance(sketch(tensors), start) / scale
        return float(f"{share:.3g}") if math.isfinite(share) else MOVED

    def _has_changed(
        self, layer: str, names: Mapping[str, list[str]], sums: dict[str, list[str]]
    ) -> bool:
        if layer not in sums:
            return False
        before, sums[layer] = sums[layer], self._sums(names[layer])
        return before != sums[layer]

    def _sums(self, names: Iterable[str]) -> list[str]:
        return [checksum(tensor) for tensor in self._read(names)]

    def _read(self, names: Iterable[str]) -> list[Tensor]:
        return [self._inventory.slots[name].tensor for name in names]
