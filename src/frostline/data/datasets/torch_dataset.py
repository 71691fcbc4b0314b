"""Read any PyTorch `Dataset` whose items are `(input, target)` or dicts with a `label`."""

from collections.abc import Mapping, Sized
from itertools import islice
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from frostline.data.datasets.indexed import IndexedDataset
from frostline.errors import FormatError

_TARGETS = ("label", "labels", "target")
_LONGEST_STREAM = 1_000_000


def from_torch_dataset(dataset: Any, source: str, limit: int | None) -> IndexedDataset:
    """Wrap the data set. One that cannot be indexed is read into memory, up to `limit`."""
    names = getattr(dataset, "classes", None)
    is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not is_indexed:
        dataset = list(islice(dataset, limit or _LONGEST_STREAM + 1))
        if not limit and len(dataset) > _LONGEST_STREAM:
            raise FormatError(f"{source} may have no end. Give [data] a limit.")
    if not len(dataset):
        raise FormatError(f"{source} has no samples. Check what it reads.")

    def read(key: int) -> tuple[Any, Any]:
        inputs, target = _parts(dataset[key], source)
        if isinstance(inputs, Image.Image):
            inputs = np.asarray(inputs if inputs.mode == "L" else inputs.convert("RGB"))
        return np.atleast_3d(inputs) if is_image(inputs) else inputs, _dense(target)

    def name(key: int) -> str:
        return f"{source}, sample {key}"

    keys = np.arange(len(dataset))
    if isinstance(first := read(0)[1], str):
        classes = sorted(set(words := [read(int(key))[1] for key in keys]))
        names, labels = classes, np.searchsorted(classes, words)
    elif _is_class(first):
        labels = _listed(dataset, read)
        labels = np.array([int(read(int(key))[1]) for key in keys]) if labels is None else labels
    else:
        names = labels = None
    named = [str(one) for one in names] if isinstance(names, list | tuple) else None
    found = IndexedDataset(
        source=source, read=read, name=name, keys=keys, labels=labels, is_deterministic=False
    )
    return found.numbered_as(named) if named else found


def is_image(value: Any) -> bool:
    """Return whether this is an array of bytes as `[row, column]` or `[row, column, channel]`."""
    is_bytes = isinstance(value, np.ndarray) and value.dtype == np.uint8
    return is_bytes and (value.ndim == 2 or (value.ndim == 3 and value.shape[2] in (1, 3)))


def _listed(dataset: Any, read: Any) -> Any:
    """Return the data set's `targets`, if it has them and a few samples agree with them."""
    listed = getattr(dataset, "targets", None)
    if not isinstance(listed, list | np.ndarray | Tensor) or len(listed) != len(dataset):
        return None
    trials = np.linspace(0, len(dataset) - 1, 8).astype(int).tolist()
    is_true = all(_is_class(listed[key]) and int(listed[key]) == read(key)[1] for key in trials)
    is_changed = getattr(dataset, "target_transform", None) is not None
    return np.asarray(listed, np.int64) if is_true and not is_changed else None


def _is_class(target: Any) -> bool:
    if isinstance(target, Tensor):
        return target.ndim == 0 and not target.is_floating_point()
    return isinstance(target, Integral)


def _parts(item: Any, source: str) -> tuple[Any, Any]:
    if isinstance(item, Mapping) and (key := next((k for k in _TARGETS if k in item), None)):
        rest = {name: value for name, value in item.items() if name != key}
        raw = [value for value in rest.values() if isinstance(value, str | Image.Image)]
        if raw and len(rest) == 1:
            return raw[0], item[key]
        return {name: _dense(value) for name, value in rest.items()}, item[key]
    if isinstance(item, tuple | list) and len(item) >= 2:
        return item[0] if len(item) == 2 else tuple(item[:-1]), item[-1]
    raise FormatError(
        f"{source} gives a {type(item).__name__}, where a sample should be (input, target) or a "
        'dict with a "label".'
    )


def _dense(value: Any) -> Any:
    """Turn a list of numbers into a tensor, since collating would transpose it."""
    are_numbers = isinstance(value, list) and all(isinstance(one, Real) for one in value)
    return torch.tensor(value) if are_numbers else value
