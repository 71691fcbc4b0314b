"""Tell one data set from another, so that `compare` knows whether two runs' scores share theirs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from frostline.plan.rng import derived, seeded
from frostline.run.samples import spread
from frostline.tensors.raw_bytes import checksum

_MOST_READ = 64


def data_fingerprint(data: Any) -> str | None:
    """Return the count of a list's or a data set's items, with a checksum of some from all over it.
    Return None for a stream, which reading would use up."""
    if isinstance(data, list | tuple) and data and isinstance(data[0], DataLoader):
        each = [data_fingerprint(loader) for loader in data]
        return "; ".join(filter(None, each)) if all(each) else None
    data = data.dataset if isinstance(data, DataLoader) else data
    is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if not is_indexed or isinstance(data, IterableDataset | Mapping):
        return None
    try:
        with seeded(0):
            read = [_plain(data[place]) for place in spread(len(data), _MOST_READ)]
    except Exception:  # The data set has keys of its own, or a fault that training will name.
        return None
    return f"{len(data)} items, {derived(read):014x}"


def _plain(value: Any) -> Any:
    """Return the value in a form whose `repr` is whole, and the same in every process."""
    if isinstance(value, Tensor):
        return checksum(value)
    if isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, Mapping):
        return sorted((str(key), _plain(part)) for key, part in value.items())
    if isinstance(value, Sequence):
        return [_plain(part) for part in value]
    if hasattr(value, "__array_interface__") and not np.asarray(value).dtype.hasobject:
        return derived(np.asarray(value).tobytes())
    return type(value).__name__
