"""Make a recipe's task and its losses, and try them before any training."""

import copy
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline.recipes.document import Table
from frostline.recipes.recipe import Recipe
from frostline.tasks.base import Task
from frostline.tasks.losses import LOSSES, SelectableLossTask
from frostline.tasks.registry import TASKS
from frostline.tasks.regression import RegressionTask, TargetScale

SCALE_KEYS = "target_mean", "target_std"


def task_of(recipe: Recipe, classes: Sequence[str] | None) -> Task:
    """Return the task that the recipe names, or else the one that suits its data. A loss function
    of the user's is not imported yet, since predictions and exports do without it."""
    train, losses = recipe["train"], loss_table(recipe)
    if ":" in (recipe.train.task or ""):
        kind = train.subclass("task", Task)
    else:
        kind = resolve_name(train.choice("task", TASKS, "classify" if classes else "regress"))
    with train.running("task", "making the task"):
        task: Task = kind(classes)
    if ":" not in (recipe.train.task or "") and isinstance(task, SelectableLossTask):
        task.reads_only_logits = not any(
            ":" in table.get("loss", str, "") for table in _tables_with_losses(recipe)
        )
    if isinstance(task, SelectableLossTask):
        usual = task.loss_name if "task" in train else recipe.train.loss
        if isinstance(task, RegressionTask):
            task.names, task.scale = target_names(recipe), target_scale(recipe)
        task.choose_loss(losses.get("loss", str, usual), None)
    elif key := next((key for key in ("loss", "label_smoothing") if key in train), None):
        raise train.error(key, f"the task {recipe.train.task} has its own loss. Remove {key}.")
    for key in (key for key in SCALE_KEYS if key in recipe["data"]):
        if not (isinstance(task, RegressionTask) and task.has_distance_loss):
            raise recipe["data"].error(
                key, f"{key} is only for regress, with mse or l1. Remove it."
            )
    return task


def target_names(recipe: Recipe) -> list[str]:
    target = recipe.data.target or ()
    return [target] if isinstance(target, str) else list(target)


def target_scale(recipe: Recipe) -> TargetScale | None:
    mean, std = recipe.data.target_mean, recipe.data.target_std
    if mean is None and std is None:
        return None
    return TargetScale(np.atleast_1d(mean or 0.0).tolist(), np.atleast_1d(std or 1.0).tolist())


def loss_names(recipe: Recipe) -> set[str]:
    """Return the losses that [train] and the phases name."""
    return {one.get("loss", str).lower() for one in _tables_with_losses(recipe) if "loss" in one}


def loss_table(recipe: Recipe) -> Table:
    """Return the table whose loss is validated: [train], unless only a phase names a loss."""
    tables = _tables_with_losses(recipe)
    return next((table for table in tables if "loss" in table), tables[0])


def with_loss(task: Task, table: Table, usual: str, smoothing: float = 0) -> Task:
    """Return a copy of the task that has the table's `loss`, or else the usual one."""
    if not isinstance(task, SelectableLossTask):
        if "loss" in table:
            raise table.error("loss", "the recipe's task has its own loss. Remove this one.")
        return task
    name, function, task = table.get("loss", str, usual), None, copy.copy(task)
    if ":" in name:
        found = table.function("loss")
        function = found() if isinstance(found, type) else found
    else:
        table.choice("loss", LOSSES, usual)
    task.choose_loss(name, function, smoothing)
    return task


@torch.no_grad()
def score_names(recipe: Recipe, task: Task, outputs: Any, targets: Any) -> list[str]:
    """Try the task on a batch of two, so that a misfit shows now and at its line."""
    table, key = loss_table(recipe), "loss" if isinstance(task, SelectableLossTask) else "task"
    with table.running(key, "computing the loss"):
        if not isinstance(value := task.loss(outputs, targets), Tensor) or value.numel() != 1:
            raise table.error(key, "the loss must be a tensor of one value, the batch's mean.")
    with table.running(key, "computing the scores"):
        scores = task.summarize([task.measure(outputs, targets)], [2])
        return list({name: float(score) for name, score in scores.items()})


def _tables_with_losses(recipe: Recipe) -> list[Table]:
    return [recipe["train"], *recipe.document.top.tables("phase")]
