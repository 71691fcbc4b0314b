"""Choose rows of a tensor along its first axis, and name them in the ledger."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline.errors import PlanError
from frostline.tensors.shards import own_rows
from frostline.tensors.transfers import send

RowChoice = slice | Sequence[int] | Sequence[bool] | Tensor

_KEY = re.compile(r"(.+)\[(\d+:\d+(?:,\d+:\d+)*)\]")


@dataclass(frozen=True)
class Rows:
    runs: tuple[tuple[int, int], ...]
    """Holds the start and the stop of each run of rows, in order."""

    @classmethod
    def at(cls, numbers: Iterable[int]) -> "Rows":
        rows = np.unique(np.fromiter(numbers, np.int64))
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        return cls(tuple((int(run[0]), int(run[-1]) + 1) for run in runs))

    @cached_property
    def index(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.from_numpy(np.concatenate([np.arange(*run) for run in self.runs]))

    @cached_property
    def text(self) -> str:
        return ",".join(f"{start}:{stop}" for start, stop in self.runs)

    def __or__(self, other: "Rows") -> "Rows":
        if other == self:
            return self
        return Rows.at([*self.index.tolist(), *other.index.tolist()])

    def in_shard(self, tensor: Tensor) -> "Rows | None":
        """Return those that this rank has of a sharded tensor, counted from its first."""
        own = own_rows(tensor)
        runs = ((max(a, own.start) - own.start, min(b, own.stop) - own.start) for a, b in self.runs)
        kept = tuple((start, stop) for start, stop in runs if start < stop)
        return Rows(kept) if kept else None

    def key(self, name: str) -> str:
        return f"{name}[{self.text}]"

    def read(self, tensor: Tensor) -> Tensor:
        return tensor.detach().index_select(0, send(self.index, tensor.device))

    def write(self, tensor: Tensor, values: Tensor) -> None:
        """Write through `.data`, so that autograd sees no change to the tensors that it saved."""
        tensor.data.index_copy_(0, send(self.index, tensor.device), values)

    def clear(self, tensor: Tensor) -> None:
        tensor.data.index_fill_(0, send(self.index, tensor.device), 0)


def split_key(key: str) -> tuple[str, Rows] | None:
    """Return the tensor's name and the rows, if this is a key such as `fc.weight[0:3,7:8]`."""
    if not (parts := _KEY.fullmatch(key)):
        return None
    runs = (run.partition(":") for run in parts[2].split(","))
    return parts[1], Rows(tuple((int(start), int(stop)) for start, _, stop in runs))


def look_up(key: str, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """Return the tensor, or the rows of one, that a key of the ledger names."""
    parts = None if key in tensors else split_key(key)
    if parts is None or parts[0] not in tensors:
        return tensors.get(key)
    whole = torch.atleast_1d(tensors[parts[0]])
    runs = [whole[start:stop] for start, stop in parts[1].runs]
    return runs[0] if len(runs) == 1 else torch.cat(runs)


def as_choice(rows: Any) -> slice | np.ndarray[Any, Any]:
    """Return a copy of the argument `rows=`, as a slice, row numbers or a mask."""
    if isinstance(rows, slice):
        return rows
    try:
        choice = np.array(rows.tolist() if isinstance(rows, Tensor) else list(rows))
    except (TypeError, ValueError):
        choice = np.array(None)
    if choice.ndim != 1 or choice.dtype.kind not in "biu":
        raise PlanError(
            "Freeze: rows must be a range, a slice, a list of row numbers or a mask with one "
            f"boolean a row, as in rows=range(10); got {rows!r}."
        )
    return choice


def choose_rows(choice: slice | np.ndarray[Any, Any], name: str, tensor: Tensor) -> Rows:
    length = len(tensor) if tensor.ndim else 0
    try:
        if (
            isinstance(choice, slice)
            and max(abs(choice.start or 0), abs(choice.stop or 0)) > length
        ):
            raise IndexError(choice)
        numbers = np.arange(length)[choice]
        if len(numbers):
            return Rows.at(numbers)
    except (IndexError, TypeError, ValueError):
        pass
    raise PlanError(
        f"Freeze: rows must choose some of the {length} rows of {name}, and no others. Correct "
        "them, or select only tensors that have those rows."
    )
