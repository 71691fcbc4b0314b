"""Run the nodes of a trace, after the passes have rewritten them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter

import torch
from torch import Tensor

from frostline._torch_compat import without_interception
from frostline.fast.node import Node


class Evaluator:
    """Runs `nodes` in order, each in slices of its `slice_size`, and frees values after use.

    `read(node, start, stop)` supplies those samples of an operand that is not among the nodes.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        wanted: Collection[Node],
        read: Callable[[Node, int, int], Tensor],
        as_written: bool = False,
    ) -> None:
        self._wanted, self._read, self._as_written = wanted, read, as_written
        self._stages = [(size, list(run)) for size, run in groupby(nodes, attrgetter("slice_size"))]
        self._last_use = last_uses(nodes)
        self._results: dict[Node, Tensor] = {}

    def run(self, start: int, stop: int) -> dict[Node, Tensor]:
        """Return the values of the wanted nodes for these samples."""
        self._count = stop - start
        self._run_stages(len(self._stages), start, stop)
        return self._results

    def _run_stages(self, stages: int, start: int, stop: int) -> dict[Node, Tensor]:
        """Take these samples through the first `stages`, and return the values still to be read."""
        if not stages:
            return {}
        size, nodes = self._stages[stages - 1]
        size, slices = size or stop - start, []
        for low in range(start, stop, size):
            high = min(low + size, stop)
            slices.append(self._run_stages(stages - 1, low, high))
            for node in nodes:
                self._run_node(node, slices[-1], low, high)
        if len(slices) == 1:
            return slices[0]
        return {node: torch.cat([values[node] for values in slices]) for node in slices[0]}

    def _run_node(self, node: Node, values: dict[Node, Tensor], low: int, high: int) -> None:
        for operand in node.operands:
            if operand not in values:
                values[operand] = self._read(operand, low, high)
        run = node.operation.as_written if self._as_written else node.operation
        values[node] = run(*map(values.__getitem__, node.operands))
        if node in self._wanted and high - low == self._count:
            self._results[node] = values[node]
        elif node in self._wanted:
            if node not in self._results:
                self._results[node] = _empty_images(node)
            self._results[node][low:high] = values[node]
        for used in (*node.operands, node):
            if self._last_use[used] is node and used in values:
                del values[used]


def evaluate_images(nodes: Sequence[Node], wanted: Collection[Node]) -> dict[Node, Tensor]:
    """Return the wanted values for a whole batch, in the layout that PyTorch would have given."""
    results = Evaluator(nodes, wanted, _read_channels_last).run(0, nodes[0].samples)
    for node, value in results.items():
        if (images := _empty_images(node)).stride() != value.stride():
            results[node] = images.copy_(value)
    return results


def last_uses(nodes: Sequence[Node]) -> dict[Node, Node]:
    """Return the last reader of each node and operand. A node that none reads maps to itself."""
    return {used: node for node in nodes for used in (*node.operands, node)}


@contextmanager
def outside_model(device: torch.device, autocast: torch.dtype | None = None) -> Iterator[None]:
    """Run frostline's own work unaffected by the modes that the model's code has entered. It runs
    under `autocast` if it was recorded so."""
    with (
        without_interception(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, autocast, enabled=bool(autocast), cache_enabled=False),
    ):
        yield


def _read_channels_last(node: Node, start: int, stop: int) -> Tensor:
    assert node.value is not None
    return node.value[start:stop].contiguous(memory_format=torch.channels_last)


def _empty_images(node: Node) -> Tensor:
    layout = torch.channels_last if node.channels_last else torch.contiguous_format
    return torch.empty(node.shape, dtype=node.dtype, device=node.device, memory_format=layout)
