"""Write one ONNX file. It gets its name only after onnxruntime has agreed with the model on it.

The exporter saw one example, so the check uses other values, and other sizes where they are free.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frostline import __version__
from frostline.codecs.files import replacing
from frostline.errors import FormatError, FrostlineError, extra, warn
from frostline.export.signature import FlatModel, resized
from frostline.export.tracing import BATCH, SEQUENCE, trace
from frostline.sources.experiment import OnnxModel

TOLERANCE = 1e-3
"""An output may differ by this share of its largest value."""

_ROUNDING = 1e-6
_MOST_BYTES = 2**31 - 2**24  # This is protobuf's limit, less room for the graph.

Shapes = dict[str, list[int | str]]


class MismatchError(FrostlineError):
    """The file does not compute what the model does."""


@dataclass(frozen=True)
class OnnxCheck:
    inputs: Shapes
    outputs: Shapes
    batches: list[int]
    difference: float
    """This is the largest difference over all outputs and batches."""
    relative: float
    """This is the largest difference as a share of its output's scale."""


def write_onnx(subject: OnnxModel, path: Path) -> OnnxCheck:
    runtime, *_ = (extra(m, "onnx", "ONNX export") for m in ("onnxruntime", "onnx", "onnxscript"))
    flat = FlatModel(subject)
    if (size := sum(t.nbytes for t in (*flat.parameters(), *flat.buffers()))) > _MOST_BYTES:
        raise FormatError(
            f"{path}: one ONNX file holds 2 GB, and this model has {size / 2**30:.1f}. Use "
            "--format safetensors or native."
        )
    with replacing(path) as draft:
        draft.touch()  # A place that cannot be written to should fail before the work.
        proto = trace(flat, is_free=flat.takes(3))
        proto.producer_name, proto.producer_version = "frostline", __version__
        for key, value in subject.metadata.items():
            proto.metadata_props.add(key=key, value=json.dumps(value))
        draft.write_bytes(proto.SerializeToString())
        inputs, outputs = _shapes(proto.graph.input), _shapes(proto.graph.output)
        del proto
        is_free = any(BATCH in shape for shape in inputs.values())
        sizes = [3, 1] if is_free and flat.takes(1) else [3]
        if not is_free:
            sizes = [next((len(x) for x in flat.example if x.ndim), 1)]
        session = _session(runtime, draft)
        gaps = [
            gap for size in sizes for gap in _gaps(flat, session, _varied(flat, inputs, size), size)
        ]
    if not is_free:
        warn(f"The model's layers or code fix the batch size, so the file takes only {sizes[0]}.")
    return OnnxCheck(inputs, outputs, sizes, *(max(each) for each in zip(*gaps, strict=True)))


def _shapes(values: Sequence[Any]) -> Shapes:
    sides = {value.name: value.type.tensor_type.shape.dim for value in values}
    return {name: [s.dim_param or s.dim_value for s in shape] for name, shape in sides.items()}


def _session(runtime: Any, path: Path) -> Any:
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as cause:  # Its errors have no common base.
        raise MismatchError(f"onnxruntime cannot load the graph: {cause}") from cause


def _varied(flat: FlatModel, shapes: Shapes, size: int) -> list[Tensor]:
    """Return the example's samples in another order, fainter, and shorter by a token."""
    varied = []
    for x, shape in zip(flat.example, shapes.values(), strict=True):
        if shape[:1] == [BATCH]:
            x = resized(x, size)
        if shape[1:2] == [SEQUENCE] and x.shape[1] > 2:
            x = x[:, :-1]
        if x.is_floating_point() and x.ndim:
            x = x * torch.linspace(0.9, 0.5, len(x)).view(-1, *[1] * (x.ndim - 1))
        varied.append(x.contiguous())
    return varied


def _gaps(
    flat: FlatModel, session: Any, batch: list[Tensor], size: int
) -> list[tuple[float, float]]:
    """Return each output's largest difference, as it is and as a share of its scale."""
    try:
        with torch.no_grad():
            wanted = flat(*batch)
        given = session.run(None, {n: x.numpy() for n, x in zip(flat.inputs, batch, strict=True)})
    except Exception as cause:
        raise MismatchError(f"a batch of {size} cannot be run: {cause}") from cause
    gaps = []
    for name, want, values in zip(flat.outputs, wanted, given, strict=True):
        got, want = torch.tensor(values).double(), want.double()
        if size == 1:  # A bare `squeeze` takes this axis, too, and only in PyTorch.
            got, want = got.squeeze(), want.squeeze()
        if want.isnan().any():
            raise MismatchError(f"the model itself gives NaN for {name}. Check its weights")
        if got.shape != want.shape:
            raise MismatchError(f"{name} is {list(got.shape)}, but {list(want.shape)} in the model")
        gap = _largest((got - want).where(got != want, 0).nan_to_num(math.inf, math.inf))
        scale = _largest(want[want.isfinite()])
        if gap > TOLERANCE * scale + _ROUNDING:
            raise MismatchError(
                f"on a batch of {size}, {name} differs from the model's by {gap:.3g}, where its "
                f"values reach {scale:.3g}. The model may draw random numbers or keep a state"
            )
        gaps.append((gap, gap / max(scale, _ROUNDING / TOLERANCE)))
    return gaps


def _largest(values: Tensor) -> float:
    return float(values.abs().max()) if values.numel() else 0.0
