"""Run an existing residual block from a trace, so that its branches can be left out."""

import inspect
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from frostline._torch_compat import forward_hooks, forward_pre_hooks, submodules, tree_flatten
from frostline.errors import PlanError
from frostline.nn.branches import Dataflow
from frostline.nn.capture import PLAIN, UNKNOWN, Capture, autocast_switches, constants_of, is_query
from frostline.nn.residual import BranchResult, Gate
from frostline.nn.routes import plan_steps, run_steps
from frostline.plan.dataflow import is_plain_container
from frostline.plan.model_index import join, lineage

_SUMS = (operator.add, torch.add, "add", "add_")
_TRANSPOSES = (torch.transpose, torch.permute, "transpose", "permute")
_KEPT_TRACES = 32
_MOST_TRIALS = 64


class TracedBlock:
    """Holds a block's `forward` for one kind of call, and the branches in it."""

    def __init__(
        self,
        block: nn.Module,
        inlined: Sequence[str],
        args: Any,
        kwargs: Any,
        guesses: Iterable[bool] = (),
    ) -> None:
        self.capture, self.inlined = Capture(block, inlined, args, kwargs, iter(guesses)), inlined
        nodes = self.capture.nodes
        self._result = list(nodes)[-1]
        flow = Dataflow(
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
        self._steps = plan_steps(flow.sources, flow.wanted, self.branches)
        self._operands = {b.sum_node: (b.last, flow.sources[b.sum_node]) for b in self.branches}

    @property
    def is_sequence_first(self) -> bool:
        transposes = any(node.target in _TRANSPOSES for node in self.capture.nodes.values())
        modules = (module for branch in self.branches for module in branch.modules)
        return not transposes and any(not getattr(m, "batch_first", True) for m in modules)

    def run(self, leaves: list[Any], gates: Sequence[Gate]) -> Any:
        values = {name: leaves[index] for index, name in self.capture.inputs.items()}
        run_steps(self._steps, values, self._call, dict(zip(self.branches, gates, strict=True)).get)
        return values[self._result]

    def _call(self, name: str, values: dict[str, Any]) -> Any:
        if name not in self._operands:
            return self.capture.call(self.capture.nodes[name], values)
        last, operands = self._operands[name]
        result: BranchResult = values[last]
        return result.added_to(values[operands[operands[0] == last]])


class GatedBlock:
    """Takes the place of a block's `forward`. Evaluation runs the block's own."""

    def __init__(
        self, name: str, block: nn.Module, inlined: Sequence[str], gates: Sequence[Gate]
    ) -> None:
        self._name, self._block, self._inlined, self._gates = name, block, inlined, gates
        self._traces: list[tuple[object, TracedBlock]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self._block
        if not block.training:
            return type(block).forward(block, *args, **kwargs)
        parts = {name: block.get_submodule(name) for name in self._inlined}
        if hooked := [
            n for n, part in parts.items() if forward_hooks(part) or forward_pre_hooks(part)
        ]:
            raise PlanError(
                f"StochasticDepth runs the parts of {join(self._name, hooked[0])} itself, so a "
                "hook or rule on that module would be passed over. Move it to one of its parts."
            )
        leaves, structure = tree_flatten((args, kwargs))
        fixed = [(type(leaf), leaf) if isinstance(leaf, PLAIN) else () for leaf in leaves]
        autocast = autocast_switches()
        kind = (
            structure,
            fixed,
            [constants_of(module) for module in (block, *parts.values())],
            autocast,
        )
        known = (p for key, p in self._traces if key == kind and p.capture.guards_hold(leaves))
        traced = next(known, None)
        if traced is None:
            traced = self._trace(args, kwargs)
            self._traces = [(kind, traced), *self._traces][:_KEPT_TRACES]
        return traced.run(leaves, self._gates)

    def _trace(self, args: Any, kwargs: Any) -> TracedBlock:
        try:
            traced = TracedBlock(self._block, self._inlined, args, kwargs)
            if len(traced.branches) != len(self._gates):
                raise RuntimeError(f"{len(traced.branches)} branches, not {len(self._gates)}")
        except Exception as cause:
            raise PlanError(
                f"StochasticDepth cannot follow {self._name or 'the model'} with the arguments of "
                f"this call: {cause}. Leave it out of the rule, or build it with fl.Residual."
            ) from cause
        return traced


def _is_sum(node: fx.Node) -> bool:
    two = len(node.args) == len(node.all_input_nodes) == 2 and not node.kwargs
    return two and node.op != "call_module" and node.target in _SUMS


def trace_in_advance(block: nn.Module) -> TracedBlock:
    """Trace a block before it has been called, so that errors come before any work.

    Return a trace with branches if there is any. Raise what stopped the plainest trace.
    """
    traced = _trace_by_guessing(block, ())
    if not traced.branches and (inlined := _summing_submodules(block)):
        return _trace_by_guessing(block, inlined)
    return traced


def _required_parameters(module: nn.Module) -> list[inspect.Parameter]:
    _, *given = inspect.signature(type(module).forward).parameters.values()
    return [
        p for p in given if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def _summing_submodules(block: nn.Module) -> list[str]:
    """Return the submodules that take a branch and a shortcut, and those that contain them. BERT
    has its sums in such modules."""
    modules = {name: module for name, module in block.named_modules() if name.count(".") < 2}
    found = {
        outer
        for name, module in modules.items()
        if submodules(module) and len(_required_parameters(module)) == 2
        if not any(is_plain_container(modules[outer]) for outer in lineage(name))
        for outer in lineage(name)
    }
    return sorted(found)


def _trace_by_guessing(block: nn.Module, inlined: Sequence[str]) -> TracedBlock:
    """Trace with tensors for the required arguments, trying paths through the block's checks on
    them. Each real call takes its own path."""
    kwargs = {p.name: UNKNOWN for p in _required_parameters(block) if p.kind is p.KEYWORD_ONLY}
    args = [UNKNOWN] * max(1, len(_required_parameters(block)) - len(kwargs))
    guesses: list[bool] = []
    outcomes: list[TracedBlock | Exception] = []
    while len(outcomes) < _MOST_TRIALS:
        try:
            outcomes.append(
                traced := TracedBlock(block, inlined, args, kwargs, _extend_guesses(guesses))
            )
            if traced.branches:
                return traced
        except Exception as cause:
            outcomes.append(cause)
        if not any(guesses):
            break
        while not guesses.pop():
            pass
        guesses.append(False)
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]


def _extend_guesses(guesses: list[bool]) -> Iterator[bool]:
    """Yield the guesses so far, then append and yield True, up to a limit that ends any loop."""
    yield from list(guesses)
    while len(guesses) < _MOST_TRIALS:
        guesses.append(True)
        yield True
