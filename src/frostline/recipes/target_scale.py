"""Standardise a regression's targets if they are far from unit scale, as prices and years are.

An optimizer moves a weight by about its rate, so a new head would never reach such values. An
export has the scale folded into its last layer, so targets are scaled only where that is possible.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from frostline.codecs.tensor_files import read_header, write_safetensors
from frostline.data.datasets.indexed import IndexedDataset
from frostline.engine.distributed.communicator import Communicator
from frostline.errors import warn
from frostline.plan.rng import seeded
from frostline.recipes.document import Document
from frostline.recipes.model import PreparedModel, trace_calls
from frostline.recipes.recipe import Override, Recipe
from frostline.recipes.tasks import SCALE_KEYS, loss_names, target_scale
from frostline.run.samples import spread
from frostline.run.saved_run import AVERAGE
from frostline.sources.registry import RUN_RECIPE
from frostline.tasks.regression import RegressionTask, TargetScale
from frostline.tensors.parts import flatten

_LARGEST, _NARROWEST, _MOST_READ = 5, 0.1, 256
_IN_HEADER = "target_scale"


def with_target_scale(
    recipe: Recipe, prepared: PreparedModel, train: IndexedDataset, resumed: Path | None
) -> Recipe:
    """Give the task its scale, and return the recipe with it. A run keeps the one that it began
    with, and so does its recipe, which is known by its fingerprint."""
    task, table = prepared.task, recipe["data"]
    if not isinstance(task, RegressionTask) or not task.has_distance_loss:
        return recipe
    if not task.scale:
        if resumed:
            found = Communicator.join().run_on_main("starting a run", lambda: _kept(resumed))
        else:
            is_open = "fingerprint" not in table and loss_names(recipe) <= {"mse", "l1"}
            found = _chosen(prepared, train) if is_open else {}
        recipe = recipe.changed(*(Override(f"data.{k}", v, "the data") for k, v in found.items()))
        task.scale = target_scale(recipe)
    if task.scale:
        key, layer = next(k for k in SCALE_KEYS if k in recipe["data"]), _output_layer(prepared)
        if layer is None or (layer.bias is None and any(task.scale.mean)):
            raise recipe["data"].error(
                key, f"{key} needs a model that ends with a Linear layer and its bias. Remove it."
            )
        if {len(task.scale.mean), len(task.scale.std)} - {1, len(layer.weight)}:
            raise recipe["data"].error(key, "give one mean and deviation, or one for each target.")
    return recipe


@torch.no_grad()
def fold_target_scale(prepared: PreparedModel) -> None:
    """Change the model's last layer, so that it gives the targets in their own units."""
    task = prepared.task
    if isinstance(task, RegressionTask) and task.scale and (layer := _output_layer(prepared)):
        mean, std = task.scale.like(layer.weight)
        layer.weight.mul_(std.view(-1, *[1] * (layer.weight.ndim - 1)))
        if layer.bias is not None:
            layer.bias.mul_(std).add_(mean)
        task.scale = None


def write_scaled(prepared: PreparedModel, path: Path, state: Mapping[str, Any]) -> None:
    """Write a run's final weights, with any scale in the header, so that a copy keeps it."""
    task = prepared.task
    scale = task.scale if isinstance(task, RegressionTask) else None
    write_safetensors(path, flatten(state), scale and {_IN_HEADER: scale._asdict()})


def follow_weights(prepared: PreparedModel, weights: Path) -> None:
    """Only a run's own files give standardised values. An export has the scale folded in."""
    if not isinstance(task := prepared.task, RegressionTask):
        return
    header = read_header(weights)
    if _IN_HEADER in header:
        task.scale = TargetScale(**header[_IN_HEADER])
    elif not header and weights.name != AVERAGE:
        task.scale = None


def _has_own_units(prepared: PreparedModel, scale: TargetScale) -> bool:
    """Return whether an output is too large for a standardised one, and suits the targets."""
    outputs = _outputs(prepared)
    mean, std = scale.like(outputs)
    return bool((outputs.abs() > ((outputs - mean) / std).abs().clamp(min=_LARGEST)).any())


def _kept(folder: Path) -> dict[str, list[float]]:
    if not (folder / RUN_RECIPE).is_file():
        return {}
    data = Document.read(folder / RUN_RECIPE).top.table("data").values
    return {key: data[key] for key in SCALE_KEYS if key in data}


def _chosen(prepared: PreparedModel, train: IndexedDataset) -> dict[str, list[float]]:
    if (values := _targets(train)) is None:
        return {}
    mean, std = values.mean(0), values.std(0)
    size = np.hypot(mean, std)
    if not ((size > _LARGEST) | ((std > 0) & (std < _NARROWEST))).any():
        return {}
    if (layer := _output_layer(prepared)) is None or len(layer.weight) != len(mean):
        return {}
    if _has_own_units(prepared, TargetScale(mean.tolist(), std.tolist())):
        return {}
    if layer.bias is None:
        if (abs(mean) > _LARGEST * std).any():
            warn(
                "This model's head has no bias, so it will be slow to learn targets that differ "
                f"little from their mean, {mean[0]:g}. Subtract that from them."
            )
        mean, std = 0 * mean, size
    pair = mean, np.where(std > 0, std, 1)
    return {k: [float(f"{x:.7g}") for x in own] for k, own in zip(SCALE_KEYS, pair, strict=True)}


def _targets(train: IndexedDataset) -> np.ndarray | None:
    """Return a row for each sample, or for some of them if they must be read for it."""
    if train.values is not None:
        return train.values[train.keys].reshape(len(train), -1).astype(float)
    with seeded(0):
        read = [train.read(int(train.keys[at]))[1] for at in spread(len(train), _MOST_READ)]
    rows = [np.atleast_1d(np.asarray(one)) for one in read]
    if len({row.shape for row in rows}) > 1 or rows[0].ndim > 1 or rows[0].dtype.kind not in "fiu":
        return None
    return values if np.isfinite(values := np.stack(rows).astype(float)).all() else None


def _outputs(prepared: PreparedModel) -> Tensor:
    return prepared.task.logits(trace_calls(prepared.model.module, prepared.example)[0])


def _output_layer(prepared: PreparedModel) -> nn.Linear | nn.Conv2d | None:
    """Return the last layer, if scaling and shifting its output does the same to the model's."""
    module = prepared.model.module
    outputs, called = trace_calls(module, prepared.example)
    layers = (module.get_submodule(name) for name in reversed(called))
    if (last := next((m for m in layers if isinstance(m, nn.Linear | nn.Conv2d)), None)) is None:
        return None
    with last.register_forward_hook(lambda _, __, output: 3 * output - 7):
        changed = _outputs(prepared)
    is_last = torch.allclose(changed, 3 * prepared.task.logits(outputs) - 7, 1e-3, 1e-3)
    return last if is_last else None
