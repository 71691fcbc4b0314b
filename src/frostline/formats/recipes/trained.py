"""A recipe's model with trained weights, ready to score, predict or export."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from frostline.codecs.weight_folders import weights_file
from frostline.engine.executor import Inputs
from frostline.formats.naming import KEPT, REFERENCE, network_in
from frostline.formats.recipes import networks
from frostline.formats.recipes.assembly import Assembly, assemble
from frostline.formats.recipes.document import Document
from frostline.formats.recipes.encoding import PICTURE_KEYS
from frostline.formats.recipes.recipe import Change, Recipe, absolute, open_recipe
from frostline.formats.recipes.sets import named_classes, open_sets
from frostline.formats.recipes.weights import load_whole
from frostline.plan.seeding import seeded

_OF_THE_WEIGHTS = (
    *PICTURE_KEYS,
    "tokens",
    "classes",
    "fingerprint",
    "seed",
    "limit",
    "valid_limit",
)


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    example: Inputs
    """A batch of two."""
    classes: list[str]
    preprocessing: dict[str, Any]
    save_native: Callable[[Path], None] | None = None


def open_trained(net: Path, weights: Path | None) -> Trained | Path:
    """`net` is a recipe, a model's name, or a run, whose final weights are then the default. If the
    model trains by its .cfg or .prototxt, that file says all the rest, and is the result."""
    recipe, weights = recipe_and_weights(net, weights)
    if network := network_of(recipe, net):
        return network
    assembly = with_weights(recipe, weights)
    save, pictures = assembly.model.save, assembly.encoding.pictures
    return Trained(
        assembly.model.module,
        assembly.example,
        list(assembly.classes or ()),
        asdict(pictures) if pictures else {"tokens": assembly.tokens} if assembly.tokens else {},
        save and (lambda path: save(path, pictures)),
    )


def recipe_and_weights(
    net: Path, weights: Path | None, data: Path | None = None
) -> tuple[Recipe, Path]:
    """Weights in a run's folder bring that run's classes, preprocessing and split, but never its
    code: what runs is what `net` names."""
    recipe, weights = open_recipe(net), weights_file(weights or net)
    beside = (folder / KEPT for folder in weights.absolute().parents[:2])
    if (kept := next(filter(Path.is_file, beside), None)) and not networks.trains_itself(recipe):
        own, theirs = recipe["data"], Document.read(kept).top.table("data")
        if "train" not in own and not REFERENCE.fullmatch(theirs.get("train", str, "a:b")):
            keys = [k for k, v in theirs.values.items() if not REFERENCE.fullmatch(str(v))]
        else:
            keys = [key for key in theirs.values if key in _OF_THE_WEIGHTS]
            keys += ["split"] if "split" in theirs and "valid" not in own else []
        recipe = recipe.changed(
            *(Change(f"data.{k}", theirs.values[k], theirs.where(k)) for k in keys)
        )
    if data and recipe.data.train is None:
        recipe = recipe.changed(Change("data.train", absolute(data), "--data"))
    return recipe, weights


def network_of(recipe: Recipe, net: Path) -> Path | None:
    """A run has its own copy."""
    if net.is_dir() and (copy := network_in(net)).name != KEPT:
        return copy
    return networks.file_of(recipe) if networks.trains_itself(recipe) else None


def with_weights(recipe: Recipe, weights: Path) -> Assembly:
    """The data is opened only if the recipe does not say what the model takes and gives."""
    classes, train = named_classes(recipe), None
    is_told = classes and ("size" in recipe["data"] or "tokens" in recipe["data"])
    if not is_told and recipe.data.train is not None:
        train, _, classes, _ = open_sets(recipe)
    with seeded(0):
        assembly = assemble(recipe, classes, train, is_blank=True)
    load_whole(assembly.model.module.eval(), weights)
    return assembly
