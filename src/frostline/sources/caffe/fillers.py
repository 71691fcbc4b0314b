"""Caffe's fillers, which give blobs their initial values from PyTorch's generator."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from frostline.codecs.prototxt import Block

Shape = tuple[int, ...]
Fill = Callable[[], Tensor]

_TYPES = ("constant", "uniform", "gaussian", "xavier", "msra", "positive_unitball", "bilinear")


def constant(shape: Shape, value: float) -> Fill:
    return partial(torch.full, shape, value, dtype=torch.float32)


def filler(settings: Block, shape: Shape) -> Fill:
    """Check the settings, and return a picklable function that allocates and fills the blob."""
    _fill_function(settings, shape, None)
    return partial(filled, settings, shape)


def filled(settings: Block, shape: Shape, generator: torch.Generator | None = None) -> Tensor:
    return _fill_function(settings, shape, generator)()


def _fill_function(settings: Block, shape: Shape, generator: torch.Generator | None) -> Fill:
    kind, size = settings.word("type", _TYPES), math.prod(shape)
    rows, columns = (*shape, 1, 1)[:2]
    empty = partial(torch.empty, shape, dtype=torch.float32)

    def uniform(low: float = 0, high: float = 1) -> Tensor:
        return empty().uniform_(low, high, generator=generator)

    def normal(mean: float, deviation: float) -> Tensor:
        return empty().normal_(mean, deviation, generator=generator)

    if settings["sparse"] != -1 and (kind != "gaussian" or settings["sparse"] < 0):
        raise settings.error("sparse", "sparse is a count, for gaussian fillers only. Remove it.")
    if kind == "constant":
        return constant(shape, settings["value"])
    if kind == "uniform":
        low, high = settings["min"], settings["max"]
        if not 0 <= high - low < torch.finfo(torch.float32).max:
            raise settings.error("min", f"min is {low:g} and max is {high:g}. Give a range.")
        return lambda: uniform(low, high)
    if kind == "gaussian":
        mean, deviation = settings["mean"], settings.at_least("std", 0)
        if settings["sparse"] < 0:
            return lambda: normal(mean, deviation)
        share = settings["sparse"] / rows
        return lambda: normal(mean, deviation).where(uniform() < share, 0)
    if kind == "positive_unitball":
        return lambda: _normalised(uniform().view(rows, -1)).view(shape)
    if kind == "bilinear":
        if len(shape) != 4 or shape[2] != shape[3]:
            raise settings.error(
                "type", f"bilinear fills square kernels, not {list(shape)}. Choose another filler."
            )
        return lambda: empty().copy_(_bilinear_kernel(shape[3]))
    fans = {"FAN_IN": size / rows, "FAN_OUT": size / columns}
    fan = fans.get(settings["variance_norm"], sum(fans.values()) / 2)
    if kind == "xavier":
        return lambda: uniform(-math.sqrt(3 / fan), math.sqrt(3 / fan))
    return lambda: normal(0, math.sqrt(2 / fan))


def _normalised(rows: Tensor) -> Tensor:
    return rows / rows.sum(1, keepdim=True)


def _bilinear_kernel(side: int) -> Tensor:
    factor = math.ceil(side / 2)
    centre = (2 * factor - 1 - factor % 2) / (2 * factor)
    line = 1 - (torch.arange(side) / factor - centre).abs()
    return line.outer(line)
