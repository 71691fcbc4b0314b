"""Batches from a set of examples. A sample depends on the seed, its key and the pass alone, so
neither the number of processes nor a resumption can change it."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from frostline.codecs.memory import processes_here
from frostline.codecs.problems import Problems
from frostline.codecs.tensor_bytes import checksum
from frostline.data.labelled.datasets import is_picture
from frostline.data.labelled.examples import Examples
from frostline.data.labelled.pictures import Augmentation, Preparation
from frostline.errors import FormatError
from frostline.plan.seeding import derived, seeded

_KEPT_BYTES = 2**30
_CHECKED_AT_ONCE = 64


@dataclass(frozen=True)
class Encoding:
    """How samples become a model's input. What is neither a picture nor a text goes in as it is."""

    pictures: Preparation | None = None
    texts: Callable[[list[str]], dict[str, Tensor]] | None = None

    def batch(self, samples: Sequence[Any]) -> Any:
        if self.pictures:
            return self.pictures.batch(samples)
        return self.texts(list(samples)) if self.texts else default_collate(list(samples))


class Loader:
    def __init__(
        self,
        examples: Examples,
        encoding: Encoding,
        augmentation: Augmentation | None = None,
        seed: int = 0,
    ) -> None:
        self.examples, self._encoding, self._seed = examples, encoding, seed
        self._augmentation = augmentation
        self._kept: dict[int, Any] = {}
        self._room = _KEPT_BYTES // processes_here()
        self._lock = Lock()
        self.allows_threads = examples.is_ours and not encoding.texts
        """A user's data set draws from the global generators, and a tokenizer has state."""

    def check(self, problems: Problems) -> None:
        """Read every file once, and keep what fits."""

        def read(keys: Any) -> None:
            for key in keys.tolist():
                with problems.noting():
                    self._read(key, 0)

        keys = self.examples.keys if self.examples.is_ours else self.examples.keys[:0]
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            list(pool.map(read, np.array_split(keys, len(keys) // _CHECKED_AT_ONCE + 1)))

    def batch(self, positions: Sequence[int], view: int = 0) -> tuple[Any, Any]:
        """Inputs and targets. Each `view` has other random draws."""
        examples, samples, targets = self.examples, [], []
        for key in examples.keys[positions].tolist():
            sample, target = self._read(key, view)
            if (pictures := self._encoding.pictures) and self._augmentation:
                draw = np.random.default_rng([self._seed, view, key])
                sample = self._augmentation.apply(sample, pictures.size, draw)
            samples.append(sample)
            targets.append(target)
        try:
            if examples.labels is None:
                return self._encoding.batch(samples), default_collate(targets)
            return self._encoding.batch(samples), torch.from_numpy(examples.labels[positions])
        except (RuntimeError, TypeError, ValueError) as cause:
            raise FormatError(
                f"{examples.source}: its samples do not make a batch: {cause}. Give them one shape."
            ) from cause

    def is_fixed(self) -> bool:
        """Whether a sample is the same in every view, as far as a few show."""
        if self._augmentation or self.examples.is_ours:
            return not self._augmentation
        some = range(min(8, len(self.examples)))
        first, second = (tree_leaves(self.batch(some, view)[0]) for view in (0, 1))
        pairs = zip(first, second, strict=True)
        return all(checksum(a) == checksum(b) for a, b in pairs if isinstance(a, Tensor))

    def _read(self, key: int, view: int) -> tuple[Any, Any]:
        if key in self._kept:
            return self._kept[key], None
        examples, pictures = self.examples, self._encoding.pictures
        with nullcontext() if examples.is_ours else seeded(derived(self._seed, view, key)):
            sample, target = examples.read(key)
        if pictures:
            if not is_picture(sample):
                raise FormatError(f"{examples.name(key)}: is no picture, as the others are.")
            sample = pictures.scaled(sample)
            sample = sample if self._augmentation else np.ascontiguousarray(pictures.centre(sample))
        size = sample.nbytes if pictures else len(sample) if examples.is_ours else 0
        with self._lock:
            if examples.is_ours and size <= self._room:
                self._kept[key], self._room = sample, self._room - size
        return sample, target
