"""What is settled about a layer on its first batch, before it computes in a lower precision."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from frostline.fast.cache.keys import digest_of
from frostline.tensors.raw_bytes import checksum


@dataclass(frozen=True, eq=False)
class Calibration:
    """Layers that read one input share a calibration, so that they can share a product."""

    precision: str
    is_transposed: bool = False
    """Whether the layer is linear, and its weight is `[inputs, outputs]`."""
    rotates: bool = False
    """Whether a linear layer spreads its outliers by a rotation."""
    zero_point: int = 0
    """This byte stands for zero in the input of a convolution."""
    least_step: float = 0
    """An image with a finer step is smaller than the first batch's, and has less of its mean."""
    smoothing: Tensor | None = None
    """Each input channel is multiplied by its factor here, and its weights are divided by it."""
    mean: Tensor | None = None
    """The mean of each input channel. Its share of the output is computed exactly."""

    @cached_property
    def digest(self) -> str:
        vectors = [checksum(vector) for vector in (self.smoothing, self.mean) if vector is not None]
        return digest_of(
            self.precision,
            self.is_transposed,
            self.rotates,
            self.zero_point,
            self.least_step,
            vectors,
        )
