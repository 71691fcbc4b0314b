"""What Input and data layers give. A sample is a function of the seed and its position alone."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from frostline.codecs.problems import Problems
from frostline.codecs.prototxt import shown
from frostline.codecs.tensor_files import read_model_tensors
from frostline.errors import FormatError, some
from frostline.formats.caffe.layout import Feeder, Layout
from frostline.formats.caffe.losses import ByClass
from frostline.formats.caffe.sources import Sample, open_source
from frostline.formats.caffe.transform import Transform
from frostline.formats.caffe.weights import is_checkpoint

_ORDER, _START, _SAMPLES, _VIEWS = 1, 2, 3, 4  # Separate random streams.
_CHUNK = 64


class Classes(NamedTuple):
    """What a layer that reads some labels allows."""

    limit: int
    ignored: int | None
    reader: str

    def problem(self, label: float) -> str | None:
        if math.isfinite(label) and (int(label) == self.ignored or 0 <= int(label) < self.limit):
            return None
        return (
            f"the class {label:g} is out of range, as {self.reader} has {self.limit} classes, from "
            f"0 to {self.limit - 1}. Correct the label, or num_output."
        )


Allowed = Mapping[str | None, Sequence[Classes]]
"""By input. `None` stands for labels that the net has no input for."""


class Survey(NamedTuple):
    source: str
    samples: int
    counts: Counter[int]
    """By class."""


class Taken(NamedTuple):
    inputs: list[Tensor]
    spare: Tensor | None
    """Labels that the net has no input for."""


class Reader(Protocol):
    batch_size: int
    tops: Sequence[str]
    views: int | None
    """How many forms a sample takes; None if there is no end to them."""

    def __len__(self) -> int: ...

    def take(self, positions: Sequence[int]) -> list[Tensor]:
        """One for each top, and then any labels that an Input layer has no top for."""

    def survey(self, count: int, allowed: Allowed, problems: Problems) -> Survey:
        """Read what the first `count` positions need, and note what is wrong."""


class Feed:
    """All of a net's inputs. `data` is a source in the place of the net's own, or named tensors
    for its Input layers."""

    def __init__(
        self, layout: Layout, seed: Sequence[int], data: Path | None, problems: Problems
    ) -> None:
        self._layout = layout
        self.readers: list[Reader] = []
        tensors = data if data and is_checkpoint(data) else None
        source = None if tensors else data
        if source and len(layout.feeders) > 1:
            raise layout.feeders[1].block.error(
                None,
                f"this is a second data layer, so it is not clear whose source {source} is. Write "
                "the sources into the net, and leave --data out.",
            )
        if tensors and all(feeder.type != "Input" for feeder in layout.feeders):
            raise FormatError(f"{tensors}: the net has no Input layer. Give an LMDB or a list.")
        for number, feeder in enumerate(layout.feeders):
            if feeder.type != "Input" or source:
                self.readers.append(_Images(layout, feeder, (*seed, number), source, problems))
            elif tensors:
                saved = read_model_tensors(tensors)
                for name, top in zip(feeder.block["top"], feeder.tops, strict=True):
                    self.readers.append(_Rows(tensors, saved, name, top, layout.shapes[top]))
            else:
                raise feeder.block.error(
                    None,
                    "an Input layer has no data of its own. Give --data: an LMDB, a list of "
                    f"images, or a .safetensors file with the tensors {some(feeder.block['top'])}.",
                )
        self.batch_size = self.readers[0].batch_size

    def fix_views(self, count: int) -> None:
        for reader in self.readers:
            reader.views = reader.views or count

    @property
    def distinct(self) -> int | None:
        """How many different inputs there are."""
        counts = [len(reader) * (reader.views or 0) for reader in self.readers]
        return max(counts) if all(counts) else None

    def batch(self, number: int) -> Taken:
        """One pass. Each layer has its own batch size."""
        sizes = (reader.batch_size for reader in self.readers)
        return self._taken([range(number * size, (number + 1) * size) for size in sizes])

    def take(self, positions: range) -> Taken:
        """For a net whose batch size may vary."""
        return self._taken([positions] * len(self.readers))

    def _taken(self, positions: Sequence[range]) -> Taken:
        inputs, spare = [], None
        for reader, own in zip(self.readers, positions, strict=True):
            tensors = reader.take(own)
            inputs += tensors[: len(reader.tops)]
            spare = tensors[-1] if len(tensors) > len(reader.tops) else spare
        return Taken(inputs, spare)

    def survey(
        self, problems: Problems, passes: int | None = None, spare: Sequence[Classes] = ()
    ) -> list[Survey]:
        """Of what so many `passes` read. `spare` is for labels that the net has no input for."""
        allowed: Allowed = {None: spare, **_allowed(self._layout)}
        return [
            reader.survey(passes * reader.batch_size if passes else len(reader), allowed, problems)
            for reader in self.readers
        ]


class _Images:
    def __init__(
        self,
        layout: Layout,
        feeder: Feeder,
        seed: Sequence[int],
        source: Path | None,
        problems: Problems,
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
        is_input = feeder.type == "Input"
        self._has_labels = is_input or bool(labels)
        self._source = open_source(
            feeder.block, feeder.type, problems, source, size if is_input else ()
        )
        listed = feeder.block["image_data_param"]
        self._order = lru_cache(4)(self._permutation) if listed["shuffle"] else None
        self._start = int(
            self._random(_START, 0).integers(min(listed["rand_skip"], len(self)) or 1)
        )

    def __len__(self) -> int:
        return len(self._source)

    def take(self, positions: Sequence[int]) -> list[Tensor]:
        indices, transform = self._indices(positions), self._transform
        samples = self._source.read(indices)
        _, channels, *sides = self._shapes[0]
        # Channels-last, which halves the time of narrow convolutions and of pooling on a CPU.
        images = np.empty((len(samples), *sides, channels), np.float32).transpose(0, 3, 1, 2)
        for slot, (position, sample) in enumerate(zip(positions, samples, strict=True)):
            self._require_fit(sample)
            random = self._random(_SAMPLES, position) if transform.is_random else None
            if random and self.views:
                view = int(random.integers(self.views))
                random = self._random(_VIEWS, indices[slot] * self.views + view)
            images[slot] = transform(sample.image, random)
        labels = torch.tensor([sample.label for sample in samples], dtype=torch.float32)
        trailing = self._shapes[1][1:] if len(self._shapes) > 1 else ()
        return [torch.from_numpy(images), labels.view(-1, *trailing)][: 1 + self._has_labels]

    def survey(self, count: int, allowed: Allowed, problems: Problems) -> Survey:
        indices = range(len(self)) if count >= len(self) else self._indices(range(count))
        counts, label_top = Counter[int](), self.tops[1] if len(self.tops) > 1 else None
        for start in range(0, len(indices), _CHUNK):
            for sample in self._readable(indices[start : start + _CHUNK], problems):
                if self._has_labels:
                    counts[sample.label] += 1
                    _judge([sample.label], allowed.get(label_top, ()), sample.origin, problems)
                with problems.noting():
                    self._require_fit(sample)
                    if sample.image.dtype != np.uint8 and not np.isfinite(sample.image).all():
                        raise _not_finite(sample.origin)
                    if by_pixel := allowed.get(self.tops[0]):  # A map of labels.
                        labels = np.unique(self._transform(sample.image, None)).tolist()
                        _judge(labels, by_pixel, sample.origin, problems)
        return Survey(str(self._source.path), len(self), counts)

    def _readable(self, indices: Sequence[int], problems: Problems) -> Iterable[Sample]:
        for fetch in self._source.fetchers(indices):
            found = None
            with problems.noting():
                found = fetch()
            if found:
                yield found

    def _indices(self, positions: Sequence[int]) -> Sequence[int]:
        places = (divmod(self._start + position, len(self)) for position in positions)
        return [int(self._order(epoch)[at]) if self._order else at for epoch, at in places]

    def _permutation(self, epoch: int) -> Sequence[int]:
        return self._random(_ORDER, epoch).permutation(len(self)).tolist()

    def _random(self, stream: int, number: int) -> np.random.Generator:
        return np.random.default_rng([*self._seed, stream, number])

    def _require_fit(self, sample: Sample) -> None:
        if self._transform.shape_of(sample.image.shape, sample.origin) != self._shapes[0][1:]:
            raise FormatError(
                f"{sample.origin}: the image is {list(sample.image.shape)}, but the layer at "
                f"{self._block.where()} gives {list(self._shapes[0][1:])}. Bring all to one size "
                "and colour: see new_height and new_width, crop_size and force_color."
            )


class _Rows:
    """One blob of an Input layer, from the rows of a tensor."""

    def __init__(
        self, path: Path, saved: dict[str, Tensor], name: str, top: str, shape: Sequence[int]
    ) -> None:
        found = saved.get(name, torch.empty(0))
        if not (shape and found.ndim and found.numel() == len(found) * math.prod(shape[1:]) > 0):
            had = f"is {list(found.shape)}" if name in saved else f"is not among {some(saved)}"
            raise FormatError(
                f"{path}: the tensor {shown(name)} {had}. Store it as [samples, "
                f"{', '.join(map(str, shape[1:]))}]."
            )
        if found.ndim == len(shape) and found.shape[1:] != shape[1:]:
            raise FormatError(
                f"{path}: a sample of {shown(name)} is {list(found.shape[1:])}, but the net takes "
                f"{list(shape[1:])}. Reorder its axes."
            )
        self._origin, self._rows = f"{path}, {shown(name)}", found.view(-1, *shape[1:])
        self.batch_size = shape[0]
        self.tops: Sequence[str] = [top]
        self.views: int | None = 1

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, positions: Sequence[int]) -> list[Tensor]:
        return [self._rows[[position % len(self) for position in positions]].float()]

    def survey(self, count: int, allowed: Allowed, problems: Problems) -> Survey:
        rows, counts = self._rows[:count], Counter[int]()
        if not rows.isfinite().all():
            problems.add(str(_not_finite(self._origin)))
        elif classes := allowed.get(self.tops[0]):
            labels, times = rows.long().unique(return_counts=True)
            counts.update(dict(zip(labels.tolist(), times.tolist(), strict=True)))
            _judge(counts, classes, self._origin, problems)
        return Survey(self._origin, len(self), counts)


def _judge(
    labels: Iterable[float], allowed: Sequence[Classes], origin: str, problems: Problems
) -> None:
    found = (classes.problem(label) for label in labels for classes in allowed)
    if problem := next(filter(None, found), None):
        problems.add(f"{origin}: {problem}")


def _not_finite(origin: str) -> FormatError:
    return FormatError(f"{origin}: has values that are not finite. Replace them.")


def _allowed(layout: Layout) -> Allowed:
    """By the input whose values reach a layer as labels, unchanged."""
    origins, found = {top: top for top in layout.inputs}, dict[str | None, list[Classes]]()
    for layer in layout.layers:
        if layer.type in ("Split", "Flatten", "Reshape") and layer.bottoms[0] in origins:
            origins[layer.node] = origins[layer.bottoms[0]]
        if layer.type in ("SoftmaxWithLoss", "Accuracy") and layer.bottoms[1] in origins:
            module = layer.module()
            assert isinstance(module, ByClass)
            count = layout.shapes[layer.bottoms[0]][module.axis]
            where = f"{shown(layer.block['bottom'][0])} at {layer.block.where()}"
            known = found.setdefault(origins[layer.bottoms[1]], [])
            if all(other[:2] != (count, module.ignored) for other in known):
                known.append(Classes(count, module.ignored, where))
    return found
