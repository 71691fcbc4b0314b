"""The net file that a run keeps, and the input that its frozen layers are probed with.

The file needs neither the solver nor the data: it holds the layers that ran, and each data layer's
shape. It is still a file that Caffe reads.
"""

import math

import torch
from torch import Tensor

from frostline.codecs.prototxt import Block, as_text
from frostline.formats.caffe.files import find, kept_layers
from frostline.formats.caffe.layout import Layout


def net_text(train: Layout, test: Layout | None) -> str:
    layouts = {"TRAIN": train} | ({"TEST": test} if test and test.net is train.net else {})
    kept = {phase: set(kept_layers(x.net, x.state)) for phase, x in layouts.items()}
    feeders = {
        feeder.block: (feeder.type, layout.shapes[feeder.tops[0]])
        for layout in reversed(layouts.values())
        for feeder in layout.feeders
    }
    net = train.net.without("layer", "state")
    for layer in train.net["layer"]:
        phases = [phase for phase, layers in kept.items() if layer in layers]
        if not phases:
            continue
        copy = layer.without("include", "exclude")
        if len(phases) < len(layouts):
            copy.add("include", rule := copy.inner("Rule", copy.line))
            rule.add("phase", phases[0])
        if layer in feeders:
            _pin_down(copy, *feeders[layer])
        net.add("layer", copy)
    return as_text(net)


def probe(layout: Layout) -> tuple[Tensor, ...]:
    """Fixed inputs below 1, so that a label is 0. They are arithmetic, so that no change to a
    generator can alter them."""
    shapes = (layout.of_one_sample() or layout).shapes
    ramps = {name: torch.arange(math.prod(shapes[name])) % 65_521 for name in layout.inputs}
    return tuple((ramp * ramp % 251 / 251).view(shapes[name]) for name, ramp in ramps.items())


def _pin_down(layer: Block, kind: str, shape: tuple[int, ...]) -> None:
    if kind != "Input":
        layer.take("input_param")
        settings = layer.part("input_param")
        settings.add("shape", settings.inner("Shape", layer.line))
        for side in shape:
            settings["shape"][0].add("dim", side)
    if (transform := layer["transform_param"])["mean_file"]:
        mean = find(transform, "mean_file", "mean .binaryproto").absolute()
        layer.values["transform_param"] = [transform.without("mean_file")]
        layer["transform_param"].add("mean_file", str(mean))
