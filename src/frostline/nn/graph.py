"""Build a network as a directed acyclic graph of named nodes.

A value with several readers needs no split layer: autograd adds up their gradients.
"""

import heapq
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import torch
from torch import OutOfMemoryError, Tensor, nn

from frostline._torch_compat import BatchNormBase, ConvBase, submodules, tree_map_only
from frostline.errors import GraphError, TrainingError, nearest
from frostline.nn.attachments import AttachedValue
from frostline.nn.branches import Branch, Dataflow
from frostline.nn.layers import Shortcut
from frostline.nn.residual import BranchResult, Gate
from frostline.nn.routes import Step, plan_steps, run_steps
from frostline.plan.dataflow import ancestors

_READ_ONLY_LAYERS = ("frostline.nn.layers", "frostline.nn.dropblock")
_READ_ONLY_OPERATORS = (operator.add, operator.sub, operator.mul, operator.truediv, operator.matmul)
# These return new memory and do not need it for their own backward pass.
_FRESH_OUTPUT = (ConvBase, nn.Linear, BatchNormBase)


class _Route(NamedTuple):
    sources: dict[str, tuple[str, ...]]
    """The inputs of each node that runs, in running order."""
    exposed: dict[str, tuple[bool, ...]]
    """Says for each input of a node whether anything else could see a write to it."""
    steps: list[Step]


class GraphGates(AttachedValue):
    """Holds the gates of stochastic depth for some of a graph's sums, by their names."""

    def __init__(self, gates: Mapping[str, Gate]) -> None:
        self.gates = gates
        self.steps: dict[tuple[str, ...], list[Step]] = {}


