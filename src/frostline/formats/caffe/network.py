"""A net as a Graph whose nodes are named after its layers."""

from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from frostline.codecs.files import PathLike
from frostline.formats.caffe.layout import Layout
from frostline.formats.caffe.weights import load_inline_blobs, save_weights
from frostline.nn.graph import Graph


class Net(Graph):
    """Takes whole batches of the tops of its Input and data layers, in their order. Gives the
    blobs that no layer reads, in the order of their names."""

    def __init__(self, layout: Layout) -> None:
        nodes: dict[str, tuple[Any, ...]] = {}
        for layer in layout.layers:
            sources = list(layer.bottoms)
            for index in [index for index, passes in enumerate(layer.passes) if not passes]:
                cut = layout.names.claim(f"{layer.node}:cut")
                nodes[cut], sources[index] = (torch.detach, sources[index]), cut
            nodes[layer.node] = layer.module(), *sources
            for index, top in enumerate(layer.tops):
                nodes.setdefault(top, (itemgetter(index), layer.node))
        inputs = {name: layout.shapes[name][1:] for name in layout.inputs}
        super().__init__(inputs, nodes, layout.outputs)
        self.layout = layout
        self._harmless = {name: type(node[0]) for name, node in nodes.items()}
        for stored in layout.stored:
            values = stored.wanted.fill()
            blob = nn.Parameter(values) if stored.wanted.learns else values
            for node, _, attribute in (key.partition(".") for key in stored.keys):
                module = self.get_submodule(node)
                keep: Any = (
                    module.register_parameter if blob is not values else module.register_buffer
                )
                keep(attribute, blob)
        load_inline_blobs(self)
        self.eval()

    def blobs(self, *inputs: Any, **named: Any) -> dict[str, Any]:
        """The last value of every blob, by Caffe's name for it."""
        values = super().blobs(*inputs, **named)
        return {name: values[node] for name, node in self.layout.blobs.items()}

    def total_loss(self, *inputs: Any, **named: Any) -> Tensor:
        """Caffe's objective: the sum of every top, times its loss weight."""
        values = self(*inputs, outputs=[*self.layout.loss_weights, *self.output_names], **named)
        return weighted_total(self.layout.loss_weights, values)

    def save(self, path: PathLike) -> None:
        """Write a .caffemodel."""
        save_weights(self, Path(path))

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """Moving a model copies each buffer on its own, which would part shared statistics."""
        super()._apply(*args, **kwargs)
        for stored in self.layout.stored:
            for key in () if stored.wanted.learns else stored.keys[1:]:
                node, _, attribute = key.partition(".")
                setattr(self.get_submodule(node), attribute, self.get_buffer(stored.keys[0]))
        return self

    def _call(self, route: Any, name: str, values: dict[str, Any]) -> Any:
        """Our own nodes never write to their inputs, so these need no protective copies."""
        operation = self._modules.get(name, self._functions.get(name))
        if type(operation) is self._harmless[name] and not getattr(operation, "inplace", False):
            route = route._replace(exposed={name: ()})
        return super()._call(route, name, values)


def weighted_total(weights: Mapping[str, float], values: Tensor | tuple[Tensor, ...]) -> Tensor:
    """`values` begin with those that have `weights`."""
    values = (values,) if isinstance(values, Tensor) else values
    terms = [w * value.sum() for w, value in zip(weights.values(), values, strict=False)]
    return sum(terms[1:], terms[0]) if terms else values[0].new_zeros(())
