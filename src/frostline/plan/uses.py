"""List each use of a module or tensor in a forward pass, with the earlier uses that feed it."""

import inspect
import warnings
from collections.abc import Collection
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from frostline.plan.dataflow import (
    ancestors,
    forward_of,
    is_plain_container,
    traced_sources,
    wiring_of,
)
from frostline.plan.forward_source import Data, definition_of, follow
from frostline.plan.model_index import enclosing


class Use(NamedTuple):
    part: nn.Module | Tensor
    sources: frozenset[int]
    """These are places in the list of uses."""


class Uses:
    """Reads the modules around the `targets`. Any other module is used as a whole."""

    def __init__(self, model: nn.Module, targets: Collection[str]) -> None:
        self.listed: list[Use] = []
        self.unread: list[nn.Module] = []
        """The children of these are taken in the order of declaration, as a last resort."""
        modules = dict(model.named_modules(remove_duplicate=False))
        whole = {modules[name] for name in targets}
        self._targets = {inner for module in whole for inner in module.modules()}
        self._around = {modules[name] for name in enclosing(targets)} - whole
        self._parts = set(model.modules())
        self._running: list[object] = []
        with warnings.catch_warnings(action="ignore"):
            self._places(self._call(model, [], {None: Data()}))

    def feeding(self) -> set[int]:
        """Return the places of the targets' uses, and of all that feeds them."""
        calls = (place for place, use in enumerate(self.listed) if use.part in self._targets)
        return ancestors(calls, lambda place: self.listed[place].sources)

    def _use(self, part: nn.Module | Tensor, given: Any = ()) -> Data:
        self.listed.append(Use(part, self._places(given)))
        return Data([len(self.listed) - 1])

    def _places(self, given: Any) -> frozenset[int]:
        found = Data.of(given)
        tensors = (self._use(part) for part in found if isinstance(part, Tensor))
        return frozenset(part for part in found if isinstance(part, int)).union(*tensors)

    def _call(self, function: Any, args: list[Any], keywords: dict[Any, Any]) -> Any:
        if isinstance(function, FunctionType) and args and any(args[0] is m for m in self._running):
            function, args = MethodType(function, args[0]), args[1:]  # As in Base.forward(self, x).
        owner = function.__self__ if isinstance(function, MethodType) else function
        if not isinstance(owner, nn.Module):
            # A function such as `checkpoint` calls the modules that it is given.
            given = Data.of(function, args, keywords)
            result = Data(self._places(given))
            called = {part for part in given if isinstance(part, nn.Module)}
            return Data.of(result, [self._call(part, [], {None: result}) for part in called])
        if function in self._running or (owner is not function and _is_inherited(function)):
            return Data()
        if owner not in self._around and (owner in self._parts or not is_plain_container(owner)):
            return self._use(owner, [args, keywords])
        self._running.append(function)
        try:
            if owner is not function:
                is_read = definition_of(function.__func__) is not None
                return follow(function, args, keywords, self._call) if is_read else Data.of(args)
            return self._forward(owner, args, keywords)
        finally:
            self._running.pop()

    def _forward(self, module: nn.Module, args: list[Any], keywords: dict[Any, Any]) -> Any:
        given, start = Data.of(args, keywords), len(self.listed)
        if wiring := wiring_of(module):
            values, children = dict.fromkeys(wiring, given), dict(module.named_children())
            for name in module.node_order:  # type: ignore[union-attr]
                read = [values[source] for source in wiring[name]]
                values[name] = self._call(children.get(name), read, {})
            return [values[name] for name in module.output_names]  # type: ignore[union-attr]
        if not is_plain_container(module):
            for read_forward in (self._from_source, self._from_trace):
                try:
                    result = read_forward(module, args, keywords)
                    if any(use.part in self._targets for use in self.listed[start:]):
                        return result
                except Exception:
                    pass
                del self.listed[start:]
            self.unread.append(module)
        for child in module.children():
            given = self._call(child, [given], {})
        return given

    def _from_source(self, module: nn.Module, args: list[Any], keywords: dict[Any, Any]) -> Any:
        return follow(MethodType(forward_of(module), module), args, keywords, self._call)

    def _from_trace(self, module: nn.Module, args: list[Any], keywords: dict[Any, Any]) -> Any:
        parts = parts_by_name(module)
        values: dict[Any, Any] = {}
        for node, sources in traced_sources(module).items():
            read = [args, keywords] if node.op == "placeholder" else [values[s] for s in sources]
            part = parts.get(str(node.target)) if node.op in ("call_module", "get_attr") else None
            values[node] = self._call(part, read, {})
        return values[node]


def parts_by_name(model: nn.Module) -> dict[str, nn.Module | Tensor]:
    return {
        **dict(model.named_modules(remove_duplicate=False)),
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def _is_inherited(method: MethodType) -> bool:
    return inspect.getattr_static(nn.Module, method.__name__, None) is method.__func__
