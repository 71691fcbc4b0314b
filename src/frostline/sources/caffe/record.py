"""Make the net files that a run keeps, and the input that its frozen layers are probed with.

The files need neither the solver nor the data: they hold the layers that ran, and each data layer's
shape. They are still files that Caffe reads.
"""

import json
import math
import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from frostline.codecs.caffemodel import read_caffemodel
from frostline.codecs.prototxt import Block, as_text
from frostline.errors import FormatError
from frostline.sources.caffe.deploy import deploy_net
from frostline.sources.caffe.files import (
    FACTS_FORMAT,
    RUN_FACTS,
    RUN_NET,
    RUN_TEST_NET,
    find,
    kept_layers,
    run_facts,
)
from frostline.sources.caffe.inputs import add_shapes
from frostline.sources.caffe.layout import Layout
from frostline.sources.caffe.network import Net

DEPLOY_NET = "deploy.prototxt"


def run_files(net: Net, test: Layout | None, is_tested: bool, out: Path) -> dict[str, bytes]:
    """Return the files by name. `test` is the net that scores the run, during it if `is_tested`."""
    train, means = net.layout, dict[Path, str]()
    shared = test if test and is_tested and test.net is train.net else None
    nets = {RUN_NET: _as_run({"TRAIN": train} | ({"TEST": shared} if shared else {}))}
    if test and not shared and _layers(test) != _layers(train):
        nets[RUN_TEST_NET] = _as_run({"TEST": test})
    with suppress(FormatError):  # A net of nothing but losses has nothing to deploy.
        nets[DEPLOY_NET] = deploy_net(test or train)
    for layer in (layer for one in nets.values() for layer in one["layer"]):
        _use_copy_of_mean(layer, means)
    starts = dict.fromkeys(p.resolve() for p in (Path(), (test or train).net.path.parent))
    starts[train.net.path.parent.resolve()] = None
    folders = [os.path.relpath(start, out.resolve()) for start in starts]
    facts: dict[str, object] = {"frostline": FACTS_FORMAT, "folders": folders}
    if any(layer.type == "Python" for layer in train.layers):
        state = net.state_dict()
        facts["blobs"] = [
            (key, state[key].shape, str(state[key].dtype).removeprefix("torch."))
            for layer in train.layers
            for key in layer.keys
        ]
    files = {name: as_text(one).encode() for name, one in nets.items()}
    files |= {name: path.read_bytes() for path, name in means.items()}
    return files | {RUN_FACTS: json.dumps(facts).encode()}


def recorded_tensors(run: Path, weights: Path) -> dict[str, Tensor] | None:
    """Return the final weights of a run with Python layers, which takes none of their code."""
    if (keys := run_facts(run).get("blobs")) is None:
        return None
    blobs = (blob for layer in read_caffemodel(weights) for blob in layer.blobs)
    try:
        return {
            key: torch.from_numpy(blob.values).view(shape).to(getattr(torch, dtype))
            for (key, shape, dtype), blob in zip(keys, blobs, strict=True)
        }
    except (AttributeError, RuntimeError, TypeError, ValueError) as cause:
        raise FormatError(f"{weights}: does not have the blobs that {RUN_FACTS} lists.") from cause


def probe(layout: Layout) -> tuple[Tensor, ...]:
    """Return fixed inputs below 1, so that a label is 0. They are arithmetic, so that no change to
    a generator can alter them."""
    shapes = (layout.of_one_sample() or layout).shapes
    ramps = {name: torch.arange(math.prod(shapes[name])) % 65_521 for name in layout.inputs}
    return tuple((ramp * ramp % 251 / 251).view(shapes[name]) for name, ramp in ramps.items())


def _layers(layout: Layout) -> list[Block]:
    return kept_layers(layout.net, layout.state)


def _as_run(layouts: dict[str, Layout]) -> Block:
    """Return one net for these phases of a file, in which no stage or level is left to choose."""
    kept = {phase: set(_layers(layout)) for phase, layout in layouts.items()}
    shapes = {
        feeder.block: [layout.shapes[top] for top in feeder.tops][
            : None if feeder.type == "HDF5Data" else 1
        ]
        for layout in reversed(layouts.values())
        for feeder in layout.feeders
        if feeder.type not in ("Input", "DummyData")
    }
    whole = next(iter(layouts.values())).net
    net = whole.without("layer", "state")
    for layer in whole["layer"]:
        phases = [phase for phase, layers in kept.items() if layer in layers]
        if not phases:
            continue
        copy = layer.without("include", "exclude")
        if len(phases) < len(layouts):
            copy.add("include", rule := copy.inner("Rule", copy.line))
            rule.add("phase", phases[0])
        if layer in shapes:
            copy.take("input_param")
            add_shapes(copy, shapes[layer])
        net.add("layer", copy)
    return net


def _use_copy_of_mean(layer: Block, means: dict[Path, str]) -> None:
    """Name the run's own copy of the layer's mean file, and add that file to `means`."""
    if not (transform := layer["transform_param"])["mean_file"] or layer["bottom"]:
        return
    try:
        mean = find(transform, "mean_file", "mean .binaryproto").resolve()
    except FormatError:  # Only a test net that the run does not use can lack it.
        return
    name = means.setdefault(mean, f"mean{len(means) + 1 if means else ''}.binaryproto")
    layer.values["transform_param"] = [transform.without("mean_file")]
    layer["transform_param"].add("mean_file", name)
