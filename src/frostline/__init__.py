"""Train neural networks with exact control over what changes.

The names in `__all__` are the public surface; every submodule is private. They are imported on
first use, so that `frostline --help` does not wait for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from frostline.engine.engine import Engine
    from frostline.errors import FrostlineError, FrostlineWarning, FrozenChangedError
    from frostline.formats.loading import load
    from frostline.nn.clock import Clock
    from frostline.nn.dropblock import DropBlock
    from frostline.nn.graph import Graph
    from frostline.nn.residual import Residual
    from frostline.plan.additions import AddDropBlock, StochasticDepth, StopGradient
    from frostline.plan.optimizers import SGD, Adam, AdamW
    from frostline.plan.phases import Phase
    from frostline.plan.presets import freeze_bottom_up, only_biases, only_norms, thaw_top_down
    from frostline.plan.rules import Freeze, OnThaw, Optimize
    from frostline.plan.selectors import role, select, upto
    from frostline.run.fit import fit

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "AddDropBlock",
    "Clock",
    "DropBlock",
    "Engine",
    "Freeze",
    "FrostlineError",
    "FrostlineWarning",
    "FrozenChangedError",
    "Graph",
    "OnThaw",
    "Optimize",
    "Phase",
    "Residual",
    "StochasticDepth",
    "StopGradient",
    "fit",
    "freeze_bottom_up",
    "load",
    "only_biases",
    "only_norms",
    "role",
    "select",
    "thaw_top_down",
    "upto",
]

_HOMES = {
    "engine.engine": ("Engine",),
    "errors": ("FrostlineError", "FrostlineWarning", "FrozenChangedError"),
    "formats.loading": ("load",),
    "nn.clock": ("Clock",),
    "nn.dropblock": ("DropBlock",),
    "nn.graph": ("Graph",),
    "nn.residual": ("Residual",),
    "plan.additions": ("AddDropBlock", "StochasticDepth", "StopGradient"),
    "plan.optimizers": ("SGD", "Adam", "AdamW"),
    "plan.phases": ("Phase",),
    "plan.presets": ("freeze_bottom_up", "only_biases", "only_norms", "thaw_top_down"),
    "plan.rules": ("Freeze", "OnThaw", "Optimize"),
    "plan.selectors": ("role", "select", "upto"),
    "run.fit": ("fit",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"frostline.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'frostline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
