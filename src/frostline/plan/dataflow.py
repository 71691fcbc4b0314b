"""Find what feeds a module, from the flow of data and never from the order of declaration."""

import copy
import pickle
import random
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TypeVar

import numpy as np
import torch
from torch import fx, nn

from frostline.errors import PlanError, some
from frostline.plan.inventory import join, lineage, parent_of
from frostline.plan.seeding import seeded

T = TypeVar("T", bound=Hashable)


def ancestors(starts: Iterable[T], sources: Callable[[T], Iterable[T]]) -> set[T]:
    """`starts` and all that they depend on. Iterative, as networks can be very deep."""
    found = set(starts)
    waiting = list(found)
    while waiting:
        for source in sources(waiting.pop()):
            if source not in found:
                found.add(source)
                waiting.append(source)
    return found


def feeders(model: nn.Module, targets: Collection[str]) -> set[str]:
    """Names of the modules and tensors whose values reach any of the `targets`."""
    modules = dict(model.named_modules(remove_duplicate=False))
    outermost = {name for name in targets if parent_of(name) not in targets}
    callers: dict[str, set[str]] = {}
    for target in outermost:
        callee = target
        for caller in (*lineage(parent_of(target)), ""):
            if not isinstance(modules[caller], nn.ModuleList | nn.ModuleDict):
                callers.setdefault(caller, set()).add(callee.removeprefix(f"{caller}."))
                callee = caller
    # Each level of nesting is read alone, so code beside or inside the targets need not trace.
    found = {
        join(caller, name)
        for caller, callees in callers.items()
        for name in _feeders_within(modules[caller], caller, callees)
    }
    return found - set(callers)


def _feeders_within(module: nn.Module, name: str, callees: set[str]) -> set[str]:
    if wiring := getattr(module, "_wiring", None):  # A Graph knows its own edges.
        return ancestors(callees, lambda node: wiring.get(node, ()))
    where = f"{type(module).__name__}.forward" + (f" (module {name})" if name else "")
    try:
        nodes = list(_trace(module).nodes)
    except Exception as cause:
        raise PlanError(
            f"upto() cannot follow the data through {where} without running it: {cause}. "
            "Name the modules to select instead."
        ) from cause
    calls = [
        node
        for node in nodes
        if node.op == "call_module" and not callees.isdisjoint(lineage(str(node.target)))
    ]
    if not calls:
        raise PlanError(
            f"upto(): {where} never calls {some(sorted(callees))}. Name a module that it calls."
        )
    used = ancestors(calls, lambda node: node.all_input_nodes)
    return {str(node.target) for node in used if node.op in ("call_module", "get_attr")}


class _OneLevel(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _trace(module: nn.Module) -> fx.Graph:
    """Trace a copy that shares the parameters: `forward` may store things on its module."""
    twin = copy.deepcopy(module, {id(tensor): tensor for tensor in _uncopied_tensors(module)})
    code = type(module).forward.__code__
    defaults = type(module).forward.__defaults__ or ()
    optional = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    # Switches keep their defaults; an optional tensor is traced as if it were given.
    switches = {k: v for k, v in zip(optional, defaults, strict=True) if v is not None}
    with seeded(0):
        before = _generator_states()
        graph = _OneLevel().trace(twin, switches or None)
        if _generator_states() != before:
            raise RuntimeError("its path may depend on the random numbers that it draws")
    return graph


def _generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _uncopied_tensors(module: nn.Module) -> Iterable[torch.Tensor]:
    yield from module.parameters()
    for inner in module.modules():
        yield from (value for value in vars(inner).values() if isinstance(value, torch.Tensor))
