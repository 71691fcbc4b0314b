"""Read Caffe's `Datum`, which is one labelled image in a database."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from frostline.codecs.schema import Field, message_classes, parse
from frostline.errors import FormatError

_FIELDS = [
    Field(1, "channels", "int32"),
    Field(2, "height", "int32"),
    Field(3, "width", "int32"),
    Field(4, "data", "bytes"),
    Field(5, "label", "int32"),
    Field(6, "float_data", "repeated float"),
    Field(7, "encoded", "bool"),
]
Datum = message_classes("caffe", {"Datum": _FIELDS})["Datum"]


class LabelledImage(NamedTuple):
    image: bytes | NDArray[Any]
    """The image is an encoded file, or `[channel, row, column]` in uint8 or float32."""
    label: int


def read_datum(record: bytes, origin: str) -> LabelledImage:
    datum = parse(Datum, record, origin)
    if datum.encoded:
        return LabelledImage(datum.data, datum.label)
    shape = datum.channels, datum.height, datum.width
    values: NDArray[Any] = np.frombuffer(datum.data, np.uint8)
    if not values.size:
        values = np.array(datum.float_data, np.float32)
    if min(shape) < 1 or values.size != shape[0] * shape[1] * shape[2]:
        raise FormatError(
            f"{origin}: a Datum of shape {list(shape)} holds {values.size} values. Check that the "
            "database holds Datum records, and that image files are marked as encoded."
        )
    return LabelledImage(values.reshape(shape), datum.label)
