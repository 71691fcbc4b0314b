"""Nets, blob references, scopes and devices."""

from typing import Any, NamedTuple

from frostline.caffe2 import _bindings as C
from frostline.caffe2._net import BlobReference, Net, ScopedBlobReference, make_op
from frostline.caffe2._operators.registry import OPERATORS
from frostline.caffe2.proto import caffe2_pb2
from frostline.caffe2.scope import DeviceScope, NameScope
from frostline.caffe2.workspace import GlobalInit
from frostline.codecs.caffe2_messages import DataType

__all__ = [
    "BlobReference",
    "C",
    "CreateOperator",
    "DataType",
    "DeviceOption",
    "DeviceScope",
    "GlobalInit",
    "GradientSlice",
    "IsGPUDeviceType",
    "IsOperator",
    "NameScope",
    "Net",
    "ScopedBlobReference",
    "ScopedName",
]


class GradientSlice(NamedTuple):
    """A sparse gradient. No supported operator gives one, but scripts test for it."""

    indices: str
    values: str


def DeviceOption(
    device_type: int, device_id: int = 0, *, cuda_gpu_id: int | None = None, **fields: Any
) -> Any:
    number = device_id if cuda_gpu_id is None else cuda_gpu_id
    return caffe2_pb2.DeviceOption(device_type=device_type, device_id=number, **fields)


def IsGPUDeviceType(device_type: int) -> bool:
    return device_type == caffe2_pb2.CUDA


def IsOperator(op_type: str) -> bool:
    return op_type in OPERATORS


def ScopedName(name: str) -> str:
    return str(ScopedBlobReference(name))


def CreateOperator(operator_type: str, inputs: Any, outputs: Any, **keywords: Any) -> Any:
    """Return an `OperatorDef`, for `workspace.RunOperatorOnce` or a `NetDef`."""
    return make_op(operator_type, inputs, outputs, keywords).proto()
