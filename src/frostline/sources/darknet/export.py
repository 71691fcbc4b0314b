"""Prepare a .cfg for export. A detector also gives its boxes, so that its user needs no anchors."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from frostline.engine.executor import Inputs
from frostline.plan.rng import seeded
from frostline.sources.darknet.head_sections import suppression
from frostline.sources.darknet.network import INPUT, Network
from frostline.sources.darknet.objective import as_tuple
from frostline.sources.darknet.opening import open_trained
from frostline.sources.darknet.weights import write_network
from frostline.sources.experiment import Exportable, NativeFormat, OnnxModel, require_loaded


class _WithBoxes(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        network = self.network
        raws = as_tuple(network(images, outputs=network.head_inputs))
        decoded = network.decode(raws)
        return *(head(raw) for head, raw in zip(network.heads, raws, strict=True)), *decoded


def exportable(path: Path, weights: Path) -> Exportable:
    with seeded(0):
        network = open_trained(path, weights)
    require_loaded(network.fresh_layers, weights)
    return Exportable(
        network.state_dict(),
        partial(_for_onnx, network),
        NativeFormat(".weights", partial(write_network, network, seen=network.seen)),
    )


def _for_onnx(network: Network) -> OnnxModel:
    with seeded(0):
        example = Inputs((torch.rand(2, *network.input_shapes[INPUT]),))
    fit = "letterbox" if network.net.flag("letter_box") else "stretch"
    fit = fit if network.head_names else "centre"
    metadata: dict[str, Any] = {"preprocessing": {"order": "RGB", "range": [0, 1], "fit": fit}}
    heads = [network.sections[int(name)] for name in network.head_names]
    names = [f"{head.name}_{name}" for head, name in zip(heads, network.head_names, strict=True)]
    if len({head.classes for head in network.heads}) != 1:
        return OnnxModel(network, example, ["images"], names or ["output"], metadata)
    metadata["suppression"] = asdict(suppression(heads[-1]))
    return OnnxModel(
        _WithBoxes(network), example, ["images"], [*names, "boxes", "scores"], metadata
    )
