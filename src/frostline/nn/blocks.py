"""An existing residual block, run from a trace so that its branches can be left out."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.utils._pytree import tree_flatten

from frostline.errors import PlanError
from frostline.nn.branches import Flow
from frostline.nn.capture import PLAIN, Capture, is_query, settings
from frostline.nn.residual import Gate, Outcome
from frostline.nn.routes import arrange, follow
from frostline.plan.inventory import join

_SUMS = (operator.add, torch.add, "add", "add_")
_TURNS = (torch.transpose, torch.permute, "transpose", "permute")
_KEPT_PROGRAMS = 32


class Program:
    """The block's `forward` for one kind of call."""

    def __init__(
        self,
        block: nn.Module,
        opened: Sequence[str],
        args: Any,
        kwargs: Any,
        guesses: Iterable[bool] = (),
    ) -> None:
        self.capture, self.opened = Capture(block, opened, args, kwargs, iter(guesses)), opened
        nodes = self.capture.nodes
        self._result = list(nodes)[-1]
        flow = Flow(
            sources={name: [s.name for s in node.all_input_nodes] for name, node in nodes.items()},
            wanted=[self._result],
            sums={name for name, node in nodes.items() if _is_sum(node)},
            modules={
                name: block.get_submodule(str(node.target))
                for name, node in nodes.items()
                if node.op == "call_module"
            },
            queries={name for name, node in nodes.items() if is_query(node)},
        )
        self.branches = flow.branches()
        self._steps = arrange(flow.sources, flow.wanted, self.branches)
        self._operands = {b.total: (b.last, flow.sources[b.total]) for b in self.branches}

    @property
    def is_sequence_first(self) -> bool:
        turns = any(node.target in _TURNS for node in self.capture.nodes.values())
        modules = (module for branch in self.branches for module in branch.modules)
        return not turns and any(not getattr(m, "batch_first", True) for m in modules)

    def run(self, leaves: list[Any], gates: Sequence[Gate]) -> Any:
        values = {name: leaves[index] for index, name in self.capture.inputs.items()}
        follow(self._steps, values, self._call, dict(zip(self.branches, gates, strict=True)).get)
        return values[self._result]

    def _call(self, name: str, values: dict[str, Any]) -> Any:
        if name not in self._operands:
            return self.capture.call(self.capture.nodes[name], values)
        last, operands = self._operands[name]
        outcome: Outcome = values[last]
        return outcome.added_to(values[operands[operands[0] == last]])


class GatedBlock:
    """Takes the place of a block's `forward`. Evaluation runs the block's own."""

    def __init__(
        self, name: str, block: nn.Module, opened: Sequence[str], gates: Sequence[Gate]
    ) -> None:
        self._name, self._block, self._opened, self._gates = name, block, opened, gates
        self._programs: list[tuple[object, Program]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self._block
        if not block.training:
            return type(block).forward(block, *args, **kwargs)
        parts = {name: block.get_submodule(name) for name in self._opened}
        if hooked := [
            n for n, part in parts.items() if part._forward_hooks or part._forward_pre_hooks
        ]:
            raise PlanError(
                f"StochasticDepth runs the parts of {join(self._name, hooked[0])} itself, so a "
                "hook or rule on that module would be passed over. Move it to one of its parts."
            )
        leaves, structure = tree_flatten((args, kwargs))
        fixed = [(type(leaf), leaf) if isinstance(leaf, PLAIN) else () for leaf in leaves]
        autocast = [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")]
        kind = structure, fixed, [settings(module) for module in (block, *parts.values())], autocast
        known = (p for key, p in self._programs if key == kind and p.capture.suits(leaves))
        program = next(known, None)
        if program is None:
            program = self._trace(args, kwargs)
            self._programs = [(kind, program), *self._programs][:_KEPT_PROGRAMS]
        return program.run(leaves, self._gates)

    def _trace(self, args: Any, kwargs: Any) -> Program:
        try:
            program = Program(self._block, self._opened, args, kwargs)
            if len(program.branches) != len(self._gates):
                raise RuntimeError(f"{len(program.branches)} branches, not {len(self._gates)}")
        except Exception as cause:
            raise PlanError(
                f"StochasticDepth cannot follow {self._name or 'the model'} with the arguments of "
                f"this call: {cause}. Leave it out of the rule, or build it with fl.Residual."
            ) from cause
        return program


def _is_sum(node: fx.Node) -> bool:
    two = len(node.args) == len(node.all_input_nodes) == 2 and not node.kwargs
    return two and node.op != "call_module" and node.target in _SUMS
