"""Describe a tensor as a table of rows, and convert between the two.

A table has the tensor's own axes. The first counts its rows and the token axis has length 1, so
`[batch, heads, tokens, width]` becomes `[rows, heads, 1, width]`. A call that treats each row by
itself therefore runs on a table with the arguments that the model gave it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class RowMeta:
    """Holds a tensor's shape and layout. Make it with `row_meta`, so that equal ones are one."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    token_axis: int
    """This is 0 if the first axis alone counts the rows."""

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """Return the lengths of the axes that count the rows, which are numbered row-major."""
        return tuple(self.shape[axis] for axis in self.row_axes)

    @cached_property
    def row_axes(self) -> tuple[int, ...]:
        return (0, self.token_axis) if self.token_axis else (0,) * bool(self.shape)

    @cached_property
    def rows(self) -> int:
        return torch.Size(self.grid).numel()

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        """Return the shape of a table without its first axis."""
        return tuple(
            1 if n == self.token_axis else self.shape[n] for n in range(1, len(self.shape))
        )

    @cached_property
    def width(self) -> int:
        return torch.Size(self.row_shape).numel()

    def empty(self, device: torch.device | str = "meta") -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def as_table(self, tensor: Tensor) -> Tensor:
        if not self.token_axis:
            return tensor
        return tensor.movedim(self.token_axis, 1).reshape(-1, *self.row_shape)

    def as_tensor(self, table: Tensor) -> Tensor:
        """Return the tensor for a table of all rows. Its strides are those that come about."""
        if not self.token_axis:
            return table
        return table.squeeze(self.token_axis).unflatten(0, self.grid).movedim(1, self.token_axis)


@lru_cache(maxsize=4096)
def row_meta(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    token_axis: int,
) -> RowMeta:
    return RowMeta(torch.Size(shape), strides, dtype, device, token_axis)


def dense_strides(shape: Sequence[int], like: Sequence[int] = ()) -> tuple[int, ...]:
    """Return the strides of new memory: in the order of the strides `like`, or else row-major."""
    axes = range(len(shape))
    order = sorted(axes, key=lambda axis: -like[axis]) if like and all(like) else list(axes)
    strides, size = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], size = size, size * shape[axis]
    return tuple(strides)
