"""Tell when convolutions are so small that the fast path would cost more than it saves."""

from collections.abc import Iterable

from torch import Tensor, nn

from frostline.fast.layout import is_large_batch
from frostline.plan.model_index import ModelIndex

LEAST_PRODUCTS = 2**24
"""The multiplications that a model's convolutions must have, on average, to take the fast path."""
_ENLARGING = (nn.Upsample, nn.ConvTranspose2d, nn.PixelShuffle)


class SmallConvolutions:
    """Estimates the work from shapes alone, as if every layer saw images of the input's size."""

    def __init__(self, model_index: ModelIndex) -> None:
        sizes = [
            ref.tensor.numel()
            for ref in model_index.refs.values()
            if isinstance(ref.module, nn.Conv2d) and ref.tensor.ndim == 4
        ]
        enlarges = any(isinstance(module, _ENLARGING) for module in model_index.modules.values())
        self._mean_weights = sum(sizes) / len(sizes) if sizes and not enlarges else 0

    def are_small_on(self, inputs: Iterable[Tensor]) -> bool:
        """Return False also where there is no estimate, as when no input is a batch of images."""
        if not self._mean_weights:
            return False
        images = [x for x in inputs if x.ndim == 4 and not x.is_nested]
        pixels = max((x.size(0) * x.size(2) * x.size(3) for x in images), default=0)
        is_small = 0 < pixels * self._mean_weights < LEAST_PRODUCTS
        return is_small and not any(map(is_large_batch, images))
