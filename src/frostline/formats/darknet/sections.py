"""What each section of a .cfg computes. Shapes are worked out before any memory is allocated."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from frostline.codecs.cfg import Section
from frostline.formats.darknet.head_sections import region_settings, yolo_settings
from frostline.nn import layers
from frostline.nn.activations import ACTIVATIONS
from frostline.nn.dropblock import OneBlock
from frostline.nn.layers import Shape
from frostline.tasks.region import Region
from frostline.tasks.yolo import Yolo


@dataclass(frozen=True)
class Layer:
    make: Callable[[], nn.Module]
    shape: Shape
    sources: tuple[int, ...] | None = None
    """Layer numbers, with -1 for the image. None means the layer before."""
    parameters: int = 0
    scratch: int = 0
    """Values that one image needs on the way, if they can be more than its output's."""


@dataclass(frozen=True)
class Place:
    """Where a section stands: `shapes` has the image's, then those of the layers so far."""

    section: Section
    previous: Section
    net: Section
    shapes: list[Shape]

    @property
    def index(self) -> int:
        return len(self.shapes) - 1

    @property
    def given(self) -> Shape:
        return self.shapes[-1]

    def sources(self, key: str) -> list[tuple[int, Shape]]:
        numbers = self.section.integers(key)
        if not numbers:
            raise self.section.error(None, f"has no {key}. Add a line such as {key}=-1.")
        found = [number + self.index if number < 0 else number for number in numbers]
        for source in found:
            if not 0 <= source < self.index:
                raise self.section.error(
                    key,
                    f"points at layer {source}, but this is layer {self.index}. Give the number "
                    f"of an earlier layer, or an offset from -1 to -{max(1, self.index)}.",
                )
        return [(source, self.shapes[source + 1]) for source in found]

    def activation(self, default: str) -> str:
        return self.section.word("activation", default, ACTIVATIONS)

    def strides(self) -> tuple[int, int]:
        stride = self.section.integer("stride", 1, least=1)
        rows, columns = (self.section.integer(f"stride_{axis}", stride, least=1) for axis in "yx")
        return rows, columns

    def slide(self, size: int, padding: int) -> tuple[int, int]:
        """Rows and columns after a window of `size`, with `padding` on both sides together."""
        sides = zip(self.given[1:], self.strides(), strict=True)
        rows, columns = ((side + padding - size) // stride + 1 for side, stride in sides)
        if min(rows, columns) < 1:
            raise self.section.error(
                "size",
                f"does not fit layer {self.index}'s input of {_words(self.given)}. "
                "Use a smaller window, padding, or a larger width and height.",
            )
        return rows, columns


def _words(shape: Shape) -> str:
    return f"{shape[2]} x {shape[1]} x {shape[0]} channels"


def _batch_norm(channels: int) -> nn.BatchNorm2d:
    """cuDNN's, as Darknet calls it. A fresh variance is 1: Darknet's 0 overflows once frozen."""
    return nn.BatchNorm2d(channels, eps=1e-5, momentum=0.01)


def _initialise(layer: nn.Conv2d | nn.Linear) -> None:
    """PyTorch draws from ±sqrt(1 / fan_in), and Darknet from ±sqrt(2 / fan_in)."""
    with torch.no_grad():
        layer.weight.mul_(math.sqrt(2))
        if layer.bias is not None:
            layer.bias.zero_()


def _convolutional(place: Place) -> Layer:
    s, channels = place.section, place.given[0]
    filters, size, groups = (s.integer(key, 1, least=1) for key in ("filters", "size", "groups"))
    dilation = s.integer("dilation", 1, least=1)
    dilation = 1 if size == 1 else dilation
    padding = size // 2 if s.flag("pad") else s.integer("padding", 0)
    if channels % groups or filters % groups:
        raise s.error(
            "groups", f"must divide both the {channels} input channels and the {filters} filters."
        )
    if dilation > 1 and 2 * padding != size - 1:
        raise s.error("dilation", "is consistent only with an odd size and pad=1. Set those.")
    normalised, activation = s.flag("batch_normalize"), place.activation("logistic")
    geometry = size, place.strides(), padding * dilation, dilation, groups

    def make() -> nn.Module:
        conv = nn.Conv2d(channels, filters, *geometry, bias=not normalised)
        _initialise(conv)
        return layers.Convolutional(conv, _batch_norm(filters) if normalised else None, activation)

    count = filters * (channels // groups * size**2 + 4)
    return Layer(make, (filters, *place.slide(size, 2 * padding)), parameters=count)


def _connected(place: Place) -> Layer:
    inputs, outputs = math.prod(place.given), place.section.integer("output", 1, least=1)
    normalised, activation = place.section.flag("batch_normalize"), place.activation("logistic")

    def make() -> nn.Module:
        linear = nn.Linear(inputs, outputs, bias=not normalised)
        _initialise(linear)
        return layers.Connected(linear, _batch_norm(outputs) if normalised else None, activation)

    return Layer(make, (outputs, 1, 1), parameters=outputs * (inputs + 4))


def _maxpool(place: Place) -> Layer:
    size = place.section.integer("size", place.section.integer("stride", 1, least=1), least=1)
    padding = place.section.integer("padding", size - 1, most=2 * size - 2)
    make = partial(layers.MaxPool, size, place.strides(), padding)
    channels, rows, columns = place.given
    padded = channels * (rows + padding) * (columns + padding)
    return Layer(make, (channels, *place.slide(size, padding)), scratch=padded)


def _route(place: Place) -> Layer:
    s, sources = place.section, place.sources("layers")
    groups = s.integer("groups", 1, least=1)
    group = s.integer("group_id", 0, most=groups - 1)
    first, size = sources[0][0], sources[0][1][1:]
    for source, shape in sources:
        if shape[1:] != size:
            raise s.error(
                "layers",
                f"joins layer {first} ({_words(sources[0][1])}) and layer {source} "
                f"({_words(shape)}), whose sizes differ. Check the numbers, and that width and "
                "height are multiples of the network's total stride.",
            )
        if shape[0] % groups:
            raise s.error("groups", f"must divide the {shape[0]} channels of layer {source}.")
    channels = sum(shape[0] for _, shape in sources) // groups
    return Layer(partial(layers.Route, groups, group), (channels, *size), _numbers(sources))


def _shortcut(place: Place) -> Layer:
    sources = place.sources("from")
    _, rows, columns = place.given
    for source, shape in sources:
        ratios = {max(a, b) // min(a, b) for a, b in ((rows, shape[1]), (columns, shape[2]))}
        if len(ratios) > 1 or (rows - shape[1]) * (columns - shape[2]) < 0:
            raise place.section.error(
                "from",
                f"adds layer {source} ({_words(shape)}) to {_words(place.given)}, which has other "
                "proportions. Choose a layer of the same size.",
            )
    make = partial(layers.Shortcut, place.activation("linear"), (place.given, sources[0][1]))
    return Layer(make, place.given, (place.index - 1, *_numbers(sources)))


def _product(place: Place) -> Layer:
    (source, shape), *more = place.sources("from")
    if place.section.name == "sam":
        needed = shape
    else:
        needed = (1, *shape[1:]) if place.section.flag("scale_wh") else (shape[0], 1, 1)
    if more or place.given != needed:
        raise place.section.error(
            "from",
            f"must name one layer. For layer {source}, the layer before this one must give "
            f"{_words(needed)}; it gives {_words(place.given)}.",
        )
    make = partial(layers.Product, place.activation("linear"))
    return Layer(make, shape, (place.index - 1, source))


def _numbers(sources: list[tuple[int, Shape]]) -> tuple[int, ...]:
    return tuple(number for number, _ in sources)


def _upsample(place: Place) -> Layer:
    channels, *sides = place.given
    stride = place.section.integer("stride", 2, least=-min(sides))
    if not stride:
        raise place.section.error("stride", "is out of range. Use 2 to double the size.")
    rows, columns = (side * stride if stride > 0 else side // -stride for side in sides)
    make = partial(layers.Upsample, stride, place.section.number("scale", 1))
    return Layer(make, (channels, rows, columns))


def _reorg(place: Place) -> Layer:
    stride, (channels, rows, columns) = place.section.integer("stride", 1, least=1), place.given
    scrambled = place.section.name == "reorg"
    if rows % stride or columns % stride or (scrambled and channels % stride**2):
        also = ", and its square the channels" if scrambled else ""
        raise place.section.error(
            "stride", f"must divide the width and height{also}, of {_words(place.given)}."
        )
    shape = channels * stride**2, rows // stride, columns // stride
    return Layer(partial(layers.Reorg, stride, scrambled), shape)


def _crop(place: Place) -> Layer:
    s, (channels, rows, columns) = place.section, place.given
    rows = s.integer("crop_height", 1, least=1, most=rows)
    columns = s.integer("crop_width", 1, least=1, most=columns)
    make = partial(layers.Crop, rows, columns, s.flag("flip"), not s.flag("noadjust"))
    return Layer(make, (channels, rows, columns))


def _softmax(place: Place) -> Layer:
    groups, size = place.section.integer("groups", 1, least=1), math.prod(place.given)
    if size % groups:
        raise place.section.error("groups", f"must divide the {size} inputs.")
    temperature = place.section.number("temperature", 1, least=1e-12)
    return Layer(partial(layers.Softmax, groups, temperature), (size, 1, 1))


def _head(place: Place) -> Layer:
    if place.section.name == "yolo":
        yolo = yolo_settings(place.section)
        make: Callable[[], nn.Module] = partial(Yolo, yolo)
        anchors, classes = len(yolo.mask), yolo.classes
    else:
        region = region_settings(place.section)
        make, anchors, classes = partial(Region, region), len(region.anchors), region.classes
    if place.given[0] != (needed := anchors * (5 + classes)):
        if place.previous.name != "convolutional":
            raise place.section.error(
                "classes",
                f"needs {anchors} anchors x (5 + {classes} classes) channels, and is given "
                f"{place.given[0]}. Put a [convolutional] with filters={needed} before it.",
            )
        raise place.previous.error(
            "filters",
            f"gives {place.given[0]} channels, but the [{place.section.name}] on line "
            f"{place.section.line} needs {anchors} anchors x (5 + {classes} classes). "
            f"Set filters={needed}.",
        )
    return Layer(make, place.given)


def _dropout(place: Place) -> Layer:
    s = place.section
    probability = s.number("probability", 0.2, least=0, most=1)
    if not s.flag("dropblock"):
        return Layer(partial(nn.Dropout, probability), place.given)
    share = s.number("dropblock_size_rel", 0, least=0)
    size = s.integer("dropblock_size_abs", 0)
    size = min(size, *place.given[1:]) if size or share else 7
    make = partial(OneBlock, probability, size, share, place.net.integer("max_batches", 0))
    return Layer(make, place.given)


def _cost(place: Place) -> Layer:
    if not place.index:
        raise place.section.error(None, "has nothing to judge. Put it after the other layers.")
    return Layer(nn.Identity, place.given)


SECTIONS: dict[str, Callable[[Place], Layer]] = {
    "convolutional": _convolutional,
    "connected": _connected,
    "maxpool": _maxpool,
    "route": _route,
    "shortcut": _shortcut,
    "sam": _product,
    "scale_channels": _product,
    "upsample": _upsample,
    "reorg": _reorg,
    "reorg3d": _reorg,
    "crop": _crop,
    "softmax": _softmax,
    "yolo": _head,
    "region": _head,
    "dropout": _dropout,
    "avgpool": lambda p: Layer(partial(nn.AdaptiveAvgPool2d, 1), (p.given[0], 1, 1)),
    "batchnorm": lambda p: Layer(partial(_batch_norm, p.given[0]), p.given, None, 4 * p.given[0]),
    "activation": lambda p: Layer(partial(layers.Activation, p.activation("linear")), p.given),
    "cost": _cost,
}
