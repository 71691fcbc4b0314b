"""Feed a net's Input and data layers. A sample depends on the seed and its position alone."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from frostline.codecs.error_list import ErrorList
from frostline.codecs.tensor_files import read_model_tensors
from frostline.data.pipeline import Pair, Pipeline
from frostline.errors import FormatError, some
from frostline.sources.caffe.array_readers import FilledRows, Hdf5Rows, TensorRows
from frostline.sources.caffe.data_sources import LabelledImage, open_source
from frostline.sources.caffe.dummy_data import dummy_fillers
from frostline.sources.caffe.hdf5 import is_hdf5
from frostline.sources.caffe.labels import (
    Allowed,
    LabelRange,
    SourceStats,
    allowed_labels,
    check_labels,
    not_finite,
)
from frostline.sources.caffe.layout import InputLayer, Layout
from frostline.sources.caffe.transform import Image, Transform
from frostline.sources.caffe.weights import is_checkpoint

_ORDER, _START, _SAMPLES, _VIEWS = 1, 2, 3, 4  # These number separate random streams.
_CHUNK = 64
_WITHOUT_FILES = ("Input", "DummyData")


class NetInputs(NamedTuple):
    inputs: list[Tensor]
    extra_labels: Tensor | None
    """The net has no input for these."""


class LayerReader(Protocol):
    batch_size: int
    tops: Sequence[str]
    views: int | None
    """A sample takes this many forms, or endlessly many if this is None."""

    def __len__(self) -> int: ...

    def take(self, positions: Sequence[int]) -> list[Tensor]:
        """Return a tensor for each top, and then any labels that an Input layer has no top for."""

    def check(self, count: int, allowed: Allowed, errors: ErrorList) -> SourceStats:
        """Read what the first `count` positions need, and note what is wrong."""


class DataLayers:
    """Supplies all of a net's inputs. `data` is a source in the place of the net's own, or a file
    of named tensors for its Input layers."""

    def __init__(
        self, layout: Layout, seed: Sequence[int], data: Path | None, errors: ErrorList
    ) -> None:
        self._layout = layout
        self.readers: list[LayerReader] = []
        tensors = data if data and is_checkpoint(data) else None
        source = None if tensors else data
        if source and len(layout.feeders) > 1:
            raise layout.feeders[1].block.error(
                None,
                f"this is a second data layer, so it is not clear whose source {source} is. Write "
                "the sources into the net, and leave --data out.",
            )
        if tensors and all(feeder.type not in _WITHOUT_FILES for feeder in layout.feeders):
            raise FormatError(f"{tensors}: the net has no Input layer. Give an LMDB or a list.")
        for number, feeder in enumerate(layout.feeders):
            block, own = feeder.block, (*seed, number)
            shapes = [layout.shapes[top] for top in feeder.tops]
            if tensors and feeder.type in _WITHOUT_FILES:
                rows = partial(TensorRows, tensors, read_model_tensors(tensors))
                self.readers += map(rows, block["top"], feeder.tops, shapes)
            elif feeder.type == "HDF5Data" or (
                source and is_hdf5(source) and feeder.type in _WITHOUT_FILES
            ):
                self.readers.append(Hdf5Rows(layout, feeder, own, source))
            elif source or feeder.type not in _WITHOUT_FILES:
                self.readers.append(_Images(layout, feeder, own, source, errors))
            elif feeder.type == "DummyData":
                seeds = ((*own, index) for index in range(len(shapes)))
                self.readers += map(FilledRows, dummy_fillers(block), feeder.tops, shapes, seeds)
            else:
                raise block.error(
                    None,
                    f"this {block['type']} layer reads no data here. Give --data: an LMDB, a list "
                    f"of images, or an HDF5 or .safetensors file with {some(block['top'])}.",
                )
        self.batch_size = self.readers[0].batch_size

    def fix_views(self, count: int) -> None:
        for reader in self.readers:
            reader.views = reader.views or count

    @property
    def distinct(self) -> int | None:
        """The number of different inputs, unless augmentation makes each one new."""
        counts = [len(reader) * (reader.views or 0) for reader in self.readers]
        return max(counts) if all(counts) else None

    def batch(self, number: int) -> NetInputs:
        """Return the inputs of one forward pass. Each layer has its own batch size."""
        sizes = (reader.batch_size for reader in self.readers)
        return self._gather([range(number * size, (number + 1) * size) for size in sizes])

    def take(self, positions: range) -> NetInputs:
        """Return the samples at these positions, for a net whose batch size may vary."""
        return self._gather([positions] * len(self.readers))

    def _gather(self, positions: Sequence[range]) -> NetInputs:
        inputs, extra_labels = [], None
        for reader, own in zip(self.readers, positions, strict=True):
            tensors = reader.take(own)
            inputs += tensors[: len(reader.tops)]
            extra_labels = tensors[-1] if len(tensors) > len(reader.tops) else extra_labels
        return NetInputs(inputs, extra_labels)

    def check(
        self, errors: ErrorList, passes: int | None = None, extra_labels: Sequence[LabelRange] = ()
    ) -> list[SourceStats]:
        """Check what so many `passes` read. `extra_labels` is for labels that have no input."""
        allowed: Allowed = {None: extra_labels, **allowed_labels(self._layout)}
        return [
            reader.check(passes * reader.batch_size if passes else len(reader), allowed, errors)
            for reader in self.readers
        ]


class _Images:
    """Supplies the images and labels of one layer, from an LMDB or a list."""

    def __init__(
        self,
        layout: Layout,
        feeder: InputLayer,
        seed: Sequence[int],
        source: Path | None,
        errors: ErrorList,
    ) -> None:
        self._block, self._seed, self.tops = feeder.block, seed, feeder.tops
        self._shapes = images, *labels = [layout.shapes[top] for top in feeder.tops]
        if len(images) != 4 or [math.prod(shape) for shape in labels] not in ([], [images[0]]):
            raise feeder.block.error(
                "top", f"its tops are not images and their labels, which is what {source} has."
            )
        self.batch_size = images[0]
        self._transform = Transform(feeder.block, layout.phase_of(feeder.block) == "TRAIN")
        self.views = None if self._transform.is_random else 1
        # Read here, so that a bad mean is one problem and not each image's.
        mean_size = self._transform.mean.shape[1:]
        size = mean_size if self._transform.settings["mean_file"] else images[2:]
        is_input = feeder.type in _WITHOUT_FILES
        self._has_labels = is_input or bool(labels)
        channels = images[1] if is_input and images[1] in (1, 3) else None
        self._source = open_source(
            feeder.block, feeder.type, errors, source, size if is_input else (), channels
        )
        listed = feeder.block["image_data_param"]
        self._order = lru_cache(4)(self._permutation) if listed["shuffle"] else None
        self._start = int(self._rng(_START, 0).integers(min(listed["rand_skip"], len(self)) or 1))

    def __len__(self) -> int:
        return len(self._source)

    def take(self, positions: Sequence[int]) -> list[Tensor]:
        indices = self._indices(positions)
        rngs = list(map(self._rng_for, positions, indices)) if self._transform.is_random else []
        batch = Pipeline(self._source.read, self._transformed, self._collate).batch(indices, rngs)
        return [*batch.inputs.args, batch.targets][: 1 + self._has_labels]

    def _rng_for(self, position: int, index: int) -> np.random.Generator:
        rng = self._rng(_SAMPLES, position)
        if not self.views:
            return rng
        return self._rng(_VIEWS, index * self.views + int(rng.integers(self.views)))

    def _transformed(self, sample: LabelledImage, rng: np.random.Generator | None) -> Pair:
        self._require_fit(sample)
        return self._transform(sample.image, rng), sample.label

    def _collate(self, samples: Sequence[Image], labels: Sequence[int]) -> Pair:
        _, channels, *sides = self._shapes[0]
        # Channels-last halves the time of narrow convolutions and of pooling on a CPU.
        images = np.empty((len(samples), *sides, channels), np.float32).transpose(0, 3, 1, 2)
        np.stack(samples, out=images)
        targets = torch.tensor(labels, dtype=torch.float32)
        trailing = self._shapes[1][1:] if len(self._shapes) > 1 else ()
        return torch.from_numpy(images), targets.view(-1, *trailing)

    def check(self, count: int, allowed: Allowed, errors: ErrorList) -> SourceStats:
        indices = range(len(self)) if count >= len(self) else self._indices(range(count))
        counts, label_top = Counter[int](), self.tops[1] if len(self.tops) > 1 else None
        classes = allowed.get(label_top, ())
        for start in range(0, len(indices), _CHUNK):
            for fetch in self._source.fetchers(indices[start : start + _CHUNK]):
                with errors.catching():
                    sample = fetch()
                    if self._has_labels:
                        counts[sample.label] += 1
                        check_labels([sample.label], classes, sample.origin, errors)
                    self._require_fit(sample)
                    if sample.image.dtype != np.uint8 and not np.isfinite(sample.image).all():
                        raise not_finite(sample.origin)
                    if by_pixel := allowed.get(self.tops[0]):  # A map of labels.
                        labels = np.unique(self._transform(sample.image, None)).tolist()
                        check_labels(labels, by_pixel, sample.origin, errors)
        return SourceStats(str(self._source.path), len(self), counts)

    def _indices(self, positions: Sequence[int]) -> Sequence[int]:
        places = (divmod(self._start + position, len(self)) for position in positions)
        return [int(self._order(epoch)[at]) if self._order else at for epoch, at in places]

    def _permutation(self, epoch: int) -> Sequence[int]:
        return self._rng(_ORDER, epoch).permutation(len(self)).tolist()

    def _rng(self, stream: int, number: int) -> np.random.Generator:
        return np.random.default_rng([*self._seed, stream, number])

    def _require_fit(self, sample: LabelledImage) -> None:
        if self._transform.shape_of(sample.image.shape, sample.origin) != self._shapes[0][1:]:
            raise FormatError(
                f"{sample.origin}: the image is {list(sample.image.shape)}, but the layer at "
                f"{self._block.where()} gives {list(self._shapes[0][1:])}. Bring all to one size "
                "and colour: see new_height and new_width, crop_size and force_color."
            )
