"""Put the largest submodules that wholly train through `torch.compile`, for `compile=True`.

A compiled graph gives every parameter in it a gradient, and fixes whatever Python decided. So a
module is compiled only if nothing in it is frozen, drawn by the clock or watched by a hook, and if
it has one output, since a head that no loss uses must get no gradient. If a module does not
qualify, its children are tried.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from frostline._torch_compat import (
    compiler_backend,
    forward_hooks,
    forward_pre_hooks,
    inside_autograd_function,
    is_compiler_refusal,
    recompile_limit,
    saved_tensor_hooks,
    submodules,
)
from frostline.engine.interceptor import unobserved
from frostline.errors import PlanError, nearest
from frostline.nn.attachments import AttachedValue, Attachments
from frostline.nn.clock import Clocked
from frostline.plan.model_index import ModelIndex, enclosing, join, parent_of
from frostline.plan.planner import Plan


class Compiler:
    def __init__(self, model_index: ModelIndex, backend: bool | str) -> None:
        self._model_index = model_index
        self._backend = "inductor" if backend is True else str(backend)
        known = torch.compiler.list_backends(exclude_tags=())
        if self._backend not in known:
            raise PlanError(
                f"compile must be True or the name of a backend, got {backend!r}. Nearest: "
                f"{nearest(str(backend), known)}."
            )
        self._compiled: dict[nn.Module, Callable[..., Any] | None] = {}
        """None marks a module that turned out to have several outputs, or not to be one graph."""
        self._eligible: WeakKeyDictionary[Plan, set[str]] = WeakKeyDictionary()

    @contextmanager
    def applied(self, plan: Plan) -> Iterator[None]:
        """Surround a forward pass, and run the eligible modules compiled during it."""
        overrides = Attachments()
        try:
            self._override("", self._eligible_under(plan), overrides)
            yield
        finally:
            overrides.remove()

    def _eligible_under(self, plan: Plan) -> set[str]:
        modules, refs = self._model_index.modules, self._model_index.refs
        if plan not in self._eligible:
            owners = {parent_of(name) for name, ref in refs.items() if ref.is_parameter}
            excluded = {parent_of(name) for name in (*plan.frozen, *plan.parts)} | plan.evaluating
            excluded |= {parent_of(name) for name in refs} - owners  # Their outputs are hooked.
            excluded |= {
                n for n, m in modules.items() if isinstance(m, Clocked | torch.jit.ScriptModule)
            }
            self._eligible[plan] = enclosing(owners) - enclosing(excluded)
        hooked = [name for name, m in modules.items() if forward_hooks(m) or forward_pre_hooks(m)]
        changed = [
            name
            for name, module in modules.items()
            if "forward" in vars(module)
            or any(isinstance(v, AttachedValue) for v in vars(module).values())
        ]
        return self._eligible[plan] - enclosing({*changed, *map(parent_of, filter(None, hooked))})

    def _override(self, top: str, eligible: set[str], overrides: Attachments) -> None:
        waiting = [top]
        for name in waiting:
            module = self._model_index.modules[name]
            is_callable = type(module).forward is not nn.Module.forward
            if name in eligible and is_callable and self._compiled.get(module, True):
                overrides.instead(module, partial(self._call, name, eligible, overrides))
            else:
                children = submodules(module).items()
                waiting += [join(name, key) for key, child in children if child is not None]

    def _call(
        self, name: str, eligible: set[str], overrides: Attachments, /, *args: Any, **kwargs: Any
    ) -> Any:
        module = self._model_index.modules[name]
        forward = type(module).forward.__get__(module)
        if inside_autograd_function() or saved_tensor_hooks() is not None:
            return forward(*args, **kwargs)  # Recomputation would run it as it is written.
        with unobserved(args, kwargs) as (args, kwargs):
            if module not in self._compiled:
                self._compiled[module] = torch.compile(
                    forward, backend=self._compile_graph, fullgraph=True, dynamic=False
                )
            if compiled := self._compiled[module]:
                # Modules of one class share their code, and so PyTorch's limit on its variants.
                most = 8 + 4 * len(self._model_index.modules)
                try:
                    with recompile_limit(most):
                        return compiled(*args, **kwargs)
                except Exception as error:
                    if not _is_refusal(error):
                        raise
                self._compiled[module] = None
                self._override(name, eligible, overrides)
        return forward(*args, **kwargs)

    def _compile_graph(self, graph: Any, inputs: Any) -> Any:
        """Compile a graph with one output. A tensor that is kept or put in a list is one too."""
        (outputs,) = graph.graph.output_node().args
        values = [node.meta.get("example_value") for node in outputs]
        if sum(isinstance(value, Tensor) and value.requires_grad for value in values) > 1:
            raise _SeveralOutputs
        return compiler_backend(self._backend)(graph, inputs)


class _SeveralOutputs(Exception):
    pass


def _is_refusal(error: Exception) -> bool:
    """Return whether compiling was declined, which happens before any of the module has run."""
    is_ours = isinstance(getattr(error, "inner_exception", None), _SeveralOutputs)
    return is_ours or is_compiler_refusal(error)
