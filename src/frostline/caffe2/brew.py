"""Helpers that add layers. Each is `f(model, blob_in, blob_out, ...)` and declares its parameters.

A keyword comes from the call, or else from `arg_scope` blocks, inner first, or else from the
model's `arg_scope`.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from frostline.caffe2 import scope
from frostline.caffe2._errors import NetError, UnknownOperatorError
from frostline.caffe2._scoping import is_gpu, set_temporarily
from frostline.caffe2.core import BlobReference, DataType
from frostline.caffe2.model_helper import ModelHelper
from frostline.caffe2.modeling.initializers import Initializer
from frostline.caffe2.modeling.parameter_info import ParameterTags

_Helper = Callable[..., Any]
_Fill = tuple[str, Mapping[str, Any]]

_KERNEL_CHOICES = (
    "use_cudnn",
    "cudnn_exhaustive_search",
    "ws_nbytes_limit",
    "enable_tensor_core",
    "float16_compute",
    "engine",
)
_DEFAULTS_BY_TAG = {"WEIGHT": ("_w", "XavierFill"), "BIAS": ("_b", "ConstantFill")}
_scopes: ContextVar[Mapping[str, Mapping[str, Any]] | None] = ContextVar("scopes", default=None)


def __getattr__(name: str) -> Any:
    raise UnknownOperatorError(
        f"The helper brew.{name} is not supported. Build that layer from other operators, or "
        "write that part in PyTorch."
    )


@contextmanager
def arg_scope(helpers: _Helper | Sequence[_Helper], **kwargs: Any) -> Iterator[None]:
    """Give these helpers these keywords as defaults inside the block."""
    outer = _scopes.get() or {}
    names = [helper.__name__ for helper in ([helpers] if callable(helpers) else helpers)]
    with set_temporarily(
        _scopes, {**outer, **{name: {**outer.get(name, {}), **kwargs} for name in names}}
    ):
        yield


def _helper(function: _Helper) -> _Helper:
    parameters = inspect.signature(function).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    @wraps(function)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        model = args[0] if args else kwargs["model"]
        defaults = {**model.arg_scope, **(_scopes.get() or {}).get(function.__name__, {})}
        given = {k: v for k, v in defaults.items() if k not in positional[: len(args)]} | kwargs
        return function(*args, **{k: v for k, v in given.items() if k not in _KERNEL_CHOICES})

    return scoped


@_helper
def conv(
    model: ModelHelper,
    blob_in: str,
    blob_out: str,
    dim_in: int,
    dim_out: int,
    kernel: int | Sequence[int],
    weight_init: _Fill | None = None,
    bias_init: _Fill | None = None,
    WeightInitializer: type[Initializer] | None = None,
    BiasInitializer: type[Initializer] | None = None,
    group: int = 1,
    transform_inputs: _Helper | None = None,
    *,
    no_bias: bool = False,
    order: str = "NCHW",
    **kwargs: Any,
) -> BlobReference:
    """Add a 2D convolution. `kernel` is one side, or `[height, width]`."""
    if not isinstance(kernel, Sequence):
        sides, kwargs["kernel"] = [kernel, kernel], kernel
    elif len(sides := list(kernel)) == 2:
        kwargs["kernel_h"], kwargs["kernel_w"] = sides
    else:
        raise NetError(f"brew.conv: kernel={kernel} is not supported. Give [height, width].")
    blob_out, depth = blob_out or model.net.NextName(), dim_in // group
    shape = [dim_out, *sides, depth] if order == "NHWC" else [dim_out, depth, *sides]
    inputs = [blob_in, _param(model, blob_out, "WEIGHT", shape, weight_init, WeightInitializer)]
    if not no_bias:
        inputs.append(_param(model, blob_out, "BIAS", [dim_out], bias_init, BiasInitializer))
    if transform_inputs is not None:
        transform_inputs(model, blob_out, inputs)
    groups = None if group == 1 else group
    return model.net.Conv(inputs, blob_out, order=order, group=groups, **kwargs)


@_helper
def fc(
    model: ModelHelper,
    blob_in: str,
    blob_out: str,
    dim_in: int,
    dim_out: int,
    weight_init: _Fill | None = None,
    bias_init: _Fill | None = None,
    WeightInitializer: type[Initializer] | None = None,
    BiasInitializer: type[Initializer] | None = None,
    **kwargs: Any,
) -> BlobReference:
    """Add a fully connected layer, with the parameters `<blob_out>_w` and `<blob_out>_b`."""
    blob_out = blob_out or model.net.NextName()
    weight = _param(model, blob_out, "WEIGHT", [dim_out, dim_in], weight_init, WeightInitializer)
    bias = _param(model, blob_out, "BIAS", [dim_out], bias_init, BiasInitializer)
    return model.net.FC([blob_in, weight, bias], blob_out, **kwargs)


@_helper
def spatial_bn(
    model: ModelHelper,
    blob_in: str,
    blob_out: str,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    ScaleInitializer: Initializer | None = None,
    BiasInitializer: Initializer | None = None,
    RunningMeanInitializer: Initializer | None = None,
    RunningVarianceInitializer: Initializer | None = None,
    **kwargs: Any,
) -> BlobReference:
    """Add batch norm. `momentum` is one minus PyTorch's, and `<blob_out>_riv` is a variance."""
    is_test, blob_out = _is_test("spatial_bn", kwargs), blob_out or model.net.NextName()
    params = [
        model.create_param(blob_out + suffix, [dim_in], _or_constant(given, value), tag)
        for suffix, given, value, tag in (
            ("_s", ScaleInitializer, init_scale, ParameterTags.WEIGHT),
            ("_b", BiasInitializer, init_bias, ParameterTags.BIAS),
            ("_rm", RunningMeanInitializer, 0.0, ParameterTags.COMPUTED_PARAM),
            ("_riv", RunningVarianceInitializer, 1.0, ParameterTags.COMPUTED_PARAM),
        )
    ]
    if is_test:
        return model.net.SpatialBN([blob_in, *params], blob_out, **kwargs)
    outputs = [blob_out, *params[2:], blob_out + "_sm", blob_out + "_siv"]
    return model.net.SpatialBN([blob_in, *params], outputs, **kwargs)[0]


