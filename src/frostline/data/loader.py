"""Load batches from an `IndexedDataset` for a model that takes images, texts or tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import default_collate

from frostline._torch_compat import tree_leaves
from frostline.codecs.error_list import ErrorList
from frostline.codecs.memory import processes_here
from frostline.data.datasets.indexed import IndexedDataset
from frostline.data.datasets.torch_dataset import is_image
from frostline.data.pipeline import Batch, LoadBatch, Pair, Pipeline, each_key
from frostline.data.reading import SampleCache, check_samples
from frostline.data.transforms.images import Augmentation, ImagePreprocessor
from frostline.data.transforms.tokens import TokenEncoder
from frostline.errors import FormatError
from frostline.plan.rng import derived, seeded
from frostline.tensors.raw_bytes import checksum

_CACHED_BYTES = 2**30


@dataclass(frozen=True)
class Collator:
    """Stacks samples into a model's input. What is neither image nor text goes in as it is."""

    images: ImagePreprocessor | None = None
    tokenize: Callable[[list[Any], bool], dict[str, Tensor]] | None = None
    """It takes the texts, or pairs of them, and `pads_to_longest`."""
    tokens: int | None = None
    """Every text is cut to this length."""
    pads_to_longest: bool = False
    """If so, a batch is padded to its longest text, and else to `tokens`."""
    may_refuse: bool = False
    """If `tokenize` can raise a `FormatError`, each text is tried before training."""
    encoder: TokenEncoder | None = None
    """A task with a label for each token has this in place of `tokenize`. It sees the targets."""

    def __call__(self, samples: Sequence[Any]) -> Any:
        if self.images:
            return self.images.batch(samples)
        if self.tokenize:
            return self.tokenize(list(samples), self.pads_to_longest)
        return default_collate(list(samples))


class Loader:
    """A sample depends only on the seed, its key and the view, which is usually the epoch."""

    def __init__(
        self,
        dataset: IndexedDataset,
        collator: Collator,
        augmentation: Augmentation | None = None,
        seed: int = 0,
    ) -> None:
        self.dataset, self._collator, self._seed = dataset, collator, seed
        self._augmentation = augmentation
        self._cache = SampleCache(_CACHED_BYTES // processes_here())
        # A user's data set draws from the global generators, and a tokenizer has state.
        self.allows_threads = dataset.is_deterministic and not collator.tokens

    def check(self, errors: ErrorList) -> None:
        """Read every file once, and note what is wrong. A user's own data set is not read."""
        positions = range(len(self.dataset) if self.dataset.is_deterministic else 0)
        if not self.dataset.is_checked:
            check_samples(partial(self._read, view=0), positions, errors)
        for position in positions if self._collator.may_refuse else ():
            with errors.catching():
                self.batch([position])

    def batch(self, positions: Sequence[int], view: int = 0) -> Batch:
        dataset, keys = self.dataset, self.dataset.keys[positions].tolist()
        seeds = [[self._seed, view, key] for key in keys] if self._augmentation else []
        read = each_key(partial(self._read, view=view))
        pipeline = Pipeline(read, self._augment, partial(self._collate, positions, view))
        rngs = [np.random.default_rng(seed) for seed in seeds]
        return pipeline.batch(positions, rngs, f"the batch of {dataset.name(keys[0])}")

    def batches(self, size: int) -> list[LoadBatch]:
        """Return the whole data set, in order."""
        positions = range(len(self.dataset))
        return [partial(self.batch, positions[at : at + size]) for at in positions[::size]]

    def example(self) -> Batch:
        """Return a batch of two samples, on which a model or a loss can be tried."""
        return self.batch([0, len(self.dataset) - 1])

    def is_fixed(self) -> bool:
        """Return whether a sample is the same in every view, as far as a few samples show."""
        if self._augmentation or self.dataset.is_deterministic:
            return not self._augmentation
        positions = range(min(8, len(self.dataset)))
        views = (self.batch(positions, view).inputs for view in (0, 1))
        pairs = zip(*(tree_leaves((inputs.args, inputs.kwargs)) for inputs in views), strict=True)
        return all(checksum(a) == checksum(b) for a, b in pairs if isinstance(a, Tensor))

    def _read(self, position: int, view: int) -> Pair:
        key = int(self.dataset.keys[position])
        if self.dataset.is_deterministic and not self._collator.images:
            return self.dataset.read(key)
        if self.dataset.is_deterministic:
            image = self._cache.get(key, lambda _: self._preprocessed(key)[0])
            return image, self.dataset.target(key)
        with seeded(derived(self._seed, view, key)):
            return self._preprocessed(key)

    def _preprocessed(self, key: int) -> Pair:
        (sample, target), images = self.dataset.read(key), self._collator.images
        if not images:
            return sample, target
        if not is_image(sample):
            raise FormatError(f"{self.dataset.name(key)}: is no picture, as the others are.")
        scaled = images.scaled(sample)
        return scaled if self._augmentation else np.ascontiguousarray(images.centre(scaled)), target

    def _augment(self, sample: Pair, rng: Generator) -> Pair:
        return (self._augmentation(sample[0], rng), sample[1]) if self._augmentation else sample

    def _collate(
        self, positions: Sequence[int], view: int, inputs: Sequence[Any], targets: Sequence[Any]
    ) -> Pair:
        dataset = self.dataset
        try:
            if self._collator.encoder:
                return self._collator.encoder.batch(inputs, targets)
            if dataset.labels is None:
                return self._collator(inputs), default_collate(list(targets))
            return self._collator(inputs), torch.from_numpy(dataset.labels[positions])
        except FormatError as cause:
            if len(positions) > 1:  # Find the sample, in order to name it.
                for position in positions:
                    self.batch([position], view)
            raise FormatError(f"{dataset.name(dataset.keys[positions[0]])}: {cause}") from cause
        except (RuntimeError, TypeError, ValueError) as cause:
            raise FormatError(
                f"{dataset.source}: its samples do not make a batch: {cause}. Give them one shape."
            ) from cause
