"""Choose what a recipe leaves open: how long to train, what to freeze, and with which optimizer.

A pretrained model trains its head and its last stage. The rest stays frozen, and so cacheable.
Batch norm keeps its statistics. Sweeps showed that both of these score better than the usual
alternatives, which are to train the head alone at first and to let the statistics move.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from frostline._torch_compat import BatchNormBase
from frostline.plan.rules import Freeze
from frostline.recipes.kept_plan import CHOSEN, kept_plan, replayed
from frostline.recipes.last_stage import last_stage
from frostline.recipes.model import PreparedModel
from frostline.recipes.rates import (
    USUAL_RATE,
    adapter_rate,
    body_multiplier,
    head_rate,
    language_rate,
    multiplier,
    rounded,
)
from frostline.recipes.recipe import Override, Recipe
from frostline.recipes.rules import FREEZING_KINDS
from frostline.sources.registry import RUN_RECIPE
from frostline.tasks.classification import ClassificationTask

_SMOOTHING, _MANY_SAMPLES = 0.1, 20_000
_ABOUT_THAW = re.compile(r"on_thaw\b|freeze\.[1-9]")
CHOICES_HEADING = "Chosen for this run:"
Choice = tuple[dict[str, Any], str]
"""These are values by their dotted keys, and the words that tell the user of them."""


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
    return recipe.changed(*changes, *recipe.pending), [CHOICES_HEADING] * bool(words) + words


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


def _choices(recipe: Recipe, prepared: PreparedModel, samples: int) -> Iterator[Choice]:
    yield from _length(recipe, prepared, samples)
    if _has_optimizer(recipe):
        return
    if "adapter" in recipe.document.top:
        yield from _adapting(recipe, prepared)
    elif prepared.task.head == "language":
        yield _adamw(language_rate(recipe, prepared))
    elif prepared.model.is_pretrained and prepared.model.head:
        yield from _fine_tuning(recipe, prepared)
    else:
        yield _adamw(USUAL_RATE)


def _length(recipe: Recipe, prepared: PreparedModel, samples: int) -> Iterator[Choice]:
    train, is_language = recipe["train"], prepared.task.head == "language"
    usual = 8 if is_language else 16 if samples < 400 else 32
    batch = recipe.train.batch if "batch" in train else min(samples, usual)
    yield {"train.batch": batch} if "batch" not in train else {}, ""
    if "epochs" in train or "steps" in train:
        return
    if is_language:
        epochs = 3 if samples < _MANY_SAMPLES else 1
    else:
        if not prepared.model.is_pretrained:
            least, most, updates = 10, 60, 600
        elif prepared.collator.tokens:
            least, most, updates = 4, 20, 600
        else:
            least, most, updates = 6 if samples < _MANY_SAMPLES else 4, 20, 200
        epochs = max(least, min(most, 2 * round(updates * batch / samples / 2)))
    yield {"train.epochs": epochs}, f"{epochs} epoch{'s' * (epochs > 1)}, in batches of {batch}"


def _adamw(lr: float, warm_up: str = "3%") -> Choice:
    rule = {"optimizer": "AdamW", "lr": lr, "schedule": {"kind": "cosine", "warm_up": warm_up}}
    return {"optimize": [rule]}, f"AdamW at a rate of {lr}, falling along a cosine"


def _adapting(recipe: Recipe, prepared: PreparedModel) -> Iterator[Choice]:
    """PEFT has already said what trains. A new head has the rate that it would have without."""
    lr, head = adapter_rate(prepared), " | ".join(prepared.model.head)
    yield _adamw(lr)
    if prepared.task.head == "language" or not head:
        return
    yield from _smoothing(recipe, prepared)
    if "multiply" not in recipe.document.top and (factor := rounded(head_rate(prepared) / lr)) > 1:
        yield (
            {"multiply": [{"select": head, "lr": factor}]},
            f"the head at {factor} times that rate",
        )


def _fine_tuning(recipe: Recipe, prepared: PreparedModel) -> Iterator[Choice]:
    top, model, is_text = recipe.document.top, prepared.model, bool(prepared.collator.tokens)
    lr, head = head_rate(prepared), " | ".join(model.head)
    yield _adamw(lr, "10%" if is_text else "3%")
    yield from _smoothing(recipe, prepared)
    if any(kind in top for kind in FREEZING_KINDS) or any(
        isinstance(r, Freeze) for r in model.rules
    ):
        if "multiply" not in top:
            body = body_multiplier(recipe, prepared, lr)
            slower = {"multiply": [{"select": f"~({head})", "lr": body}]}
            yield slower, f"whatever trains besides the head, at {body} times that rate"
    elif stage := last_stage(prepared):
        yield from _stages(recipe, prepared, stage, lr)
    else:
        yield {"freeze": [{"select": f"~({head})"}]}, "only the head trains"


def _smoothing(recipe: Recipe, prepared: PreparedModel) -> Iterator[Choice]:
    if _may_smooth(recipe, prepared) and "label_smoothing" not in recipe["train"]:
        yield {"train.label_smoothing": _SMOOTHING}, f"label smoothing of {_SMOOTHING}"


def _stages(
    recipe: Recipe, prepared: PreparedModel, names: list[str], lr: float
) -> Iterator[Choice]:
    model, stage = prepared.model, " | ".join(names)
    body = multiplier(map(model.module.get_submodule, names), lr)
    head = ", ".join(model.head)
    freezes = [{"select": f"~({' | '.join([*names, *model.head])})"}]
    more: dict[str, Any] = {"multiply": [{"select": stage, "lr": body}]}
    words = f"{', '.join(names)} too, at {body} times the rate"
    if prepared.collator.tokens or not _asks_for_thaw(recipe):
        lines = f"the head trains ({head})", words
    else:
        lines = f"first half: only the head trains ({head})", f"second half: {words}"
        freezes.append({"select": stage, "until": "50%"})
        more["on_thaw"] = [{"select": stage, "warmup_steps": "10%"}]
    modules = model.module.modules()
    has_statistics = any(isinstance(m, BatchNormBase) and m.track_running_stats for m in modules)
    yield {"freeze": freezes + [{"select": "role(statistic)"}] * has_statistics}, lines[0]
    yield {key: rule for key, rule in more.items() if key not in recipe.document.top}, lines[1]
    yield {}, f"all else stays frozen{', as do all statistics' * has_statistics}"


def _asks_for_thaw(recipe: Recipe) -> bool:
    """Return whether the user's settings are about a thaw, as that of `freeze.1` or `on_thaw`."""
    keys = (change.key for change in recipe.pending)
    return "on_thaw" in recipe.document.top or any(map(_ABOUT_THAW.match, keys))
