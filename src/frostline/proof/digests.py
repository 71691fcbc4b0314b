"""Tensors as bytes. Equality of values would not do: NaN differs from itself, and -0 equals 0."""

import hashlib
from pathlib import Path

import torch
import xxhash
from torch import Tensor


def raw_bytes(tensor: Tensor) -> Tensor:
    """The elements' bytes in row-major order, whatever the device and memory layout."""
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    flat = tensor.resolve_conj().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def digest(tensor: Tensor) -> str:
    return hashlib.sha256(raw_bytes(tensor).numpy().data).hexdigest()


def checksum(tensor: Tensor) -> str:
    """Quicker than `digest`, where the point is to notice a difference and not to prove."""
    return xxhash.xxh3_64_hexdigest(raw_bytes(tensor).numpy().data)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
