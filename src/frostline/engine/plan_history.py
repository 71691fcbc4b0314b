"""Tell which plans a loss was computed under, from autograd's numbering of its nodes."""

from bisect import bisect_right
from typing import Any

import torch
from torch import Tensor

from frostline._torch_compat import next_sequence_number, sequence_number
from frostline.plan.dataflow import ancestors
from frostline.plan.planner import Plan


class PlanHistory:
    """Records the changes of plan within one update."""

    def __init__(self, plan: Plan) -> None:
        self._starts, self._plans = [next_sequence_number()], [plan]

    def change_to(self, plan: Plan) -> None:
        now = next_sequence_number()
        if now == self._starts[-1]:
            del self._starts[-1], self._plans[-1]
        self._starts.append(now)
        self._plans.append(plan)

    def behind(self, loss: Tensor) -> list[Plan]:
        """Return the plans that were in force where the loss read parameters, in order of time."""
        if len(self._plans) == 1 or loss.grad_fn is None:
            return self._plans[-1:]
        readers = filter(_reads_parameters, ancestors([loss.grad_fn], _inputs))
        spans = {max(0, bisect_right(self._starts, sequence_number(node)) - 1) for node in readers}
        return list(dict.fromkeys(self._plans[span] for span in sorted(spans))) or self._plans[-1:]


def leaves_of(loss: Tensor) -> set[int]:
    """Return the `id` of each tensor that the loss's backward pass should give a gradient."""
    nodes = ancestors([loss.grad_fn], _inputs) if loss.grad_fn else ()
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def _inputs(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def _reads_parameters(node: Any) -> bool:
    """Return whether the node may read parameters. A reentrant checkpoint hides those it reads."""
    leaves = (getattr(source, "variable", None) for source in _inputs(node))
    is_checkpoint = node.name().startswith("Checkpoint")
    return is_checkpoint or any(isinstance(leaf, torch.nn.Parameter) for leaf in leaves)
