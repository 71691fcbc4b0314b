"""Hash each row by all that it is computed from. Rows of a node with equal hashes are equal."""

from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from frostline.tensors.raw_bytes import raw_bytes

Hashes = NDArray[np.uint64]
"""This has two 64-bit words for each row."""

_SEEDS = np.array([0x9E3779B97F4A7C15, 0xD1B54A32D192ED03], np.uint64)
_BASE = 0x2545F4914F6CDD1D
_INVERSE_BASE = pow(_BASE, -1, 2**64)


def of_numbers(numbers: NDArray[np.int64]) -> Hashes:
    return _scrambled(numbers.astype(np.uint64)[:, None] * _SEEDS + _SEEDS)


def of_contents(table: Tensor) -> Hashes:
    data = raw_bytes(table).view(len(table), -1).clone().numpy()
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, data)), np.uint64).reshape(-1, 2)


def combined(parts: Sequence[Hashes]) -> Hashes:
    total, *others = parts
    if all(part is total for part in others):
        return total
    for part in others:
        total = _scrambled(total * _SEEDS + part)
    return total


def of_ranges(hashes: Hashes, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> Hashes:
    """Return a hash of each range of rows that depends on their order, but not on their place."""
    count = len(hashes) + 1
    powers, inverses = (np.full(count, n, np.uint64).cumprod() for n in (_BASE, _INVERSE_BASE))
    sums = np.zeros((count, 2), np.uint64)
    np.cumsum(hashes * powers[:-1, None], axis=0, out=sums[1:])
    return _scrambled((sums[stops] - sums[starts]) * inverses[starts, None])


def first_equals(hashes: Hashes, among: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
    """Return for each row the first with its hash, or if it can, the first of those `among`."""
    _, firsts, classes = np.unique(hashes[:, 0], return_index=True, return_inverse=True)
    if among is not None:
        _, places = np.unique(classes[among], return_index=True)
        firsts[classes[among[places]]] = among[places]
    return firsts[classes]


def _scrambled(words: Hashes) -> Hashes:
    """Apply the output function of SplitMix64."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)
