"""Add an adapter's low-rank update in one product, without its two wide intermediate values."""

from collections import Counter
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.fast.rows.linear import is_narrow, unpacked_kernel
from frostline.fast.rows.node import Context, Kernel, RowNode, RowOperation
from frostline.fast.rows.row_sets import Rows


@dataclass(eq=False)
class LowRankUpdate(RowOperation):
    """Takes a layer's output, a narrow table and a weight, and adds the product of the last two."""

    scale: float
    is_exact = False

    def kernel(self, node: RowNode, rows: Rows, context: Context) -> Kernel:
        flops = 2 * rows.count * node.inputs[2].numel()
        if (linear := unpacked_kernel(node, flops, True, context)) is F.linear:
            return Kernel(self._run, None, flops)
        return Kernel(lambda base, x, w: linear(x * self.scale, w, None).add_(base), None, flops)

    def flops_as_written(self, node: RowNode) -> int:
        return 2 * node.meta.rows * node.inputs[2].numel()

    def _run(self, base: Tensor, narrow: Tensor, weight: Tensor) -> Tensor:
        rows = base.flatten(1), narrow.flatten(1)
        return torch.addmm(*rows, weight.t(), alpha=self.scale).view(base.shape)


def fuse_update(node: RowNode, readers: Counter[RowNode]) -> None:
    """Rewrite `base + linear(narrow) * scale`, if nothing else reads the product."""
    if node.operation.arguments_of("add") != ((0,), (1,)) or len(node.operands) != 2:
        return
    base, product = node.operands
    links, scale = [product], 1.0
    factors = product.operation.arguments_of("mul")
    if len(factors) == 2 and type(factors[1]) in (int, float):
        product, scale = product.inputs[0], factors[1]
        links.append(product)
    like = node.has_grad_mode, node.segment, ()
    is_private = all(
        readers[link] == 1 and (link.has_grad_mode, link.segment, link.gradient_hooks) == like
        for link in links
    )
    shapes = {(each.meta.shape, each.meta.dtype) for each in (node, base, product)}
    if is_private and len(shapes) == 1 and is_narrow(product, axis=1):
        node.operation, node.inputs = LowRankUpdate(scale), [base, *product.inputs]
