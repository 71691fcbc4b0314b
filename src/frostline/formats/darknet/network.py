"""A .cfg as a Graph whose nodes are named by their layer numbers."""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frostline.codecs.cfg import Section, read_sections
from frostline.codecs.memory import memory_limit, too_much
from frostline.errors import FormatError
from frostline.formats.darknet.keys import require_known
from frostline.formats.darknet.sections import SECTIONS, Layer, Place
from frostline.nn.graph import Graph
from frostline.nn.layers import Shape
from frostline.tasks.heads import Head

INPUT = "input"
WITH_FILTERS = ("convolutional", "connected")
LOSSES = ("yolo", "region", "softmax", "cost")


class Network(Graph):
    """Its outputs are its heads' or, without any, those of the last layer that is not [cost]."""

    def __init__(self, path: Path) -> None:
        sections = read_sections(path)
        for section in sections:
            require_known(section)
        if len(sections) < 2 or sections[0].name != "net":
            raise FormatError(f"{path}:1: needs [net] as its first section, and then some layers.")
        net = sections[0]
        channels, rows, columns = (net.integer(k, None, 1) for k in ("channels", "height", "width"))
        layers = _lay_out(sections, (channels, rows, columns))
        nodes = {}
        for index, layer in enumerate(layers):
            sources = (index - 1,) if layer.sources is None else layer.sources
            nodes[str(index)] = layer.make(), *(str(s) if s >= 0 else INPUT for s in sources)
        heads = [name for name, node in nodes.items() if isinstance(node[0], Head)]
        plain = [name for name in nodes if sections[int(name) + 1].name != "cost"]
        super().__init__({INPUT: (channels, rows, columns)}, nodes, heads or plain[-1:])
        self.path, self.net, self.sections = path, net, sections[1:]
        self.channels, self.size = channels, (columns, rows)
        self.head_names = tuple(heads)
        self.shapes = [layer.shape for layer in layers]
        self.subdivisions = net.integer("subdivisions", 1, least=1)
        self.mini_batch = net.integer("batch", 1, least=1) // self.subdivisions
        self.seen = 0
        """Training images so far, from the weights file."""
        self.loaded: frozenset[str] = frozenset()
        """The tensors that a file gave."""
        self.eval()

    @property
    def batch(self) -> int:
        """The images of one update."""
        if not self.mini_batch:
            raise self.net.error("subdivisions", "is larger than batch. Lower it, or raise batch.")
        return self.mini_batch * self.subdivisions

    @property
    def heads(self) -> list[Head]:
        return [module for module in self.children() if isinstance(module, Head)]

    def sources(self, layer: int) -> list[int]:
        """The layers that this one reads."""
        return [int(name) for name in self._wiring[str(layer)] if name != INPUT]

    def has_parameters(self, layer: int) -> bool:
        return any(True for _ in self.get_submodule(str(layer)).parameters())

    @property
    def class_layers(self) -> list[int]:
        """The layers whose size follows the number of classes: the last one with weights before
        each head, or before a classifier's output."""
        found: set[int] = set()
        for name in self.output_names:
            path = [int(name)]
            while len(path) == 1 and self.sections[path[0]].name not in WITH_FILTERS:
                path = self.sources(path[0])
            found.update(path if len(path) == 1 else ())
        return sorted(found)

    @property
    def fresh_layers(self) -> list[str]:
        """Those with a parameter that no file gave."""
        unloaded = (name for name, _ in self.named_parameters() if name not in self.loaded)
        return list(dict.fromkeys(name.partition(".")[0] for name in unloaded))

    def require_images(self) -> None:
        if self.channels not in (1, 3):
            raise self.net.error("channels", "cannot be read from images. Use 1 or 3.")

    def require_room(self, size: tuple[int, int]) -> None:
        """For a training mini-batch of this width and height: its images, and its largest map."""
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
        """The boxes and the scores of all heads, from the values of `head_inputs`."""
        decoded = (head.decode(raw, self.size) for head, raw in zip(self.heads, raws, strict=True))
        boxes, scores = zip(*decoded, strict=True)
        return torch.cat(boxes, 1), torch.cat(scores, 1)

    def probe(self) -> Tensor:
        """A fixed image. It is arithmetic, so that no change to a generator can alter it."""
        shape = 1, *self.input_shapes[INPUT]
        ramp = torch.arange(math.prod(shape)) % 65_521
        return (ramp * ramp % 251 / 250).view(shape)

    def blobs(self, *inputs: Any, **named: Any) -> dict[str, Any]:
        """Every layer's output, by its number as a string."""
        return {name: v for name, v in super().blobs(*inputs, **named).items() if name != INPUT}


def _lay_out(sections: list[Section], image: Shape) -> list[Layer]:
    shapes, layers, parameters, memory = [image], [], 0, memory_limit()
    for previous, section in pairwise(sections):
        if section.name == "net":
            raise section.error(None, "may stand only once, at the top. Remove this one.")
        layers.append(SECTIONS[section.name](Place(section, previous, sections[0], shapes)))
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
