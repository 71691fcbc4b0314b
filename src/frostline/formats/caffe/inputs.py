"""The shapes of what Input and data layers give."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path

from frostline.codecs.caffemodel import MOST_AXES
from frostline.codecs.problems import Problems
from frostline.codecs.prototxt import Block, shown
from frostline.errors import FormatError
from frostline.formats.caffe.fillers import Shape
from frostline.formats.caffe.sources import SETTINGS, new_size, open_source
from frostline.formats.caffe.transform import Transform

INPUT_TYPES = ("Input", *SETTINGS)
Given = Mapping[str, Sequence[int]]
"""Shapes by blob name, each of a batch or of one sample."""


def input_shapes(layer: Block, kind: str, given: Given, data: Path | None) -> list[Shape]:
    """One for each top. `data` stands in for the layer's own source."""
    tops, written = layer["top"], [tuple(s["dim"]) for s in layer["input_param"]["shape"]]
    counts = {"Input": range(1, 2**31), "Data": (1, 2), "ImageData": (2,)}[kind]
    if layer["bottom"] or len(tops) not in counts:
        needed = "at least one top" if kind == "Input" else "tops for the images and the labels"
        raise layer.error("top", f"{kind} takes no bottom, and {needed}. Correct them.")
    if kind != "Input":
        batch = layer[SETTINGS[kind]].at_least("batch_size", 1)
        if tops[0] in given:
            written = [(batch, 0, 0, 0)]
        image = written[0][1:] if written else _image_shape(layer, kind, data)
        first = _replaced(layer, tops[0], (batch, *image), given)
        if len(first) != 4:
            raise layer.error("top", f"{shown(tops[0])} is {list(first)}. Give it four axes.")
        return [first, *(_replaced(layer, top, first[:1], given) for top in tops[1:])]
    if len(written) not in (1, len(tops)) and not all(top in given for top in tops):
        raise layer.error(
            "input_param",
            f"it has {len(tops)} tops and {len(written)} shapes. Give one for each, or one for "
            "all, as in input_param { shape { dim: [1, 3, 224, 224] } }.",
        )
    shapes = written if len(written) == len(tops) else (written[:1] or [()]) * len(tops)
    return [_replaced(layer, top, shape, given) for top, shape in zip(tops, shapes, strict=True)]


def _replaced(layer: Block, top: str, shape: Shape, given: Given) -> Shape:
    if top in given:
        if not isinstance(given[top], Sequence):
            raise FormatError(f"inputs[{top!r}] must be a shape, such as (1, 28, 28).")
        is_sample = len(given[top]) == len(shape) - 1
        shape = (*shape[:is_sample], *given[top])
    if len(shape) > MOST_AXES or not all(isinstance(n, Integral) and int(n) > 0 for n in shape):
        raise layer.error(
            "input_param",
            f"{shown(top)} has the shape {list(shape[:MOST_AXES])}. Give up to {MOST_AXES} sizes, "
            "each a whole number from 1.",
        )
    return tuple(map(int, shape))


def _image_shape(layer: Block, kind: str, data: Path | None) -> Shape:
    """From the first sound sample. Without a source, from settings that leave no doubt."""
    transform, problems = Transform(layer, in_training=False), Problems()
    size = (transform.crop,) * 2 if transform.crop else None
    if kind == "ImageData":
        settings = layer["image_data_param"]
        if size := size or new_size(settings):
            return (3 if settings["is_color"] else 1, *size)
    try:
        source = open_source(layer, kind, problems, data)
    except FormatError as missing:
        if transform.settings["mean_file"]:
            with problems.noting():
                return transform.shape_of(transform.mean.shape, transform.settings["mean_file"])
        means = len(transform.settings["mean_value"])
        if size and (channels := means if means > 1 else transform.channels):
            return (channels, *size)
        if data is not None or not str(missing).startswith(str(layer.path)):
            raise
        raise FormatError(
            f"{missing} To do without the data, give the shape of {shown(layer['top'][0])}: as "
            "inputs= in Python, or in this layer as input_param { shape { dim: [N, C, H, W] } }."
        ) from None
    for index in range(len(source)):
        with problems.noting():
            (sample,) = source.read([index])
            return transform.shape_of(sample.image.shape, sample.origin)
    problems.require_none()
    raise AssertionError("A source has samples.")
