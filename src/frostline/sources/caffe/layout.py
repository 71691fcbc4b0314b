"""Describe a net in one state as plain data: what each layer reads, every shape, what is shared.

Layers and blobs have separate names in Caffe, and a blob may be written again in place. Here each
value has one name, that of the graph's node which gives it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import nn

from frostline.codecs.caffe_forks import fork_of
from frostline.codecs.caffe_grammar import BVLC_TYPES, foreign_type
from frostline.codecs.memory import memory_limit, too_much
from frostline.codecs.prototxt import Block, quoted
from frostline.errors import FormatError, nearest, some
from frostline.nn.graph import Graph
from frostline.plan.dataflow import ancestors
from frostline.sources.caffe.files import State, kept_layers
from frostline.sources.caffe.fillers import Shape
from frostline.sources.caffe.inputs import INPUT_TYPES, LIKE_INPUT, BatchShape, Given, input_shapes
from frostline.sources.caffe.layer_types import KINDS, BlobSpec, LayerSpec
from frostline.sources.caffe.python_layers import PythonLayers, python_spec

_TYPES = tuple(dict.fromkeys((*INPUT_TYPES, *KINDS)))
_UNSUPPORTED = BVLC_TYPES - {name.lower() for name in _TYPES}
_OWN_ATTRIBUTES = ("outputs", "layout", "save", "total_loss", "_harmless", "_after_conversion")
_RESERVED = {*dir(Graph), *vars(Graph(["x"], {}, ["x"])), *_OWN_ATTRIBUTES}


class InputLayer(NamedTuple):
    """An Input or data layer."""

    block: Block
    type: str
    """This is `Input` for any layer whose tops the caller supplies."""
    tops: Sequence[str]

    @property
    def has_transform(self) -> bool:
        """Return whether the layer says how its images are prepared."""
        return self.type in ("Data", "ImageData") or "transform_param" in self.block


class NetLayer(NamedTuple):
    block: Block
    type: str
    node: str
    spec: LayerSpec
    bottoms: Sequence[str]
    propagates: Sequence[bool]
    """Says for each bottom whether `propagate_down` lets the gradient through."""
    tops: Sequence[str]

    def module(self) -> nn.Module:
        """Return a new module for this layer, without its blobs."""
        assert self.spec.make is not None
        return self.spec.make()

    @property
    def keys(self) -> list[str]:
        """Return the keys of this layer's blobs in the `state_dict`."""
        return [f"{self.node}.{blob.attribute}" for blob in self.spec.blobs]


@dataclass
class NetBlob:
    """One blob of weights or statistics, however many layers share it."""

    spec: BlobSpec
    owner: Block
    keys: list[str] = field(default_factory=list)
    multipliers: dict[str, Block] = field(default_factory=dict)
    """Maps `lr_mult` and `decay_mult` to a `param` block that gives them."""
    lacks_lr_mult: bool = False
    """This is set if some layer has the blob without giving an `lr_mult`."""

    def multiplier(self, name: str) -> float:
        return self.multipliers[name].at_least(name, 0) if name in self.multipliers else 1.0


