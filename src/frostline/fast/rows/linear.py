"""Choose the kernel for a linear layer on a table of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.fast.frozen_weights import Arithmetic, FrozenWeights
from frostline.fast.kernels.checks import has_onednn_in, is_amd
from frostline.fast.kernels.linear import PackedLinear, UnpackedLinear
from frostline.fast.kernels.matmul import has_slow_blas
from frostline.fast.rows.node import Context, Kernel, RowNode, RowOperation
from frostline.fast.rows.row_sets import Rows

_LEAST_PRODUCTS = 2**21  # Below this many, a call of oneDNN costs more than it saves.
_MOST_RANK = 64


@dataclass(eq=False)
class Linear(RowOperation):
    """Takes a table, a weight and perhaps a bias."""

    is_transposed: bool
    """Whether the weight is `[inputs, outputs]`, as for `matmul` and `addmm`."""
    is_exact = False

    def kernel(self, node: RowNode, rows: Rows, context: Context) -> Kernel:
        flops, weight = self._flops(node, rows.count), node.inputs[1]
        if is_packed(node, context.weights):
            layer = packed([node], context.weights)
            return Kernel(lambda x, *_: layer(x), None, flops)
        if context.weights.converts(weight, self.is_transposed):  # Only its bias trains.
            layer = context.weights.pack([(weight, None)], [self.is_transposed])
            return Kernel(lambda x, _, bias: layer(x) + bias.to(node.meta.dtype), None, flops)
        linear = unpacked_kernel(node, flops, is_narrow(node, 0), context)
        return Kernel(partial(self._run, F.linear if context.per_sample else linear), None, flops)

    def describe(self, node: RowNode) -> object:
        return "linear", self.is_transposed

    def flops_as_written(self, node: RowNode) -> int:
        return self._flops(node, node.meta.rows)

    def _flops(self, node: RowNode, rows: int) -> int:
        return 2 * rows * node.meta.width * node.inputs[0].meta.shape[-1]

    def _run(self, linear: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, weight.t() if self.is_transposed else weight, bias)


def unpacked_kernel(
    node: RowNode, flops: int, is_adapter: bool, context: Context
) -> Callable[..., Tensor]:
    """Return `F.linear`, or its like through oneDNN if that is faster for the node's product."""
    meta = node.meta
    is_usable = meta.dtype == torch.float32 and has_onednn_in(meta.dtype, meta.device)
    pays = flops >= 2 * _LEAST_PRODUCTS and (has_slow_blas() if is_adapter else is_amd())
    return UnpackedLinear.apply if is_usable and (pays or context.ignores_batch_size) else F.linear


def is_packed(node: RowNode, weights: FrozenWeights) -> bool:
    if type(node.operation) is not Linear:
        return False
    _, weight, bias, *_ = *node.inputs, None
    return weights.can_pack(weight, bias, node.operation.is_transposed)


def arithmetic_of(node: RowNode, weights: FrozenWeights) -> Arithmetic | None:
    """Return how the node is computed, if it is a packed linear layer."""
    if not is_packed(node, weights):
        return None
    return weights.arithmetic(node.inputs[1], vars(node.operation)["is_transposed"])


def is_narrow(node: RowNode, axis: int) -> bool:
    """Return whether this is half of an adapter: a layer that trains, has no bias, and whose weight
    is short along this axis."""
    operation = node.operation
    if type(operation) is not Linear or operation.is_transposed or len(node.inputs) > 2:
        return False
    weight = node.inputs[1]
    is_short = weight.shape[axis] <= min(_MOST_RANK, weight.shape[1 - axis] // 4)
    return is_short and weight.requires_grad and node.meta.width == len(weight)


def packed(nodes: Sequence[RowNode], weights: FrozenWeights) -> PackedLinear:
    """Return one layer whose outputs are those of the nodes, side by side."""
    layers = [(*node.inputs[1:], None)[:2] for node in nodes]
    return weights.pack(layers, [vars(node.operation)["is_transposed"] for node in nodes])


def merged_kernel(nodes: Sequence[RowNode], rows: Rows, context: Context) -> Callable[..., Any]:
    """Return a function that gives the table of each node, from one product."""
    widths, weights = [node.meta.shape[-1] for node in nodes], context.weights
    if not is_packed(nodes[0], weights):
        own, dtype = [node.inputs[1] for node in nodes], nodes[0].meta.dtype
        linear = unpacked_kernel(
            nodes[0], 2 * rows.count * sum(map(Tensor.numel, own)), True, context
        )
        return lambda x, *_: linear(x, torch.cat([w.to(dtype) for w in own]), None).split(
            widths, -1
        )
    layer = packed(nodes, weights)
    return lambda x, *_: layer(x).split(widths, -1)
