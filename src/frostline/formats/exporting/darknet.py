"""A .cfg for export. A detector also gives its boxes, so that its user needs no anchors."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from frostline.engine.executor import Inputs
from frostline.formats.darknet.head_sections import suppression
from frostline.formats.darknet.network import INPUT, Network
from frostline.formats.darknet.objective import as_tuple
from frostline.formats.darknet.tasks import open_trained
from frostline.formats.darknet.weights import write_network
from frostline.formats.exporting.subject import Deployed, Native, Subject, require_loaded
from frostline.plan.seeding import seeded


class _WithBoxes(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        network = self.network
        raws = as_tuple(network(images, outputs=network.head_inputs))
        decoded = network.decode(raws)
        return *(head(raw) for head, raw in zip(network.heads, raws, strict=True)), *decoded


def open_darknet(path: Path, weights: Path) -> Subject:
    with seeded(0):
        network = open_trained(path, weights)
    require_loaded(network.fresh_layers, weights)
    return Subject(
        network.state_dict(),
        partial(_deployed, network),
        Native(".weights", partial(write_network, network, seen=network.seen)),
    )


def _deployed(network: Network) -> Deployed:
    with seeded(0):
        example = Inputs((torch.rand(2, *network.input_shapes[INPUT]),))
    fit = "letterbox" if network.net.flag("letter_box") else "stretch"
    fit = fit if network.head_names else "centre"
    about: dict[str, Any] = {"preprocessing": {"order": "RGB", "range": [0, 1], "fit": fit}}
    heads = [network.sections[int(name)] for name in network.head_names]
    names = [f"{head.name}_{name}" for head, name in zip(heads, network.head_names, strict=True)]
    if len({head.classes for head in network.heads}) != 1:
        return Deployed(network, example, ["images"], names or ["output"], about)
    about["suppression"] = asdict(suppression(heads[-1]))
    return Deployed(_WithBoxes(network), example, ["images"], [*names, "boxes", "scores"], about)
