"""Read and write Darknet's .weights: a version, a count of images seen, then unnamed float32s."""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from frostline.codecs.file_type import reject_placeholder
from frostline.codecs.files import replacing, require_file
from frostline.errors import FormatError

Floats = NDArray[np.float32]

_LARGEST_VERSION = 100_000


class WeightsFile(NamedTuple):
    seen: int
    transposed: bool
    """If this is set, dense matrices are stored as `[inputs, outputs]`."""
    values: Floats
    length: int
    """This counts the values in the file, also those that were not read."""


def read_weights(path: Path, most: int) -> WeightsFile:
    """Read the header, and no more than `most` values."""
    size = require_file(path, "weights file").stat().st_size
    with path.open("rb") as file:
        head = file.read(1024)
    reject_placeholder(path, head, "weights file")
    version = struct.unpack_from("<3i", head.ljust(12, b"\xff"))
    major, minor, _ = version
    header = struct.Struct("<3iQ" if 10 * major + minor >= 2 else "<3iI")
    if size < header.size or not all(0 <= part < _LARGEST_VERSION for part in version):
        raise FormatError(f"{path}: has no Darknet header. Check that this is the weights file.")
    length, odd = divmod(size - header.size, 4)
    if odd:
        raise FormatError(f"{path}: ends in the middle of a number. Copy or download it again.")
    count = min(length, most)
    values = np.fromfile(path, "<f4", count, offset=header.size).astype(np.float32, copy=False)
    return WeightsFile(header.unpack_from(head)[3], major > 1000 or minor > 1000, values, length)


def write_weights(path: Path, seen: int, arrays: Iterable[Floats]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(struct.pack("<3iQ", 0, 2, 5, seen))
        for array in arrays:
            file.write(np.ascontiguousarray(array, dtype="<f4").data)
