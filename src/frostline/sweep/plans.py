"""List the plans that a sweep tries. Each is a recipe that differs only in what trains."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec

from torch import nn

from frostline.errors import FormatError
from frostline.plan.blocks import blocks
from frostline.plan.model_index import ModelIndex, lineage
from frostline.recipes.adapter_base import base_of_start
from frostline.recipes.networks import self_trained
from frostline.recipes.recipe import Override, Recipe
from frostline.recipes.rules import FREEZING_KINDS
from frostline.sources.registry import is_network_file

ORIGIN = "the sweep"
_VECTORS = "norm_scale", "norm_shift", "bias"


@dataclass(frozen=True)
class SweepPlan:
    name: str
    frozen: Sequence[str] = ()
    """These are selectors, as a recipe has them."""
    has_adapter: bool = False

    def recipe(self, common: Recipe, updates: int | None = None) -> Recipe:
        """Return the `common` recipe with this plan, and with its schedule fitted to `updates`."""
        recipe = copy.deepcopy(common)
        data, changes = recipe.document.data, []
        if self.has_adapter:
            changes += [] if "adapter" in data else [Override("adapter", {}, ORIGIN)]
        else:
            data.pop("adapter", None)
            if not recipe.declines_adapter:  # Only a base under an adapter can stay in halves.
                data.get("model", {}).pop("storage", None)
            recipe = replace(recipe, declines_adapter=not self.frozen)
            changes.append(Override("freeze", [{"select": one} for one in self.frozen], ORIGIN))
        if is_network_file(recipe.model.source or "") and not recipe.model.loader:
            changes.append(Override("model.keep_freezes", False, ORIGIN))
        if updates:
            data.get("train", {}).pop("epochs", None)
            changes.append(Override("train.steps", updates, ORIGIN))
        return recipe.changed(*changes)


HEAD, EVERYTHING = SweepPlan("head", ["~last(0)"]), SweepPlan("everything")


def require_no_plan(recipe: Recipe) -> None:
    top = recipe.document.top
    for kind in (kind for kind in FREEZING_KINDS if kind in top):
        raise top.error(
            kind,
            f"a sweep chooses what is frozen, so it takes no [[{kind}]]. Remove that, and any "
            "[[optimize]] and [[multiply]] that are not meant for every plan.",
        )
    for change in (change for change in recipe.pending if change.key.startswith("freeze.")):
        raise FormatError(f"{change.origin}: a sweep chooses what is frozen. Leave this out.")
    if base_of_start(recipe):
        raise recipe["model"].error(
            "weights",
            "these are an adapter's, and most plans have none. Merge it in with export --format "
            "native, and sweep the result.",
        )


def plans_for(recipe: Recipe, model: nn.Module) -> list[SweepPlan]:
    """Return the plans that suit the model, roughly from the quickest to the slowest."""
    index, found = ModelIndex(model), blocks(model)
    if not found:
        raise recipe["model"].error(
            "source", "this model has no layers before its head, so there is nothing to choose."
        )
    counts = [2**power for power in range((len(found) - 1).bit_length())]
    inside = [name for name in index.refs if not set(found).isdisjoint(lineage(name))]
    roles = {index.refs[name].role for name in inside}
    # Pretrained statistics score better than moving ones, but a detector's last layers have none.
    stored = ["role(statistic)"] if "statistic" in roles and not self_trained(recipe) else []
    plans = [HEAD]
    plans += [SweepPlan(f"last({count})", [f"~last({count})", *stored]) for count in counts]
    if vectors := [f"role({role})" for role in _VECTORS if role in roles]:
        plans.append(SweepPlan("norms and biases", [f"~(last(0) | {' | '.join(vectors)})"]))
    if _takes_adapter(recipe, map(model.get_submodule, found)):
        kind = recipe["adapter"].values.get("kind", "lora")
        plans.append(SweepPlan(str(kind).lower(), has_adapter=True))
    return [*plans, EVERYTHING]


def _takes_adapter(recipe: Recipe, found: Iterable[nn.Module]) -> bool:
    """LoRA saves little on convolutions, so a network of those gets it only on request."""
    if recipe.declines_adapter or self_trained(recipe):
        return False
    if "adapter" in recipe.document.top:
        return True
    inside = (parameter for block in found for parameter in block.parameters())
    sizes = [(parameter.ndim, parameter.numel()) for parameter in inside]
    in_matrices = sum(size for ndim, size in sizes if ndim == 2)
    return 2 * in_matrices > sum(size for _, size in sizes) and find_spec("peft") is not None
