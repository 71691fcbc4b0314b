"""Recognise a forward pass that is known to write to nothing that is frozen.

Such a pass need not be intercepted, which costs as much for each call as a small layer does.
"""

from collections.abc import Container, Sequence
from operator import attrgetter, getitem
from typing import Any

from torch import Tensor, nn

from frostline._torch_compat import (
    CALL_ATTRIBUTE,
    COMPILED_CALL_ATTRIBUTE,
    has_global_hooks,
    hook_tables,
)
from frostline.engine.wiring import only_wires
from frostline.engine.write_guard import WriteGuard
from frostline.plan.members import TableCheck
from frostline.plan.model_index import ModelIndex
from frostline.tensors.storage import is_ordinary

# These write only to their input and to a norm's statistics.
_KINDS = frozenset(
    (
        *(nn.Sequential, nn.ModuleList, nn.Identity, nn.Flatten, nn.Linear, nn.Dropout),
        *(nn.BatchNorm1d, nn.LayerNorm, nn.RMSNorm, nn.Softmax, nn.LogSoftmax),
        *(nn.Conv2d, nn.BatchNorm2d, nn.GroupNorm, nn.Dropout2d),
        *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
        *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh),
    )
)
_OVERRIDES = ("forward", CALL_ATTRIBUTE, COMPILED_CALL_ATTRIBUTE)
_forward_of = attrgetter("forward")


class StockLayers:
    """Tells whether a pass runs nothing but PyTorch's own code for simple layers."""

    def __init__(self, model_index: ModelIndex, follows_wiring: bool) -> None:
        """If it `follows_wiring`, other modules count too whose code only connects such layers."""
        self._refs, self._modules = model_index.refs, list(model_index.modules.values())
        self._kinds = list(map(type, self._modules))
        names = {ref.attribute for ref in self._refs.values()}
        others = [module for module in self._modules if type(module) not in _KINDS]
        are_wiring = follows_wiring and all(only_wires(module, names) for module in others)
        self._distinct = list(set(self._kinds) if are_wiring else _KINDS.intersection(self._kinds))
        self._code = list(map(_forward_of, self._distinct))
        self._are_stock = (are_wiring or not others) and all(
            _is_pytorchs(_forward_of(kind)) for kind in _KINDS.intersection(self._kinds)
        )
        self._guard: WriteGuard | None = None
        self._attributes = TableCheck(map(vars, self._modules))

    def follow(self, guard: WriteGuard, frozen: Container[str]) -> None:
        """Take note of what is frozen now."""
        is_plain = self._are_stock and all(is_ordinary(ref.tensor) for ref in self._refs.values())
        self._guard = guard if is_plain else None
        free = [ref for name, ref in self._refs.items() if not (ref.is_parameter or name in frozen)]
        self._tables, self._keys = [ref.table for ref in free], [ref.attribute for ref in free]

    def need_no_watching(self, inputs: Sequence[Any]) -> bool:
        """Return whether a pass on these inputs can write to nothing that is frozen. A frozen norm
        that may run in training mode has suspects, and so does not count."""
        guard, modules = self._guard, self._modules
        if guard is None or guard.suspects or has_global_hooks():
            return False
        buffers = () if guard.is_idle else map(getitem, self._tables, self._keys)
        writable: list[Any] = [*inputs, *buffers]
        return (
            set(map(type, writable)) == {Tensor}
            and not guard.holds_any(writable)
            and self._attributes.passes(self._have_no_overrides)
            and not any(self._hooks)
            and list(map(type, modules)) == self._kinds
            and list(map(_forward_of, self._distinct)) == self._code
        )

    def _have_no_overrides(self) -> bool:
        """Look at the modules' attributes, and note which tables of hooks they have now."""
        self._hooks = [table for module in self._modules for table in hook_tables(module)]
        return not any(name in vars(module) for module in self._modules for name in _OVERRIDES)


def _is_pytorchs(code: object) -> bool:
    return getattr(code, "__globals__", {}).get("__name__", "").startswith("torch.nn.")
