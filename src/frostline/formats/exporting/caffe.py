"""A Caffe net for export. For ONNX it ends where its losses and accuracies begin."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from frostline.engine.executor import Inputs
from frostline.errors import FormatError, some, warn
from frostline.formats.caffe.inputs import Given
from frostline.formats.caffe.kinds import KINDS
from frostline.formats.caffe.layout import Layout
from frostline.formats.caffe.modules import BatchNorm, Dropout
from frostline.formats.caffe.network import Net
from frostline.formats.caffe.opening import lay_out, stated
from frostline.formats.caffe.weights import load_weights
from frostline.formats.exporting.subject import Deployed, Native, Subject, require_loaded
from frostline.plan.dataflow import ancestors
from frostline.plan.seeding import seeded


class _Part(nn.Module):
    def __init__(self, net: Net, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.net, self._inputs, self._outputs = net, inputs, outputs

    def forward(self, *inputs: Tensor) -> Any:
        return self.net(**dict(zip(self._inputs, inputs, strict=True)), outputs=self._outputs)


def open_caffe(path: Path, weights: Path) -> Subject:
    net, solver = _loaded(path, weights, "TEST"), stated(path, "TEST")[1]
    nets = [solver.train, *solver.tests] if solver else []
    native = Native(".caffemodel", partial(_save, net, path, weights))
    return Subject(
        net.state_dict(), partial(_deployed, net), native, [Path(one.net.path) for one in nets]
    )


def _loaded(path: Path, weights: Path, phase: str) -> Net:
    with seeded(0):
        net = Net(lay_out(stated(path, phase)[0]))
    require_loaded(load_weights(net, [weights]).new, weights)
    return net


def _save(net: Net, source: Path, weights: Path, path: Path) -> None:
    """With the layers that only train, too, if there are weights for them."""
    with suppress(FormatError):
        whole = _loaded(source, weights, "TRAIN")
        net = whole if whole.state_dict().keys() >= net.state_dict().keys() else net
    net.save(path)


def _deployed(net: Net) -> Deployed:
    layout = net.layout
    outputs = _predictions(layout)
    needed = ancestors(outputs, net._wiring.__getitem__)
    inputs = [value for value in layout.inputs if value in needed]
    _settle_modes(net, needed)
    # A blob that is written in place has several values, and one that is split several names.
    names = {value: name for name, value in reversed(layout.blobs.items())}
    given = {v: n for f in layout.feeders for v, n in zip(f.tops, f.block["top"], strict=True)}
    model = _Part(net, inputs, outputs)
    return Deployed(
        model,
        _example(model, {value: layout.shapes[value] for value in inputs}),
        [given[value] for value in inputs],
        [names.get(value, value) for value in outputs],
        _preprocessing(layout),
    )


def _predictions(layout: Layout) -> list[str]:
    """What is judged, and what nothing reads; but no label, nor anything made of labels alone."""
    verdicts, learnt, judged = set[str](), set[str](), list[str]()
    for layer in layout.layers:
        kind = KINDS[layer.type]
        if kind.is_loss or layer.type == "Accuracy":
            judged += layer.bottoms[: min(2, max(1, kind.differentiable))]
            verdicts.update(layer.tops)
        if verdicts.intersection(layer.bottoms):
            verdicts.update(layer.tops)
        if layer.meaning.blobs or learnt.intersection(layer.bottoms):
            learnt.update(layer.tops)
    ends = dict.fromkeys([*layout.outputs, *judged])
    found = [value for value in ends if value not in verdicts and value not in layout.inputs]
    if not found:
        raise layout.net.error(None, "it computes nothing but losses. Give a net with layers.")
    return [value for value in found if value in learnt or value not in judged] or found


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
    """Of two samples, unless the layers need the batch that the file gives."""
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
    if feeder.type == "Input" and "transform_param" not in feeder.block:
        return {}
    settings = feeder.block["transform_param"]
    keys = (key for key in ("mean_value", "mean_file", "scale", "crop_size") if key in settings)
    found = {key: Path(settings[key]).name if key == "mean_file" else settings[key] for key in keys}
    return {"preprocessing": {"order": "BGR", "range": [0, 255], **found}}
