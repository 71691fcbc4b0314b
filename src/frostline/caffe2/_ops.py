"""A recorded operator, and its conversion to and from an `OperatorDef`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from frostline.caffe2._errors import NetError
from frostline.caffe2._updates import UpdateSpec
from frostline.caffe2.proto import caffe2_pb2

_SCALAR_FIELDS = {float: "f", int: "i", bytes: "s"}
_LIST_FIELDS = {"f": "floats", "i": "ints", "O": "strings"}


@dataclass(frozen=True)
class Op:
    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    args: Mapping[str, Any] = field(default_factory=dict)
    """Each value is a float, an int, bytes, or a flat array of one of these."""
    device: Any = None
    is_gradient: bool = False
    """If this is set, the engine's backward pass does the operator's work."""
    update: UpdateSpec | None = None
    """If this is given, the engine's step does the operator's work."""

    def __str__(self) -> str:
        return f"{self.type}({', '.join(self.inputs)} -> {', '.join(self.outputs)})"

    @classmethod
    def of(cls, proto: Any) -> "Op":
        args = {argument.name: _value_of(argument) for argument in proto.arg}
        device = proto.device_option if proto.HasField("device_option") else None
        blobs = tuple(proto.input), tuple(proto.output)
        return cls(proto.type, *blobs, args, device, proto.is_gradient_op)

    def proto(self) -> Any:
        proto = caffe2_pb2.OperatorDef(type=self.type, input=self.inputs, output=self.outputs)
        for name, value in self.args.items():
            if isinstance(value, np.ndarray):
                proto.arg.add(name=name, **{_LIST_FIELDS[value.dtype.kind]: value.tolist()})
            else:
                proto.arg.add(name=name, **{_SCALAR_FIELDS[type(value)]: value})
        if self.device is not None:
            proto.device_option.CopyFrom(self.device)
        if self.is_gradient:
            proto.is_gradient_op = True
        return proto


def to_arguments(kind: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _to_argument(kind, name, v) for name, v in keywords.items() if v is not None}


def external_inputs(ops: Iterable[Op]) -> dict[str, Op]:
    """Return the blobs that are read before they are written, each with its first reader."""
    found: dict[str, Op] = {}
    written: set[str] = set()
    for op in ops:
        found |= {name: op for name in op.inputs if name not in written and name not in found}
        written.update(op.outputs)
    return found


def _to_argument(kind: str, name: str, value: Any) -> Any:
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsencode(value)
    if isinstance(value, Sequence) and value and isinstance(value[0], str | bytes):
        return np.array([os.fsencode(item) for item in value], dtype=object)
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        raise NetError(
            f"{kind}: {name}={value!r} cannot be an argument. Give a number, a string, or a list "
            "of those."
        )
    array = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
    return array.ravel() if array.ndim else array.item()


def _value_of(argument: Any) -> Any:
    for name in _SCALAR_FIELDS.values():
        if argument.HasField(name):
            return getattr(argument, name)
    if argument.strings:
        return np.array(argument.strings, dtype=object)
    if argument.floats:
        return np.array(argument.floats, np.float32)
    return np.array(argument.ints, np.int64)
