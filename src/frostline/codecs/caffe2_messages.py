"""Caffe2's messages: nets, and the tensors in database records."""

import math
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from frostline.codecs.schema import Field, message_classes, parse
from frostline.errors import FormatError


class DataType(IntEnum):
    FLOAT = 1
    INT32 = 2
    BYTE = 3
    STRING = 4
    BOOL = 5
    UINT8 = 6
    INT8 = 7
    UINT16 = 8
    INT16 = 9
    INT64 = 10
    FLOAT16 = 12
    DOUBLE = 13


MESSAGES = message_classes(
    "caffe2",
    {
        "TensorProto": [
            Field(1, "dims", "repeated int64"),
            Field(2, "data_type", "int32", default="1"),
            Field(3, "float_data", "packed float"),
            Field(4, "int32_data", "packed int32"),
            Field(5, "byte_data", "bytes"),
            Field(6, "string_data", "repeated bytes"),
            Field(7, "name", "string"),
            Field(9, "double_data", "packed double"),
            Field(10, "int64_data", "packed int64"),
        ],
        "TensorProtos": [Field(1, "protos", "repeated TensorProto")],
        "Argument": [
            Field(1, "name", "string"),
            Field(2, "f", "float"),
            Field(3, "i", "int64"),
            Field(4, "s", "bytes"),
            Field(5, "floats", "repeated float"),
            Field(6, "ints", "repeated int64"),
            Field(7, "strings", "repeated bytes"),
        ],
        "DeviceOption": [
            Field(1, "device_type", "int32"),
            Field(2, "device_id", "int32"),
            Field(3, "random_seed", "uint32"),
            Field(4, "node_name", "string"),
        ],
        "OperatorDef": [
            Field(1, "input", "repeated string"),
            Field(2, "output", "repeated string"),
            Field(3, "name", "string"),
            Field(4, "type", "string"),
            Field(5, "arg", "repeated Argument"),
            Field(6, "device_option", "DeviceOption"),
            Field(7, "engine", "string"),
            Field(9, "is_gradient_op", "bool"),
        ],
        "NetDef": [
            Field(1, "name", "string"),
            Field(2, "op", "repeated OperatorDef"),
            Field(3, "type", "string"),
            Field(4, "num_workers", "int32"),
            Field(5, "device_option", "DeviceOption"),
            Field(6, "arg", "repeated Argument"),
            Field(7, "external_input", "repeated string"),
            Field(8, "external_output", "repeated string"),
        ],
    },
)

STORAGE: dict[int, tuple[str, str]] = {
    DataType.FLOAT: ("float_data", "float32"),
    DataType.INT32: ("int32_data", "int32"),
    DataType.BYTE: ("byte_data", "uint8"),
    DataType.STRING: ("string_data", "object"),
    DataType.BOOL: ("int32_data", "bool"),
    DataType.UINT8: ("int32_data", "uint8"),
    DataType.INT8: ("int32_data", "int8"),
    DataType.UINT16: ("int32_data", "uint16"),
    DataType.INT16: ("int32_data", "int16"),
    DataType.INT64: ("int64_data", "int64"),
    DataType.FLOAT16: ("int32_data", "float16"),
    DataType.DOUBLE: ("double_data", "float64"),
}
"""For each type, the field that holds its values, and its name in NumPy and PyTorch."""


def read_tensors(record: bytes, origin: str) -> list[NDArray[Any]]:
    """The arrays in a `TensorProtos`. Strings come as objects of type `bytes`."""
    protos = parse(MESSAGES["TensorProtos"], record, origin).protos
    return [_array(proto, origin) for proto in protos]


def _array(proto: Any, origin: str) -> NDArray[Any]:
    if proto.data_type not in STORAGE:
        raise FormatError(
            f"{origin}: data_type {proto.data_type} is unknown. Store FLOAT, BYTE, INT32 or STRING."
        )
    field, dtype = STORAGE[proto.data_type]
    stored, dims = getattr(proto, field), list(proto.dims)
    if proto.data_type == DataType.BYTE:
        values: NDArray[Any] = np.frombuffer(stored, np.uint8)
    elif proto.data_type == DataType.FLOAT16:
        values = np.array(stored, np.int32).astype(np.uint16).view(np.float16)
    else:
        values = np.array(stored, np.int32 if field == "int32_data" else dtype).astype(dtype)
    if min(dims, default=0) < 0 or values.size != math.prod(dims):
        raise FormatError(
            f"{origin}: a tensor has dims {dims}, but {values.size} values in {field}. Correct "
            "its dims or its data_type."
        )
    return values.reshape(dims)
