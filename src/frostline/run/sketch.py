"""How far tensors have moved, without a copy of them.

A count sketch (Charikar, Chen and Farach-Colton, 2002): each element gets a fixed sign, and is
added to one of `SIZE` sums. The distance between two sketches is that between their tensors,
exactly for up to `SIZE` elements, and beyond that with a standard error of about 2%. Every element
counts, so a change to one row of an embedding shows, which a sample of the elements would miss.
"""

import hashlib
import math
from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SIZE = 1021  # A prime, so that no layer's rows line up with it.
_BLOCK, _STRIDE = 128 * SIZE, 7919

Sketch = NDArray[np.float32]


def sketch(tensors: Iterable[Tensor]) -> Sketch:
    """Stored runs go on from these numbers, so they must not change. No generator is drawn from."""
    sums, seen = np.zeros(SIZE), 0
    blocks = (block for tensor in tensors for block in _flat(tensor).split(_BLOCK))
    for number, block in enumerate(blocks):
        start, count = number * _STRIDE % _BLOCK, len(block)
        signed = (block.float() * _signs()[start : start + count]).numpy()
        whole = count - count % SIZE
        with np.errstate(all="ignore"):
            part = signed[:whole].reshape(-1, SIZE).sum(0)
            part[: count - whole] += signed[whole:]
            sums += np.roll(part, seen)
        seen += count
    with np.errstate(all="ignore"):
        return sums.astype(np.float32)


def length(tensors: Iterable[Tensor]) -> float:
    blocks = (block for tensor in tensors for block in _flat(tensor).split(_BLOCK))
    return math.hypot(*(float(block.float().norm()) for block in blocks))


def distance(one: Sketch, other: Sketch) -> float:
    with np.errstate(all="ignore"):
        return math.sqrt(np.square(one.astype(np.float64) - other).sum())


def _flat(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu().to_dense()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


@cache
def _signs() -> Tensor:
    noise = np.frombuffer(hashlib.shake_128(b"frostline").digest(2 * _BLOCK // 8), np.uint8)
    return torch.from_numpy(np.unpackbits(noise).astype(np.float32) * 2 - 1)
