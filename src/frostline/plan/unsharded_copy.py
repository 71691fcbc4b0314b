"""Copy a model that FSDP has sharded, which `copy.deepcopy` refuses."""

import copy
from typing import Any

from torch import nn

from frostline._torch_compat import attributes_without_fsdp, class_of, is_fsdp


def deep_copy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Return `copy.deepcopy(model, memo)`, with the classes and hooks that the modules had before
    they were sharded. The memo must have something in place of each sharded parameter."""
    modules = list(model.modules())
    if not any(map(is_fsdp, modules)):
        return copy.deepcopy(model, memo)
    twins = [object.__new__(class_of(module)) for module in modules]
    memo |= {id(module): twin for module, twin in zip(modules, twins, strict=True)}
    for module, twin in zip(modules, twins, strict=True):
        attributes = attributes_without_fsdp(module)
        if is_fsdp(module):  # An engine wraps this method, for the sharded model alone.
            attributes.pop("generate", None)
        vars(twin).update(copy.deepcopy(attributes, memo))
    return twins[0]
