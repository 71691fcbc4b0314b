"""Feed a net from arrays: the tensors of a file, the datasets of HDF5 files, or fillers."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from frostline.codecs.error_list import ErrorList
from frostline.codecs.prototxt import Block, quoted
from frostline.errors import FormatError, some
from frostline.plan.rng import derived
from frostline.sources.caffe import hdf5
from frostline.sources.caffe.fillers import Shape, filled
from frostline.sources.caffe.labels import Allowed, SourceStats, check_values
from frostline.sources.caffe.layout import InputLayer, Layout


class TensorRows:
    """Supplies one blob of an Input layer, from the rows of a tensor."""

    def __init__(
        self, path: Path, saved: dict[str, Tensor], name: str, top: str, shape: Shape
    ) -> None:
        if name not in saved:
            raise _misfit(path, name, f"is not among {some(saved)}", shape)
        _require_fit(path, name, tuple(saved[name].shape), shape)
        self._origin, self._rows = f"{path}, {quoted(name)}", saved[name].view(-1, *shape[1:])
        self.batch_size = shape[0]
        self.tops: Sequence[str] = [top]
        self.views: int | None = 1

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, positions: Sequence[int]) -> list[Tensor]:
        return [self._rows[[position % len(self) for position in positions]].float()]

    def check(self, count: int, allowed: Allowed, errors: ErrorList) -> SourceStats:
        classes = allowed.get(self.tops[0], ())
        counts = check_values(self._rows[:count], classes, self._origin, errors)
        return SourceStats(self._origin, len(self), counts)


class Hdf5Rows:
    """Supplies all tops of a layer from HDF5 files, one file after the other. As in Caffe, a
    shuffle reorders the files, and the rows within each."""

    def __init__(
        self, layout: Layout, feeder: InputLayer, seed: Sequence[int], source: Path | None
    ) -> None:
        self._source, self._files = hdf5.listed_files(feeder.block, source)
        self._names, self.tops = [*feeder.block["top"]], feeder.tops
        self._shapes = [layout.shapes[top] for top in feeder.tops]
        self.batch_size = math.prod(self._shapes[0][:1])
        lacks_labels = feeder.type != "HDF5Data" and len(layout.inputs) == 1
        if lacks_labels and "label" in set(hdf5.dataset_names(self._files[0])) - {*self._names}:
            self._names.append("label")
        counts, errors = [], ErrorList()
        for file in self._files:
            with errors.catching():
                found = hdf5.dataset_shapes(file, self._names)
                for name, has, needs in zip(self._names, found, self._shapes, strict=False):
                    _require_fit(file, name, has, needs)
                counts.append(found[0][0])
        errors.require_none()
        self._counts, self._length = np.array(counts), sum(counts)
        self._seed = seed if feeder.block["hdf5_data_param"]["shuffle"] else None
        self._read, self._order = lru_cache(2)(self._datasets), lru_cache(4)(self._permutation)
        self.views: int | None = 1

    def __len__(self) -> int:
        return self._length

    def take(self, positions: Sequence[int]) -> list[Tensor]:
        parts = []
        for number, places in groupby(map(self._place, positions), lambda place: place[0]):
            rows = [row for _, row in places]
            parts.append([dataset[rows] for dataset in self._read(number)])
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    def check(self, count: int, allowed: Allowed, errors: ErrorList) -> SourceStats:
        counts, files = Counter[int](), self._order(len(self._files), 0)
        for number in files[: np.searchsorted(self._counts[files].cumsum(), count) + 1]:
            with errors.catching():
                each = zip(self._names, [*self.tops, None], self._read(int(number)), strict=False)
                for name, top, values in each:
                    origin = f"{self._files[number]}, {quoted(name)}"
                    counts += check_values(values, allowed.get(top, ()), origin, errors)
        return SourceStats(str(self._source), len(self), counts)

    def _place(self, position: int) -> tuple[int, int]:
        """Return the number of a file, and a row in it."""
        epoch, at = divmod(position, len(self))
        files = self._order(len(self._files), epoch)
        ends = self._counts[files].cumsum()
        turn = int(np.searchsorted(ends, at, "right"))
        number = int(files[turn])
        return number, int(self._order(int(self._counts[number]), epoch, number)[at - ends[turn]])

    def _permutation(self, count: int, *key: int) -> NDArray[np.int64]:
        if self._seed is None:
            return np.arange(count)
        return np.random.default_rng(derived(*self._seed, *key)).permutation(count)

    def _datasets(self, number: int) -> list[Tensor]:
        found = hdf5.read_datasets(self._files[number], self._names)
        shaped = [x.view(-1, *shape[1:]) for x, shape in zip(found, self._shapes, strict=False)]
        return shaped + found[len(shaped) :]


class FilledRows:
    """Supplies one top of a DummyData layer, which is filled anew for each forward pass."""

    def __init__(self, settings: Block, top: str, shape: Shape, seed: Sequence[int]) -> None:
        self._settings, self._shape, self._seed = settings, shape, seed
        self._is_fixed = settings["type"].lower() in ("constant", "bilinear")
        self.batch_size = math.prod(shape[:1])
        self.tops: Sequence[str] = [top]
        self.views: int | None = 1 if self._is_fixed else None

    def __len__(self) -> int:
        return self.batch_size

    def take(self, positions: Sequence[int]) -> list[Tensor]:
        if not self._shape:
            return [self._pass(positions[0])]
        passes = groupby(positions, lambda position: position // len(self))
        return [torch.cat([self._pass(n)[[at % len(self) for at in own]] for n, own in passes])]

    def check(self, count: int, allowed: Allowed, errors: ErrorList) -> SourceStats:
        origin = f"{self._settings.where()}, the filler of {quoted(self.tops[0])}"
        classes, counts = allowed.get(self.tops[0], ()), Counter[int]()
        for number in range(count // len(self) if classes and not self._is_fixed else 1):
            counts += check_values(self._pass(number), classes, origin, errors)
        return SourceStats(origin, len(self), counts)

    def _pass(self, number: int) -> Tensor:
        seed = derived(*self._seed, number % self.views if self.views else number)
        return filled(self._settings, self._shape, torch.Generator().manual_seed(seed))


def _require_fit(path: Path, name: str, found: Shape, shape: Shape) -> None:
    if not (shape and found and found[0] and math.prod(found[1:]) == math.prod(shape[1:])):
        raise _misfit(path, name, f"is {list(found)}", shape)
    if len(found) == len(shape) and found[1:] != shape[1:]:
        raise FormatError(
            f"{path}: a sample of {quoted(name)} is {list(found[1:])}, but the net takes "
            f"{list(shape[1:])}. Reorder its axes."
        )


def _misfit(path: Path, name: str, had: str, shape: Shape) -> FormatError:
    wanted = ", ".join(map(str, ("samples", *shape[1:])))
    return FormatError(f"{path}: the tensor {quoted(name)} {had}. Store it as [{wanted}].")
