"""Run a model's own `forward` methods without the work that `nn.Module` does around them.

A module looks for hooks at each call, and finds each weight and child only after a failed lookup.
For small layers that is a third of a pass's time on the host. So the methods run on shallow copies
of the modules, which hold the same tensors as ordinary attributes. That is right only for a pass
that `StockLayers` has accepted, since such a pass has no hooks and sets no attribute.
"""

from typing import Any

from torch import nn

from frostline._torch_compat import (
    COMPILED_CALL_ATTRIBUTE,
    dict_versions,
    module_tables,
    own_buffers,
    own_parameters,
    submodules,
    with_submodules,
)
from frostline.plan.model_index import ModelIndex


class DirectCalls:
    def __init__(self, model_index: ModelIndex) -> None:
        self._model, self._modules = model_index.model, list(model_index.modules.values())
        self._tables: list[Any] = []
        self._versions: list[int] | None = None
        self._copy: nn.Module | None = None

    def model(self) -> nn.Module:
        """Return what to call. It is the model itself if that has changed since the last pass, as
        it may do in every update under phases."""
        if self._versions is None or dict_versions(self._tables) != self._versions:
            self._tables = [t for m in self._modules for t in (vars(m), *module_tables(m)) if t]
            self._versions, self._copy = dict_versions(self._tables), None
            return self._model
        if self._copy is None:
            self._copy = _direct_copy(self._model)
        return self._copy


def _direct_copy(module: nn.Module) -> nn.Module:
    children = {k: None if m is None else _direct_copy(m) for k, m in submodules(module).items()}
    attributes = {**children, **own_buffers(module), **own_parameters(module)}
    attributes |= with_submodules(vars(module), children)
    # One object that held its own method would keep the weights alive until a garbage collection.
    called, caller = object.__new__(type(module)), object.__new__(type(module))
    vars(called).update(attributes)
    vars(caller).update(attributes, **{COMPILED_CALL_ATTRIBUTE: called.forward})
    return caller
