"""Tell an auditor of forward passes and updates, through PyTorch's global hooks.

Nothing is put on a module: a hook there would go into copies and pickles, and would turn off the
fused path of `TransformerEncoderLayer`, which changes the last bits of its output.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from frostline._torch_compat import (
    compiled_original,
    disable_torch_function,
    inside_function_transform,
    is_jit_tracing,
    is_recomputing,
)
from frostline.proof.audit.auditor import Auditor

_HARMLESS = re.compile(r"Using `torch.compile\(module\)` when there are global hooks")


class GlobalHooks:
    def __init__(self, auditor: Auditor) -> None:
        self._auditor = auditor
        self._outermost: nn.Module | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(modules.register_module_forward_pre_hook(self._enter))
            after = modules.register_module_forward_hook(self._leave, always_call=True)
            stack.enter_context(after)
            stack.enter_context(register_optimizer_step_pre_hook(self._step))
            stack.enter_context(_ignoring(_HARMLESS))
            yield

    def _name(self, module: nn.Module) -> str | None:
        """Return the module's name, or None if it is not ours to watch. A pass begins only inside
        DistributedDataParallel, once that has given all ranks the same buffers."""
        names = self._auditor.model.names
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return None
        if id(module) not in names and (original := compiled_original(module)) is not None:
            return names.get(id(original))
        return names.get(id(module))

    def _enter(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if (name := self._name(module)) is None or _is_no_real_pass():
            return
        if self._outermost is None:
            self._outermost = module
            with disable_torch_function():
                self._auditor.before_pass(name)
        self._auditor.running(name, module)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        # Compiled code does not tell which modules it ran.
        if compiled_original(module) is not None:
            for inner in module.modules():
                if (name := self._name(inner)) is not None:
                    self._auditor.running(name, inner)
        if module is self._outermost:
            self._outermost = None

    def _step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        self._outermost = None  # A KeyboardInterrupt may have left it set.
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._auditor.before_update(optimizer)
            return None

        def closure_and_audit(*args: Any, **kwargs: Any) -> Any:
            """Run the closure first, since it computes the gradients that the step will use."""
            loss = closure(*args, **kwargs)
            self._auditor.before_update(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": closure_and_audit}
        return (args[0], closure_and_audit, *args[2:]), kwargs


def _is_no_real_pass() -> bool:
    return is_recomputing() or inside_function_transform() or is_jit_tracing()


@contextmanager
def _ignoring(message: re.Pattern[str]) -> Iterator[None]:
    """Ignore a warning. Unlike `catch_warnings`, this keeps the filters that the block adds."""
    entry = "ignore", message, UserWarning, None, 0
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        if entry in filters:
            filters.remove(entry)
