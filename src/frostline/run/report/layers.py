"""List the network's layers for the report, and say which of them the ledger has as frozen."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from frostline.errors import some
from frostline.run.movement import layer_of
from frostline.run.report.run_data import RunData

STATES = {
    "frozen": "frozen throughout",
    "sometimes": "frozen for a time",
    "partly": "partly frozen",
    "trains": "never frozen",
    "breach": "in breach",
    "empty": "no tensors",
}
ROOT = "(model)"


@dataclass
class LayerInfo:
    name: str
    kind: str = ""
    parameters: int | None = None
    reads: Sequence[str] = ()
    tensors: list[str] = field(default_factory=list)
    state: str = "empty"
    tied: int = 0
    """This many of its parameters also belong to an earlier layer."""

    @property
    def own_parameters(self) -> int:
        return (self.parameters or 0) - self.tied


@dataclass(frozen=True)
class LayerGroup:
    """Holds neighbouring layers in one state, with the layers without tensors that follow them."""

    state: str
    layers: list[LayerInfo]

    @property
    def name(self) -> str:
        return range_name(self.layers)

    @property
    def parameters(self) -> int:
        return sum(layer.parameters or 0 for layer in self.layers)


def range_name(layers: Sequence[LayerInfo]) -> str:
    first, last = (layers[end].name or ROOT for end in (0, -1))
    return first if len(layers) == 1 else f"{first} … {last}"


def names_with(layers: Sequence[LayerInfo], tensors: set[str]) -> str:
    """Name the layers that have any of these tensors, with neighbours as a range."""
    runs = groupby((x for x in layers if x.tensors), lambda x: not tensors.isdisjoint(x.tensors))
    return some(range_name(list(run)) for holds, run in runs if holds)


def read_layers(run: RunData, breaches: Sequence[str]) -> list[LayerInfo]:
    """Return the layers and their states. A run without statistics has those in its ledger."""
    header = run.stats[0] if run.stats else {}
    found = {
        str(x["name"]): LayerInfo(
            str(x["name"]),
            x["kind"],
            int(x["parameters"]),
            x.get("reads", ()),
            tied=int(x.get("tied", 0)),
        )
        for x in header.get("layers", ())
    }
    frozen, free = ({n: 0 for entry in run.entries for n in entry[k]} for k in ("frozen", "free"))
    tensors, in_graph = defaultdict(list), header.get("graph", bool(run.record.get("network")))
    for key in frozen | free:
        whole = key.rpartition("[")[0]  # Frozen rows have their tensor's name before the [.
        tensors[layer_of(whole if whole in free else key, in_graph)].append(key)
    if not found:
        kinds = run.record.get("layers", {})
        place = {name: number for number, name in enumerate(kinds)}
        order = sorted(tensors, key=lambda name: (place.get(name, -1), _padded(name)))
        found = {name: LayerInfo(name, kinds.get(name, "").partition("(")[0]) for name in order}
    breach_text = f" {' '.join(breaches)} ".replace(", ", " ")
    for name, layer in found.items():
        layer.tensors = keys = tensors[name]
        always = [key in frozen and key not in free for key in keys]
        if any(f" {key} " in breach_text for key in keys if key in frozen):
            layer.state = "breach"
        elif any(key in frozen and key in free for key in keys):
            layer.state = "sometimes"
        elif keys:
            layer.state = "frozen" if all(always) else "partly" if any(always) else "trains"
    return list(found.values())


def groups(layers: Sequence[LayerInfo]) -> list[LayerGroup]:
    state, states = next((x.state for x in layers if x.tensors), "empty"), {}
    for layer in layers:
        states[layer.name] = state = layer.state if layer.tensors else state
    return [LayerGroup(s, list(run)) for s, run in groupby(layers, lambda x: states[x.name])]


def heights(layers: Sequence[LayerInfo]) -> list[int]:
    """Return each bar's height in percent, by the square root of its count of parameters."""
    most = max((layer.parameters or 0 for layer in layers), default=0) or 1
    return [
        100 if x.parameters is None else round(8 + 92 * math.sqrt(x.parameters / most))
        for x in layers
    ]


def arcs(layers: Sequence[LayerInfo]) -> Iterator[str]:
    """Yield SVG paths for edges that skip layers. A layer is 2 wide, and the picture 10 high."""
    place = {layer.name: 2 * number + 1 for number, layer in enumerate(layers)}
    for layer in layers:
        for start in (place[source] for source in layer.reads if source in place):
            if (width := place[layer.name] - start) > 2:
                depth = 2 + 11 * math.sqrt(width / 2 / len(layers))
                yield f"M{start} 0c0 {depth:.1f} {width} {depth:.1f} {width} 0"


def _padded(name: str) -> str:
    """Pad the numbers in a name, so that 9 sorts before 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)
