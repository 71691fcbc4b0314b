"""Read the HDF5 files of an HDF5Data layer. Each has a dataset for every top, under its name."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline.codecs.error_list import ErrorList
from frostline.codecs.file_type import reject_placeholder
from frostline.codecs.files import require_file
from frostline.codecs.memory import memory_limit, too_much
from frostline.codecs.prototxt import Block, quoted
from frostline.codecs.text import filled_lines, read_text
from frostline.errors import FormatError, extra, some
from frostline.sources.caffe.files import find, locator
from frostline.sources.caffe.fillers import Shape


def is_hdf5(path: Path) -> bool:
    return path.suffix.lower() in (".h5", ".hdf5", ".hdf", ".he5")


def listed_files(layer: Block, other: Path | None) -> tuple[Path, list[Path]]:
    """Return the layer's source, or the `other` in its place, and the files that it stands for."""
    source = other or find(layer["hdf5_data_param"], "source", "list of HDF5 files")
    if is_hdf5(source):
        return source, [require_file(source, "HDF5 file")]
    files, errors, locate = list[Path](), ErrorList(), locator(layer.path, source)
    for number, line in filled_lines(read_text(source, "list of HDF5 files")):
        entry = re.split(r"\s#", line)[0].strip().strip('"')
        if entry.startswith("#"):
            continue
        # Caffe ends a path at any space.
        found = [whole] if (whole := locate(entry)) else [locate(part) for part in entry.split()]
        if not all(found):
            errors.add(f"{source}:{number}: there is no file at {quoted(entry)}. Correct the path.")
        files += filter(None, found)
    errors.require_none()
    if not files:
        raise FormatError(f"{source}: lists no files. Write the path of an HDF5 file on each line.")
    return source, files


def dataset_names(path: Path) -> list[str]:
    with _opened(path) as file:
        return list(file)


def dataset_shapes(path: Path, names: Sequence[str]) -> list[Shape]:
    """Return the shapes of these datasets, which must hold numbers for equally many samples."""
    shapes = []
    with _opened(path) as file:
        for name in names:
            if not hasattr(dataset := file.get(name), "shape"):
                raise FormatError(
                    f"{path}: has no dataset {quoted(name)}, but {some(file) or 'none'}. Name each "
                    "top of the layer after a dataset."
                )
            if dataset.dtype.kind not in "biuf" or not dataset.shape or not dataset.size:
                raise FormatError(
                    f"{path}: {quoted(name)} is {list(dataset.shape or ())} of {dataset.dtype}. "
                    "Store numbers, with the samples along the first axis."
                )
            shapes.append(tuple(dataset.shape))
    if len({shape[0] for shape in shapes}) > 1:
        found = some(f"{quoted(n)} {list(shape)}" for n, shape in zip(names, shapes, strict=True))
        raise FormatError(f"{path}: has {found}. Give each as many samples, along its first axis.")
    if (needed := 4 * sum(map(math.prod, shapes))) > memory_limit():
        raise FormatError(
            f"{path}: holds {too_much(needed, memory_limit())}. Split it into several files."
        )
    return shapes


def read_datasets(path: Path, names: Sequence[str]) -> list[Tensor]:
    """Read the datasets whole, as Caffe does, since single rows of a compressed file are slow."""
    with _opened(path) as file, np.errstate(over="ignore"):
        return [torch.from_numpy(file[name][()].astype(np.float32, copy=False)) for name in names]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    h5py = extra("h5py", "hdf5", f"Reading {path}")
    with require_file(path, "HDF5 file").open("rb") as start:
        reject_placeholder(path, start.read(1024), "HDF5 file")
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except FormatError:
        raise
    except (OSError, KeyError, RuntimeError) as cause:
        raise FormatError(f"{path}: cannot be read as HDF5: {cause}. Write it again.") from cause
