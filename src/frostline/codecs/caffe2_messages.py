"""Define Caffe2's protobuf messages, and convert its tensors to and from NumPy's arrays."""

import math
from collections.abc import Iterator, Sequence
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
            Field(11, "segment", "Segment"),
        ],
        "Segment": [Field(1, "begin", "int64"), Field(2, "end", "int64")],
        "BlobProto": [
            Field(1, "name", "string"),
            Field(2, "type", "string"),
            Field(3, "tensor", "TensorProto"),
            Field(4, "content", "bytes"),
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
        "BlobsMap": [Field(1, "key", "string"), Field(2, "value", "repeated string")],
        "NetsMap": [Field(1, "key", "string"), Field(2, "value", "NetDef")],
        "MetaNetDef": [
            Field(1, "blobs", "repeated BlobsMap"),
            Field(2, "nets", "repeated NetsMap"),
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
"""This gives each type's field of values, and its name in NumPy and PyTorch."""
_TYPES_BY_DTYPE = {dtype: code for code, (_, dtype) in STORAGE.items() if code != DataType.BYTE}


def read_tensors(record: bytes, origin: str) -> list[NDArray[Any]]:
    """Return the arrays in a serialised `TensorProtos`. Strings come as `bytes` objects."""
    protos = parse(MESSAGES["TensorProtos"], record, origin).protos
    return [read_tensor(proto, origin) for proto in protos]


def read_tensor(proto: Any, origin: str) -> NDArray[Any]:
    return _shaped(_values(proto, origin), proto, origin)


def tensor_proto(array: NDArray[Any], name: str | None = None) -> Any:
    code = _TYPES_BY_DTYPE.get("object" if array.dtype.kind in "SU" else array.dtype.name)
    if code is None:
        raise FormatError(f"Caffe2 has no {array.dtype} tensors. Convert the array with astype.")
    flat = array.ravel()
    values: list[Any]
    if code == DataType.STRING:
        values = [item.encode() if isinstance(item, str) else item for item in flat.tolist()]
    elif code == DataType.FLOAT16:
        values = flat.astype(np.float16).view(np.uint16).tolist()
    else:
        values = (flat.astype(np.int32) if code == DataType.BOOL else flat).tolist()
    field = STORAGE[code][0]
    return MESSAGES["TensorProto"](dims=array.shape, data_type=code, name=name, **{field: values})


def split_into_chunks(array: NDArray[Any], name: str, size: int) -> Iterator[Any]:
    """Yield a `TensorProto` for every `size` values, or with a size of 0 one for all of them."""
    flat, size = array.ravel(), size or array.size + 1
    for begin in range(0, max(array.size, 1), size):
        chunk = tensor_proto(flat[begin : begin + size], name)
        chunk.segment.begin, chunk.segment.end = begin, begin + chunk.dims[0]
        chunk.dims[:] = array.shape
        yield chunk


def join_chunks(chunks: Sequence[Any], origin: str) -> NDArray[Any]:
    """Return the array that these `TensorProto`s hold parts of. They may come in any order."""
    parts, end = [], 0
    for chunk in sorted(chunks, key=lambda chunk: chunk.segment.begin):
        if chunk.segment.begin != end:
            raise FormatError(f"{origin}: a part is missing or is there twice. Save it again.")
        parts.append(_values(chunk, origin))
        end += parts[-1].size
    return _shaped(np.concatenate(parts), chunks[0], origin)


def _values(proto: Any, origin: str) -> NDArray[Any]:
    if proto.data_type not in STORAGE:
        raise FormatError(
            f"{origin}: data_type {proto.data_type} is unknown. Store FLOAT, BYTE, INT32 or STRING."
        )
    field, dtype = STORAGE[proto.data_type]
    stored = getattr(proto, field)
    if proto.data_type == DataType.BYTE:
        return np.frombuffer(stored, np.uint8)
    if proto.data_type == DataType.FLOAT16:
        return np.array(stored, np.int32).astype(np.uint16).view(np.float16)
    return np.array(stored, np.int32 if field == "int32_data" else dtype).astype(dtype)


def _shaped(values: NDArray[Any], proto: Any, origin: str) -> NDArray[Any]:
    dims = list(proto.dims)
    if min(dims, default=0) < 0 or values.size != math.prod(dims):
        raise FormatError(
            f"{origin}: a tensor has dims {dims}, but {values.size} values in "
            f"{STORAGE[proto.data_type][0]}. Correct its dims or its data_type."
        )
    return values.reshape(dims)
