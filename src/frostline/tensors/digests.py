"""Compute the SHA-256 of tensors and files."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from frostline.tensors.raw_bytes import buffer_of, checksum
from frostline.tensors.shards import served, whole
from frostline.tensors.slices import has_place, slices


def digest(tensor: Tensor) -> str:
    """Return the SHA-256 of the tensor's bytes. For a sharded one it is that of the whole."""
    if found := served(tensor):
        return found.server.digest(found.key)
    return joint_digest(slices(tensor) if has_place(tensor) else [whole(tensor)])


def joint_digest(parts: Iterable[Tensor]) -> str:
    """Return the SHA-256 of these tensors' bytes, one after another."""
    found = hashlib.sha256()
    for part in parts:
        found.update(buffer_of(part))
    return found.hexdigest()


def whole_checksum(tensor: Tensor) -> str:
    """Return a `checksum` that also covers the rows of the other ranks."""
    return checksum(whole(tensor))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
