"""Which plans a loss was computed under, read from autograd's numbering of its nodes."""

from bisect import bisect_right
from typing import Any

import torch
from torch import Tensor

from frostline.plan.dataflow import ancestors
from frostline.plan.decision import Plan


class Timeline:
    """Of one update."""

    def __init__(self, plan: Plan) -> None:
        self._starts, self._plans = [torch._C._autograd._get_sequence_nr()], [plan]

    def change_to(self, plan: Plan) -> None:
        now = torch._C._autograd._get_sequence_nr()
        if now == self._starts[-1]:
            del self._starts[-1], self._plans[-1]
        self._starts.append(now)
        self._plans.append(plan)

    def behind(self, loss: Tensor) -> list[Plan]:
        """Those in force where it read parameters, in order of time."""
        if len(self._plans) == 1 or loss.grad_fn is None:
            return self._plans[-1:]
        readers = filter(_reads_parameters, ancestors([loss.grad_fn], _inputs))
        spans = {max(0, bisect_right(self._starts, node._sequence_nr()) - 1) for node in readers}
        return list(dict.fromkeys(self._plans[span] for span in sorted(spans))) or self._plans[-1:]


def leaves_of(loss: Tensor) -> set[int]:
    """The `id` of each tensor that its backward pass is expected to give a gradient."""
    nodes = ancestors([loss.grad_fn], _inputs) if loss.grad_fn else ()
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def _inputs(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def _reads_parameters(node: Any) -> bool:
    """A reentrant checkpoint hides the parameters that it reads."""
    leaves = (getattr(source, "variable", None) for source in _inputs(node))
    is_checkpoint = node.name().startswith("Checkpoint")
    return is_checkpoint or any(isinstance(leaf, torch.nn.Parameter) for leaf in leaves)
