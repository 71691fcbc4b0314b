"""Find out which names a function's code uses, without its source."""

from functools import lru_cache, partial
from types import CodeType
from typing import Any

from torch import nn


def names_used_by(function: Any) -> frozenset[str]:
    """Return the attributes and globals that a callable names, through its decorators and in the
    functions defined inside it."""
    names: set[str] = set()
    while function is not None:
        function = function.func if isinstance(function, partial) else function
        call = function if hasattr(function, "__code__") else type(function).__call__
        names |= _names_in(call.__code__) if hasattr(call, "__code__") else set()
        function = getattr(function, "__wrapped__", None)
    return frozenset(names)


def names_by_method(module: nn.Module) -> tuple[frozenset[str], ...]:
    """Return the names that each method uses, for the methods that a call of a module can reach."""
    kind: Any = type(module)
    return _names_by_method(kind)


@lru_cache(maxsize=4096)
def _names_by_method(kind: type) -> tuple[frozenset[str], ...]:
    owners = [owner for owner in kind.__mro__ if owner not in nn.Module.__mro__]
    waiting, seen, found = ["forward", "__call__"], {"forward", "__call__"}, []
    for name in waiting:
        for method in (vars(owner)[name] for owner in owners if name in vars(owner)):
            found.append(names := names_used_by(method) if callable(method) else frozenset())
            waiting += sorted(names - seen)
            seen |= names
            if name not in names:  # It does not call the method that it overrides.
                break
    return tuple(found)


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)
