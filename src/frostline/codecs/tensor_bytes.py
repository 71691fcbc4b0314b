"""Tensors as bytes. Equality of values would not do: NaN differs from itself, and -0 equals 0."""

import ctypes
from typing import Any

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


def buffer_of(tensor: Tensor) -> Any:
    """To be hashed. After `numpy()`, the tensor could never be resized again."""
    flat = raw_bytes(tensor)
    if type(flat) is not Tensor or not len(flat):
        return flat.clone().numpy().data
    buffer: Any = (ctypes.c_ubyte * len(flat)).from_address(flat.data_ptr())
    buffer.owner = flat
    return buffer


def checksum(tensor: Tensor) -> str:
    """Quicker than a digest, where the point is to notice a difference and not to prove."""
    return xxhash.xxh3_128_hexdigest(buffer_of(tensor))
