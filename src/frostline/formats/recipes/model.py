"""A model, whatever its source, with what it says about its own input and output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from frostline.data.labelled.pictures import Preparation
from frostline.errors import PlanError
from frostline.plan.rules import Rule


@dataclass(frozen=True, kw_only=True)
class Model:
    module: nn.Module
    pictures: Preparation | None = None
    """Its own preprocessing."""
    tokenizer: Any = None
    head: Sequence[str] = ()
    """The modules that are new, or that give the classes' scores."""
    is_pretrained: bool = False
    gives_probabilities: bool = False
    rules: Sequence[Rule] = ()
    """What its own file says about freezing."""
    save: Callable[[Path, Preparation | None], None] | None = None
    """In its own format."""

    def logits(self, outputs: Any) -> Tensor:
        """Of several outputs, those named `logits`, or else the first."""
        while not isinstance(outputs, Tensor):
            if isinstance(outputs, Mapping) and outputs:
                outputs = outputs.get("logits", next(iter(outputs.values())))
            elif isinstance(outputs, tuple | list) and outputs:
                outputs = outputs[0]
            else:
                raise PlanError(f"the model gives a {type(outputs).__name__}, and not a tensor.")
        scores = outputs.float()
        if scores.ndim > 2 and scores[:1].numel() == scores.shape[1]:
            scores = scores.flatten(1)
        return scores.clamp(min=1e-37).log() if self.gives_probabilities else scores


def linear_layers(module: nn.Module) -> dict[str, nn.Linear]:
    return {name: m for name, m in module.named_modules() if isinstance(m, nn.Linear)}