def _operator_helper(name: str, kind: str, aux_suffix: str = "") -> _Helper:
    """Return a helper that only records an operator. `aux_suffix` names its second output."""

    def record(model: ModelHelper, blob_in: Any, blob_out: Any = None, **kwargs: Any) -> Any:
        blob_out = blob_out or model.net.NextName()
        if kind == "Dropout":
            _is_test(name, kwargs)
        add = getattr(model.net, kind)
        if not aux_suffix:
            return add(blob_in, blob_out, **kwargs)
        return add(blob_in, [blob_out, "_" + blob_out + aux_suffix], **kwargs)[0]

    record.__name__ = record.__qualname__ = name
    return _helper(record)


relu = _operator_helper("relu", "Relu")
tanh = _operator_helper("tanh", "Tanh")
max_pool = _operator_helper("max_pool", "MaxPool")
average_pool = _operator_helper("average_pool", "AveragePool")
sum = _operator_helper("sum", "Sum")
softmax = _operator_helper("softmax", "Softmax")
dropout = _operator_helper("dropout", "Dropout", "_mask")
concat = _operator_helper("concat", "Concat", "_concat_dims")
lrn = _operator_helper("lrn", "LRN", "_scale")


@_helper
def accuracy(model: ModelHelper, blob_in: Sequence[str], blob_out: str, **kwargs: Any) -> None:
    """Add `Accuracy` and return nothing. As in Caffe2, `top_k` counts only in a CUDA scope."""
    device = kwargs.get("device_option", scope.CurrentDeviceScope())
    model.net.Accuracy(blob_in, blob_out, top_k=kwargs.get("top_k") if is_gpu(device) else None)


@_helper
def iter(model: ModelHelper, blob_out: str, **kwargs: Any) -> BlobReference:
    """Add a blob that counts the net's runs."""
    model.param_init_net.ConstantFill([], blob_out, shape=[1], value=0, dtype=DataType.INT64)
    return model.net.Iter(blob_out, blob_out)


@_helper
def db_input(
    model: ModelHelper, blobs_out: Sequence[str], batch_size: int, db: Any, db_type: str, **_: Any
) -> Any:
    return model.TensorProtosDBInput([], blobs_out, batch_size, db, db_type)


@_helper
def image_input(model: ModelHelper, blob_in: Any, blob_out: Sequence[str], **kwargs: Any) -> Any:
    """Read `(data, label)` from a reader: decoded, scaled, cropped, mirrored and normalised."""
    _is_test("image_input", kwargs)
    return model.net.ImageInput(blob_in, blob_out, **kwargs)


def _param(
    model: ModelHelper, layer: str, tag: str, shape: list[int], fill: _Fill | None, kind: Any
) -> BlobReference:
    suffix, default_fill = _DEFAULTS_BY_TAG[tag]
    name, arguments = fill or (default_fill, {})
    return model.create_param(layer + suffix, shape, (kind or Initializer)(name, **arguments), tag)


def _or_constant(given: Any, value: float) -> Initializer:
    if given is None or isinstance(given, type):
        return Initializer("ConstantFill", value=value)
    return given


def _is_test(helper: str, kwargs: Mapping[str, Any]) -> bool:
    if "is_test" not in kwargs:
        raise NetError(f"brew.{helper} needs to know the mode. Give is_test=True or False.")
    return bool(kwargs["is_test"])
