"""Read tensors as bytes. Values would not do: NaN differs from itself, and -0 equals 0."""

import ctypes
from typing import Any

import torch
import xxhash
from torch import Tensor

from frostline._torch_compat import local_shard
from frostline.tensors.parts import flatten
from frostline.tensors.storage import storage_of


def raw_bytes(tensor: Tensor) -> Tensor:
    """Return the elements' bytes in row-major order, whatever the device and memory layout. A
    quantised or sharded tensor gives those of its local parts, one after another."""
    if (storage := storage_of(tensor := local_shard(tensor))).has_parts:
        return torch.cat([raw_bytes(part) for part in flatten({"": tensor}).values()])
    flat = storage.dense(tensor.detach().cpu()).resolve_conj().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def buffer_of(tensor: Tensor) -> Any:
    """Return the bytes for hashing. After `numpy()`, the tensor could never be resized again."""
    flat = raw_bytes(tensor)
    if type(flat) is not Tensor or not len(flat):
        return flat.clone().numpy().data
    buffer: Any = (ctypes.c_ubyte * len(flat)).from_address(flat.data_ptr())
    buffer.owner = flat
    return buffer


def checksum(tensor: Tensor) -> str:
    """Return a hash that is quicker than a digest. It notices a difference, and proves nothing."""
    return xxhash.xxh3_128_hexdigest(buffer_of(tensor))
