"""A Caffe net as a `Graph` whose nodes are named after its layers."""

from collections.abc import Mapping
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from frostline._torch_compat import NotifiedOfConversion, submodules
from frostline.codecs.caffemodel import write_caffemodel
from frostline.codecs.files import PathLike
from frostline.nn.graph import Graph
from frostline.sources.caffe.layout import Layout
from frostline.sources.caffe.weights import load_inline_blobs, stored_layers


class Net(Graph, NotifiedOfConversion):
    """A Caffe net. It takes whole batches for the tops of its Input and data layers, in their
    order, and returns the blobs that no layer reads, in the order of their names."""

    def __init__(self, layout: Layout) -> None:
        nodes: dict[str, tuple[Any, ...]] = {}
        for layer in layout.layers:
            sources = list(layer.bottoms)
            for index, propagates in enumerate(layer.propagates):
                if not propagates:
                    cut = layout.names.claim(f"{layer.node}:cut")
                    nodes[cut], sources[index] = (torch.detach, sources[index]), cut
            nodes[layer.node] = layer.module(), *sources
            for index, top in enumerate(layer.tops):
                nodes.setdefault(top, (itemgetter(index), layer.node))
        inputs = {name: layout.shapes[name][1:] for name in layout.inputs}
        super().__init__(inputs, nodes, layout.outputs)
        self.layout = layout
        self._harmless = {name: type(node[0]) for name, node in nodes.items()}
        for layer in layout.layers:
            if layer.type == "Python":
                del self._harmless[layer.node]
        for stored in layout.stored:
            if stored.spec.fill:
                values = stored.spec.fill()
                blob = nn.Parameter(values) if stored.spec.learns else values
            else:
                blob = attrgetter(stored.keys[0])(self)
            for node, _, attribute in (key.rpartition(".") for key in stored.keys):
                module = self.get_submodule(node)
                if isinstance(blob, nn.Parameter):
                    module.register_parameter(attribute, blob)
                else:
                    module.register_buffer(attribute, blob)
        load_inline_blobs(self)
        self.eval()

    def blobs(self, *inputs: Any, **named: Any) -> dict[str, Any]:
        """Run every layer, and return the last value of each blob under Caffe's name for it."""
        values = super().blobs(*inputs, **named)
        return {name: values[node] for name, node in self.layout.blobs.items()}

    def total_loss(self, *inputs: Any, **named: Any) -> Tensor:
        """Return Caffe's objective: the sum of every top, times its loss weight."""
        values = self(*inputs, outputs=[*self.layout.loss_weights, *self.output_names], **named)
        return weighted_total(self.layout.loss_weights, values)

    def save(self, path: PathLike) -> None:
        """Write the blobs to a .caffemodel file."""
        write_caffemodel(Path(path), self.layout.net["name"], stored_layers(self))

    def _after_conversion(self) -> None:
        """Tie shared statistics again, since moving a model copies each buffer on its own."""
        for stored in self.layout.stored:
            for key in () if stored.spec.learns else stored.keys[1:]:
                node, _, attribute = key.rpartition(".")
                setattr(self.get_submodule(node), attribute, self.get_buffer(stored.keys[0]))

    def _call(self, route: Any, name: str, values: dict[str, Any]) -> Any:
        """Skip the protective copies of inputs for our own nodes, which never write to them."""
        operation = submodules(self).get(name, self._functions.get(name))
        if type(operation) is self._harmless.get(name) and not getattr(operation, "inplace", False):
            route = route._replace(exposed={name: ()})
        return super()._call(route, name, values)


def weighted_total(weights: Mapping[str, float], values: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Return the weighted sum of the first `values`, one for each of the `weights`."""
    values = (values,) if isinstance(values, Tensor) else values
    terms = [w * value.sum() for w, value in zip(weights.values(), values, strict=False)]
    return sum(terms[1:], terms[0]) if terms else values[0].new_zeros(())
