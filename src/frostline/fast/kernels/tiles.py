"""Build Winograd's transforms between channels-last images and tiles, as sparse matrices.

`embedding_bag` is PyTorch's quick sparse product. One along the rows and one along the columns take
in the padding, the overlap of tiles and the cropping, with no copy for any of them.
"""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Matrix = NDArray[np.float64]

POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 1, -1, 0.5, -0.5), 5: (0, 1, -1, 2, -2, 0.5)}
"""The interpolation points for each side of an output tile. Infinity is one more point of each."""


class Algorithm(NamedTuple):
    """Holds the three transforms along one axis, each with a row for each point."""

    data: Matrix
    kernel: Matrix
    result: Matrix


@cache
def algorithm(side: int) -> Algorithm:
    """Return the transforms for a tile of this side, by Toom and Cook's interpolation."""
    points = np.array(POINTS[side], dtype=np.float64)
    others = [np.delete(points, number) for number in range(len(points))]
    data = [*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(points)[::-1]]
    gaps = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])

    def powers(count: int) -> Matrix:
        return np.vander(points, count, increasing=True)

    kernel = np.vstack([powers(3) / gaps[:, None], np.eye(3)[-1]])
    return Algorithm(np.array(data), kernel, np.vstack([powers(side), np.eye(side)[-1]]))


@dataclass(frozen=True, eq=False)
class Sparse:
    """Holds a sparse matrix by its coordinates and values."""

    rows: NDArray[Any]
    columns: NDArray[Any]
    values: Matrix
    shape: tuple[int, int]

    @classmethod
    def repeating(cls, matrix: Matrix, count: int, order: NDArray[Any] | None = None) -> "Sparse":
        """Return `count` copies along the diagonal. `order` gives the place of each row."""
        (rows, columns), (height, width) = matrix.nonzero(), matrix.shape
        starts = np.arange(count)[:, None]
        placed = (rows + height * starts).ravel()
        return cls(
            placed if order is None else order[placed],
            (columns + width * starts).ravel(),
            np.tile(matrix[rows, columns], count),
            (height * count, width * count),
        )

    @cached_property
    def transposed(self) -> "Sparse":
        return Sparse(self.columns, self.rows, self.values, self.shape[::-1])

    def __matmul__(self, dense: Tensor) -> Tensor:
        columns, starts, values = self._by_row
        table = dense.detach().reshape(self.shape[1], -1).contiguous()
        return torch.embedding_bag(table, columns, starts, False, 0, False, values, True)[0]

    @cached_property
    def _by_row(self) -> tuple[Tensor, ...]:
        order = np.argsort(self.rows, kind="stable")
        starts = np.searchsorted(self.rows[order], np.arange(self.shape[0] + 1))
        parts = self.columns[order].astype(np.int32), starts.astype(np.int32)
        return tuple(map(torch.from_numpy, (*parts, self.values[order].astype(np.float32))))


class TileTransform(NamedTuple):
    """Holds a transform of images as one product along their height and one along their width."""

    down: Sparse
    across: Sparse
    rows: slice
    """The rows of each image that it touches."""

    def spread(self, images: Tensor) -> Tensor:
        """Map `[image, row, column, channel]` to a row for each point of each tile."""
        return self.across @ (self.down @ images[:, self.rows])

    def gather(self, tiles: Tensor) -> Tensor:
        """Apply the transpose, which gives the `rows` of all images, one after another."""
        return self.down.transposed @ (self.across.transposed @ tiles)


class Band(NamedTuple):
    """Holds the transforms for the same rows of tiles in each of some images."""

    data: TileTransform
    result: TileTransform


@lru_cache(maxsize=256)
def band(side: int, images: int, size: tuple[int, int], rows: range) -> Band:
    """Return the band for these rows of tiles, which lie as `[point, tile, channel]`."""
    points, columns = side + 2, range(-(-size[1] // side))
    count = images * len(rows)
    order = np.arange(count * len(columns) * points**2)
    order = order.reshape(points, points, count, -1).transpose(2, 0, 3, 1).ravel()

    def transform(matrix: Matrix, margin: int) -> TileTransform:
        down, touched = _along(matrix, side, margin, rows, size[0])
        across, _ = _along(matrix, side, margin, columns, size[1])
        return TileTransform(
            Sparse.repeating(down, images), Sparse.repeating(across, count * points, order), touched
        )

    return Band(transform(algorithm(side).data, 1), transform(algorithm(side).result, 0))


@lru_cache(maxsize=64)
def patches(images: int, size: tuple[int, int], side: int, stride: tuple[int, int]) -> Sparse:
    """Return the matrix that gathers the cells under a centred kernel, at each of its places."""
    cells = np.arange(images * size[0] * size[1]).reshape(images, *size)
    padded = np.pad(cells, ((0, 0), *[(side // 2,) * 2] * 2), constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (1, 2))
    sources = windows[:, :: stride[0], :: stride[1]].ravel()
    inside = np.flatnonzero(sources >= 0)
    return Sparse(inside, sources[inside], np.ones(len(inside)), (len(sources), cells.size))


def transposed(matrices: Tensor) -> Tensor:
    """Return `matrices.mT.contiguous()`. A channel shuffle does that three times as fast."""
    count, rows, columns = matrices.shape
    pixels = matrices.reshape(1, count, 1, -1).permute(0, 3, 1, 2)
    return (
        torch.native_channel_shuffle(pixels, rows).permute(0, 2, 3, 1).reshape(count, columns, rows)
    )


def empty_images(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", memory_format=torch.channels_last)


def _along(
    matrix: Matrix, side: int, margin: int, tiles: range, length: int
) -> tuple[Matrix, slice]:
    points, width = matrix.shape
    whole = np.zeros((len(tiles) * points, len(tiles) * side + 2 * margin))
    for tile in range(len(tiles)):
        whole[tile * points : (tile + 1) * points, tile * side : tile * side + width] = matrix
    first = tiles.start * side - margin
    start, stop = max(0, first), min(length, first + whole.shape[1])
    return whole[:, start - first : stop - first], slice(start, stop)
