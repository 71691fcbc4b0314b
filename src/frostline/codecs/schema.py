"""Make protobuf message classes from tables of fields, with no generated code."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from frostline.errors import FormatError

_Description = descriptor_pb2.FieldDescriptorProto


class Field(NamedTuple):
    number: int
    name: str
    kind: str
    """The kind is a scalar type or a message's name, optionally after `repeated` or `packed`."""
    default: str | None = None


def message_classes(package: str, tables: Mapping[str, Sequence[Field]]) -> dict[str, Any]:
    """Return proto2 classes by name. Their pool is private, so other schemas may reuse names."""
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package)
    for name, fields in tables.items():
        described = (_describe(field, package) for field in fields)
        file.message_type.add(name=name).field.extend(described)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.{name}"))
        for name in tables
    }


def parse(kind: Any, data: bytes, origin: str) -> Any:
    """Parse a serialised message. `origin` says, for an error, where the bytes came from."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise FormatError(
            f"{origin}: not a serialised {kind.DESCRIPTOR.name}. It is damaged or of another "
            "kind; write it again."
        ) from None


def _describe(field: Field, package: str) -> _Description:
    *marks, kind = field.kind.split()
    label = _Description.LABEL_REPEATED if marks else _Description.LABEL_OPTIONAL
    found = _Description(name=field.name, number=field.number, label=label)
    if kind[0].isupper():
        found.type, found.type_name = _Description.TYPE_MESSAGE, f".{package}.{kind}"
    else:
        found.type = getattr(_Description, f"TYPE_{kind.upper()}")
    if "packed" in marks:
        found.options.packed = True
    if field.default is not None:
        found.default_value = field.default
    return found
