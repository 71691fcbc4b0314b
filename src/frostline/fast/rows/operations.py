"""The operations on tables of rows, apart from linear layers, attention and the loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline.fast.operations import TorchCall
from frostline.fast.rows import hashes
from frostline.fast.rows.hashes import Hashes
from frostline.fast.rows.meta import RowMeta
from frostline.fast.rows.node import Context, Kernel, RowNode, RowOperation
from frostline.fast.rows.row_sets import Numbers, Rows
from frostline.tensors.transfers import send

# These give the same bits wherever a row lies in its table.
_EXACT_CALLS = frozenset(
    """add sub mul div neg cat concat stack to float clone contiguous detach embedding __getitem__
    split chunk unbind transpose permute where masked_fill""".split()  # noqa: SIM905
)


@dataclass(eq=False)
class Input(RowOperation):
    """Takes its rows from an ordinary tensor, which may be broadcast over samples or tokens."""

    is_intermediate: bool = False
    """Whether the tensor is a value of the trace that had to be computed early."""
    contents: Tensor | None = None
    """This is the tensor on the host, if its rows are to be hashed by their values."""
    reads_other_rows = True

    def kernel(self, node: RowNode, rows: Rows, context: Context) -> Kernel:
        meta, sets = node.meta, context.sets
        source = self._source(node)
        if source.grid != meta.grid:
            rows = sets.of(broadcast_rows(source.grid, meta.grid)[rows.numbers])
        if rows is sets.all(source.rows):
            return Kernel(source.as_table)
        index = sets.index(rows, meta.device)
        return Kernel(lambda tensor: source.as_table(tensor).index_select(0, index))

    def describe(self, node: RowNode) -> object:
        is_fixed = not (self.is_intermediate or node.inputs[0].requires_grad)
        return (node.meta.row_shape, node.meta.dtype) if is_fixed else None

    def is_worth_hashing(self, node: RowNode) -> bool:
        source = self._source(node)
        return bool(self.describe(node)) and (source.width <= 256 or source.grid != node.meta.grid)

    def hash_rows(self, node: RowNode, operands: list[Hashes]) -> Hashes | None:
        source, tensor = self._source(node), self.contents
        if tensor is not None:
            found = hashes.of_contents(source.as_table(tensor.detach()).reshape(source.rows, -1))
        elif source.grid != node.meta.grid:
            found = hashes.of_numbers(np.arange(source.rows))
        else:
            return None
        return found[broadcast_rows(source.grid, node.meta.grid)]

    def _source(self, node: RowNode) -> RowMeta:
        meta = node.meta
        return RowMeta(node.inputs[0].shape, (), meta.dtype, meta.device, meta.token_axis)


@dataclass(eq=False)
class Call(RowOperation):
    """Makes the model's own call, on tables."""

    call: TorchCall

    def __post_init__(self) -> None:
        self.name: str = self.call.function.__name__
        self.is_exact = self.name in _EXACT_CALLS
        self._kernel = Kernel(self.call)

    def kernel(self, node: RowNode, rows: Rows, context: Context) -> Kernel:
        return self._kernel

    def describe(self, node: RowNode) -> object:
        return self.call.describe(repr)

    def arguments_of(self, name: str) -> tuple[Any, ...]:
        return self.call.args if name == self.name else ()


@dataclass(eq=False)
class Reshape(RowOperation):
    """Gives each row the node's shape, by reshaping it or else by expanding it."""

    expands: bool = False

    def kernel(self, node: RowNode, rows: Rows, context: Context) -> Kernel:
        change = Tensor.expand if self.expands else Tensor.reshape
        shape = -1, *node.meta.row_shape
        return Kernel(lambda table: change(table, shape))

    def describe(self, node: RowNode) -> object:
        return "expand" if self.expands else "reshape", node.meta.row_shape


