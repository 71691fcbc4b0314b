"""Find a recipe's source, and train a network file by its own settings under a recipe's rules.

With its own kind of data, a .data file or a solver's, such a file trains as it would without a
recipe. With any other data it is an image classifier like the rest.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from frostline.codecs.error_list import ErrorList
from frostline.plan.rules import Freeze, Rule
from frostline.recipes.lengths import RunLength
from frostline.recipes.recipe import Recipe
from frostline.run.config import TrainConfig
from frostline.run.job import Job
from frostline.sources.base import ModelSource
from frostline.sources.experiment import NetworkSource
from frostline.sources.registry import is_network_file, open_network_file, source_class

_FILE_DECIDES = {
    "model": ("pretrained", "head", "arguments", "outputs"),
    "train": ("epochs", "batch", "accumulate", "task", "loss", "label_smoothing"),
}
_RECIPE_DECIDES = {"data": ("train",), "augment": ("views",)}


def source_of(recipe: Recipe) -> ModelSource | None:
    """Return None if the model is written in the recipe, as [layers]."""
    table, name = recipe["model"], recipe.model.source
    if name is None:
        return None
    if recipe.model.loader is None and is_network_file(name):
        return open_network(recipe, table.path("source"))
    kind = table.subclass("loader", ModelSource) if recipe.model.loader else source_class(name)
    if kind is None:
        raise table.error(
            "source",
            f'"{name}" is no model. Write "timm:{name}", "hf:{name}", '
            '"package.module:function", or the path of a .cfg or .prototxt.',
        )
    with table.running("loader", "making the source"):
        return kind(name, recipe.document.folder)


def open_network(recipe: Recipe, path: Path) -> NetworkSource:
    """Open a network file, with the recipe's modules for its Python layers."""
    table = recipe["model"].table("python_layers")
    modules = {name: table.function(name) for name in table.values}
    return open_network_file(path).with_python_layers(modules)


def self_trained(recipe: Recipe) -> NetworkSource | None:
    """Return the recipe's network file, if that says how it is trained."""
    source = source_of(recipe)
    if isinstance(source, NetworkSource) and source.trains_itself(recipe.data.train):
        return source
    return None


def own_job(recipe: Recipe, source: NetworkSource, config: TrainConfig) -> tuple[Job, RunLength]:
    """The job starts at update 0, whatever its weights have seen, so that lengths count from 0."""
    name, errors = source.path.name, ErrorList()
    unused = [(table, key) for table, keys in _FILE_DECIDES.items() for key in keys]
    for table, keys in _RECIPE_DECIDES.items():
        unused += [(table, key) for key in recipe[table].values if key not in keys]
    for table, key in unused:
        if key in recipe[table] and not (key == "valid" and source.takes_valid):
            remedy = "Give steps" if key == "epochs" else "Remove it here"
            errors.add(
                str(recipe[table].error(key, f"{name} and its data decide {key}. {remedy}."))
            )
    errors.require_none()
    job = source.job(
        replace(
            config,
            net=source.path,
            data=recipe["data"].path("train") if "train" in recipe["data"] else None,
            valid=recipe["data"].path("valid") if "valid" in recipe["data"] else None,
            weights=recipe["model"].path("weights") if "weights" in recipe["model"] else None,
            views=recipe.augment.views,
            freeze=(),
            steps=None,
            clear=True,
        )
    )
    if not (total := recipe.train.steps or job.planned_step):
        raise recipe["train"].error(None, f"{name} sets no end. Give [train] steps.")
    job = replace(job, rules=kept_rules(recipe, job.rules), planned_step=total)
    return job, RunLength(total, None)


def kept_rules(recipe: Recipe, rules: Sequence[Rule]) -> list[Rule]:
    return [rule for rule in rules if recipe.model.keep_freezes or not isinstance(rule, Freeze)]
