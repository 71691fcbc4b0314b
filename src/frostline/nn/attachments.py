"""Hooks and overrides on the user's modules, which leave their class and `state_dict` alone.

They last until they are removed or their owner is gone. A deep copy or pickle of the model gets
none that work.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn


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
        self.__wrapped__ = type(module).forward.__get__(module)  # For `inspect.signature`.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self._module).forward, self._module)


class Attachments:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        weakref.finalize(self, _run_all, self._undo)

    def before(self, module: nn.Module, hook: Callable[..., Any]) -> None:
        """`hook(module, args, kwargs)` may return other arguments."""
        self._undo.append(module.register_forward_pre_hook(_Hook(hook), with_kwargs=True).remove)

    def after(self, module: nn.Module, hook: Callable[..., Any], always: bool = False) -> None:
        """`hook(module, args, output)` may return another output. To tidy up after `before`, it
        can run `always`: first of all hooks, and also when the module raises."""
        handle = module.register_forward_hook(_Hook(hook), prepend=always, always_call=always)
        self._undo.append(handle.remove)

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


class Setting:
    """A value for `Attachments.set`. In a copy of the model it becomes None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def strip(modules: Iterable[nn.Module]) -> None:
    """Remove what an earlier engine attached, and what is left of that in a copy."""
    for module in modules:
        attributes = vars(module)
        for table in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in table.items() if isinstance(hook, _Hook)]:
                del table[key]
                module._forward_pre_hooks_with_kwargs.pop(key, None)
                module._forward_hooks_always_called.pop(key, None)
        for name in [name for name, v in attributes.items() if isinstance(v, Setting)]:
            del attributes[name]
        if not has_users_forward(module):
            attributes.pop("forward", None)


def has_users_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    is_copied = isinstance(forward, partial) and forward.func is type(module).forward
    return not (forward is None or is_copied or isinstance(forward, _Forward))


def has_users_hooks(module: nn.Module) -> bool:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return not all(isinstance(hook, _Hook) for hook in hooks)


def _unset(module: nn.Module, name: str, value: Any) -> None:
    if vars(module).get(name) is value:
        del vars(module)[name]


def _run_all(actions: list[Callable[[], object]]) -> None:
    while actions:
        actions.pop()()
