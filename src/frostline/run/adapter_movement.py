"""Name the adapters that training does not move, as when the model never calls their layer."""

from collections.abc import Mapping

from torch import nn

from frostline.engine.managed import ManagedEngine
from frostline.errors import some, warn
from frostline.proof.names import split_adapter, usual_spelling
from frostline.tensors.changes import ChangeTracker
from frostline.tensors.digests import whole_checksum

_ENOUGH, _USUAL = 3, 10
"""A warm-up starts at a rate of 0, and LoRA's A has no gradient until its B has moved."""


class UnmovedAdapters:
    """Looks after the tenth update and after the last. It only reads."""

    def __init__(self, model: nn.Module, last_step: int) -> None:
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._layers = {
            name: parts[0] or parts[1]
            for name in trained
            if (parts := split_adapter(usual_spelling(name)))
        }
        self._start = ChangeTracker[str](whole_checksum, ((n, trained[n]) for n in self._layers))
        self._steps = {_USUAL, last_step}

    def __call__(self, engine: ManagedEngine, scores: Mapping[str, float]) -> None:
        if (steps := engine.steps) not in self._steps or steps < _ENOUGH:
            return
        plans = [engine.planner.certain(step) for step in range(steps - _ENOUGH, steps)]
        free = [name for name in self._layers if not any(name in plan.frozen for plan in plans)]
        moved = set(self._start.changed(engine.model_index.tensors(free)))
        unmoved = dict.fromkeys(self._layers[name] for name in free if name not in moved)
        self._layers = {n: layer for n, layer in self._layers.items() if layer not in unmoved}
        if unmoved:
            warn(
                f"After {steps} updates, the adapter of {some(unmoved, 8)} has not moved. The loss "
                "may not depend on it: check adapter.target_modules, and the learning rate."
            )
