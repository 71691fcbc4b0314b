"""Prepare a Caffe net for export. For ONNX it ends where its losses and accuracies begin."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from frostline.engine.executor import Inputs
from frostline.errors import FormatError, some, warn
from frostline.plan.dataflow import ancestors
from frostline.plan.rng import seeded
from frostline.sources.caffe.deploy import predictions
from frostline.sources.caffe.inputs import Given
from frostline.sources.caffe.layout import Layout
from frostline.sources.caffe.modules import BatchNorm, Dropout
from frostline.sources.caffe.network import Net
from frostline.sources.caffe.opening import lay_out, read_net
from frostline.sources.caffe.python_layers import PythonLayers
from frostline.sources.caffe.weights import load_weights
from frostline.sources.experiment import Exportable, NativeFormat, OnnxModel, require_loaded


class _Subnet(nn.Module):
    def __init__(self, net: Net, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.net, self._inputs, self._outputs = net, inputs, outputs

    def forward(self, *inputs: Tensor) -> Any:
        return self.net(**dict(zip(self._inputs, inputs, strict=True)), outputs=self._outputs)


def exportable(path: Path, weights: Path, python_layers: PythonLayers) -> Exportable:
    load = partial(_loaded, path, weights, python_layers)
    net, solver = load("TEST"), read_net(path, "TEST")[1]
    nets = [solver.train, *solver.tests] if solver else []
    native = NativeFormat(".caffemodel", partial(_save, net, load))
    return Exportable(
        net.state_dict(), partial(_for_onnx, net), native, [Path(one.net.path) for one in nets]
    )


def _loaded(path: Path, weights: Path, python_layers: PythonLayers, phase: str) -> Net:
    with seeded(0):
        net = Net(lay_out(read_net(path, phase, python_layers)[0]))
    require_loaded(load_weights(net, [weights]).new, weights)
    return net


def _save(net: Net, load: Callable[[str], Net], path: Path) -> None:
    """Save the net, with the layers that only train if there are weights for them."""
    with suppress(FormatError):
        whole = load("TRAIN")
        net = whole if whole.state_dict().keys() >= net.state_dict().keys() else net
    net.save(path)


def _for_onnx(net: Net) -> OnnxModel:
    layout = net.layout
    outputs = predictions(layout)
    needed = ancestors(outputs, net.node_inputs.__getitem__)
    inputs = [value for value in layout.inputs if value in needed]
    _settle_modes(net, needed)
    # A blob that is written in place has several values, and one that is split several names.
    names = {value: name for name, value in reversed(layout.blobs.items())}
    given = {v: n for f in layout.feeders for v, n in zip(f.tops, f.block["top"], strict=True)}
    model = _Subnet(net, inputs, outputs)
    return OnnxModel(
        model,
        _example(model, {value: layout.shapes[value] for value in inputs}),
        [given[value] for value in inputs],
        [names.get(value, value) for value in outputs],
        _preprocessing(layout),
    )


def _settle_modes(net: Net, needed: set[str]) -> None:
    live = {
        name: module
        for name, module in net.named_children()
        if name in needed and getattr(module, "as_in_training", False)
    }
    for name, module in live.items():
        if isinstance(module, Dropout):
            module.as_in_training = False
            warn(f"The net keeps the dropout {name} on in testing. It is exported switched off.")
    if norms := [name for name, module in live.items() if isinstance(module, BatchNorm)]:
        warn(
            f"The net has {some(norms)} normalise by the batch even in testing, so a sample's "
            "result depends on the others. To use the stored statistics, remove "
            "use_global_stats: false, or the layer's phase."
        )


def _example(model: nn.Module, shapes: Given) -> Inputs:
    """Return a batch of two, unless the layers need the batch that the file gives."""
    with seeded(0), torch.no_grad():
        three = [torch.randn(3, *shape[1:]) for shape in shapes.values()]
        with suppress(ValueError):
            if all(shapes.values()):
                model(*three)
                model(*(pair := tuple(x[:2] for x in three)))
                return Inputs(pair)
        return Inputs(tuple(torch.randn(shape) for shape in shapes.values()))


def _preprocessing(layout: Layout) -> dict[str, Any]:
    feeder = layout.feeders[0]
    if not feeder.has_transform:
        return {}
    settings = feeder.block["transform_param"]
    keys = (key for key in ("mean_value", "mean_file", "scale", "crop_size") if key in settings)
    found = {key: Path(settings[key]).name if key == "mean_file" else settings[key] for key in keys}
    return {"preprocessing": {"order": "BGR", "range": [0, 255], **found}}
