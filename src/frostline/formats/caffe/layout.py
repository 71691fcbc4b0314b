"""A net in one state, as plain data: which value each layer reads, every shape, what is shared.

Layers and blobs have separate names in Caffe, and a blob may be written again in place. Here each
value has one name, that of the graph's node which gives it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch import nn

from frostline.codecs.caffe_grammar import V1_TYPES
from frostline.codecs.memory import memory_limit, too_much
from frostline.codecs.prototxt import Block, shown
from frostline.errors import FormatError, nearest, some
from frostline.formats.caffe.files import State, kept_layers
from frostline.formats.caffe.fillers import Shape
from frostline.formats.caffe.inputs import INPUT_TYPES, Given, input_shapes
from frostline.formats.caffe.kinds import KINDS, Meaning, Wanted
from frostline.nn.graph import Graph

_TYPES = (*INPUT_TYPES, *KINDS)
_OTHER_TYPES = """BatchReindex Bias Clip Crop ELU Embed Filter Log LSTM Parameter Python Reduction
    RNN SPP Swish Tile"""
_UNSUPPORTED = {name.lower() for name in (*V1_TYPES[1:], *_OTHER_TYPES.split())} - {
    name.lower() for name in _TYPES
}
_OWN_ATTRIBUTES = ("outputs", "layout", "save", "total_loss", "_harmless")
_RESERVED = {*dir(Graph), *vars(Graph(["x"], {}, ["x"])), *_OWN_ATTRIBUTES}


class Feeder(NamedTuple):
    """An Input or data layer."""

    block: Block
    type: str
    tops: Sequence[str]


class Layer(NamedTuple):
    block: Block
    type: str
    node: str
    meaning: Meaning
    bottoms: Sequence[str]
    passes: Sequence[bool]
    """For each bottom, whether `propagate_down` lets the gradient through."""
    tops: Sequence[str]

    def module(self) -> nn.Module:
        """A new one, without its blobs."""
        assert self.meaning.make is not None
        return self.meaning.make()

    @property
    def keys(self) -> list[str]:
        """Of its blobs, in the `state_dict`."""
        return [f"{self.node}.{blob.attribute}" for blob in self.meaning.blobs]


@dataclass
class Stored:
    """One blob, however many layers share it."""

    wanted: Wanted
    owner: Block
    keys: list[str] = field(default_factory=list)
    stated: dict[str, Block] = field(default_factory=dict)
    """By multiplier, a `param` that gives it."""
    unstated: bool = False
    """Whether a layer has it without giving an `lr_mult`."""

    def multiplier(self, name: str) -> float:
        return self.stated[name][name] if name in self.stated else 1.0


class Names:
    """Distinct names that a `Graph` takes, each as near to the file's as it can be."""

    def __init__(self, written: Iterable[str] = ()) -> None:
        self._written, self._taken = set(written), set(_RESERVED)
        self._tries: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = stem = wanted.replace(".", "_")
        while name in self._taken or (name != wanted and name in self._written):
            self._tries[stem] += 1
            name = f"{stem}_{self._tries[stem] + 1}"
        self._taken.add(name)
        return name


