"""Attach hooks and overrides to the user's modules, leaving their class and `state_dict` alone.

They last until they are removed or their owner is gone. A deep copy or pickle of the model gets
none that work.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from frostline._torch_compat import (
    CALL_ATTRIBUTE,
    class_call,
    compiled_call,
    forward_hooks,
    forward_pre_hooks,
    remove_forward_hook,
    set_compiled_call,
)


class _Hook:
    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments) if self.function else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class _Forward:
    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self._module, self._function = module, function
        self.__wrapped__ = type(module).forward.__get__(module)  # `inspect.signature` reads it.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self._module).forward, self._module)


class _Call:
    """Takes the place of a module's `_call_impl`, and runs that inside some wrappers. Unlike a pair
    of hooks, a wrapper also tidies up after a KeyboardInterrupt."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.wrappers: list[Callable[..., Any]] = []
        self.traceable: list[Callable[..., Any]] = []
        """The wrappers that `torch.compile` traces. It leaves the others out."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(class_call(self._module), self._module)
        for wrapper in self.traceable if torch.compiler.is_compiling() else self.wrappers:
            call = partial(wrapper, call)
        return call(*args, **kwargs)

    def discard(self, wrapper: Callable[..., Any]) -> None:
        self.wrappers.remove(wrapper)
        self.traceable = [kept for kept in self.traceable if kept is not wrapper]
        if not self.wrappers:
            _unset(self._module, CALL_ATTRIBUTE, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (class_call(self._module), self._module)


def wrappers_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Return what `Attachments.around` has put around the module."""
    return call.wrappers if isinstance(call := vars(module).get(CALL_ATTRIBUTE), _Call) else []


class Attachments:
    """Remembers what one owner has attached, so that it can all be removed."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        weakref.finalize(self, _run_all, self._undo)

    def before(self, module: nn.Module, hook: Callable[..., Any]) -> None:
        """Add a pre-hook, `hook(module, args, kwargs)`, which may return other arguments."""
        self._undo.append(module.register_forward_pre_hook(_Hook(hook), with_kwargs=True).remove)

    def after(self, module: nn.Module, hook: Callable[..., Any], always: bool = False) -> None:
        """Add `hook(module, args, output)`, which may return another output. To tidy up after
        `before`, it can run `always`: first of all hooks, and also when the module raises."""
        handle = module.register_forward_hook(_Hook(hook), prepend=always, always_call=always)
        self._undo.append(handle.remove)

    def around(
        self, module: nn.Module, wrapper: Callable[..., Any], is_traceable: bool = False
    ) -> None:
        """Run the module and its hooks as `wrapper(call, *args, **kwargs)`. The latest wrapper is
        the outermost."""
        if not isinstance(call := vars(module).get(CALL_ATTRIBUTE), _Call):
            call = vars(module)[CALL_ATTRIBUTE] = _Call(module)
        call.wrappers.append(wrapper)
        call.traceable += [wrapper] * is_traceable
        self._undo.append(partial(call.discard, wrapper))
        if is_traceable and (compiled := compiled_call(module)) is not None:
            set_compiled_call(module, partial(wrapper, compiled))  # It holds the old call.
            self._undo.append(partial(set_compiled_call, module, compiled))

    def instead(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.set(module, "forward", _Forward(module, forward))

    def set(self, module: nn.Module, name: str, value: Any) -> None:
        """Shadow an attribute of the module's class."""
        vars(module)[name] = value
        self._undo.append(partial(_unset, module, name, value))

    def on_removal(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def remove(self) -> None:
        _run_all(self._undo)


class AttachedValue:
    """Marks a value for `Attachments.set` that becomes None in a copy of the model."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def strip(modules: Iterable[nn.Module]) -> None:
    """Remove what an earlier engine attached, and what is left of that in a copy."""
    for module in modules:
        attributes = vars(module)
        for table in (forward_pre_hooks(module), forward_hooks(module)):
            for key in [key for key, hook in table.items() if isinstance(hook, _Hook)]:
                remove_forward_hook(module, key)
        for name in [name for name, v in attributes.items() if isinstance(v, AttachedValue)]:
            del attributes[name]
        call = attributes.get(CALL_ATTRIBUTE)
        if isinstance(call, _Call) or getattr(call, "func", None) is class_call(module):
            del attributes[CALL_ATTRIBUTE]
        if not has_users_forward(module):
            attributes.pop("forward", None)


def has_users_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    is_copied = isinstance(forward, partial) and forward.func is type(module).forward
    return not (forward is None or is_copied or isinstance(forward, _Forward))


def has_users_hooks(module: nn.Module) -> bool:
    hooks = (*forward_pre_hooks(module).values(), *forward_hooks(module).values())
    return not all(isinstance(hook, _Hook) for hook in hooks)


def _unset(module: nn.Module, name: str, value: Any) -> None:
    if vars(module).get(name) is value:
        del vars(module)[name]


def _run_all(actions: list[Callable[[], object]]) -> None:
    while actions:
        actions.pop()()
