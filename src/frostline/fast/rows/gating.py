"""Save memory in a gated MLP, by computing its activation again in the backward pass."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from frostline.fast.operations import TorchCall
from frostline.fast.rows.node import Context, Kernel, RowNode, RowOperation
from frostline.fast.rows.operations import Call
from frostline.fast.rows.row_sets import Rows

_LEAST_VALUES = 2**20  # For smaller tables, the memory is not worth the time.


@dataclass(eq=False)
class Gate(RowOperation):
    """Takes two tables, and multiplies the activation of the first by the second."""

    activation: TorchCall
    is_exact = False

    def kernel(self, node: RowNode, rows: Rows, context: Context) -> Kernel:
        def run(gate: Tensor, value: Tensor) -> Tensor:
            return self.activation(gate) * value

        if rows.count * node.meta.width < _LEAST_VALUES:
            return Kernel(run)
        return Kernel(partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False))


def fuse_gate(node: RowNode, readers: Counter[RowNode]) -> None:
    """Rewrite `activation(gate) * value`, if nothing else reads the activation."""
    if node.operation.arguments_of("mul") != ((0,), (1,)) or len(node.operands) != 2:
        return
    link, value = node.operands
    if type(call := link.operation) is not Call or call.name not in ("silu", "gelu"):
        return
    is_private = readers[link] == 1 and not link.gradient_hooks and node.segment is link.segment
    if is_private and node.requires_grad and link.requires_grad and node.segment is None:
        node.operation, node.inputs = Gate(call.call), [link.inputs[0], value]