class Layout:
    """`data` stands in for the data layers' own sources."""

    def __init__(
        self, net: Block, state: State, given: Given | None = None, data: Path | None = None
    ) -> None:
        self.net, self.state = net, state
        self.feeders: list[Feeder] = []
        self.layers: list[Layer] = []
        self.stored: list[Stored] = []
        self.shapes: dict[str, Shape] = {}
        self.blobs: dict[str, str] = {}
        """The last value of each blob."""
        self.unread: dict[str, str] = {}
        """The same, for the net's outputs."""
        self.loss_weights: dict[str, float] = defaultdict(float)
        blocks = kept_layers(net, state)
        self.names = Names(block["name"] for block in blocks)
        self._shared: dict[str, Stored] = {}
        self._bytes, self._limit = 0, memory_limit()
        for block in blocks:
            if (kind := _type_of(block)) in INPUT_TYPES:
                self._add_feeder(block, kind, given or {}, data)
            else:
                self._add_layer(block, kind)
        if not self.feeders:
            raise net.error(None, f"no layer is left in phase {state.phase}. Check each include.")
        declared = [top for feeder in self.feeders for top in feeder.block["top"]]
        if odd := set(given or ()).difference(declared):
            raise FormatError(
                f"{net.path}: inputs names {some(sorted(map(str, odd)))}, but the inputs of this "
                f"net are {some(declared)}. Use those."
            )

    @property
    def inputs(self) -> list[str]:
        return [top for feeder in self.feeders for top in feeder.tops]

    @property
    def outputs(self) -> list[str]:
        """In the order of their blobs' names, as Caffe has them. A net may have none with names."""
        named = [self.unread[name] for name in sorted(self.unread)]
        return named or list(self.loss_weights) or list(self.shapes)[-1:]

    def phase_of(self, block: Block) -> str:
        return block["phase"] or self.state.phase

    def of_one_sample(self) -> "Layout | None":
        """The same net with a batch of one, unless it is tied to its batch size."""
        tops = ((f.block["top"], f.tops) for f in self.feeders)
        shapes = {n: self.shapes[v] for pair in tops for n, v in zip(*pair, strict=True)}
        if len({shape[:1] for shape in shapes.values()}) != 1:
            return None
        try:
            one = Layout(self.net, self.state, {n: (1, *shape[1:]) for n, shape in shapes.items()})
        except FormatError:
            return None
        pairs = zip(self.stored, one.stored, strict=True)
        return one if all(a.wanted.shape == b.wanted.shape for a, b in pairs) else None

    def reached(self) -> set[str]:
        """The nodes of the layers that the objective's gradient arrives at."""
        values, found = set(self.loss_weights), set()
        for layer in reversed(self.layers):
            kind = KINDS[layer.type]
            tops = [top in values for top in layer.tops[: 1 if kind.is_loss else None]]
            if any(tops):
                found.add(layer.node)
                apart = len(tops) == len(layer.bottoms)  # A convolution of several bottoms.
                for index, bottom in enumerate(layer.bottoms[: kind.differentiable]):
                    if layer.passes[index] and (not apart or tops[index]):
                        values.add(bottom)
        return found

    def _add_feeder(self, block: Block, kind: str, given: Given, data: Path | None) -> None:
        shapes = input_shapes(block, kind, given, data)
        values = [self.names.claim(top or "input") for top in block["top"]]
        self._write(block, values, shapes, is_loss=False)
        self.feeders.append(Feeder(block, kind, values))

    def _add_layer(self, block: Block, name: str) -> None:
        kind, tops = KINDS[name], block["top"]
        for side, counts in (("bottom", kind.bottoms), ("top", kind.tops)):
            if len(block[side]) not in counts:
                few = " or ".join(map(str, counts[:3]))
                raise block.error(
                    side,
                    f"{name} has {len(block[side])} of {side}. Give it "
                    f"{few if len(counts) < 4 else f'at least {counts[0]}'}.",
                )
        bottoms = [self._read(block, index) for index in range(len(block["bottom"]))]
        meaning = kind.read(block, [self.shapes[bottom] for bottom in bottoms])
        if name in ("Flatten", "Reshape") and tops == block["bottom"]:
            raise block.error("top", f"{name} cannot work in place. Give its top another name.")
        passes = block["propagate_down"] or [True] * len(bottoms)
        if len(passes) != len(bottoms):
            raise block.error(
                "propagate_down",
                f"it has {len(bottoms)} bottoms and {len(passes)} propagate_down. Give one for "
                "each bottom, or none.",
            )
        node = self.names.claim(block["name"] or (tops and tops[0]) or name)
        values = [node] * len(meaning.tops)
        if len(values) > 1 and name != "Split":
            values = [self.names.claim(f"{node}:{index}") for index in range(len(values))]
        self._write(block, values, meaning.tops, kind.is_loss)
        for bottom in set(block["bottom"]).difference(tops):
            self.unread.pop(bottom, None)
        layer = Layer(block, name, node, meaning, bottoms, passes, values)
        self._store(layer)
        self._require_memory(block, meaning.scratch)
        if meaning.make:
            self.layers.append(layer)

    def _read(self, block: Block, index: int) -> str:
        name = block["bottom"][index]
        if name not in self.blobs:
            raise block.error(
                "bottom",
                f"no layer above it in phase {self.state.phase} has the top {shown(name)}. "
                f"Nearest names: {nearest(name[:60], (blob[:60] for blob in self.blobs))}.",
                index,
            )
        return self.blobs[name]

    def _write(
        self, block: Block, values: Sequence[str], shapes: Sequence[Shape], is_loss: bool
    ) -> None:
        weights = block["loss_weight"] or [float(is_loss and not n) for n in range(len(values))]
        if len(weights) != len(values):
            raise block.error(
                "loss_weight",
                f"it has {len(values)} tops and {len(weights)} loss_weight. Give one for each "
                "top, or none.",
            )
        for value, shape, weight in zip(values, shapes, weights, strict=True):
            self.shapes[value] = shape
            self._require_memory(block, math.prod(shape))
            if weight:
                self.loss_weights[value] += weight
        for index, (top, value) in enumerate(zip(block["top"], values, strict=False)):
            in_place = block["bottom"][index : index + 1] == [top]
            if top in self.blobs and not (in_place and top in self.unread):
                cause = "has been read by another layer" if in_place else "is already a top above"
                raise block.error(
                    "top",
                    f"{shown(top)} {cause}, so it cannot be written here. Give this top another "
                    "name.",
                    index,
                )
            self.blobs[top] = self.unread[top] = value

    def _store(self, layer: Layer) -> None:
        block, blobs, specs = layer.block, layer.meaning.blobs, layer.block["param"]
        if len(specs) > len(blobs):
            raise block.error(
                "param",
                f"it has {len(blobs)} blobs and {len(specs)} param entries. Remove the others.",
                len(blobs),
            )
        for index, (wanted, key) in enumerate(zip(blobs, layer.keys, strict=True)):
            spec = specs[index] if index < len(specs) else block.inner("Param", block.line)
            if (stored := self._shared.get(spec["name"])) is None:
                self.stored.append(stored := Stored(wanted, block))
                self._bytes += 4 * math.prod(wanted.shape)
                if spec["name"]:
                    self._shared[spec["name"]] = stored
            _require_sharable(spec, stored, wanted)
            stored.keys.append(key)
            stored.unstated |= "lr_mult" not in spec
            for name in ("lr_mult", "decay_mult"):
                if name in spec and wanted.learns:
                    first = stored.stated.setdefault(name, spec)
                    if first[name] != spec[name]:
                        raise spec.error(
                            name,
                            f"the shared {shown(spec['name'])} has {name} {spec[name]:g} here and "
                            f"{first[name]:g} on line {first.lines[name][0]}. State it once.",
                        )

    def _require_memory(self, block: Block, elements: int) -> None:
        if (needed := max(self._bytes, 4 * elements)) > self._limit:
            raise block.error(
                None,
                f"it brings the net to {too_much(min(needed, 2**99), self._limit)}. Check its "
                "sizes, and those of the input.",
            )


def _type_of(block: Block) -> str:
    if block["type"].lower() in _UNSUPPORTED:
        raise block.error(
            "type",
            f"the type {block['type']} is not supported. Replace or remove this layer; the types "
            f"are {', '.join(sorted(_TYPES))}.",
        )
    return block.word("type", _TYPES)


def _require_sharable(spec: Block, stored: Stored, wanted: Wanted) -> None:
    owned = stored.wanted
    same_size = math.prod(owned.shape) == math.prod(wanted.shape)
    fits = same_size if spec["share_mode"] == "PERMISSIVE" else owned.shape == wanted.shape
    if not fits or owned.learns != wanted.learns:
        raise spec.error(
            "name",
            f"the shared {shown(spec['name'])} is its {wanted.attribute} of {list(wanted.shape)}, "
            f"but the {owned.attribute} of {list(owned.shape)} in {shown(stored.owner['name'])}. "
            "Make them alike, or give it another name.",
        )
