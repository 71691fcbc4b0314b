"""Compute the SHA-256 of tensors and files."""

import hashlib
from pathlib import Path

from torch import Tensor

from frostline.tensors.raw_bytes import buffer_of


def digest(tensor: Tensor) -> str:
    return hashlib.sha256(buffer_of(tensor)).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