class Graph(nn.Module):
    """An `nn.Module` built from named nodes, given in any order.

    Each node is `name: (module or function, *names of its inputs)`. `inputs` lists the names
    of the graph's inputs, or maps them to the shapes of one sample.

        Graph(inputs=["x"], outputs=["sum"], nodes={
            "conv": (nn.Conv2d(8, 8, 3, padding=1), "x"),
            "sum": (torch.add, "conv", "x"),
        })
    """

    _gates: GraphGates | None = None

    def __init__(
        self,
        inputs: Sequence[str] | Mapping[str, Sequence[int]],
        nodes: Mapping[str, tuple[Any, ...]],
        outputs: Sequence[str],
    ) -> None:
        super().__init__()
        self.input_names = _names(inputs)
        self.output_names = _names(outputs)
        shapes = inputs if isinstance(inputs, Mapping) else {}
        self.input_shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self._wiring: dict[str, tuple[str, ...]] = dict.fromkeys(self.input_names, ())
        self._functions: dict[str, Callable[..., Any]] = {}
        self._routes: dict[tuple[str, ...], _Route] = {}
        self._order: list[str] = []
        if len(self._wiring) != len(self.input_names) or "outputs" in self._wiring:
            raise GraphError(f"Inputs need distinct names, other than 'outputs': got {inputs}.")
        for name, node in nodes.items():
            self._add(name, node)
        for name, sources in self._wiring.items():
            for source in sources:
                self._require_known(source, f"Node {name!r} reads")
        self._order = self._sort()
        self._route(self.output_names)

    def forward(self, *inputs: Any, outputs: Sequence[str] | None = None, **named: Any) -> Any:
        """Run the nodes that `outputs` need. One output comes alone, several as a tuple."""
        wanted = self.output_names if outputs is None else _names(outputs)
        values = self._run(inputs, named, wanted)
        return values[wanted[0]] if len(wanted) == 1 else tuple(values[name] for name in wanted)

    def blobs(self, *inputs: Any, **named: Any) -> dict[str, Any]:
        """Run every node, and return every named value."""
        return self._run(inputs, named, tuple(self._wiring))

    @property
    def node_inputs(self) -> Mapping[str, tuple[str, ...]]:
        """Return the names that each node reads. The graph's inputs read none."""
        return self._wiring

    @property
    def node_order(self) -> Sequence[str]:
        """Return the names of the nodes, in the order in which they run."""
        return self._order

    def _add(self, name: str, node: tuple[Any, ...]) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise GraphError(f"Node {name!r} needs a name that is a string without dots.")
        if name in self._wiring or hasattr(self, name):
            raise GraphError(f"Node {name!r} has the name of an input or attribute. Rename it.")
        if not (isinstance(node, tuple) and node and callable(node[0])) or not all(
            isinstance(source, str) for source in node[1:]
        ):
            raise GraphError(f"Node {name!r} must be (module or function, *input names).")
        if isinstance(node[0], nn.Module):
            self.add_module(name, node[0])
        else:
            self._functions[name] = node[0]
        self._wiring[name] = node[1:]

    def _require_known(self, name: str, context: str) -> None:
        if name not in self._wiring:
            raise GraphError(
                f"{context} {name!r}, which is neither a node nor an input. "
                f"Nearest names: {nearest(str(name), self._wiring)}."
            )

    def _sort(self) -> list[str]:
        """Return a running order that stays as close to the given order as the edges allow."""
        sorter = TopologicalSorter(self._wiring)
        try:
            sorter.prepare()
        except CycleError as cycle:
            path = " -> ".join(repr(name) for name in cycle.args[1])
            raise GraphError(f"Nodes {path} form a cycle. Remove one of these edges.") from None
        position = {name: index for index, name in enumerate(self._wiring)}
        order: list[str] = []
        ready: list[tuple[int, str]] = []
        while sorter.is_active():
            for name in sorter.get_ready():
                heapq.heappush(ready, (position[name], name))
            order.append(heapq.heappop(ready)[1])
            sorter.done(order[-1])
        return [name for name in order if name not in self.input_names]

    def _route(self, wanted: tuple[str, ...]) -> _Route:
        if wanted not in self._routes:
            if not wanted:
                raise GraphError("Name at least one output.")
            for name in wanted:
                self._require_known(name, "The outputs include")
            needed = ancestors(wanted, self._wiring.__getitem__)
            sources = {name: self._wiring[name] for name in self._order if name in needed}
            readers = Counter([*wanted, *(s for given in sources.values() for s in given)])
            exposed = {
                name: tuple(
                    readers[s] > 1 or not isinstance(submodules(self).get(s), _FRESH_OUTPUT)
                    for s in given
                )
                for name, given in sources.items()
            }
            self._routes[wanted] = _Route(sources, exposed, plan_steps(sources, wanted))
        return self._routes[wanted]

    def residual_branches(self, wanted: tuple[str, ...]) -> list[Branch]:
        modules = {name: module for name, module in submodules(self).items() if module is not None}
        sums = {name for name, module in modules.items() if isinstance(module, Shortcut)}
        sums |= {name for name, f in self._functions.items() if f in (torch.add, operator.add)}
        return Dataflow(self._route(wanted).sources, wanted, sums, modules).branches()

    def _steps(self, wanted: tuple[str, ...]) -> list[Step]:
        route, gated = self._route(wanted), self._gates
        if gated is None or not self.training:
            return route.steps
        if wanted not in gated.steps:
            branches = [b for b in self.residual_branches(wanted) if b.sum_node in gated.gates]
            gated.steps[wanted] = plan_steps(route.sources, wanted, branches)
        return gated.steps[wanted]

    def _gate_of(self, branch: Branch) -> Gate | None:
        """Return the branch's gate, or None while its block is frozen."""
        total = submodules(self).get(branch.sum_node)
        training = any(m.training for m in branch.modules) and (total is None or total.training)
        return self._gates.gates[branch.sum_node] if self._gates and training else None

    def _run(
        self, inputs: tuple[Any, ...], named: dict[str, Any], wanted: tuple[str, ...]
    ) -> dict[str, Any]:
        route = self._route(wanted)
        values = dict(zip(self.input_names, inputs, strict=False)) | named
        if len(values) != len(inputs) + len(named) or not values.keys() <= set(self.input_names):
            raise GraphError(
                f"This graph takes {', '.join(self.input_names)}, each once; got {len(inputs)} "
                f"inputs by position and {list(named)} by name."
            )
        if missing := set(self.input_names) - values.keys():
            readers = [(f"Node {name!r}", sources) for name, sources in route.sources.items()]
            for reader, sources in (*readers, ("The result", wanted)):
                for name in missing.intersection(sources):
                    raise GraphError(f"{reader} needs the input {name!r}, which was not given.")
        run_steps(self._steps(wanted), values, partial(self._call, route), self._gate_of)
        return values

    def _call(self, route: _Route, name: str, values: dict[str, Any]) -> Any:
        operation: Any = submodules(self).get(name)
        if operation is None:
            operation = self._functions[name]
        arguments = [values[source] for source in route.sources[name]]
        if any(isinstance(argument, BranchResult) for argument in arguments):
            arguments = _padded(operation, arguments)
        if any(route.exposed[name]) and _may_write(operation):
            arguments = [
                tree_map_only(Tensor, Tensor.clone, argument) if exposed else argument
                for argument, exposed in zip(arguments, route.exposed[name], strict=True)
            ]
        try:
            return operation(*arguments)
        except (RuntimeError, ValueError, IndexError, TypeError) as cause:
            if isinstance(cause, OutOfMemoryError | TrainingError):
                raise
            given = ", ".join(
                f"{source!r} {list(getattr(argument, 'shape', ()))}"
                for source, argument in zip(route.sources[name], arguments, strict=True)
            )
            raise GraphError(f"Node {name!r} cannot take {given}: {cause}") from cause


def _padded(total: Any, operands: list[Any]) -> list[Any]:
    """Return a sum's operands, with zeros for what its branch left out."""
    first, second, *others = operands
    if isinstance(second, BranchResult):
        return [first, second.padded(first.shape, first), *others]
    shape = total.first_shape(second) if isinstance(total, Shortcut) else second.shape
    return [first.padded(shape, second), second, *others]


def _names(names: Sequence[str] | Mapping[str, Any]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _may_write(operation: Any) -> bool:
    """Return whether a node might change its inputs in place. Code that we do not know might."""
    if isinstance(operation, nn.Module):
        return type(operation).__module__ not in _READ_ONLY_LAYERS and any(
            getattr(module, "inplace", False)
            or not type(module).__module__.startswith("torch.nn.modules.")
            for module in operation.modules()
        )
    if operation in _READ_ONLY_OPERATORS:
        return False
    home = getattr(operation, "__module__", None) or ""
    return home.partition(".")[0] != "torch" or operation.__name__.endswith("_")
