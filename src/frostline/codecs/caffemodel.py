"""Read and write a .caffemodel as named layers of arrays, and read a mean's .binaryproto."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from frostline.codecs.file_type import reject_placeholder
from frostline.codecs.files import replacing, require_file
from frostline.codecs.schema import Field, message_classes
from frostline.errors import FormatError

MOST_AXES = 32
_MOST_BYTES = 2**31 - 1
_BLANKS = dict.fromkeys(b"\t\r\n")
LEGACY_AXES = ("num", "channels", "height", "width")
_MESSAGES = message_classes(
    "caffe",
    {
        "BlobShape": [Field(1, "dim", "packed int64")],
        # Packed numbers are one run of bytes, which NumPy takes far faster than a list of them.
        "BlobProto": [
            *(Field(number, name, "int32") for number, name in enumerate(LEGACY_AXES, 1)),
            Field(5, "data", "repeated bytes"),
            Field(7, "shape", "BlobShape"),
            Field(8, "double_data", "repeated bytes"),
        ],
        "Unpacked": [Field(5, "data", "packed float"), Field(8, "double_data", "packed double")],
        "LayerParameter": [
            Field(1, "name", "bytes"),
            Field(2, "type", "bytes"),
            Field(7, "blobs", "repeated BlobProto"),
        ],
        "V1LayerParameter": [
            Field(1, "layer", "bytes"),
            Field(4, "name", "bytes"),
            Field(6, "blobs", "repeated BlobProto"),
        ],
        "NetParameter": [
            Field(1, "name", "bytes"),
            Field(2, "layers", "repeated V1LayerParameter"),
            Field(100, "layer", "repeated LayerParameter"),
        ],
    },
)


class Blob(NamedTuple):
    values: NDArray[np.float32]
    is_legacy: bool = False
    """A legacy blob has its shape in the old four fields, padded on the left with ones."""

    def fits(self, shape: Sequence[int]) -> bool:
        padding = (1,) * (4 - len(shape)) if self.is_legacy else ()
        return self.values.shape == (*padding, *shape)


class StoredLayer(NamedTuple):
    name: str
    blobs: Sequence[Blob]
    type: str = ""
    """The type is written for other programs. Loading goes by the name alone."""


def read_caffemodel(path: Path) -> list[StoredLayer]:
    if path.suffix.lower() == ".solverstate":
        raise FormatError(
            f"{path}: holds a solver's momentum, not weights. Give the .caffemodel of that name."
        )
    net = _parse(path, "NetParameter", ".caffemodel")
    if net.layer and net.layers:
        raise FormatError(f"{path}: mixes old and new layers. Save it again from Caffe.")
    if any(layer.HasField("layer") for layer in net.layers):
        raise FormatError(
            f"{path}: is in Caffe's oldest form, V0. Convert it with upgrade_net_proto_binary."
        )
    if not (net.layer or net.layers):
        raise FormatError(f"{path}: holds no layers, so it is not a .caffemodel. Check the path.")
    found = []
    for layer in net.layer or net.layers:
        name = layer.name.decode(errors="replace")
        blobs = [_blob(blob, f'{path}: layer "{name[:200]}"') for blob in layer.blobs]
        found.append(StoredLayer(name, blobs))
    return found


def write_caffemodel(path: Path, name: str, layers: Iterable[StoredLayer]) -> None:
    net, size = _MESSAGES["NetParameter"](name=name.encode()), 0
    for layer in layers:
        entry = net.layer.add(name=layer.name.encode(), type=layer.type.encode())
        for values, _ in layer.blobs:
            if (size := size + values.nbytes + 1024) > _MOST_BYTES:
                raise FormatError(
                    f"{path}: a .caffemodel holds at most 2 GB. Use a checkpoint of this net."
                )
            blob = entry.blobs.add(data=[values.astype("<f4", copy=False).tobytes()])
            if values.ndim:
                blob.shape.dim.extend(values.shape)
    with replacing(path) as partial:
        partial.write_bytes(net.SerializeToString())


def read_mean(path: Path) -> NDArray[np.float32]:
    """Return the mean image as `[channel, row, column]`."""
    values = _blob(_parse(path, "BlobProto", "mean .binaryproto"), str(path)).values
    if values.ndim not in (3, 4) or not values.size or values.size != math.prod(values.shape[-3:]):
        raise FormatError(
            f"{path}: has the shape {list(values.shape)}, where a mean is one image of "
            "[1, channels, height, width]. Compute it again."
        )
    if not np.isfinite(values).all():
        raise FormatError(f"{path}: the mean has values that are not finite. Compute it again.")
    return values.reshape(values.shape[-3:])


def shaped(values: NDArray[Any], dims: Sequence[int], is_legacy: bool, origin: str) -> Blob:
    sane = len(dims) <= MOST_AXES and min(dims, default=1) >= 0
    if not sane or values.size != math.prod(dims) or math.prod(filter(None, dims)) > _MOST_BYTES:
        raise FormatError(
            f"{origin}: a blob of shape {list(dims[:MOST_AXES])} holds {values.size:,} values. The "
            "file is damaged or of another kind; copy it again."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        return Blob(values.astype(np.float32).reshape(dims), is_legacy)


def _parse(path: Path, kind: str, what: str) -> Any:
    if require_file(path, what).stat().st_size > _MOST_BYTES:
        raise FormatError(f"{path}: is over 2 GB, which no {what} can be. Check the path.")
    data = path.read_bytes()
    try:
        return _MESSAGES[kind].FromString(data)
    except DecodeError:
        pass
    reject_placeholder(path, data, what)
    if data.startswith(b"\x89HDF"):
        raise FormatError(
            f"{path}: is an HDF5 file. Save it from Caffe with snapshot_format: BINARYPROTO."
        )
    if data[:256].isascii() and data[:256].decode().translate(_BLANKS).isprintable():
        raise FormatError(f"{path}: is text, not a {what}. Check the order of the files.")
    raise FormatError(
        f"{path}: is cut short or damaged, or is not a {what} ({len(data):,} bytes). Copy or "
        "download it again."
    )


def _blob(message: Any, origin: str) -> Blob:
    is_legacy = any(map(message.HasField, LEGACY_AXES))
    dims = [getattr(message, n) for n in LEGACY_AXES] if is_legacy else list(message.shape.dim)
    runs, dtype = (message.double_data, "<f8") if message.double_data else (message.data, "<f4")
    packed, width = b"".join(runs), np.dtype(dtype).itemsize
    values = np.frombuffer(packed, dtype, len(packed) // width)
    if len(packed) != width * math.prod(dims[:MOST_AXES]):
        try:  # Numbers that were written one by one have been kept as unknown fields.
            loose = _MESSAGES["Unpacked"].FromString(message.SerializeToString())
            values = np.array(loose.double_data or loose.data, np.float64)
        except DecodeError:
            values = values[:0]
    return shaped(values, dims, is_legacy, origin)
