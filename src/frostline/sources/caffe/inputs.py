"""Work out the shapes of the tops of Input and data layers."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path

from frostline.codecs.caffemodel import MOST_AXES
from frostline.codecs.error_list import ErrorList
from frostline.codecs.prototxt import Block, quoted
from frostline.errors import FormatError
from frostline.sources.caffe.data_sources import SETTINGS, new_size, open_source
from frostline.sources.caffe.dummy_data import dummy_fills, dummy_shapes
from frostline.sources.caffe.fillers import Shape
from frostline.sources.caffe.hdf5 import dataset_shapes, listed_files
from frostline.sources.caffe.transform import Transform

LIKE_INPUT = ("Input", "MemoryData", "WindowData", "Python")
"""The caller supplies the tops of these. For a Python layer, that is so if it has no bottom."""
INPUT_TYPES = (*LIKE_INPUT, *SETTINGS, "HDF5Data", "DummyData")
_COUNTS = {"Data": (1, 2), "ImageData": (2,), "MemoryData": (2,), "WindowData": (2,)}
Given = Mapping[str, Sequence[int]]
"""Maps blob names to shapes, each of a batch or of one sample."""


class BatchShape(tuple[int, ...]):
    """A shape that is known to start with the batch size."""


def add_shapes(layer: Block, shapes: Sequence[Shape]) -> None:
    """Write the shapes into the layer's `input_param`."""
    settings = layer.part("input_param")
    for shape in shapes:
        settings.add("shape", written := settings.inner("Shape", layer.line))
        for side in shape:
            written.add("dim", side)


def input_shapes(layer: Block, kind: str, given: Given, data: Path | None) -> list[Shape]:
    """Return the shape of each top. `data` replaces the layer's own source."""
    tops, written = layer["top"], [tuple(s["dim"]) for s in layer["input_param"]["shape"]]
    counts = _COUNTS.get(kind, range(1, 2**31))
    if layer["bottom"] or len(tops) not in counts:
        needed = "tops for the images and the labels" if kind in _COUNTS else "at least one top"
        raise layer.error("top", f"{kind} takes no bottom, and {needed}. Correct them.")
    if kind in SETTINGS:
        batch = layer[SETTINGS[kind]].at_least("batch_size", 1)
        if tops[0] in given:
            written = [(batch, 0, 0, 0)]
        image = written[0][1:] if written else _image_shape(layer, kind, data)
        first = _replaced(layer, tops[0], (batch, *image), given)
        if len(first) != 4:
            raise layer.error("top", f"{quoted(tops[0])} is {list(first)}. Give it four axes.")
        return [first, *(_replaced(layer, top, first[:1], given) for top in tops[1:])]
    if kind == "DummyData":
        dummy_fills(layer, written := dummy_shapes(layer))
    elif kind == "HDF5Data":
        written = _hdf5_shapes(layer, written, given, data)
    elif kind in _COUNTS and not written:
        written = _declared_shapes(layer, kind)
    if len(written) not in (1, len(tops)) and not all(top in given for top in tops):
        stands_for = "a Python layer with no bottom counts as an Input layer, and "
        raise layer.error(
            "input_param",
            f"{stands_for * (kind == 'Python')}it has {len(tops)} tops and {len(written)} "
            "shapes. Give one for each, or one for all, as in "
            "input_param { shape { dim: [1, 3, 224, 224] } }.",
        )
    shapes = written if len(written) == len(tops) else (written[:1] or [()]) * len(tops)
    return [_replaced(layer, top, shape, given) for top, shape in zip(tops, shapes, strict=True)]


def _declared_shapes(layer: Block, kind: str) -> list[Shape]:
    if kind == "MemoryData":
        names = "batch_size", "channels", "height", "width"
        shape = tuple(layer["memory_data_param"].at_least(name, 1) for name in names)
    else:
        side = layer["transform_param"].at_least("crop_size", 1)
        shape = layer["window_data_param"].at_least("batch_size", 1), 3, side, side
    return [shape, shape[:1]]


def _hdf5_shapes(
    layer: Block, written: list[Shape], given: Given, data: Path | None
) -> list[Shape]:
    """Without the files, a top that has no shape from anywhere else is one label a sample."""
    tops, batch = layer["top"], layer["hdf5_data_param"].at_least("batch_size", 1)
    if "transform_param" in layer:
        raise layer.error("transform_param", "HDF5Data transforms nothing. Remove transform_param.")
    if written:
        return [(batch, *shape[1:]) for shape in written] + [(batch,)] * (len(tops) - len(written))
    if all(isinstance(given.get(top), BatchShape) for top in tops):
        return [tuple(given[top]) for top in tops]
    try:
        _, files = listed_files(layer, data)
    except FormatError as missing:
        if not isinstance(first := given.get(tops[0]), Sequence):
            raise _without_data(missing, layer, data) from None
        size = first[0] if len(first) == 4 else batch
        shapes = (given.get(top, ()) for top in tops)
        known = (tuple(shape) if isinstance(shape, Sequence) else () for shape in shapes)
        return [shape if shape[:1] == (size,) else (size, *shape) for shape in known]
    return [(batch, *shape[1:]) for shape in dataset_shapes(files[0], tops)]


def _without_data(missing: FormatError, layer: Block, data: Path | None) -> FormatError:
    if data is not None or not str(missing).startswith(str(layer.path)):
        return missing
    return FormatError(
        f"{missing} To do without the data, give the shape of {quoted(layer['top'][0])}: as "
        "inputs= in Python, or in this layer as input_param { shape { dim: [N, C, H, W] } }."
    )


def _replaced(layer: Block, top: str, shape: Shape, given: Given) -> Shape:
    if top in given:
        if not isinstance(given[top], Sequence):
            raise FormatError(f"inputs[{top!r}] must be a shape, such as (1, 28, 28).")
        is_sample = len(given[top]) == len(shape) - 1
        shape = (*shape[:is_sample], *given[top])
    if len(shape) > MOST_AXES or not all(isinstance(n, Integral) and int(n) > 0 for n in shape):
        raise layer.error(
            "input_param",
            f"{quoted(top)} has the shape {list(shape[:MOST_AXES])}. Give up to {MOST_AXES} sizes, "
            "each a whole number from 1.",
        )
    return tuple(map(int, shape))


def _image_shape(layer: Block, kind: str, data: Path | None) -> Shape:
    """Take the shape from the first readable sample, or from settings that leave no doubt."""
    transform, errors = Transform(layer, in_training=False), ErrorList()
    size = (transform.crop,) * 2 if transform.crop else None
    if kind == "ImageData":
        settings = layer["image_data_param"]
        if size := size or new_size(settings):
            return (3 if settings["is_color"] else 1, *size)
    try:
        source = open_source(layer, kind, errors, data)
    except FormatError as missing:
        if transform.settings["mean_file"]:
            with errors.catching():
                return transform.shape_of(transform.mean.shape, transform.settings["mean_file"])
        means = len(transform.settings["mean_value"])
        if size and (channels := means if means > 1 else transform.channels):
            return (channels, *size)
        raise _without_data(missing, layer, data) from None
    for index in range(len(source)):
        with errors.catching():
            (sample,) = source.read([index])
            return transform.shape_of(sample.image.shape, sample.origin)
    errors.require_none()
    raise AssertionError("A source has samples.")
