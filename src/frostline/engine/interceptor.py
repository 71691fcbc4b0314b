"""Sees each torch call of a forward pass, on behalf of the guard and the fast path."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from frostline.engine.guard import Guard
from frostline.engine.writes import QUERIES, exposes, written_by
from frostline.fast.layout import Layouts
from frostline.fast.tape import Deferred, Tape
from frostline.nn.operands import tensors_in
from frostline.plan.inventory import address


class Interceptor(TorchFunctionMode):
    def __init__(self, guard: Guard, tape: Tape | None, layouts: Layouts | None) -> None:
        super().__init__()
        self._guard, self._tape, self._layouts = guard, tape, layouts

    def hand_over(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Make these ordinary tensors, for code that will run out of our sight."""
        with torch._C.DisableTorchFunction():
            if self._tape:
                args, kwargs = self._tape.supply(args, kwargs)
                for tensor in tensors_in((*args, *kwargs.values())):
                    self._tape.before_write(address(tensor), is_frozen=False)
            if self._layouts:
                self._layouts.hand_over(args, kwargs)
        return args, kwargs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func in QUERIES:
            return func(*args, **kwargs)
        if self._layouts and self._guard.is_idle:
            return self._layouts.call(func, args, kwargs)
        given = args
        if tape := self._tape:
            if (recorded := tape.record(func, args, kwargs)) is not None:
                return recorded
            args, kwargs = tape.supply(args, kwargs)
        for target in written_by(func, args, kwargs):
            memory = address(target)
            is_frozen = self._guard.before_write(memory)
            if tape:
                tape.before_write(memory, is_frozen)
            if tape and exposes(func):
                tape.expose(target)
        args, kwargs = self._guard.for_autograd(args, kwargs)
        result = self._layouts.call(func, args, kwargs) if self._layouts else func(*args, **kwargs)
        if tape:
            tape.note_result((*args, *kwargs.values()), result)
        # An in-place call returns its own argument, also where that is a stand-in for the value.
        return given[0] if args and result is args[0] and isinstance(given[0], Deferred) else result
