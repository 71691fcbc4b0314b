"""`compile=True`: the largest submodules that wholly train go through `torch.compile`.

A compiled graph gives every parameter in it a gradient, and fixes whatever Python decided. So a
module is compiled only if nothing in it is frozen, drawn by the clock or watched by a hook, and if
it has one output, since a head that no loss uses must get no gradient. Else its children are tried.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from frostline.engine.interceptor import Interceptor
from frostline.errors import PlanError, nearest
from frostline.nn.attachments import Attachments, Setting
from frostline.nn.autograd_state import inside_autograd_function, saved_tensor_hooks
from frostline.nn.clock import Clocked
from frostline.plan.decision import Plan
from frostline.plan.inventory import Inventory, join, lineage, parent_of


class Compiler:
    def __init__(self, inventory: Inventory, backend: bool | str) -> None:
        self._inventory, self._backend = inventory, "inductor" if backend is True else str(backend)
        known = torch.compiler.list_backends(exclude_tags=())
        if self._backend not in known:
            raise PlanError(
                f"compile must be True or the name of a backend, got {backend!r}. Nearest: "
                f"{nearest(str(backend), known)}."
            )
        self._compiled: dict[nn.Module, Callable[..., Any] | None] = {}
        """None for one that turned out to have several outputs, or not to be one graph."""
        self._eligible: WeakKeyDictionary[Plan, set[str]] = WeakKeyDictionary()

    @contextmanager
    def serving(self, plan: Plan) -> Iterator[None]:
        """Around a forward pass."""
        overrides = Attachments()
        try:
            self._serve("", self._eligible_under(plan), overrides)
            yield
        finally:
            overrides.remove()

    def _eligible_under(self, plan: Plan) -> set[str]:
        modules, slots = self._inventory.modules, self._inventory.slots
        if plan not in self._eligible:
            owners = {parent_of(name) for name, slot in slots.items() if slot.is_parameter}
            barred = {parent_of(name) for name in (*plan.frozen, *plan.parts)} | plan.evaluating
            barred |= {parent_of(name) for name in slots} - owners  # Watched for their buffers.
            barred |= {
                n for n, m in modules.items() if isinstance(m, Clocked | torch.jit.ScriptModule)
            }
            self._eligible[plan] = _with_all_around(owners) - _with_all_around(barred)
        hooked = [name for name, m in modules.items() if m._forward_hooks or m._forward_pre_hooks]
        changed = [
            name
            for name, module in modules.items()
            if "forward" in vars(module)
            or any(isinstance(v, Setting) for v in vars(module).values())
        ]
        return self._eligible[plan] - _with_all_around(
            {*changed, *map(parent_of, filter(None, hooked))}
        )

    def _serve(self, top: str, eligible: set[str], overrides: Attachments) -> None:
        waiting = [top]
        for name in waiting:
            module = self._inventory.modules[name]
            is_callable = type(module).forward is not nn.Module.forward
            if name in eligible and is_callable and self._compiled.get(module, True):
                overrides.instead(module, partial(self._call, name, eligible, overrides))
            else:
                waiting += [
                    join(name, key) for key, child in module._modules.items() if child is not None
                ]

    def _call(
        self, name: str, eligible: set[str], overrides: Attachments, /, *args: Any, **kwargs: Any
    ) -> Any:
        module = self._inventory.modules[name]
        forward = type(module).forward.__get__(module)
        if inside_autograd_function() or saved_tensor_hooks() is not None:
            return forward(*args, **kwargs)  # Recomputation would run it as it is written.
        mode = _get_current_function_mode()
        if isinstance(mode, Interceptor):
            args, kwargs = mode.hand_over(args, kwargs)
        with _pop_mode_temporarily() if isinstance(mode, Interceptor) else nullcontext():
            if module not in self._compiled:
                options: Any = {
                    "backend": self._for_one_output,
                    "fullgraph": True,
                    "dynamic": False,
                }
                self._compiled[module] = torch.compile(forward, **options)
            if compiled := self._compiled[module]:
                # Modules of one class share their code, and so PyTorch's limit on its variants.
                most = 8 + 4 * len(self._inventory.modules)
                limits: Any = {"recompile_limit": most, "accumulated_recompile_limit": most}
                try:
                    with torch._dynamo.config.patch(limits):
                        return compiled(*args, **kwargs)
                except Exception as error:
                    if not _is_refusal(error):
                        raise
                self._compiled[module] = None
                self._serve(name, eligible, overrides)
        return forward(*args, **kwargs)

    def _for_one_output(self, graph: Any, inputs: Any) -> Any:
        """A tensor that the module keeps, or puts in a list, is an output too."""
        (outputs,) = graph.graph.output_node().args
        values = [node.meta.get("example_value") for node in outputs]
        if sum(isinstance(value, Tensor) and value.requires_grad for value in values) > 1:
            raise _SeveralOutputs
        return torch._dynamo.lookup_backend(self._backend)(graph, inputs)


class _SeveralOutputs(Exception):
    pass


def _is_refusal(error: Exception) -> bool:
    """These come before any of the module has run."""
    known = torch._dynamo.exc
    is_ours = isinstance(getattr(error, "inner_exception", None), _SeveralOutputs)
    return is_ours or isinstance(
        error, known.Unsupported | known.UserError | known.FailOnRecompileLimitHit
    )


def _with_all_around(names: set[str]) -> set[str]:
    return {outer for name in names for outer in (*lineage(name), "")}
