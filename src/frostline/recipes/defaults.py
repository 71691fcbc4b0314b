"""Choose what a recipe leaves open: how long to train, what to freeze, and with which optimizer.

A pretrained model trains its head first, so that a random head's gradients cannot disturb what it
knows (Kumar et al., 2022), and then also its last stage. The rest stays frozen, and so cacheable.
Batch norm keeps its statistics: a switch to those of the batch would undo what the head has learnt.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from frostline._torch_compat import BatchNormBase
from frostline.plan.model_index import lineage
from frostline.plan.rules import Freeze
from frostline.recipes.kept_plan import CHOSEN, kept_plan, replayed
from frostline.recipes.model import PreparedModel, trace_calls
from frostline.recipes.recipe import Override, Recipe
from frostline.sources.registry import RUN_RECIPE
from frostline.tasks.classification import ClassificationTask

_PLANS = ("freeze", "thaw_top_down", "freeze_bottom_up", "only_norms", "only_biases", "phase")
_LARGEST_STAGE, _THAWED = 0.4, 0.27
"""These are shares of the model's tensors. By values, a convolutional net's last stage would be
most of it."""


def with_defaults(
    recipe: Recipe, prepared: PreparedModel, samples: int, resumed: Path | None = None
) -> tuple[Recipe, list[str]]:
    """Return the recipe with the choices written in, and lines that tell the user of them."""
    kept = kept_plan(resumed, prepared.model.module) if resumed else {}
    if "optimize" in kept or (kept and _has_optimizer(recipe)):
        return _with_kept(recipe, prepared, kept)
    choices = list(_choices(recipe, prepared, samples))
    changes = [Override(key, value, CHOSEN) for made, _ in choices for key, value in made.items()]
    words = [f"  {text}" for _, text in choices if text]
    words += [f"  then changed by {change.origin}" for change in recipe.pending if words]
    return recipe.changed(*changes, *recipe.pending), ["Chosen for this run:"] * bool(words) + words


def _with_kept(
    recipe: Recipe, prepared: PreparedModel, kept: dict[str, Any]
) -> tuple[Recipe, list[str]]:
    """Take from the run whatever the recipe leaves open, so that its own keys are compared."""
    top, train = recipe.document.top, recipe["train"]
    given = {*top.values, *(f"train.{key}" for key in train.values)}
    given |= {"train.epochs"} if "steps" in train else set()
    given |= set() if _may_smooth(recipe, prepared) else {"train.label_smoothing"}
    if _has_optimizer(recipe):
        given |= kept.keys() - {"train.batch", "train.epochs"}
    taken = {key: value for key, value in kept.items() if key not in given}
    changes = [Override(key, value, CHOSEN) for key, value in taken.items()]
    changes += [replayed(change, taken) for change in recipe.pending]
    words = f"Kept as the run's {RUN_RECIPE} has them: {', '.join(taken)}."
    return recipe.changed(*changes), [words] * bool(taken)


def _has_optimizer(recipe: Recipe) -> bool:
    top = recipe.document.top
    return "optimize" in top or any("optimize" in phase for phase in top.tables("phase"))


def _may_smooth(recipe: Recipe, prepared: PreparedModel) -> bool:
    """Return whether the task is `classify`, with cross-entropy as its only loss."""
    tables = recipe["train"], *recipe.document.top.tables("phase")
    losses = {table.values.get("loss", "cross_entropy") for table in tables}
    return type(prepared.task) is ClassificationTask and losses == {"cross_entropy"}


def _choices(recipe: Recipe, prepared: PreparedModel, samples: int) -> Iterator[tuple[Any, str]]:
    top, train, model = recipe.document.top, recipe["train"], prepared.model
    batch = recipe.train.batch if "batch" in train else min(samples, 16 if samples < 400 else 32)
    yield {"train.batch": batch} if "batch" not in train else {}, ""
    if "epochs" not in train and "steps" not in train:
        least, updates = (6 if samples < 20_000 else 4, 200) if model.is_pretrained else (10, 600)
        epochs = max(least, min(updates // 10, 2 * round(updates * batch / samples / 2)))
        yield {"train.epochs": epochs}, f"{epochs} epochs, in batches of {batch}"
    if _has_optimizer(recipe):
        return
    has_plan = any(kind in top for kind in _PLANS)
    has_plan |= any(isinstance(rule, Freeze) for rule in model.rules)
    is_staged = model.is_pretrained and model.head and not has_plan
    modules = model.module.modules()
    has_statistics = any(isinstance(m, BatchNormBase) and m.track_running_stats for m in modules)
    lr, body = 0.003, 0.1 if has_statistics else 0.05
    schedule = {"kind": "cosine", "warm_up": "3%"}
    rule = {"optimizer": "AdamW", "lr": lr, "schedule": schedule}
    yield {"optimize": [rule]}, f"AdamW at a rate of {lr}, falling along a cosine"
    head = " | ".join(model.head)
    if is_staged and (stage := " | ".join(last_stage(prepared))):
        freezes = [{"select": f"~({stage} | {head})"}, {"select": stage, "until": "50%"}]
        freezes += [{"select": "role(statistic)"}] if has_statistics else []
        yield {"freeze": freezes}, f"first half: only the head trains ({', '.join(model.head)})"
        more = {
            "multiply": [{"select": stage, "lr": body}],
            "on_thaw": [{"select": stage, "warmup_steps": "10%"}],
        }
        words = f"second half: {stage.replace(' |', ',')} too, at {body} times the rate"
        yield {key: rule for key, rule in more.items() if key not in top}, words
        yield {}, f"all else stays frozen{', as do all statistics' * has_statistics}"
    elif is_staged:
        yield {"freeze": [{"select": f"~({head})"}]}, "only the head trains"
    elif model.is_pretrained and model.head and "multiply" not in top:
        slower = {"multiply": [{"select": f"~({head})", "lr": body / 2}]}
        yield slower, f"all but the head at {body / 2} times that rate"


def last_stage(prepared: PreparedModel) -> list[str]:
    """Return the last modules before the head, in the order of their calls, that hold about a
    quarter of the tensors."""
    module, head = prepared.model.module, set(prepared.model.head)
    body = [name for name, _ in module.named_parameters() if head.isdisjoint(lineage(name))]
    sizes = Counter(outer for name in body for outer in list(lineage(name))[1:] if outer)
    parents = {outer for name in (*head, *sizes) for outer in list(lineage(name))[1:]}
    around_head = {outer for name in head for outer in lineage(name)}
    too_large = {n for n, size in sizes.items() if size > _LARGEST_STAGE * len(body)} & parents
    stages: dict[str, None] = {}
    for called in trace_calls(module, prepared.example)[1]:
        inward = (
            n for n in reversed(list(lineage(called))) if n and n not in too_large | around_head
        )
        if (stage := next(inward, "")) in sizes:
            stages.setdefault(stage)
    chosen: list[str] = []
    for stage in reversed(stages):
        held = sum(sizes[name] for name in chosen)
        is_real = any(p.ndim > 1 for n in chosen for p in module.get_submodule(n).parameters())
        if is_real and held + sizes[stage] > _THAWED * len(body):
            return chosen
        chosen.insert(0, stage)
    return []
