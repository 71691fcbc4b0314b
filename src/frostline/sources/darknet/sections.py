"""Turn each section of a .cfg into a layer. Shapes are worked out before memory is allocated."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from frostline.codecs.cfg import Section
from frostline.nn import layers
from frostline.nn.activations import ACTIVATIONS
from frostline.nn.dropblock import OneBlock
from frostline.nn.layers import Shape
from frostline.sources.darknet.head_sections import HEADS


@dataclass(frozen=True)
class CfgLayer:
    make: Callable[[], nn.Module]
    shape: Shape
    sources: tuple[int, ...] | None = None
    """These are layer numbers, with -1 for the image. None means the layer before."""
    parameters: int = 0
    scratch: int = 0
    """This counts one image's intermediate values, if they can be more than its output's."""
    shares: int | None = None
    """The layer uses the weights of the layer with this number."""


@dataclass(frozen=True)
class LayerContext:
    """A section in its place. `sections` has all, from [net] on. `shapes` has the image's shape,
    then those of the earlier layers."""

    section: Section
    sections: list[Section]
    shapes: list[Shape]

    @property
    def index(self) -> int:
        return len(self.shapes) - 1

    @property
    def previous(self) -> Section:
        return self.sections[self.index]

    @property
    def in_shape(self) -> Shape:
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

    def output_size(
        self, size: int, padding: int, strides: tuple[int, int] | None = None
    ) -> tuple[int, int]:
        """Return rows and columns after a window of `size`. `padding` is the sum of both sides."""
        sides = zip(self.in_shape[1:], strides or self.strides(), strict=True)
        rows, columns = ((side + padding - size) // stride + 1 for side, stride in sides)
        if min(rows, columns) < 1:
            raise self.section.error(
                "size",
                f"does not fit layer {self.index}'s input of {_describe(self.in_shape)}. "
                "Use a smaller window, padding, or a larger width and height.",
            )
        return rows, columns


def _describe(shape: Shape) -> str:
    return f"{shape[2]} x {shape[1]} x {shape[0]} channels"


def _batch_norm(channels: int) -> nn.BatchNorm2d:
    """Use cuDNN's settings, as Darknet does. The variance starts at 1: 0 overflows if frozen."""
    return nn.BatchNorm2d(channels, eps=1e-5, momentum=0.01)


def _initialise(layer: nn.Conv2d | nn.Linear) -> None:
    """Rescale the weights: PyTorch draws from ±sqrt(1 / fan_in), Darknet from ±sqrt(2 / fan_in)."""
    with torch.no_grad():
        layer.weight.mul_(math.sqrt(2))
        if layer.bias is not None:
            layer.bias.zero_()


