"""Load samples whose augmentation is fixed only when the feature cache does not have them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline.data.pipeline import Pair
from frostline.fast.cache.lazy_batch import LazyBatch


class FixedViews:
    """Decodes each view once to learn its digest and its target, and again only on a miss."""

    def __init__(self, sample: Callable[[Any], Pair]) -> None:
        """`sample(key)` returns an image as `[row, column, channel]`, and its target."""
        self._sample = sample
        self._digests: dict[Hashable, str] = {}
        self._targets: dict[Hashable, Any] = {}

    def batch(self, keys: Sequence[Hashable], shape: Sequence[int]) -> tuple[LazyBatch, list[Any]]:
        """Return the images and their targets. `shape` is that of one image, channels first."""
        loaded = {n: self._load(key) for n, key in enumerate(keys) if key not in self._digests}
        images = LazyBatch(keys, self._load, shape, self._digests, loaded)
        return images, [self._targets[key] for key in keys]

    def _load(self, key: Hashable) -> Tensor:
        image, self._targets[key] = self._sample(key)
        return torch.from_numpy(np.ascontiguousarray(image, np.float32)).permute(2, 0, 1)
