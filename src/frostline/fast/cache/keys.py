"""The digests that identify a computation and a sample in the cache.

A node's digest covers its operation, its frozen tensors and its operands' digests. With the
checksums of a sample's inputs, it fixes every bit of the result: samples are computed one at a
time, from fresh copies, so neither a batch's size nor a place in it can matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

import torch
import xxhash
from torch import Tensor

from frostline.tensors.raw_bytes import checksum


def digest_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def memory_order(strides: Sequence[int], axis: int) -> list[int]:
    """Return the batch axis, and then the other axes from the outermost to the innermost."""
    return sorted(range(len(strides)), key=lambda dim: (dim != axis, -strides[dim]))


class BatchInput:
    """Reads and hashes the samples of a tensor that the frozen part is given."""

    def __init__(self, tensor: Tensor, axis: int, samples: int) -> None:
        self._tensor, self._axis, self._extent = tensor, axis, tensor.shape[axis] // samples
        self._order = memory_order(tensor.stride(), axis)
        self._keys: dict[int, str] = {}
        self.sample_bytes = tensor.nbytes // samples
        shape = (*tensor.shape[:axis], self._extent, *tensor.shape[axis + 1 :])
        self.digest = digest_of(shape, self._order, tensor.dtype, tensor.device.type)

    def key(self, sample: int) -> str:
        if sample not in self._keys:
            part = self._on_host.narrow(self._axis, sample * self._extent, self._extent)
            self._keys[sample] = checksum(part.permute(self._order))
        return self._keys[sample]

    @cached_property
    def _on_host(self) -> Tensor:
        """Return the whole batch on the host, since each copy from a device waits for it."""
        return self._tensor.cpu()

    def read(self, start: int, stop: int) -> Tensor:
        """Return a fresh copy of these samples."""
        part = self._part(start, stop)
        copy = torch.empty_permuted(part.shape, self._order, dtype=part.dtype, device=part.device)
        return copy.copy_(part)

    def _part(self, start: int, stop: int) -> Tensor:
        return self._tensor.narrow(self._axis, start * self._extent, (stop - start) * self._extent)


@dataclass(eq=False, slots=True)
class Fingerprint:
    """Identifies how a node is computed from the inputs of a sample."""

    digest: str
    inputs: tuple[BatchInput, ...] = ()
    has_products: bool = False
    """Whether the node or any before it is a convolution or a matrix product."""
    kept: dict[int, Tensor] | None = None
    """The values of the samples computed so far, if the model may ask for this node later."""
    position: int = field(default_factory=count().__next__)
    """A number that puts the nodes in running order."""

    @classmethod
    def of_input(cls, given: BatchInput) -> "Fingerprint":
        return cls(given.digest, (given,))

    @classmethod
    def of_operation(
        cls, description: object, operands: Sequence["Fingerprint"], is_product: bool
    ) -> "Fingerprint":
        inputs = tuple({given: None for operand in operands for given in operand.inputs})
        wiring = [(operand.digest, list(map(inputs.index, operand.inputs))) for operand in operands]
        has_products = is_product or any(operand.has_products for operand in operands)
        return cls(digest_of(description, wiring), inputs, has_products)

    def key(self, sample: int) -> str:
        return digest_of([given.key(sample) for given in self.inputs])
