"""Train neural networks with exact control over what changes.

The names in `__all__` are the public surface; apart from `schedules`, `caffe2` and the modules
`lightning`, `mlflow`, `transformers` and `wandb` of `integrations`, submodules are private. They
are imported on first use, so that `frostline --help` does not wait for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from frostline import schedules
    from frostline.engine.engine import Engine
    from frostline.errors import FrostlineError, FrostlineWarning, FrozenChangedError
    from frostline.fast.cache.settings import Cache
    from frostline.nn.clock import Clock
    from frostline.nn.dropblock import DropBlock
    from frostline.nn.graph import Graph
    from frostline.nn.residual import Residual
    from frostline.plan.adaptive_rules import FreezeSettled, SampleBlocks
    from frostline.plan.blocks import blocks
    from frostline.plan.forward_rules import AddDropBlock, StochasticDepth, StopGradient
    from frostline.plan.optimizers import (
        SGD,
        AdaDelta,
        AdaGrad,
        Adam,
        AdamW,
        RMSProp,
        Torch,
        YellowFin,
    )
    from frostline.plan.phases import Phase
    from frostline.plan.presets import (
        freeze_bottom_up,
        layerwise_decay,
        only_biases,
        only_norms,
        thaw_top_down,
    )
    from frostline.plan.rules import Freeze, Optimize
    from frostline.plan.selectors import last, role, select, upto
    from frostline.plan.update_rules import (
        EMA,
        Autocast,
        Clip,
        FrozenPrecision,
        LossScale,
        Multiply,
        OnThaw,
    )
    from frostline.proof.audit.contexts import assert_frozen, audit
    from frostline.run.fit import fit
    from frostline.run.observers import Observer
    from frostline.sources.base import ModelSource
    from frostline.sources.loading import load
    from frostline.tasks.base import Task

__version__ = "0.1.0"

__all__ = [
    "EMA",
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "AdamW",
    "AddDropBlock",
    "Autocast",
    "Cache",
    "Clip",
    "Clock",
    "DropBlock",
    "Engine",
    "Freeze",
    "FreezeSettled",
    "FrostlineError",
    "FrostlineWarning",
    "FrozenChangedError",
    "FrozenPrecision",
    "Graph",
    "LossScale",
    "ModelSource",
    "Multiply",
    "Observer",
    "OnThaw",
    "Optimize",
    "Phase",
    "RMSProp",
    "Residual",
    "SampleBlocks",
    "StochasticDepth",
    "StopGradient",
    "Task",
    "Torch",
    "YellowFin",
    "assert_frozen",
    "audit",
    "blocks",
    "fit",
    "freeze_bottom_up",
    "last",
    "layerwise_decay",
    "load",
    "only_biases",
    "only_norms",
    "role",
    "schedules",
    "select",
    "thaw_top_down",
    "upto",
]

_HOMES = {
    "engine.engine": ("Engine",),
    "errors": ("FrostlineError", "FrostlineWarning", "FrozenChangedError"),
    "sources.loading": ("load",),
    "fast.cache.settings": ("Cache",),
    "nn.clock": ("Clock",),
    "nn.dropblock": ("DropBlock",),
    "nn.graph": ("Graph",),
    "nn.residual": ("Residual",),
    "plan.adaptive_rules": ("FreezeSettled", "SampleBlocks"),
    "plan.blocks": ("blocks",),
    "plan.forward_rules": ("AddDropBlock", "StochasticDepth", "StopGradient"),
    "plan.optimizers": (
        "SGD",
        "Adam",
        "AdamW",
        "AdaDelta",
        "AdaGrad",
        "RMSProp",
        "Torch",
        "YellowFin",
    ),
    "plan.phases": ("Phase",),
    "plan.presets": (
        "freeze_bottom_up",
        "layerwise_decay",
        "only_biases",
        "only_norms",
        "thaw_top_down",
    ),
    "plan.rules": ("Freeze", "Optimize"),
    "plan.selectors": ("last", "role", "select", "upto"),
    "plan.update_rules": (
        "EMA",
        "Autocast",
        "Clip",
        "FrozenPrecision",
        "LossScale",
        "Multiply",
        "OnThaw",
    ),
    "proof.audit.contexts": ("assert_frozen", "audit"),
    "run.fit": ("fit",),
    "run.observers": ("Observer",),
    "sources.base": ("ModelSource",),
    "tasks.base": ("Task",),
}


def __getattr__(name: str) -> Any:
    if name == "schedules":
        return import_module("frostline.schedules")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"frostline.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'frostline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
