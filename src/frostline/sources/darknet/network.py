"""A Darknet .cfg as a `Graph` whose nodes are named by their layer numbers."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frostline.codecs.cfg import Section, read_sections
from frostline.codecs.memory import memory_limit, too_much
from frostline.errors import FormatError
from frostline.nn.graph import Graph
from frostline.nn.layers import Convolutional, Shape
from frostline.sources.darknet.head_sections import HEADS
from frostline.sources.darknet.keys import require_known
from frostline.sources.darknet.sections import SECTIONS, CfgLayer, LayerContext
from frostline.tasks.heads import Head

INPUT = "input"
WITH_FILTERS = ("convolutional", "connected", "local")
LOSSES = (*HEADS, "contrastive", "softmax", "cost")


class Network(Graph):
    """A Darknet network. It returns its heads' outputs, or else its last layer's but for [cost]."""

    def __init__(self, path: Path) -> None:
        sections = read_sections(path)
        require_known(sections)
        if len(sections) < 2 or sections[0].name != "net":
            raise FormatError(f"{path}:1: needs [net] as its first section, and then some layers.")
        net = sections[0]
        channels, rows, columns = (net.integer(k, None, 1) for k in ("channels", "height", "width"))
        layers = _read_layers(sections, (channels, rows, columns))
        nodes: dict[str, tuple[Any, ...]] = {}
        for index, layer in enumerate(layers):
            sources = (index - 1,) if layer.sources is None else layer.sources
            nodes[str(index)] = layer.make(), *(str(s) if s >= 0 else INPUT for s in sources)
            if layer.shares is not None:
                _share(nodes[str(index)][0], nodes[str(layer.shares)][0])
        heads = [name for name, node in nodes.items() if isinstance(node[0], Head)]
        not_cost = [name for name in nodes if sections[int(name) + 1].name != "cost"]
        super().__init__({INPUT: (channels, rows, columns)}, nodes, heads or not_cost[-1:])
        self.path, self.net, self.sections = path, net, sections[1:]
        self.channels, self.size = channels, (columns, rows)
        self.head_names = tuple(heads)
        self.shapes = [layer.shape for layer in layers]
        self.subdivisions = net.integer("subdivisions", 1, least=1)
        self.mini_batch = net.integer("batch", 1, least=1) // self.subdivisions
        self.seen = 0
        """The weights file says that the network has been trained on so many images."""
        self.loaded: frozenset[str] = frozenset()
        """Names the tensors that were loaded from a file."""
        self.eval()

    @property
    def batch(self) -> int:
        """Return the count of images in one update."""
        if not self.mini_batch:
            raise self.net.error("subdivisions", "is larger than batch. Lower it, or raise batch.")
        return self.mini_batch * self.subdivisions

    @property
    def heads(self) -> list[Head]:
        return [module for module in self.children() if isinstance(module, Head)]

    def sources(self, layer: int) -> list[int]:
        """Return the numbers of the layers that this one reads."""
        return [int(name) for name in self._wiring[str(layer)] if name != INPUT]

    def has_parameters(self, layer: int) -> bool:
        return any(True for _ in self.get_submodule(str(layer)).parameters())

    @property
    def class_layers(self) -> list[int]:
        """Return the layers whose size follows the number of classes: the last one with weights
        before each head, or before a classifier's output."""
        found: set[int] = set()
        for name in self.output_names:
            path = [int(name)]
            while len(path) == 1 and self.sections[path[0]].name not in WITH_FILTERS:
                path = self.sources(path[0])
            found.update(path if len(path) == 1 else ())
        return sorted(found)

    @property
    def fresh_layers(self) -> list[str]:
        """Return the layers that have a parameter that no file gave."""
        unloaded = (name for name, _ in self.named_parameters() if name not in self.loaded)
        return list(dict.fromkeys(name.partition(".")[0] for name in unloaded))

    def require_images(self) -> None:
        if self.channels not in (1, 3):
            raise self.net.error("channels", "cannot be read from images. Use 1 or 3.")

    def require_room(self, size: tuple[int, int]) -> None:
        """Check that memory holds the largest map of a mini-batch at this width and height."""
        largest = max(map(math.prod, (self.input_shapes[INPUT], *self.shapes)))
        needed = 4 * self.mini_batch * largest * math.prod(size) / math.prod(self.size)
        if needed > (limit := memory_limit()):
            raise self.net.error(
                "batch",
                f"makes one layer's output {too_much(needed, limit)}. Raise subdivisions.",
            )

    @property
    def head_inputs(self) -> tuple[str, ...]:
        return tuple(self._wiring[name][0] for name in self.head_names)

    def decode(self, raws: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the boxes and the scores of all heads, from the values of `head_inputs`."""
        decoded = (head.decode(raw, self.size) for head, raw in zip(self.heads, raws, strict=True))
        boxes, scores = zip(*decoded, strict=True)
        return torch.cat(boxes, 1), torch.cat(scores, 1)

    def probe(self) -> Tensor:
        """Return a fixed image. It is computed, so that no change to a generator can alter it."""
        shape = 1, *self.input_shapes[INPUT]
        ramp = torch.arange(math.prod(shape)) % 65_521
        return (ramp * ramp % 251 / 250).view(shape)

    def blobs(self, *inputs: Any, **named: Any) -> dict[str, Any]:
        """Run every layer, and return each one's output under its number as a string."""
        return {name: v for name, v in super().blobs(*inputs, **named).items() if name != INPUT}


def _share(layer: Convolutional, owner: Convolutional) -> None:
    """Tie all tensors. The layer keeps its own stride, dilation and activation."""
    layer.conv.weight, layer.conv.bias, layer.norm = owner.conv.weight, owner.conv.bias, owner.norm


def _read_layers(sections: list[Section], image: Shape) -> list[CfgLayer]:
    shapes, layers, parameters, memory = [image], [], 0, memory_limit()
    for section in sections[1:]:
        if section.name == "net":
            raise section.error(None, "may stand only once, at the top. Remove this one.")
        layers.append(SECTIONS[section.name](LayerContext(section, sections, shapes)))
        shapes.append(layers[-1].shape)
        parameters += layers[-1].parameters
        needed = 4 * max(parameters, layers[-1].scratch, math.prod(shapes[-1]), math.prod(image))
        if needed > memory:
            raise section.error(
                None,
                f"brings the network to {too_much(needed, memory)}. "
                "Check its sizes, and width and height.",
            )
    return layers