@dataclass(eq=False)
class Gather(RowOperation):
    """Has as each row one row of its operand, as indexing and broadcasting do."""

    sources: Numbers
    reads_other_rows = True

    def kernel(self, node: RowNode, rows: Rows, context: Context) -> Kernel:
        shape, request = (-1, *node.meta.row_shape), context.sets.of(self.sources[rows.numbers])
        return Kernel(lambda table: table.reshape(shape), [request])

    def describe(self, node: RowNode) -> object:
        return ("reshape", node.meta.row_shape) if node.samples else None

    def hash_rows(self, node: RowNode, operands: list[Hashes]) -> Hashes | None:
        return operands[0][self.sources]


@dataclass(eq=False)
class Dropout(RowOperation):
    """Takes a table, and perhaps the factors that PyTorch drew for the whole tensor. Without them
    it draws from a seed of its own, and only for the rows that are computed."""

    rate: float
    seed: int = 0
    is_random = True

    def kernel(self, node: RowNode, rows: Rows, context: Context) -> Kernel:
        meta, draw = node.meta, partial(dropout_factors, self.rate, self.seed)
        if len(node.inputs) == 1 and not node.may_run_again:
            return Kernel(lambda table: table * draw(table.shape, table))
        is_all = rows is context.sets.all(meta.rows)
        index = None if is_all else context.sets.index(rows, meta.device)

        def run(table: Tensor, factors: Tensor | None = None) -> Tensor:
            whole = meta.as_table(draw(meta.shape, table) if factors is None else factors)
            return table * (whole if index is None else whole.index_select(0, index))

        return Kernel(run)


@dataclass(eq=False)
class Whole(RowOperation):
    """Makes a call that mixes rows as it is written, on whole tensors."""

    call: TorchCall
    reason: str = ""
    """This names the call and its module, if it reads every token."""
    unmasked: Numbers | None = None
    """If it is given, all other rows of the only operand are known to hold `filler`."""
    filler: float = 0
    reads_other_rows = True

    def kernel(self, node: RowNode, rows: Rows, context: Context) -> Kernel:
        sets, device = context.sets, node.meta.device
        metas = [value.meta if type(value) is RowNode else None for value in node.inputs]
        requests = [sets.all(meta.rows) for meta in metas if meta]
        if self.unmasked is not None:
            requests = [sets.of(self.unmasked)]
        filled = None if self.unmasked is None else sets.index(requests[0], device)
        wanted = None if rows is sets.all(node.meta.rows) else sets.index(rows, device)
        return Kernel(partial(self._run, metas, node.meta, filled, wanted), requests)

    def hash_rows(self, node: RowNode, operands: list[Hashes]) -> Hashes | None:
        return None

    def _run(
        self, metas: list[Any], result: RowMeta, filled: Any, wanted: Any, *inputs: Tensor
    ) -> Tensor:
        tensors = []
        for meta, value in zip(metas, inputs, strict=True):
            if meta and filled is not None:
                whole = value.new_full((meta.rows, *meta.row_shape), self.filler)
                value = whole.index_copy(0, filled, value)
            tensors.append(meta.as_tensor(value) if meta else value)
        table = result.as_table(self.call(*tensors))
        return table if wanted is None else table.index_select(0, wanted)


def broadcast_rows(source: tuple[int, ...], grid: tuple[int, ...]) -> Numbers:
    """Return for each row of the `grid` the row of the smaller one that broadcasting puts there."""
    return np.broadcast_to(np.arange(np.prod(source, dtype=int)).reshape(source), grid).reshape(-1)


def dropout_factors(rate: float, seed: int, shape: Sequence[int], like: Tensor) -> Tensor:
    place = like.device if like.device.type in ("cpu", "cuda", "mps", "xpu") else "cpu"
    generator = torch.Generator(place).manual_seed(seed)  # Other backends need not have one.
    draws = torch.rand(shape, generator=generator, device=place, dtype=torch.float32)
    return send(draws.ge_(rate).div_(1 - rate).to(like.dtype), like.device)
