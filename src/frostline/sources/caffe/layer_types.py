"""The table of Caffe's layer types. From a layer's settings and its bottoms' shapes, each works out
the shapes of its tops and blobs, and how to make its module. Nothing is allocated here."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import nn

from frostline.codecs.caffemodel import MOST_AXES
from frostline.codecs.prototxt import Block, quoted
from frostline.sources.caffe import losses, modules, operations
from frostline.sources.caffe.dummy_data import Filled, dummy_fills, dummy_shapes
from frostline.sources.caffe.files import below_one
from frostline.sources.caffe.fillers import Fill, Shape, constant, filler

_MANY = 2**31


class BlobSpec(NamedTuple):
    """Describes a blob that a layer needs."""

    attribute: str
    shape: Shape
    fill: Fill | None
    """Without one, the layer's module brings the blob."""
    learns: bool = True


class LayerSpec(NamedTuple):
    make: Callable[[], nn.Module] | None
    tops: Sequence[Shape]
    blobs: Sequence[BlobSpec] = ()
    scratch: int = 0
    """This counts the elements of the largest intermediate value."""


LayerReader = Callable[[Block, Sequence[Shape]], LayerSpec]


class LayerType(NamedTuple):
    read: LayerReader | None
    """A Python layer has none, since the user says what it is."""
    bottoms: range
    tops: range
    differentiable: int
    """So many of the first bottoms get a gradient."""
    is_loss: bool


KINDS = {"Python": LayerType(None, range(1, _MANY), range(1, _MANY), _MANY, is_loss=False)}


def _kind(
    *names: str,
    bottoms: tuple[int, int] = (1, 1),
    tops: tuple[int, int] = (1, 1),
    differentiable: int = _MANY,
) -> Callable[[LayerReader], LayerReader]:
    def register(read: LayerReader) -> LayerReader:
        counts = range(bottoms[0], bottoms[1] + 1), range(tops[0], tops[1] + 1)
        for name in names:
            KINDS[name] = LayerType(read, *counts, differentiable, name.endswith("Loss"))
        return read

    return register


def _axis(settings: Block, shape: Shape, name: str = "axis") -> int:
    if not -len(shape) <= settings[name] < len(shape):
        raise settings.error(
            name,
            f"{name} is {settings[name]}, but the bottom has the shape {list(shape)}. Name one of "
            f"its {len(shape)} axes, counted from 0.",
        )
    return settings[name] % len(shape)


def _axis_or(settings: Block, shape: Shape, older: str) -> int:
    if older in settings and "axis" in settings:
        raise settings.error(older, f"axis and {older} are both given. Keep axis.")
    return _axis(settings, shape, older if older in settings else "axis")


def _require(holds: bool, layer: Block, shapes: Sequence[Shape], need: str) -> None:
    if not holds:
        named = zip(layer["bottom"][:8], shapes, strict=False)
        given = ", ".join(f"{quoted(name)} {list(shape)}" for name, shape in named)
        raise layer.error("bottom", f"it gets {given}, but needs {need}. Check these blobs.")


