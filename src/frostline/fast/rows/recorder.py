"""Add nodes for the rules, and keep track of the memory that those read."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from frostline.fast.axes import NotPerSampleError
from frostline.fast.rows.host_values import HostValues
from frostline.fast.rows.lazy import RowTensor, is_pending
from frostline.fast.rows.meta import RowMeta, dense_strides, row_meta
from frostline.fast.rows.node import RowNode, RowOperation
from frostline.fast.rows.operations import Gather, Input, broadcast_rows
from frostline.fast.rows.row_sets import Numbers
from frostline.fast.rows.visibility import Visibility
from frostline.tensors.storage import address

_SEEDS_PER_CALL = 4096


class NotCheckpointable(BaseException):
    """Leaves a block whose calls cannot all be recorded, so that PyTorch checkpoints it."""


def require(condition: object) -> None:
    """Let the call run as it is written unless the condition holds."""
    if not condition:
        raise NotPerSampleError


class Recorder:
    """Holds the nodes of one forward pass for as long as something can still read them.

    With `keeps_draws`, dropout draws what it would in PyTorch. `locate` names the running module.
    """

    def __init__(self, keeps_draws: bool, locate: Callable[[], str], host: HostValues) -> None:
        self.keeps_draws, self.locate, self.host = keeps_draws, locate, host
        self.segment: object = None
        self.read: set[int] = set()
        """The addresses of the memory that nodes may read."""
        self.excluded: set[int] = set()
        """The addresses of the memory that no node may read."""
        self._nodes: list[weakref.ref[RowNode]] = []
        self._known: dict[Hashable, Any] = {}
        self._seed: int | None = None

    def living_nodes(self) -> list[RowNode]:
        self._known = {}
        nodes = [node for reference in self._nodes if (node := reference()) is not None]
        self._nodes = list(map(weakref.ref, nodes))
        return nodes

    def add(
        self,
        meta: RowMeta,
        operation: RowOperation,
        inputs: list[Any],
        as_view: Callable[[Tensor], Tensor] | None = None,
    ) -> RowNode:
        """Return a new node. Its samples are those of its first operand."""
        has_grad_mode, needs_gradient, samples = torch.is_grad_enabled(), False, None
        for value in inputs:
            needs_gradient = needs_gradient or value.requires_grad
            if type(value) is not RowNode:
                self.read.add(memory := address(self.plain(value)))
                require(memory not in self.excluded)
            elif samples is None or not value.samples:
                samples = value.samples
        needs_gradient = needs_gradient and has_grad_mode and meta.dtype.is_floating_point
        node = RowNode(meta, operation, inputs, needs_gradient, has_grad_mode, samples or 0)
        node.segment = self.segment
        self._nodes.append(reference := weakref.ref(node))
        if as_view:
            source = inputs[0]
            source.aliases = source.aliases or [weakref.ref(source)]
            node.as_view, node.aliases = as_view, source.aliases
            source.aliases.append(reference)
        return node

    def plain(self, tensor: Any) -> Tensor:
        """Return a tensor that a node may keep. A subclass, such as a quantised weight, is none."""
        require(type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided)
        require(not tensor.is_nested and not tensor.is_meta and tensor.numel())
        return tensor

    def node_of(self, tensor: Any) -> RowNode:
        require(is_pending(tensor))
        return tensor.row_node

    def rows_of(self, tensor: Tensor, meta: RowMeta, samples: int) -> RowNode:
        """Return a node with this meta for a tensor, lazy or not, that broadcasts to it."""
        if type(tensor) is RowTensor:
            node = self.node_of(tensor)
            if node.meta.grid == meta.grid:
                return node
            source = tuple(node.meta.shape[axis] for axis in meta.row_axes)
            return self.gather(node, broadcast_rows(source, meta.grid), meta, samples)
        key = self._identity(tensor), meta, samples, torch.is_grad_enabled()
        if key not in self._known:
            missing = len(meta.shape) - tensor.ndim
            node = self.add(meta, Input(), [tensor[(None,) * missing] if missing else tensor])
            node.samples, self._known[key] = samples, node
        return self._known[key]

    def gather(
        self, node: RowNode, sources: Numbers, meta: RowMeta, samples: int, as_view: Any = None
    ) -> RowNode:
        """Return these rows of a node. They belong to `samples` samples unless they mix those."""
        result = self.add(meta, Gather(sources), [node], as_view)
        is_kept = samples and meta.rows % samples == 0 and node.samples in (1, samples)
        if is_kept and node.samples > 1:
            owners = sources // (node.meta.rows // samples)
            is_kept = np.array_equal(owners, np.arange(meta.rows) // (meta.rows // samples))
        result.samples = samples if is_kept else 0
        return result

    def visibility(
        self, mask: Tensor | None, terms: Sequence[Tensor], is_causal: bool, *sizes: int
    ) -> Visibility:
        """If the mask was just made as the sum of some `terms`, it is known again by those."""
        terms = terms or ([] if mask is None else [mask])
        key = tuple(map(self._identity, terms)), is_causal, sizes
        if key not in self._known:
            self.read.update(map(address, terms))
            known = None if mask is None else self.host.best(mask)
            self._known[key] = Visibility.of(known, is_causal, *sizes), terms
        return self._known[key][0]

    def next_seed(self) -> int:
        """Return a seed for one dropout. Those of a pass follow from one of PyTorch's draws."""
        if self._seed is None:
            self._seed = int(torch.randint(2**62, (), device="cpu"))
        self._seed += _SEEDS_PER_CALL
        return self._seed

    def _identity(self, tensor: Tensor) -> Hashable:
        """Return what is equal for two views of the same values, while either is kept."""
        place = self.plain(tensor).data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        return place, tensor.requires_grad and (tensor.grad_fn or id(tensor))


def meta_like(
    like: Any, shape: Sequence[int], token_axis: int, strides: Sequence[int] | None = None
) -> RowMeta:
    """Return a meta with the type and device of `like`, by default row-major. A token axis of
    length 1 counts as none, so that there is one way to describe such a tensor."""
    require(all(shape))
    strides = dense_strides(shape) if strides is None else strides
    token_axis = token_axis if token_axis and shape[token_axis] > 1 else 0
    return row_meta(tuple(shape), tuple(strides), like.dtype, like.device, token_axis)
