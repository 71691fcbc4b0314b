"""Record the base under an adapter, and build the very same one again."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from frostline.codecs.base_record import BASE, BaseRecord, digests_of, settings_of
from frostline.codecs.weight_folders import read_config
from frostline.engine.distributed.communicator import Communicator
from frostline.errors import FormatError
from frostline.plan.model_index import lineage
from frostline.plan.rng import seeded
from frostline.proof.names import usual_spelling
from frostline.recipes.adapter_config import KIND_KEYS, kind_of, shown
from frostline.recipes.adapters import choose_adapter, with_adapter
from frostline.recipes.networks import source_of
from frostline.recipes.new_tokens import with_old_rows_frozen
from frostline.recipes.recipe import Override, Recipe
from frostline.recipes.weights import load_whole, start_from
from frostline.sources.base import Model
from frostline.sources.experiment import NetworkSource
from frostline.tasks.base import Task
from frostline.tensors.parts import flatten

_OTHER_SEED = 2**31 - 19


class KeptBase(NamedTuple):
    record: BaseRecord
    holder: Path
    """The record is from this file of weights, or from the folder of this run, which resumes."""


def base_of_weights(path: Path) -> KeptBase | None:
    record = BaseRecord.in_weights(path)
    return KeptBase(record, path) if record else None


def base_of_run(folder: Path) -> KeptBase | None:
    data = Communicator.join().run_on_main("starting a run", partial(read_config, folder / BASE))
    return KeptBase(BaseRecord.of(data, folder / BASE), folder) if data else None


def base_of_start(recipe: Recipe) -> KeptBase | None:
    """Return the base of the recipe's starting weights, if those are an adapter's."""
    if recipe.model.weights is None:
        return None
    with recipe["model"].blaming("weights"):
        return base_of_weights(recipe["model"].path("weights"))


def with_kept_keys(recipe: Recipe, kept: KeptBase) -> Recipe:
    """Return the recipe with the record's keys. It may not contradict them: another `lora_alpha`,
    for one, would fit every tensor and compute something else."""
    record, holder = kept
    if recipe.declines_adapter:
        raise FormatError(
            f"{holder}: holds an adapter, but the recipe says adapter = false. Remove that; or "
            "merge the adapter in with export --format native, and start from the result."
        )
    theirs = {f"model.{key}": value for key, value in record.model.items()}
    theirs |= {f"adapter.{key}": value for key, value in record.adapter.items()}
    ours = {
        f"model.{key}": value
        for key, value in _model_keys(recipe).items()
        if key in recipe["model"]
    }
    ours |= {f"adapter.{key}": value for key, value in _adapter_keys(recipe).items()}
    if changes := [
        f"{key} was {shown(theirs[key]) if key in theirs else 'absent'} and is {shown(value)}"
        for key, value in ours.items()
        if theirs.get(key) != value and not (key.endswith("dropout") and holder.is_file())
    ]:
        raise FormatError(
            f"{holder}: holds another adapter than the recipe has: {'; '.join(changes)}. Undo the "
            "change, or start a new run from the base."
        )
    if record.revision and record.source == recipe.model.source and not recipe.model.revision:
        theirs["model.revision"] = record.revision
    left = (key for key in theirs if key not in ours)
    return recipe.changed(*(Override(key, theirs[key], str(holder)) for key in left))


def with_weights_and_adapter(
    recipe: Recipe,
    model: Model,
    task: Task,
    kept: KeptBase | None,
    is_blank: bool,
    build: Callable[[], Model] | None,
) -> Model:
    """Load the starting weights, and add any adapter. `build` makes the model once more."""
    table, source = recipe["model"], source_of(recipe)
    weights = None if isinstance(source, NetworkSource) else _base_weights(recipe, kept, is_blank)
    with table.blaming("weights"):
        is_filled = weights is not None and start_from(model, weights)
    if not choose_adapter(recipe, model, task, is_blank):
        if recipe.model.storage == "published":
            raise table.error("storage", "only a base under an adapter stays as it is published.")
        return with_old_rows_frozen(model)
    before = _digests(model, model)
    is_copied = kept.record.is_copied if kept else not (is_filled or model.is_published)
    if is_copied and build and not (kept or weights or is_blank or recipe.model.weights):
        with seeded(_OTHER_SEED):
            is_copied = _digests(build(), model) != before
    made = with_adapter(recipe, model, task)
    keys = {key: usual_spelling(key) for key in flatten(made.module.state_dict())}
    name = source.relocated(str) if source else "[layers]"
    record = BaseRecord(
        source=name,
        revision=model.revision,
        weights=str(weights.resolve()) if weights else None,
        model=_model_keys(recipe),
        adapter=_adapter_keys(recipe),
        is_copied=is_copied,
        sha256={key: before[usual] for key, usual in keys.items() if usual in before},
        files=settings_of(name),
    )
    if kept:
        kept.record.require_same(record.sha256, kept.holder, str(record))
        kept.record.warn_of_edits(record.files, kept.holder, name)
    if kept and kept.holder.is_dir():  # A run keeps its record, even if its base was moved.
        record = kept.record
    elif kept and is_copied:
        record = replace(record, sha256=kept.record.sha256)
    if not is_blank and (start := base_of_start(recipe)):
        with table.blaming("weights"):
            load_whole(made.module, start.holder, start.record, may_lack=model.head)
    return replace(made, base=record)


def _base_weights(recipe: Recipe, kept: KeptBase | None, is_blank: bool) -> Path | None:
    """Return the file whose values go in before any adapter does."""
    table = recipe["model"]
    if kept is None:
        return table.path("weights") if "weights" in table and not is_blank else None
    if kept.record.weights is None or kept.record.is_copied:
        return None
    path = Path(kept.record.weights)
    is_moved = not path.exists() and "weights" in table and not base_of_start(recipe)
    return table.path("weights") if is_moved else path


def _digests(made: Model, model: Model) -> dict[str, str]:
    """Return the digests of all that `made` has outside the head of `model`."""
    tensors, head = flatten(made.module.state_dict()), set(model.head)
    body = {usual_spelling(k): t for k, t in tensors.items() if head.isdisjoint(lineage(k))}
    return digests_of(body)


def _model_keys(recipe: Recipe) -> dict[str, object]:
    tokens = {"new_tokens": list(recipe.model.new_tokens)} if recipe.model.new_tokens else {}
    return {"storage": recipe.model.storage, **tokens}


def _adapter_keys(recipe: Recipe) -> dict[str, object]:
    table = recipe["adapter"]
    kind = {"kind": kind_of(table)} if any(key in table for key in KIND_KEYS) else {}
    return kind | dict(table.without(*KIND_KEYS).values)
