"""Read IDX, the format of MNIST: a header of sizes, then bytes. The file may be gzipped."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from frostline.codecs.files import require_file
from frostline.codecs.memory import memory_limit, too_much
from frostline.errors import FormatError

_BYTES = b"\0\0\x08"


def read_idx(path: Path) -> NDArray[np.uint8]:
    with require_file(path, "IDX file").open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            start = file.read(4)
            if len(start) < 4 or start[:3] != _BYTES or not 1 <= start[3] <= 4:
                raise FormatError(f"{path}: not an IDX file of unsigned bytes. Check the path.")
            shape = struct.unpack(f">{start[3]}I", file.read(4 * start[3]))
            if (size := math.prod(shape)) > (limit := memory_limit()):
                raise FormatError(f"{path}: claims {too_much(size, limit)}. Check the file.")
            values = np.frombuffer(file.read(size + 1), np.uint8)
        except (OSError, EOFError, zlib.error, struct.error) as cause:
            raise FormatError(f"{path}: is damaged ({cause}). Copy it again.") from cause
    if values.size != size:
        raise FormatError(
            f"{path}: does not have the {size:,} values of its shape {list(shape)}. Copy it again."
        )
    return values.reshape(shape)