def _convolutional(ctx: LayerContext) -> CfgLayer:
    s, channels = ctx.section, ctx.in_shape[0]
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
    normalised, activation = s.flag("batch_normalize"), ctx.activation("logistic")
    geometry = size, ctx.strides(), padding * dilation, dilation, groups

    def make() -> nn.Module:
        conv = nn.Conv2d(channels, filters, *geometry, bias=not normalised)
        _initialise(conv)
        return layers.Convolutional(conv, _batch_norm(filters) if normalised else None, activation)

    shape = filters, *ctx.output_size(size, 2 * padding)
    if "share_index" in s.options:
        return CfgLayer(make, shape, shares=_shared(ctx))
    return CfgLayer(make, shape, parameters=filters * (channels // groups * size**2 + 4))


def _shared(ctx: LayerContext) -> int:
    def kernels(layer: int) -> tuple[object, ...]:
        s = ctx.sections[layer + 1]
        sizes = (s.integer(key, 1) for key in ("filters", "size", "groups"))
        return s.name, ctx.shapes[layer][0], s.flag("batch_normalize"), *sizes

    (source, _), *more = ctx.sources("share_index")
    if more or kernels(source) != kernels(ctx.index):
        raise ctx.section.error(
            "share_index",
            "must name one [convolutional] with the same input channels, filters, size, groups "
            f"and batch_normalize as this one. Layer {source} is on line "
            f"{ctx.sections[source + 1].line}.",
        )
    return source


def _local(ctx: LayerContext) -> CfgLayer:
    s, channels = ctx.section, ctx.in_shape[0]
    filters, size, stride = (s.integer(key, 1, least=1) for key in ("filters", "size", "stride"))
    if (padding := s.integer("pad", 0)) and size != 2 * padding + 1:
        raise s.error("pad", f"is consistent only with size={2 * padding + 1}. Set that, or pad=0.")
    shape = filters, *ctx.output_size(size, 2 * padding, (stride, stride))
    make = partial(layers.Local, channels, shape, size, stride, padding, ctx.activation("logistic"))
    return CfgLayer(make, shape, parameters=math.prod(shape) * (channels * size**2 + 1))


def _connected(ctx: LayerContext) -> CfgLayer:
    inputs, outputs = math.prod(ctx.in_shape), ctx.section.integer("output", 1, least=1)
    normalised, activation = ctx.section.flag("batch_normalize"), ctx.activation("logistic")

    def make() -> nn.Module:
        linear = nn.Linear(inputs, outputs, bias=not normalised)
        _initialise(linear)
        return layers.Connected(linear, _batch_norm(outputs) if normalised else None, activation)

    return CfgLayer(make, (outputs, 1, 1), parameters=outputs * (inputs + 4))


def _pool(ctx: LayerContext) -> CfgLayer:
    size = ctx.section.integer("size", ctx.section.integer("stride", 1, least=1), least=1)
    padding = ctx.section.integer("padding", size - 1, most=2 * size - 2)
    kind = layers.MaxPool if ctx.section.name == "maxpool" else layers.LocalAvgPool
    make = partial(kind, size, ctx.strides(), padding)
    channels, rows, columns = ctx.in_shape
    padded = channels * (rows + padding) * (columns + padding)
    return CfgLayer(make, (channels, *ctx.output_size(size, padding)), scratch=padded)


def _route(ctx: LayerContext) -> CfgLayer:
    s, sources = ctx.section, ctx.sources("layers")
    groups = s.integer("groups", 1, least=1)
    group = s.integer("group_id", 0, most=groups - 1)
    first, size = sources[0][0], sources[0][1][1:]
    for source, shape in sources:
        if shape[1:] != size:
            raise s.error(
                "layers",
                f"joins layer {first} ({_describe(sources[0][1])}) and layer {source} "
                f"({_describe(shape)}), whose sizes differ. Check the numbers, and that width and "
                "height are multiples of the network's total stride.",
            )
        if shape[0] % groups:
            raise s.error("groups", f"must divide the {shape[0]} channels of layer {source}.")
    channels = sum(shape[0] for _, shape in sources) // groups
    return CfgLayer(partial(layers.Route, groups, group), (channels, *size), _numbers(sources))


def _shortcut(ctx: LayerContext) -> CfgLayer:
    sources = ctx.sources("from")
    _, rows, columns = ctx.in_shape
    for source, shape in sources:
        ratios = {max(a, b) // min(a, b) for a, b in ((rows, shape[1]), (columns, shape[2]))}
        if len(ratios) > 1 or (rows - shape[1]) * (columns - shape[2]) < 0:
            raise ctx.section.error(
                "from",
                f"adds layer {source} ({_describe(shape)}) to {_describe(ctx.in_shape)}, which "
                "has other proportions. Choose a layer of the same size.",
            )
    make = partial(layers.Shortcut, ctx.activation("linear"), (ctx.in_shape, sources[0][1]))
    return CfgLayer(make, ctx.in_shape, (ctx.index - 1, *_numbers(sources)))


def _product(ctx: LayerContext) -> CfgLayer:
    (source, shape), *more = ctx.sources("from")
    if ctx.section.name == "sam":
        needed = shape
    else:
        needed = (1, *shape[1:]) if ctx.section.flag("scale_wh") else (shape[0], 1, 1)
    if more or ctx.in_shape != needed:
        raise ctx.section.error(
            "from",
            f"must name one layer. For layer {source}, the layer before this one must give "
            f"{_describe(needed)}; it gives {_describe(ctx.in_shape)}.",
        )
    make = partial(layers.Product, ctx.activation("linear"))
    return CfgLayer(make, shape, (ctx.index - 1, source))


def _numbers(sources: list[tuple[int, Shape]]) -> tuple[int, ...]:
    return tuple(number for number, _ in sources)


def _upsample(ctx: LayerContext) -> CfgLayer:
    channels, *sides = ctx.in_shape
    stride = ctx.section.integer("stride", 2, least=-min(sides))
    if not stride:
        raise ctx.section.error("stride", "is out of range. Use 2 to double the size.")
    rows, columns = (side * stride if stride > 0 else side // -stride for side in sides)
    make = partial(layers.Upsample, stride, ctx.section.number("scale", 1))
    return CfgLayer(make, (channels, rows, columns))


def _reorg(ctx: LayerContext) -> CfgLayer:
    stride, (channels, rows, columns) = ctx.section.integer("stride", 1, least=1), ctx.in_shape
    scrambled = ctx.section.name == "reorg"
    if rows % stride or columns % stride or (scrambled and channels % stride**2):
        also = ", and its square the channels" if scrambled else ""
        raise ctx.section.error(
            "stride", f"must divide the width and height{also}, of {_describe(ctx.in_shape)}."
        )
    shape = channels * stride**2, rows // stride, columns // stride
    return CfgLayer(partial(layers.Reorg, stride, scrambled), shape)


def _crop(ctx: LayerContext) -> CfgLayer:
    s, (channels, rows, columns) = ctx.section, ctx.in_shape
    rows = s.integer("crop_height", 1, least=1, most=rows)
    columns = s.integer("crop_width", 1, least=1, most=columns)
    make = partial(layers.Crop, rows, columns, s.flag("flip"), not s.flag("noadjust"))
    return CfgLayer(make, (channels, rows, columns))


def _softmax(ctx: LayerContext) -> CfgLayer:
    groups, size = ctx.section.integer("groups", 1, least=1), math.prod(ctx.in_shape)
    if size % groups:
        raise ctx.section.error("groups", f"must divide the {size} inputs.")
    temperature = ctx.section.number("temperature", 1, least=1e-12)
    return CfgLayer(partial(layers.Softmax, groups, temperature), (size, 1, 1))


def _head(ctx: LayerContext) -> CfgLayer:
    s, before = ctx.section, ctx.previous
    head, count = HEADS[s.name](s)
    if s.name == "detection":
        kind, key, unit, given = "connected", "output", "cells", math.prod(ctx.in_shape)
    else:
        kind, key, unit, given = "convolutional", "filters", "anchors", ctx.in_shape[0]
    if given != (needed := count * (head.fields + head.classes)):
        need = f"needs {count} {unit} x ({head.fields} + {head.classes} classes)"
        if before.name != kind:
            raise s.error(
                "classes",
                f"{need} channels, and is given {given}. Put a [{kind}] with {key}={needed} "
                "before it.",
            )
        raise before.error(
            key,
            f"gives {given} channels, but the [{s.name}] on line {s.line} {need}. "
            f"Set {key}={needed}.",
        )
    return CfgLayer(lambda: head, ctx.in_shape)


def _contrastive(ctx: LayerContext) -> CfgLayer:
    (source, shape), *more = ctx.sources("yolo_layer")
    if more or (head := ctx.sections[source + 1]).name != "yolo":
        raise ctx.section.error("yolo_layer", "must name one [yolo] layer. Check the number.")
    anchors = shape[0] // (5 + head.integer("classes", 20))
    if shape[1:] != ctx.in_shape[1:] or ctx.in_shape[0] % anchors:
        raise ctx.section.error(
            None,
            f"is given {_describe(ctx.in_shape)}. Give it a map of {shape[2]} x {shape[1]}, as its "
            f"[yolo] has, with the same number of channels for each of the {anchors} anchors.",
        )
    return CfgLayer(nn.Identity, ctx.in_shape)


def _dropout(ctx: LayerContext) -> CfgLayer:
    s = ctx.section
    probability = s.number("probability", 0.2, least=0, most=1)
    if not s.flag("dropblock"):
        return CfgLayer(partial(nn.Dropout, probability), ctx.in_shape)
    share = s.number("dropblock_size_rel", 0, least=0)
    size = s.integer("dropblock_size_abs", 0)
    size = min(size, *ctx.in_shape[1:]) if size or share else 7
    make = partial(OneBlock, probability, size, share, ctx.sections[0].integer("max_batches", 0))
    return CfgLayer(make, ctx.in_shape)


def _cost(ctx: LayerContext) -> CfgLayer:
    if not ctx.index:
        raise ctx.section.error(None, "has no layer before it. Put it after the other layers.")
    return CfgLayer(nn.Identity, ctx.in_shape)


SECTIONS: dict[str, Callable[[LayerContext], CfgLayer]] = {
    "convolutional": _convolutional,
    "connected": _connected,
    "local": _local,
    "maxpool": _pool,
    "local_avgpool": _pool,
    "route": _route,
    "shortcut": _shortcut,
    "sam": _product,
    "scale_channels": _product,
    "upsample": _upsample,
    "reorg": _reorg,
    "reorg3d": _reorg,
    "crop": _crop,
    "softmax": _softmax,
    **dict.fromkeys(HEADS, _head),
    "contrastive": _contrastive,
    "dropout": _dropout,
    "avgpool": lambda ctx: CfgLayer(partial(nn.AdaptiveAvgPool2d, 1), (ctx.in_shape[0], 1, 1)),
    "batchnorm": lambda ctx: CfgLayer(
        partial(_batch_norm, ctx.in_shape[0]), ctx.in_shape, None, 4 * ctx.in_shape[0]
    ),
    "activation": lambda ctx: CfgLayer(
        partial(layers.Activation, ctx.activation("linear")), ctx.in_shape
    ),
    "cost": _cost,
}
