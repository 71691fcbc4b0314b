"""Read one block's `forward` with `torch.fx`, or refuse where the trace would not be faithful.

Submodules stay calls, so their own code and hooks run as written, unless they are inlined.
"""

import builtins
import copy
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from frostline._torch_compat import (
    forward_hooks,
    forward_pre_hooks,
    saved_tensor_hooks,
    submodules,
    tree_flatten,
    tree_unflatten,
    version_of,
)
from frostline.nn.attention import plain_attention
from frostline.plan.dataflow import ancestors, writes
from frostline.plan.model_index import join, parent_of
from frostline.plan.rng import preserved_rng

PLAIN = bool | int | float | str | None
"""Arguments of these types are fixed in a trace; all others are its inputs."""
UNKNOWN = object()
"""Stands for a tensor that has not been seen yet."""

_CONSTANT = "_tensor_constant"
_QUERIES = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "new_zeros", "new_ones"}


class Capture:
    """Traces a block for calls like `block(*args, **kwargs)`, or raises whatever stops that.

    The submodules named in `inlined` are traced too. Where the arguments are `UNKNOWN`, `guesses`
    answers the block's `if`s about them, in order.
    """

    def __init__(
        self,
        block: nn.Module,
        inlined: Sequence[str],
        args: Any,
        kwargs: Any,
        guesses: Iterator[bool],
    ) -> None:
        copies = {name: _shallow_copy(block.get_submodule(name)) for name in ("", *inlined)}
        for name in inlined:
            submodules(copies[parent_of(name)])[name.rpartition(".")[2]] = copies[name]
        self._block, self._copy = block, copies[""]
        before = _attributes_of(copies)
        tracer = _Tracer(self, inlined, (args, kwargs), guesses)
        with _tracing(copies.values()):
            graph = tracer.trace(self._copy)
        after = _attributes_of(copies)
        if stored := [key for key in after if before.get(key) != after[key]]:
            raise RuntimeError(f"it stores something in self.{stored[0]}")
        self._guards = tracer.guards
        self.inputs = tracer.inputs
        """The name of each placeholder, by its index among the call's flattened arguments."""
        _follow_writes(graph, block)
        guarded = ancestors(self._guards, lambda node: node.all_input_nodes)
        for node in reversed(graph.nodes):
            is_pure = is_query(node) or node.target is operator.getitem
            if is_pure and not node.users and node not in guarded:
                graph.erase_node(node)
        self.nodes = {node.name: node for node in graph.nodes if node.op != "placeholder"}

    def guards_hold(self, leaves: list[Any]) -> bool:
        """Return whether the block's `if`s on its arguments go the same way for this call."""
        values = {name: leaves[index] for index, name in self.inputs.items()}
        return all(
            bool(self.evaluate(node, values)) == outcome for node, outcome in self._guards.items()
        )

    def evaluate(self, node: fx.Node, values: dict[str, Any]) -> Any:
        """Return a value that follows from the arguments without calling a submodule."""
        if node.name not in values:
            for source in node.all_input_nodes:
                self.evaluate(source, values)
            values[node.name] = self.call(node, values)
        return values[node.name]

    def call(self, node: fx.Node, values: Mapping[str, Any]) -> Any:
        args, kwargs = _filled(node.args, values), _filled(node.kwargs, values)
        target: Any = node.target
        if node.op == "call_function":
            return target(*args, **kwargs)
        if node.op == "call_method":
            return getattr(args[0], target)(*args[1:], **kwargs)
        if node.op == "output":
            return args[0]
        owner = self._copy if target.startswith(_CONSTANT) else self._block
        found = operator.attrgetter(target)(owner)
        return found(*args, **kwargs) if node.op == "call_module" else found


def constants_of(block: nn.Module) -> tuple[Any, ...]:
    """Return the block's attributes that a trace treats as constants."""
    return tuple(
        (id(value), version_of(value)) if isinstance(value, Tensor) else value
        for value in vars(block).values()
        if isinstance(value, Tensor | PLAIN)
    )


def autocast_switches() -> list[bool]:
    """Return whether autocast is on, for the CPU and for any accelerator."""
    kinds = ["cpu", *([device.type] if (device := torch.accelerator.current_accelerator()) else [])]
    return [torch.is_autocast_enabled(k) for k in kinds if torch.amp.is_autocast_available(k)]


