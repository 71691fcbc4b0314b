"""Compute the SHA-256 of tensors and files."""

import hashlib
from pathlib import Path

from torch import Tensor

from frostline.tensors.raw_bytes import buffer_of, checksum
from frostline.tensors.shards import served, whole


def digest(tensor: Tensor) -> str:
    """Return the SHA-256 of the tensor's bytes. For a sharded one it is that of the whole."""
    if found := served(tensor):
        return found.server.digest(found.key)
    return hashlib.sha256(buffer_of(whole(tensor))).hexdigest()


def whole_checksum(tensor: Tensor) -> str:
    """Return a `checksum` that also covers the rows of the other ranks."""
    return checksum(whole(tensor))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
