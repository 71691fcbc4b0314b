"""Read `train.class_weights`. They apply to the training loss, and not to any score."""

import copy

import numpy as np

from frostline.data.datasets.indexed import IndexedDataset
from frostline.errors import nearest
from frostline.recipes.recipe import Recipe
from frostline.recipes.tasks import loss_names
from frostline.tasks.base import Task
from frostline.tasks.classification import ClassificationTask


def with_class_weights(recipe: Recipe, task: Task, train: IndexedDataset) -> Task:
    """Return the task to train with. A class that a table leaves out has the weight 1."""
    if (given := recipe.train.class_weights) is None:
        return task
    table, key, classes = recipe["train"], "class_weights", list(task.classes or ())
    is_plain = loss_names(recipe) <= {"cross_entropy"}
    if not isinstance(task, ClassificationTask) or train.labels is None or not is_plain:
        raise table.error(key, f"{key} is only for classify, with cross_entropy. Remove it.")
    counts = np.bincount(train.labels, minlength=len(classes))
    if isinstance(given, str):
        weights = (len(train) / (np.count_nonzero(counts) * counts.clip(1))).tolist()
    elif isinstance(given, dict):
        for name in (name for name in given if name not in classes):
            raise table.error(
                key, f'there is no class "{name}". Nearest: {nearest(name, classes)}.'
            )
        weights = [given.get(name, 1.0) for name in classes]
    elif len(weights := list(given)) != len(classes):
        raise table.error(
            key, f"{key} has {len(weights)} weights for {len(classes)} classes. Give one for each."
        )
    if not counts @ weights:
        raise table.error(key, "every training sample has the weight 0. Give a class more.")
    task = copy.copy(task)
    task.class_weights = weights
    return task
