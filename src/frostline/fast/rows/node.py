"""The recorded values, and what is asked of the operations that make them."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from frostline.fast.frozen_weights import FrozenWeights
from frostline.fast.rows import hashes
from frostline.fast.rows.hashes import Hashes
from frostline.fast.rows.meta import RowMeta
from frostline.fast.rows.row_sets import Rows, RowSets
from frostline.plan.dataflow import ancestors

_next_position = count().__next__


@dataclass(eq=False, slots=True, weakref_slot=True)
class RowNode:
    """Holds one value: an operation on other nodes and on tensors that all rows share."""

    meta: RowMeta
    operation: "RowOperation"
    inputs: list[Any]
    requires_grad: bool
    """Whether the model's code would have found that it needs a gradient."""
    has_grad_mode: bool
    samples: int
    """The rows belong in equal runs to this many samples. It is 0 if they are mixed."""
    segment: object = None
    """Nodes with the same segment are checkpointed together."""
    position: int = field(default_factory=_next_position)
    tensor: weakref.ref[Any] | None = None
    as_view: Callable[[Tensor], Tensor] | None = None
    """If it is a view of its first input, this makes it from that tensor."""
    aliases: list[weakref.ref[Any]] | None = None
    """The nodes that share its memory, if it is a view or has any."""
    gradient_hooks: tuple[Callable[[Tensor], None], ...] = ()
    may_run_again: bool = False
    """Whether it was computed in the middle of a pass, after which more rows may be read."""

    @property
    def is_held(self) -> bool:
        """Return whether the model's code can still ask for its value."""
        return self.tensor is not None and self.tensor() is not None

    @property
    def held_aliases(self) -> list["RowNode"]:
        """Return the held nodes that have its memory. It may be one of them."""
        found = [self] if self.aliases is None else [alias() for alias in self.aliases]
        return [node for node in found if node is not None and node.is_held]

    @property
    def operands(self) -> list["RowNode"]:
        return [value for value in self.inputs if type(value) is RowNode]

    @property
    def base(self) -> "RowNode":
        """Return the node whose memory it has."""
        node = self
        while node.as_view:
            node = node.inputs[0]
        return node


def in_running_order(ends: Iterable[RowNode]) -> list[RowNode]:
    """Return these nodes with all that they are computed from."""
    return sorted(ancestors(ends, attrgetter("operands")), key=attrgetter("position"))


class Context(NamedTuple):
    """Holds what operations need while a program is planned."""

    sets: RowSets
    weights: FrozenWeights
    per_sample: bool = False
    """Whether a sample's bytes must not depend on the other samples, as in the cache."""

    @property
    def ignores_batch_size(self) -> bool:
        """Return whether kernels are chosen without regard to the number of rows. A layer in a
        lower precision would magnify the difference in their rounding."""
        return bool(self.weights.calibrations)


class Kernel(NamedTuple):
    """Says how some rows of a node are computed."""

    run: Callable[..., Any]
    """This takes the node's inputs, with a table in place of each operand."""
    requests: Sequence[Rows] | None = None
    """These are the rows of each operand that it reads. By default they are its own."""
    flops: int = 0


class RowOperation:
    """By default, a row of the result is a fixed function of the same row of each operand."""

    is_random = False
    is_exact = True
    """Whether a row's bits are known not to depend on the size of its table or its place there."""
    reads_other_rows = False

    def kernel(self, node: RowNode, rows: Rows, context: Context) -> Kernel:
        raise NotImplementedError

    def describe(self, node: RowNode) -> object:
        """Return what fixes the function for any shape of batch, or None if it is not cached."""
        return None

    def hash_rows(self, node: RowNode, operands: list[Hashes]) -> Hashes | None:
        """Return the hashes of the node's rows, or None if each must count as different."""
        return None if self.is_random else hashes.combined(operands)

    def hash_key(self) -> Hashable:
        """Return something that is equal for operations whose `hash_rows` does the same."""
        return self if self.is_random or self.reads_other_rows else None

    def flops_as_written(self, node: RowNode) -> int:
        return 0

    def arguments_of(self, name: str) -> tuple[Any, ...]:
        """Return the arguments, if this is a call of that name. A tensor is `(its place,)`."""
        return ()
