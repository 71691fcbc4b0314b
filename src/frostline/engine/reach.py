"""Find which of the modules with changing buffers a loss has reached.

For a module with parameters that train, their gradients tell. Any other is watched, with the
modules around it: the innermost whose outputs all need a gradient tells by getting one. Where none
does, as for adapting statistics in a frozen trunk, nothing can tell, and it counts as reached.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from frostline._torch_compat import own_parameters
from frostline.fast.rows.lazy import is_pending
from frostline.nn.attachments import Attachments
from frostline.plan.model_index import ModelIndex, join, lineage, parent_of
from frostline.plan.planner import Plan
from frostline.tensors.parts import tensor_leaves


class _Owner(NamedTuple):
    """Describes a module whose buffers may change. `parameters` are its own that train."""

    name: str
    module: nn.Module
    parameters: list[Tensor]


_OWNERS: WeakKeyDictionary[Plan, list[_Owner]] = WeakKeyDictionary()


class ReachedModules:
    """Holds the modules that the losses of one update have reached."""

    def __init__(self, model_index: ModelIndex) -> None:
        self._model_index = model_index
        self._watched: dict[nn.Module, bool] = {}
        self._reached: set[nn.Module] = set()

    def __contains__(self, module: nn.Module) -> bool:
        return module in self._reached

    def issuperset(self, modules: Iterable[nn.Module]) -> bool:
        return self._reached.issuperset(modules)

    def watching(self, plan: Plan) -> AbstractContextManager[None]:
        """Surround a forward pass, and hook the outputs that will tell."""
        watched = [owner.name for owner in self._owners(plan) if not owner.parameters]
        return self._hooking(watched) if watched else nullcontext()

    def note(self, plan: Plan, current: Plan) -> None:
        """Record what a backward pass reached, of what was computed under `plan`."""
        modules = self._model_index.modules
        owners = self._owners(plan) if plan is current else self._find_owners(plan, current)
        for name, module, parameters in owners:
            if name and parameters:
                reached = parameters[0].grad is not None or any(
                    p.grad is not None for p in parameters
                )
            else:
                results = (self._watched.get(modules[outer]) for outer in lineage(name))
                reached = next((result for result in results if result is not None), True)
            if reached:
                self._reached.add(module)

    @contextmanager
    def _hooking(self, names: list[str]) -> Iterator[None]:
        hooks = Attachments()
        for module in {self._model_index.modules[n] for name in names for n in lineage(name)}:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.after(module, self._watch)
        try:
            yield
        finally:
            hooks.remove()

    def _owners(self, plan: Plan) -> list[_Owner]:
        if (owners := _OWNERS.get(plan)) is None:
            owners = _OWNERS[plan] = self._find_owners(plan)
        return owners

    def _find_owners(self, *plans: Plan) -> list[_Owner]:
        modules = {
            parent_of(name): ref.module
            for name, ref in self._model_index.refs.items()
            if not ref.is_parameter and all(name not in plan.frozen for plan in plans)
        }
        return [
            _Owner(name, m, _trainable(self._model_index, name, m, *plans))
            for name, m in modules.items()
        ]

    def _watch(self, module: nn.Module, args: Any, output: Any) -> None:
        tensors = [tensor for tensor in tensor_leaves(output) if tensor.is_floating_point()]
        if tensors and all(t.requires_grad if is_pending(t) else t.grad_fn for t in tensors):
            self._watched.setdefault(module, False)
            hook = partial(_on_gradient, self._watched, module)
            for tensor in tensors:
                if is_pending(tensor):
                    tensor.row_node.gradient_hooks += (hook,)
                else:
                    tensor.register_hook(hook)


def _on_gradient(watched: dict[nn.Module, bool], module: nn.Module, gradient: Tensor) -> None:
    watched[module] = True


def _trainable(index: ModelIndex, name: str, module: nn.Module, *plans: Plan) -> list[Tensor]:
    return [
        index.refs[join(name, key)].tensor
        for key, parameter in own_parameters(module).items()
        if parameter is not None and all(join(name, key) not in plan.frozen for plan in plans)
    ]