def _sides(settings: Block, name: str, axes: int, default: int, least: int = 1) -> Shape:
    """Read a size for each axis, from a field such as `kernel_size` or its `_h` and `_w` forms."""
    stem = name.removesuffix("_size")
    pair = [key for key in (f"{stem}_h", f"{stem}_w") if key in settings.fields]
    if any(key in settings for key in pair):
        if name in settings or axes != 2:
            raise settings.error(
                name, f"give {name}, or for two spatial axes {stem}_h and {stem}_w, but not both."
            )
        return tuple(settings.at_least(key, least) for key in pair)
    values = settings.values.get(name, [default])
    if len(values) not in (1, axes):
        raise settings.error(
            name, f"{name} has {len(values)} values. Give one, or one for each of {axes} axes."
        )
    if min(values) not in range(least, _MANY) or max(values) >= _MANY:
        found = f"is {', '.join(map(str, values))}" if name in settings else "is missing"
        raise settings.error(name, f"{name} {found}. Set it from {least} to {_MANY - 1:,}.")
    return tuple(values * (axes // len(values)))


def _require_room(settings: Block, given: Shape, sides: Shape) -> None:
    if min(sides) < 1:
        raise settings.error(
            "kernel_size",
            f"from a map of {list(given)}, this kernel, stride and pad leave {list(sides)}. Use a "
            "larger input or a smaller kernel.",
        )


def _weights(settings: Block, shape: Shape) -> list[BlobSpec]:
    blobs = {"weight": shape}
    if settings["bias_term"]:
        blobs["bias"] = (settings["num_output"],)
    return [BlobSpec(name, s, filler(settings[f"{name}_filler"], s)) for name, s in blobs.items()]


def _fixed_mode(layer: Block) -> bool | None:
    return layer["phase"] == "TRAIN" if "phase" in layer else None


def _convolution(transposed: bool, layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    settings, shape = layer["convolution_param"], shapes[0]
    axis = _axis(settings, shape)
    inputs, given = shape[axis], shape[axis + 1 :]
    _require(1 <= len(given) <= 3, layer, shapes, "one to three spatial axes after the channels")
    _require(len(set(shapes)) == 1, layer, shapes, "equal shapes")
    _require(len(layer["top"]) == len(shapes), layer, shapes, "one top for each bottom")
    outputs, groups = settings.at_least("num_output", 1), settings.at_least("group", 1)
    if inputs % groups or outputs % groups:
        raise settings.error(
            "group",
            f"group is {groups}. Make it divide both the {inputs} channels of the bottom and "
            f"num_output, {outputs}.",
        )
    kernel = _sides(settings, "kernel_size", len(given), 0)
    stride, dilation = (_sides(settings, name, len(given), 1) for name in ("stride", "dilation"))
    pad = _sides(settings, "pad", len(given), 0, least=0)
    spans = (d * (k - 1) + 1 - 2 * p for d, k, p in zip(dilation, kernel, pad, strict=True))
    sides = tuple(
        s * (n - 1) + span if transposed else (n - span) // s + 1
        for n, s, span in zip(given, stride, spans, strict=True)
    )
    _require_room(settings, given, sides)
    plain = modules.Convolution if len(given) == 2 else modules.ConvolutionNd
    module = modules.Deconvolution if transposed else plain
    geometry = modules.Geometry(kernel, stride, pad, dilation, groups)
    rows, columns = (inputs, outputs) if transposed else (outputs, inputs)
    return LayerSpec(
        partial(module, inputs, outputs, geometry, transposed),
        [(*shape[:axis], outputs, *sides)] * len(shapes),
        _weights(settings, (rows, columns // groups, *kernel)),
    )


_kind("Convolution", bottoms=(1, _MANY), tops=(1, _MANY))(partial(_convolution, False))
_kind("Deconvolution", bottoms=(1, _MANY), tops=(1, _MANY))(partial(_convolution, True))


@_kind("InnerProduct")
def _inner_product(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    settings, shape = layer["inner_product_param"], shapes[0]
    axis, transposed = _axis(settings, shape), settings["transpose"]
    inputs, outputs = math.prod(shape[axis:]), settings.at_least("num_output", 1)
    return LayerSpec(
        partial(modules.InnerProduct, inputs, outputs, axis, transposed),
        [(*shape[:axis], outputs)],
        _weights(settings, (inputs, outputs) if transposed else (outputs, inputs)),
    )


@_kind("Pooling")
def _pooling(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    settings, shape = layer["pooling_param"], shapes[0]
    _require(len(shape) == 4, layer, shapes, "four axes")
    if settings["pool"] == "STOCHASTIC":
        raise settings.error("pool", "STOCHASTIC pooling is not supported. Use MAX or AVE.")
    stride, pad = _sides(settings, "stride", 2, 1), _sides(settings, "pad", 2, 0, least=0)
    kernel = None if settings["global_pooling"] else _sides(settings, "kernel_size", 2, 0)
    has_size = any(name in settings for name in ("kernel_size", "kernel_h", "kernel_w"))
    if kernel is None and (has_size or stride != (1, 1) or any(pad)):
        raise settings.error(
            "global_pooling", "global_pooling takes no kernel size, stride or pad. Remove them."
        )
    if kernel and (pad[0] >= kernel[0] or pad[1] >= kernel[1]):
        raise settings.error("pad", f"pad {list(pad)} must be less than the kernel. Lower it.")
    rounds_up = settings["round_mode"] == "CEIL"
    make = partial(operations.Pooling, settings["pool"] == "AVE", kernel, stride, pad, rounds_up)
    sides = make().sides(shape[2:])
    _require_room(settings, shape[2:], sides)
    padded = ((m - 1) * s + k for m, s, k in zip(sides, stride, kernel or shape[2:], strict=True))
    return LayerSpec(make, [(*shape[:2], *sides)], scratch=math.prod((*shape[:2], *padded)))


@_kind("ReLU")
def _relu(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    slope = layer["relu_param"]["negative_slope"]
    return LayerSpec(partial(nn.LeakyReLU, slope) if slope else nn.ReLU, shapes)


@_kind("PReLU")
def _prelu(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    settings = layer["prelu_param"]
    _require(len(shapes[0]) >= 2, layer, shapes, "two axes or more")
    shape = () if settings["channel_shared"] else shapes[0][1:2]
    fill = filler(settings["filler"], shape) if "filler" in settings else constant(shape, 0.25)
    return LayerSpec(modules.PReLU, shapes, [BlobSpec("weight", shape, fill)])


_kind("Sigmoid")(lambda layer, shapes: LayerSpec(nn.Sigmoid, shapes))
_kind("TanH")(lambda layer, shapes: LayerSpec(nn.Tanh, shapes))


@_kind("Softmax")
def _softmax(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    return LayerSpec(partial(nn.Softmax, _axis(layer["softmax_param"], shapes[0])), shapes)


@_kind("LRN")
def _lrn(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    settings = layer["lrn_param"]
    _require(len(shapes[0]) == 4, layer, shapes, "four axes")
    if settings["local_size"] % 2 == 0:
        raise settings.error("local_size", f"local_size is {settings['local_size']}. Make it odd.")
    size, alpha, beta, k = (settings[name] for name in ("local_size", "alpha", "beta", "k"))
    across = settings["norm_region"] == "ACROSS_CHANNELS"
    return LayerSpec(partial(operations.LRN, size, alpha, beta, k, across), shapes)


@_kind("Dropout")
def _dropout(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    ratio = below_one(layer["dropout_param"], "dropout_ratio")
    return LayerSpec(partial(modules.Dropout, ratio, _fixed_mode(layer)), shapes)


@_kind("BatchNorm")
def _batch_norm(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    settings = layer["batch_norm_param"]
    _require(len(shapes[0]) >= 1, layer, shapes, "at least one axis")
    if len(layer["param"]) < 3 and any(spec["lr_mult"] for spec in layer["param"]):
        raise layer.error(
            "param", "BatchNorm's blobs are statistics. Give each param lr_mult: 0, or give none."
        )
    mode = _fixed_mode(layer)
    if "use_global_stats" in settings:
        mode = not settings["use_global_stats"]
    fraction, eps = (settings.at_least(name, 0) for name in ("moving_average_fraction", "eps"))
    channels = shapes[0][1:2] or (1,)
    blobs = zip(modules.BatchNorm.BLOBS, (channels, channels, (1,)), strict=True)
    return LayerSpec(
        partial(modules.BatchNorm, fraction, eps, mode),
        shapes,
        [BlobSpec(name, shape, constant(shape, 0), learns=False) for name, shape in blobs],
    )


@_kind("Scale", bottoms=(1, 2))
def _scale(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    settings, given, blobs = layer["scale_param"], shapes[0], []
    count = len(shapes[1]) if len(shapes) == 2 else settings.at_least("num_axes", -1)
    axis = _axis(settings, given) if count else 0
    shape = given[axis:] if count == -1 else given[axis : axis + count]
    fits = len(shape) >= count and all(other == shape for other in shapes[1:])
    _require(fits, layer, shapes, f"a factor that matches {count} axes from axis {axis} on")
    if len(shapes) == 1:
        fill = filler(settings["filler"], shape) if "filler" in settings else constant(shape, 1)
        blobs.append(BlobSpec("weight", shape, fill))
    if settings["bias_term"]:
        blobs.append(BlobSpec("bias", shape, filler(settings["bias_filler"], shape)))
    return LayerSpec(partial(modules.Scale, axis, shape), [given], blobs)


@_kind("Eltwise", bottoms=(2, _MANY))
def _eltwise(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    settings, shape = layer["eltwise_param"], shapes[0]
    operation, coefficients = settings["operation"], settings["coeff"]
    _require(len(set(shapes)) == 1, layer, shapes, "equal shapes")
    if coefficients and (operation == "PROD" or len(coefficients) != len(shapes)):
        raise settings.error(
            "coeff", f"coeff is for SUM. Give none, or one for each of the {len(shapes)} bottoms."
        )
    if operation == "SUM" and len(shapes) == 2 and len(shape) == 4 and set(coefficients) <= {1}:
        sample = shape[1], shape[2], shape[3]
        return LayerSpec(partial(operations.Sum, "linear", (sample, sample)), [shape])
    return LayerSpec(partial(operations.Eltwise, operation, coefficients), [shape])


@_kind("Axpy", bottoms=(3, 3))
def _axpy(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    a, x, y = shapes
    fits = x == y and len(x) >= 2 and a[:2] == x[:2] and math.prod(a[2:]) == 1
    _require(fits, layer, shapes, "a factor for each sample and channel, and two equal shapes")
    return LayerSpec(operations.Axpy, [x])


@_kind("Crop", bottoms=(2, 2), differentiable=1)
def _crop(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    settings, (shape, like) = layer["crop_param"], shapes
    axes, given = range(_axis(settings, shape), len(shape)), settings["offset"] or [0]
    if len(given) not in (1, len(axes)):
        raise settings.error(
            "offset",
            f"offset has {len(given)} values. Give one, or one for each of {len(axes)} axes.",
        )
    offsets = dict(zip(axes, given * len(axes), strict=False))
    fits = len(like) >= len(shape) and all(n + like[at] <= shape[at] for at, n in offsets.items())
    need = f"a first bottom that holds the second at the offset {given}, from axis {axes[0]} on"
    _require(fits, layer, shapes, need)
    return LayerSpec(
        partial(operations.Crop, offsets), [shape[: axes[0]] + like[axes[0] : len(shape)]]
    )


@_kind("DummyData", bottoms=(0, 0), tops=(1, _MANY))
def _dummy_data(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    tops = dummy_shapes(layer)
    return LayerSpec(partial(Filled, dummy_fills(layer, tops)), tops)


@_kind("Concat", bottoms=(1, _MANY))
def _concat(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    first = shapes[0]
    axis = _axis_or(layer["concat_param"], first, "concat_dim")
    others = {(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}
    _require(len(others) == 1, layer, shapes, f"shapes that differ only in axis {axis}")
    joined = *first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :]
    return LayerSpec(partial(operations.Concat, axis), [joined])


@_kind("Slice", tops=(1, _MANY))
def _slice(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    settings, shape, count = layer["slice_param"], shapes[0], len(layer["top"])
    axis = _axis_or(settings, shape, "slice_dim")
    make = partial(operations.Slice, axis, settings["slice_point"], count)
    lengths = make().lengths(shape[axis])
    if len(lengths) != count or min(lengths) < 1 or sum(lengths) != shape[axis]:
        raise settings.error(
            "slice_point",
            f"axis {axis}, of size {shape[axis]}, cannot be cut into {count} tops in this way. "
            f"Give {count - 1} rising slice_point inside it.",
        )
    return LayerSpec(make, [(*shape[:axis], length, *shape[axis + 1 :]) for length in lengths])


@_kind("Split", tops=(1, _MANY))
def _split(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    return LayerSpec(operations.Split, [shapes[0]] * len(layer["top"]))


_kind("Silence", bottoms=(1, _MANY), tops=(0, 0))(lambda layer, shapes: LayerSpec(None, []))


@_kind("Flatten")
def _flatten(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    settings, shape = layer["flatten_param"], shapes[0]
    first, last = _axis(settings, shape), _axis(settings, shape, "end_axis")
    if last < first:
        raise settings.error("end_axis", "end_axis comes before axis. Swap them.")
    merged = *shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]
    return LayerSpec(partial(nn.Flatten, first, last), [merged])


@_kind("Reshape")
def _reshape(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    settings, shape = layer["reshape_param"], shapes[0]
    dims, count = settings["shape"]["dim"], settings.at_least("num_axes", -1)
    start = settings["axis"] + (len(shape) + 1 if settings["axis"] < 0 else 0)
    end = len(shape) if count == -1 else start + count
    make = partial(operations.Reshape, start, end, dims)
    if (
        not 0 <= start <= end <= len(shape)
        or len(dims) + len(shape) - (end - start) > MOST_AXES
        or dims.count(-1) > 1
        or min(dims, default=0) < -1
        or 0 in dims[len(shape) - start :]
        or math.prod(make().shape_for(shape)) != math.prod(shape)
    ):
        raise settings.error(
            "shape",
            f"{list(shape)} cannot take the shape {dims[:MOST_AXES]} from axis {start} on. Keep "
            "the count of values; 0 copies an axis, and one -1 is worked out.",
        )
    return LayerSpec(make, [make().shape_for(shape)])


def _normalization(settings: Block, default: str) -> str:
    if "normalization" in settings:
        return settings["normalization"]
    if "normalize" in settings:
        return "VALID" if settings["normalize"] else "BATCH_SIZE"
    return default


def _class_axis(layer: Block, settings: Block, shapes: Sequence[Shape]) -> int:
    axis = _axis(settings, shapes[0])
    positions = math.prod(shapes[0]) // shapes[0][axis]
    need = f"scores and then {positions} labels, one class number for each position"
    _require(math.prod(shapes[1]) == positions, layer, shapes, need)
    return axis


@_kind("SoftmaxWithLoss", bottoms=(2, 2), tops=(0, 2), differentiable=1)
def _softmax_with_loss(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    settings, count = layer["loss_param"], max(1, len(layer["top"]))
    axis = _class_axis(layer, layer["softmax_param"], shapes)
    rule = _normalization(settings, "VALID")
    make = partial(losses.SoftmaxWithLoss, axis, settings.get("ignore_label"), count, rule)
    return LayerSpec(make, [(), shapes[0]][:count])


@_kind("Accuracy", bottoms=(2, 2), tops=(1, 2), differentiable=0)
def _accuracy(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    settings, count = layer["accuracy_param"], len(layer["top"])
    axis, top_k = _class_axis(layer, settings, shapes), settings.at_least("top_k", 1)
    if top_k > (classes := shapes[0][axis]):
        raise settings.error("top_k", f"top_k is {top_k}, with {classes} classes. Lower it.")
    make = partial(losses.Accuracy, axis, settings.get("ignore_label"), count, top_k)
    return LayerSpec(make, [(), (classes,)][:count])


def _require_paired(layer: Block, shapes: Sequence[Shape]) -> None:
    first, second = shapes[:2]
    is_paired = first[:1] == second[:1] != () and math.prod(first) == math.prod(second)
    _require(is_paired, layer, shapes, "two bottoms with equally many samples and values")


@_kind("SigmoidCrossEntropyLoss", bottoms=(2, 2), tops=(0, 1), differentiable=1)
def _sigmoid_loss(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    _require_paired(layer, shapes)
    settings = layer["loss_param"]
    ignored, rule = settings.get("ignore_label"), _normalization(settings, "BATCH_SIZE")
    return LayerSpec(partial(losses.SigmoidCrossEntropyLoss, ignored, rule), [()])


@_kind("EuclideanLoss", bottoms=(2, 2), tops=(0, 1))
def _euclidean_loss(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    _require_paired(layer, shapes)
    return LayerSpec(losses.EuclideanLoss, [()])


@_kind("ContrastiveLoss", bottoms=(3, 3), tops=(0, 1), differentiable=2)
def _contrastive_loss(layer: Block, shapes: Sequence[Shape]) -> LayerSpec:
    _require_paired(layer, shapes)
    need = "a third bottom with one value for each pair"
    _require(math.prod(shapes[2]) == shapes[0][0], layer, shapes, need)
    settings = layer["contrastive_loss_param"]
    make = partial(losses.ContrastiveLoss, settings["margin"], settings["legacy_version"])
    return LayerSpec(make, [()])
