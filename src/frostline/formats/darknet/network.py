"""A .cfg as a Graph whose nodes are named by their layer numbers."""

import math
import os
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frostline.codecs.cfg import Section, read_sections
from frostline.errors import FormatError
from frostline.formats.darknet.keys import require_known
from frostline.formats.darknet.sections import SECTIONS, Layer, Place
from frostline.nn.graph import Graph
from frostline.nn.layers import Shape
from frostline.tasks.heads import Head

INPUT = "input"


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

    @property
    def head_inputs(self) -> tuple[str, ...]:
        return tuple(self._wiring[name][0] for name in self.head_names)

    def probe(self) -> Tensor:
        """A fixed image. It is arithmetic, so that no change to a generator can alter it."""
        shape = 1, *self.input_shapes[INPUT]
        ramp = torch.arange(math.prod(shape)) % 65_521
        return (ramp * ramp % 251 / 250).view(shape)

    def blobs(self, *inputs: Any, **named: Any) -> dict[str, Any]:
        """Every layer's output, by its number as a string."""
        return {name: v for name, v in super().blobs(*inputs, **named).items() if name != INPUT}


def _lay_out(sections: list[Section], image: Shape) -> list[Layer]:
    shapes, layers, parameters, memory = [image], [], 0, _memory()
    for previous, section in pairwise(sections):
        if section.name == "net":
            raise section.error(None, "may stand only once, at the top. Remove this one.")
        layers.append(SECTIONS[section.name](Place(section, previous, sections[0], shapes)))
        shapes.append(layers[-1].shape)
        parameters += layers[-1].parameters
        needed = 4 * max(parameters, math.prod(shapes[-1]), math.prod(image))
        if needed > memory:
            raise section.error(
                None,
                f"brings the network to {needed / 2**30:,.0f} GiB, more than this machine's "
                f"{memory / 2**30:.0f} GiB. Check its sizes, and width and height.",
            )
    return layers


def _memory() -> float:
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
