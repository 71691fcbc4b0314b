"""Know the samples of a batch by their digests, and load only those that the cache lacks."""

from collections.abc import Callable, Hashable, MutableMapping, Sequence

import torch
from torch import Tensor

from frostline.fast.cache.keys import BatchInput
from frostline.tensors.transfers import send


class LazyBatch:
    """Holds the names of a batch of images, which are read channels-last.

    `load(name)` returns an image as `[channel, row, column]`, the same each time. `digests`
    remembers their checksums by name, from one batch to the next.
    """

    def __init__(
        self,
        names: Sequence[Hashable],
        load: Callable[[Hashable], Tensor],
        sample_shape: Sequence[int],
        digests: MutableMapping[Hashable, str],
        loaded: dict[int, Tensor],
    ) -> None:
        self.names, self.digests, self._load, self._loaded = names, digests, load, loaded
        self.shape = torch.Size((len(names), *sample_shape))

    def read(self, start: int, stop: int) -> Tensor:
        batch = torch.empty(stop - start, *self.shape[1:], memory_format=torch.channels_last)
        for number in range(start, stop):
            if number not in self._loaded:
                self._loaded[number] = self._load(self.names[number])
            batch[number - start] = self._loaded[number]
        return batch

    def whole(self) -> Tensor:
        return self.read(0, len(self.names))


class LazyInput(BatchInput):
    """Loads a sample only to compute it, or to hash it for the first time."""

    def __init__(self, batch: LazyBatch, device: torch.device) -> None:
        like = torch.empty(1, *batch.shape[1:], memory_format=torch.channels_last, device=device)
        super().__init__(like, 0, 1)
        self._batch, self._device = batch, device

    def key(self, sample: int) -> str:
        batch = self._batch
        if (name := batch.names[sample]) not in batch.digests:
            batch.digests[name] = BatchInput(batch.read(sample, sample + 1), 0, 1).key(0)
        return batch.digests[name]

    def _part(self, start: int, stop: int) -> Tensor:
        return send(self._batch.read(start, stop), self._device)
