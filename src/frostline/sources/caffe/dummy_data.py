"""DummyData, whose tops come from fillers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from frostline.codecs.caffemodel import LEGACY_AXES, MOST_AXES
from frostline.codecs.prototxt import Block
from frostline.sources.caffe.fillers import Fill, Shape, filler


class Filled(nn.Module):
    """Stands for a DummyData layer beside another data layer, so that it is no input of the net."""

    like: Tensor

    def __init__(self, fills: Sequence[Fill]) -> None:
        super().__init__()
        self._fills = fills
        self.register_buffer("like", torch.empty(0), persistent=False)

    def forward(self) -> Any:
        tops = tuple(fill().to(self.like) for fill in self._fills)
        return tops[0] if len(tops) == 1 else tops


def dummy_shapes(layer: Block) -> list[Shape]:
    settings = layer["dummy_data_param"]
    if not any(name in settings for name in LEGACY_AXES):
        shapes = [tuple(shape["dim"]) for shape in _for_each_top(layer, "shape")]
    elif "shape" in settings:
        raise settings.error(
            "shape", "shape is mixed with num, channels, height or width. Keep it."
        )
    else:
        shapes = list(zip(*(_for_each_top(layer, name) for name in LEGACY_AXES), strict=True))
    for shape in shapes:
        if len(shape) > MOST_AXES or min(shape, default=1) < 1:
            raise settings.error(
                "shape",
                f"a top has the shape {list(shape[:MOST_AXES])}. Give up to {MOST_AXES} sizes, "
                "each from 1.",
            )
    return shapes


def dummy_fillers(layer: Block) -> list[Block]:
    """Return the settings of each top's filler. Without any, the tops are zeros."""
    if "data_filler" not in layer["dummy_data_param"]:
        return [layer.inner("Filler", layer.line)] * len(layer["top"])
    return _for_each_top(layer, "data_filler")


def dummy_fills(layer: Block, shapes: Sequence[Shape]) -> list[Fill]:
    return list(map(filler, dummy_fillers(layer), shapes))


def _for_each_top(layer: Block, name: str) -> list[Any]:
    settings, count = layer["dummy_data_param"], len(layer["top"])
    if len(values := settings[name]) not in (1, count):
        raise settings.error(
            name,
            f"it has {count} tops and {len(values)} {name}. Give one for each, or one for all.",
        )
    return values * (count // len(values))
