"""The supported operators. Importing a module of them puts them in the registry."""

from frostline.caffe2._operators import arithmetic, fills, layers, losses, readers, stateful
from frostline.caffe2._operators.registry import OPERATORS, Kernel, kernel_for, unsupported

__all__ = [
    "OPERATORS",
    "Kernel",
    "arithmetic",
    "fills",
    "kernel_for",
    "layers",
    "losses",
    "readers",
    "stateful",
    "unsupported",
]
