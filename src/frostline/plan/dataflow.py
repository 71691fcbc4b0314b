"""Find what feeds a module, from the flow of data and never from the order of declaration."""

import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import fx, nn

from frostline._torch_compat import DropoutBase
from frostline.errors import PlanError, some
from frostline.plan.model_index import enclosing, join, lineage, parent_of
from frostline.plan.rng import preserved_rng
from frostline.plan.unsharded_copy import deep_copy

T = TypeVar("T", bound=Hashable)


class UntracedError(PlanError):
    """A trace of `forward` does not show what feeds a module."""


def ancestors(starts: Iterable[T], sources: Callable[[T], Iterable[T]]) -> set[T]:
    """Return `starts` and all that they depend on. It does not recurse, as networks can be deep."""
    found = set(starts)
    waiting = list(found)
    while waiting:
        for source in sources(waiting.pop()):
            if source not in found:
                found.add(source)
                waiting.append(source)
    return found


def forward_of(module: nn.Module) -> Any:
    """Return the `forward` of the module's class. Asking a scripted class for it would raise."""
    return next(vars(kind)["forward"] for kind in type(module).__mro__ if "forward" in vars(kind))


def is_plain_container(module: nn.Module) -> bool:
    """Return whether the module only holds its children, or calls them one after another."""
    return forward_of(module) in (nn.Sequential.forward, nn.Module.forward)


def wiring_of(module: Any) -> Mapping[str, tuple[str, ...]]:
    """Return the edges of a `Graph`. A wrapper around one has none, though it passes on its
    attributes."""
    return module.node_inputs if hasattr(type(module), "node_inputs") else {}


def upstream_names(model: nn.Module, targets: Collection[str]) -> set[str]:
    """Return the names of the modules and tensors whose values reach any of the `targets`."""
    modules = dict(model.named_modules(remove_duplicate=False))
    outermost = {name for name in targets if parent_of(name) not in targets}
    callers: dict[str, set[str]] = {}
    for target in outermost:
        for caller in (*lineage(parent_of(target)), ""):
            is_list = isinstance(modules[caller], nn.ModuleList | nn.ModuleDict)
            if not is_list or forward_of(modules[caller]) is not nn.Module.forward:
                callers.setdefault(caller, set()).add(target.removeprefix(f"{caller}."))
    # Each level of nesting is read alone, so code beside or inside the targets need not trace.
    found = {
        join(caller, name)
        for caller, callees in callers.items()
        for name in _upstream_within(modules[caller], caller, callees)
    }
    return found - set(callers)


def called_modules(module: nn.Module) -> list[str]:
    """Return the names of the modules that `forward` calls, in order. Tracing it may raise."""
    return [str(node.target) for node in _trace(module) if node.op == "call_module"]


def traced_sources(module: nn.Module) -> dict[fx.Node, list[fx.Node]]:
    """Return the nodes of `forward` in order, each with its sources. Tracing it may raise."""
    return _sources(_trace(module), module)


def _upstream_within(module: nn.Module, name: str, callees: set[str]) -> set[str]:
    if wiring := wiring_of(module):
        return ancestors(
            {name.partition(".")[0] for name in callees}, lambda node: wiring.get(node, ())
        )
    where = f"{type(module).__name__}.forward" + (f" (module {name})" if name else "")
    try:
        nodes = _trace(module)
    except Exception as cause:
        raise UntracedError(
            f"upto() cannot follow the data through {where} without running it: {cause}. "
            "Name the modules to select instead."
        ) from cause
    around = enclosing(callees)
    calls = [
        node
        for node in nodes
        if node.op == "call_module"
        and (node.target in around or not callees.isdisjoint(lineage(str(node.target))))
    ]
    if not calls:
        raise UntracedError(
            f"upto(): {where} never calls {some(sorted(callees))}. Name a module that it calls."
        )
    used = ancestors(calls, _sources(nodes, module).__getitem__)
    feeding = {node.target for node in used if node.op == "call_module"}
    for node in nodes:
        also_later = node.op == "call_module" and node not in used and node.target in feeding
        if also_later and isinstance(module.get_submodule(str(node.target)), DropoutBase):
            raise PlanError(
                f"upto(): {where} calls the one dropout module {node.target} both on the way to "
                f"{some(sorted(callees))} and elsewhere. Name the modules to select instead."
            )
    return {str(node.target) for node in used if node.op in ("call_module", "get_attr")}


def writes(node: fx.Node, block: nn.Module) -> bool:
    """Return whether this node of `block`'s trace changes its first argument in place."""
    if node.op == "call_module":
        return bool(getattr(block.get_submodule(str(node.target)), "inplace", False))
    name = str(getattr(node.target, "__name__", node.target))
    in_place = name.endswith("_") and name not in ("and_", "or_", "not_", "is_")
    return node.op.startswith("call") and (in_place or node.kwargs.get("inplace") is True)


def _sources(nodes: list[fx.Node], module: nn.Module) -> dict[fx.Node, list[fx.Node]]:
    """Return each node's inputs, and the earlier nodes, such as `y.add_(z)`, that wrote to them."""
    writers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    sources = {}
    for node in nodes:
        inputs = node.all_input_nodes
        sources[node] = [*inputs, *(writer for given in inputs for writer in writers[given])]
        # A block's `inplace` may be meant for its own activation, and not for its input.
        if inputs and node.op != "call_module" and writes(node, module):
            target = inputs[0]
            writers[target].append(node)
            while target.target is operator.getitem:
                target = target.all_input_nodes[0]
                writers[target].append(node)
    return sources


class _ShallowTracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _trace(module: nn.Module) -> list[fx.Node]:
    """Trace `forward` with flags at their defaults, and as if optional tensors were given. If that
    fails, trace it without them, provided that every parameter is still reached."""
    parameters = inspect.signature(forward_of(module)).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    try:
        return _trace_with(module, {k: v for k, v in defaults.items() if v is not None})
    except Exception:
        nodes = _trace_with(module, defaults)
        reached = {node.target for node in nodes if node.op in ("call_module", "get_attr")}
        if any(reached.isdisjoint(lineage(name)) for name, _ in module.named_parameters()):
            raise
        return nodes


def _trace_with(module: nn.Module, fixed: dict[str, object]) -> list[fx.Node]:
    """Trace a copy that shares the parameters, since `forward` may store things on its module."""
    clone = deep_copy(module, {id(tensor): tensor for tensor in _uncopied_tensors(module)})
    with preserved_rng():
        return list(_ShallowTracer().trace(clone, fixed or None).nodes)


def _uncopied_tensors(module: nn.Module) -> Iterable[torch.Tensor]:
    yield from module.parameters()
    for inner in module.modules():
        yield from (value for value in vars(inner).values() if isinstance(value, torch.Tensor))