def is_query(node: fx.Node) -> bool:
    name = node.args[1] if node.target is getattr else node.op == "call_method" and node.target
    return name in _QUERIES


def _filled(value: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(value, fx.Node):
        return values[value.name]
    if isinstance(value, tuple | list):
        items = [_filled(item, values) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: _filled(item, values) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*_filled((value.start, value.stop, value.step), values))
    return value


def _shallow_copy(block: nn.Module) -> nn.Module:
    """Return a copy that shares submodules and tensors, and takes whatever `forward` stores."""
    copied = object.__new__(type(block))
    for key, value in vars(block).items():
        vars(copied)[key] = copy.copy(value) if isinstance(value, list | dict | set) else value
    copied.training = True
    forward_pre_hooks(copied).clear()
    forward_hooks(copied).clear()
    return copied


def _attributes_of(modules: Mapping[str, nn.Module]) -> dict[str, object]:
    def identify(value: Any) -> object:
        if isinstance(value, dict | list | set):
            return [id(item) for item in (value.values() if isinstance(value, dict) else value)]
        return [value] if isinstance(value, PLAIN) else id(value)

    return {
        join(name, key): identify(value)
        for name, module in modules.items()
        for key, value in vars(module).items()
        if not key.startswith(_CONSTANT)
    }


def _follow_writes(graph: fx.Graph, block: nn.Module) -> None:
    """After a statement such as `y.add_(x)`, let later readers of `y` read that statement."""
    for node in graph.nodes:
        if node.args and isinstance(target := node.args[0], fx.Node) and writes(node, block):
            for reader in [reader for reader in target.users if reader > node]:
                reader.replace_input_with(target, node)


def _context() -> tuple[Any, ...]:
    hooks = saved_tensor_hooks()
    return torch.is_grad_enabled(), *autocast_switches(), hooks


def _is_instance(value: Any, kinds: Any) -> bool:
    """Make a check on a traced value's type a guard. `isinstance` would take it for no tensor."""
    if not builtins.isinstance(value, fx.Proxy):
        return builtins.isinstance(value, kinds)

    def is_instance(real: Any) -> bool:
        return builtins.isinstance(real, kinds)

    return bool(value.tracer.create_proxy("call_function", is_instance, (value,), {}))


@contextmanager
def _tracing(modules: Iterable[nn.Module]) -> Iterator[None]:
    module_names = {kind.__module__ for module in modules for kind in type(module).__mro__}
    module_names -= {"builtins", nn.Module.__module__}
    scopes = [
        vars(sys.modules[h]) for h in (*module_names, "torch", F.__name__) if h in sys.modules
    ]
    with ExitStack() as undo, preserved_rng(), plain_attention():
        for scope in scopes:
            if "isinstance" not in scope:
                scope["isinstance"] = _is_instance
                undo.callback(scope.pop, "isinstance")
        yield


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(
        self, capture: Capture, inlined: Sequence[str], call: Any, guesses: Iterator[bool]
    ) -> None:
        super().__init__()
        self._capture, self._inlined, self._guesses = capture, inlined, guesses
        self._outer = _context()
        self._leaves, self._structure = tree_flatten(call)
        self.inputs: dict[int, str] = {}
        self.guards: dict[fx.Node, bool] = {}

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return module_qualified_name not in self._inlined

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if _context() != self._outer:
            raise RuntimeError("it uses no_grad, autocast or checkpoint")
        return super().proxy(node)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        leaves = list(self._leaves)
        for index, leaf in enumerate(leaves):
            if not isinstance(leaf, PLAIN):
                leaves[index] = self.create_proxy("placeholder", f"argument_{index}", (), {})
                self.inputs[index] = leaves[index].node.name
        args, kwargs = tree_unflatten(leaves, self._structure)
        return lambda: root_fn(self.root, *args, **kwargs), []

    def to_bool(self, obj: fx.Proxy) -> bool:
        causes = ancestors([obj.node], lambda node: node.all_input_nodes)
        if any(node.op == "call_module" or writes(node, self.root) for node in causes):
            raise RuntimeError("its path depends on what its layers compute")
        given = {name: self._leaves[index] for index, name in self.inputs.items()}
        is_unknown = any(value is UNKNOWN for value in given.values())
        outcome = (
            next(self._guesses) if is_unknown else bool(self._capture.evaluate(obj.node, given))
        )
        self.guards[obj.node] = outcome
        return outcome
