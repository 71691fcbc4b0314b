"""Turn a model into an ONNX graph with PyTorch's exporter, and give its parts readable names."""

import inspect
import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from frostline.errors import FormatError
from frostline.export.signature import FlatModel

OPSET = 18
BATCH, SEQUENCE = "batch", "sequence"


def trace(flat: FlatModel, is_free: bool) -> Any:
    """Return a `ModelProto`. The batch and a text's length stay free where the model lets them."""
    free = tuple(dict.fromkeys(_wanted_axes(x), torch.export.Dim.AUTO) for x in flat.example)
    shapes = (free,) if is_free else None
    try:
        with _quiet(), _symbolic_len(flat), torch.no_grad():
            program = torch.export.export(flat, flat.example, dynamic_shapes=shapes, strict=False)
            converted: Any = torch.onnx.export(program, opset_version=OPSET, verbose=False)
    except Exception as error:  # The model's own code runs in here.
        is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in flat.modules())
        cause = "a part of it is TorchScript." if is_scripted else _first_cause(error)
        raise FormatError(
            f"PyTorch cannot express this model in ONNX: {cause} Rewrite that part "
            "with plain tensor operations and no branch on a tensor's value, or use --format "
            "safetensors."
        ) from error
    _tidy(converted.model.graph, flat)
    proto = converted.model_proto
    _name_axes(proto.graph, flat.example)
    return proto


def _wanted_axes(tensor: Tensor) -> dict[int, str]:
    is_text = tensor.ndim == 2 and not tensor.is_floating_point()
    return dict(enumerate((BATCH, SEQUENCE)[: min(tensor.ndim, 1 + is_text)]))


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter, which reports on its own workings through every channel."""
    before, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(before)


@contextmanager
def _symbolic_len(model: nn.Module) -> Iterator[None]:
    """Replace `len`, which must return a number, lest `x.view(len(x), -1)` fix the batch size."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)

    with ExitStack() as undo:
        for kind in {type(module) for module in model.modules()}:
            home = getattr(
                inspect.unwrap(inspect.getattr_static(kind, "forward")), "__globals__", None
            )
            if home and "len" not in home and not home["__name__"].startswith("torch."):
                home["len"] = length
                undo.callback(home.pop, "len")
        yield


def _first_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if "DataDependent" in type(error).__name__:
        return "its Python code depends on the value of a tensor."
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip().partition("\n")[0]
    return f"{text[:300].rstrip('.') or type(error).__name__}."


def _tidy(graph: Any, flat: FlatModel) -> None:
    """Name the inputs and outputs, and drop the exporter's notes, which hold local paths."""
    ends = dict(zip((*graph.inputs, *graph.outputs), (*flat.inputs, *flat.outputs), strict=True))
    taken = set(ends.values())
    inner = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    used = taken | {value.name for value in inner}
    for value in (value for value in inner if value.name in taken and value not in ends):
        name = value.name
        while name in used:
            name += "_"
        used.add(name)
        value.name = name
    for value, name in ends.items():
        value.name = name
    for part in (graph, *graph.all_nodes(), *ends, *inner):
        part.metadata_props.clear()


def _name_axes(graph: Any, example: tuple[Tensor, ...]) -> None:
    """Name the free axes. Those of one kind share a name if they had one size in the example."""
    names, sizes = dict[str, str](), dict[str, int]()
    for value, tensor in zip(graph.input, example, strict=True):
        for axis, name in _wanted_axes(tensor).items():
            if symbol := value.type.tensor_type.shape.dim[axis].dim_param:
                is_alike = sizes.setdefault(name, tensor.shape[axis]) == tensor.shape[axis]
                names.setdefault(symbol, name if is_alike else f"{name}_of_{value.name}")
    for value in (*graph.input, *graph.output, *graph.value_info):
        for side in value.type.tensor_type.shape.dim:
            if side.dim_param:
                side.dim_param = re.sub(r"\w+", lambda m: names.get(m[0], m[0]), side.dim_param)