class NodeNames:
    """Hands out distinct names that a `Graph` accepts, each as close to the file's as it can be."""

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
    """The layers, shapes and blobs of a net. `data` replaces the data layers' own sources."""

    def __init__(
        self,
        net: Block,
        state: State,
        python_layers: PythonLayers,
        given: Given | None = None,
        data: Path | None = None,
    ) -> None:
        self.net, self.state, self._python_layers = net, state, python_layers
        self.feeders: list[InputLayer] = []
        self.layers: list[NetLayer] = []
        self.stored: list[NetBlob] = []
        self.shapes: dict[str, Shape] = {}
        self.blobs: dict[str, str] = {}
        """Maps each blob to its last value."""
        self.unread: dict[str, str] = {}
        """This is the part of `blobs` that no layer reads, which makes the net's outputs."""
        self.loss_weights: dict[str, float] = defaultdict(float)
        blocks = kept_layers(net, state)
        self.names = NodeNames(block["name"] for block in blocks)
        self._shared: dict[str, NetBlob] = {}
        self._bytes, self._limit = 0, memory_limit()
        kinds = {block: _type_of(block) for block in blocks}
        feeding = {
            b for b, k in kinds.items() if k in INPUT_TYPES and not (k in KINDS and b["bottom"])
        }
        feeding = {block for block in feeding if kinds[block] != "DummyData"} or feeding
        for block, kind in kinds.items():
            if block in feeding:
                self._add_feeder(block, kind, given or {}, data)
            else:
                self._add_layer(block, kind)
        if not self.feeders:
            raise net.error(None, f"no layer is left in phase {state.phase}. Check each include.")
        declared = [top for feeder in self.feeders for top in feeder.block["top"]]
        if extra := set(given or ()).difference(declared):
            raise FormatError(
                f"{net.path}: inputs names {some(sorted(map(str, extra)))}, but the inputs of this "
                f"net are {some(declared)}. Use those."
            )

    @property
    def inputs(self) -> list[str]:
        return [top for feeder in self.feeders for top in feeder.tops]

    @property
    def outputs(self) -> list[str]:
        """Return the outputs by blob name, as Caffe does, or else the losses or the last value."""
        named = [self.unread[name] for name in sorted(self.unread)]
        return named or list(self.loss_weights) or list(self.shapes)[-1:]

    def phase_of(self, block: Block) -> str:
        return block["phase"] or self.state.phase

    def of_one_sample(self) -> "Layout | None":
        """Return the same net with a batch of one, or None if it is tied to its batch size."""
        tops = ((f.block["top"], f.tops) for f in self.feeders)
        shapes = {n: self.shapes[v] for pair in tops for n, v in zip(*pair, strict=True)}
        if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
            return None
        if any(not layer.bottoms for layer in self.layers):
            return None
        single = {name: BatchShape((1, *shape[1:])) for name, shape in shapes.items()}
        try:
            one = Layout(self.net, self.state, self._python_layers, single)
        except FormatError:
            return None
        pairs = zip(self.stored, one.stored, strict=True)
        return one if all(a.spec.shape == b.spec.shape for a, b in pairs) else None

    def needed_for(self, values: Sequence[str]) -> set[str]:
        """Return these values, and all that they are computed from."""
        sources = {top: layer.bottoms for layer in self.layers for top in layer.tops}
        return ancestors(values, lambda value: sources.get(value, ()))

    def reached(self) -> set[str]:
        """Return the nodes of the layers that the objective's gradient reaches."""
        values, found = set(self.loss_weights), set()
        for layer in reversed(self.layers):
            kind = KINDS[layer.type]
            tops = [top in values for top in layer.tops[: 1 if kind.is_loss else None]]
            if any(tops):
                found.add(layer.node)
                is_pairwise = len(tops) == len(layer.bottoms)  # A convolution of several bottoms.
                for index, bottom in enumerate(layer.bottoms[: kind.differentiable]):
                    if layer.propagates[index] and (not is_pairwise or tops[index]):
                        values.add(bottom)
        return found

    def _add_feeder(self, block: Block, kind: str, given: Given, data: Path | None) -> None:
        shapes = input_shapes(block, kind, given, data)
        values = [self.names.claim(top or "input") for top in block["top"]]
        self._write(block, values, shapes, is_loss=False)
        self.feeders.append(InputLayer(block, "Input" if kind in LIKE_INPUT else kind, values))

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
        read = kind.read or partial(python_spec, self._python_layers)
        spec = read(block, [self.shapes[bottom] for bottom in bottoms])
        if name in ("Flatten", "Reshape") and tops == block["bottom"]:
            raise block.error("top", f"{name} cannot work in place. Give its top another name.")
        propagates = block["propagate_down"] or [True] * len(bottoms)
        if len(propagates) != len(bottoms):
            raise block.error(
                "propagate_down",
                f"it has {len(bottoms)} bottoms and {len(propagates)} propagate_down. Give one for "
                "each bottom, or none.",
            )
        node = self.names.claim(block["name"] or (tops and tops[0]) or name)
        values = [node] * len(spec.tops)
        if len(values) > 1 and name != "Split":
            values = [self.names.claim(f"{node}:{index}") for index in range(len(values))]
        self._write(block, values, spec.tops, kind.is_loss)
        for bottom in set(block["bottom"]).difference(tops):
            self.unread.pop(bottom, None)
        layer = NetLayer(block, name, node, spec, bottoms, propagates, values)
        self._store(layer)
        self._require_memory(block, spec.scratch)
        if spec.make:
            self.layers.append(layer)

    def _read(self, block: Block, index: int) -> str:
        name = block["bottom"][index]
        if name not in self.blobs:
            raise block.error(
                "bottom",
                f"no layer above it in phase {self.state.phase} has the top {quoted(name)}. "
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
                    f"{quoted(top)} {cause}, so it cannot be written here. Give this top another "
                    "name.",
                    index,
                )
            self.blobs[top] = self.unread[top] = value

    def _store(self, layer: NetLayer) -> None:
        block, blobs, params = layer.block, layer.spec.blobs, layer.block["param"]
        if len(params) > len(blobs):
            raise block.error(
                "param",
                f"it has {len(blobs)} blobs and {len(params)} param entries. Remove the others.",
                len(blobs),
            )
        for index, (spec, key) in enumerate(zip(blobs, layer.keys, strict=True)):
            param = params[index] if index < len(params) else block.inner("Param", block.line)
            if (stored := self._shared.get(param["name"])) is None:
                self.stored.append(stored := NetBlob(spec, block))
                self._bytes += 4 * math.prod(spec.shape)
                if param["name"]:
                    self._shared[param["name"]] = stored
            _require_sharable(param, stored, spec)
            stored.keys.append(key)
            stored.lacks_lr_mult |= "lr_mult" not in param
            for name in ("lr_mult", "decay_mult"):
                if name in param and spec.learns:
                    first = stored.multipliers.setdefault(name, param)
                    if first[name] != param[name]:
                        raise param.error(
                            name,
                            f"the shared {quoted(param['name'])} has {name} {param[name]:g} here "
                            f"and {first[name]:g} on line {first.lines[name][0]}. State it once.",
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
    if fork_of(block["type"]):
        raise block.error("type", foreign_type(block["type"]))
    try:
        return block.word("type", _TYPES)
    except FormatError as error:
        raise FormatError(f"{error} The layers of Caffe's forks are not supported.") from None


def _require_sharable(param: Block, stored: NetBlob, spec: BlobSpec) -> None:
    owned = stored.spec
    same_size = math.prod(owned.shape) == math.prod(spec.shape)
    fits = same_size if param["share_mode"] == "PERMISSIVE" else owned.shape == spec.shape
    if not fits or owned.learns != spec.learns:
        raise param.error(
            "name",
            f"the shared {quoted(param['name'])} is its {spec.attribute} of {list(spec.shape)}, "
            f"but the {owned.attribute} of {list(owned.shape)} in {quoted(stored.owner['name'])}. "
            "Make them alike, or give it another name.",
        )
