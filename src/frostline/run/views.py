"""Samples whose preprocessing is fixed. Once a sample's digest is known, it is decoded again only
if the cache does not have its features."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from frostline.fast.caching.unloaded import Unloaded


class Views:
    def __init__(self, make: Callable[[Any], tuple[NDArray[np.float32], Any]]) -> None:
        """`make(name)` gives a picture as `[row, column, channel]`, and what else goes with it."""
        self._make = make
        self._digests: dict[Hashable, str] = {}
        self._labels: dict[Hashable, Any] = {}

    def batch(self, names: Sequence[Hashable], shape: Sequence[int]) -> tuple[Unloaded, list[Any]]:
        """`shape` is that of one picture, with its channels first."""
        loaded = {n: self._load(name) for n, name in enumerate(names) if name not in self._digests}
        pictures = Unloaded(names, self._load, shape, self._digests, loaded)
        return pictures, [self._labels[name] for name in names]

    def _load(self, name: Hashable) -> Tensor:
        picture, self._labels[name] = self._make(name)
        return torch.from_numpy(np.ascontiguousarray(picture, np.float32)).permute(2, 0, 1)
