"""Make the `Job` that trains a recipe."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import nn

from frostline.codecs.error_list import ErrorList
from frostline.data.datasets.indexed import Numbers
from frostline.data.loader import Loader
from frostline.data.pipeline import Batch
from frostline.data.transforms.language import LanguageEncoder
from frostline.data.transforms.tokens import TokenEncoder
from frostline.data.transforms.words import WordEncoder
from frostline.engine.executor import Inputs
from frostline.engine.managed import ManagedEngine
from frostline.plan import selector_syntax
from frostline.plan.model_index import ModelIndex
from frostline.plan.planner import Planner
from frostline.plan.rules import Freeze, Rule
from frostline.plan.update_rules import Autocast, FrozenPrecision
from frostline.recipes.adapter_base import base_of_run
from frostline.recipes.adapters import describe_adapter
from frostline.recipes.class_weights import with_class_weights
from frostline.recipes.datasets import Splits, open_splits, with_reading
from frostline.recipes.defaults import with_defaults
from frostline.recipes.generation import AnswerSamples
from frostline.recipes.labelled_tokens import TokenCounts, with_labels
from frostline.recipes.lengths import RunLength
from frostline.recipes.model import PreparedModel, prepare, trace_calls
from frostline.recipes.networks import own_job, self_trained
from frostline.recipes.preprocessing import augmentation
from frostline.recipes.recipe import Override, Recipe
from frostline.recipes.resolved import as_text, resolve
from frostline.recipes.rules import RuleReader
from frostline.recipes.summary import understood
from frostline.recipes.tagging import entity_samples
from frostline.recipes.target_scale import with_target_scale, write_scaled
from frostline.recipes.tasks import loss_table, score_names, with_loss
from frostline.run.adapter_movement import UnmovedAdapters
from frostline.run.batches import IndexedBatches
from frostline.run.config import TrainConfig
from frostline.run.evaluation import Validation, report_samples
from frostline.run.job import Job
from frostline.run.samples import Sample, spread
from frostline.sources.registry import RUN_RECIPE
from frostline.tasks.base import Task

_INTERVALS = ("validate_every", "checkpoint_every")
_MOST_VALIDATIONS, _CHECKPOINT_EVERY, _PROBED_TOKENS = 10, 500, 8
_MOST_BATCHES_AS_ONE = 4  # Without a backward pass, this many need no more memory than one.


def job(
    recipe: Recipe,
    config: TrainConfig,
    kept: Sequence[str] = (),
    splits: Splits | None = None,
    valid_batch: int | None = None,
) -> Job:
    """The recipe has taken in the configuration's flags, apart from `steps`. `kept` has the classes
    of the run that is resumed. `splits` is the recipe's data, if that is open already, and
    `valid_batch` asks for another size of the batches in validation."""
    prepared = None
    if source := self_trained(recipe):
        recipe = recipe.changed(*recipe.pending)
        made, length = own_job(recipe, source, config)
        made = replace(made, best=recipe.train.best)
    else:
        splits = splits or open_splits(recipe, kept)
        recipe = with_reading(recipe, splits)
        base = None if config.first_step is None else base_of_run(config.out)
        prepared = prepare(
            recipe, splits.classes, splits.train, kept=base, defers=config.is_sharded
        )
        resumed = None if config.first_step is None else config.out
        recipe = with_target_scale(recipe, prepared, splits.train, resumed)
        recipe = recipe.changed(Override("data.fingerprint", splits.fingerprint, "the data"))
        splits, counts = usable_splits(prepared, splits)
        recipe, chosen = with_defaults(recipe, prepared, len(splits.train), resumed)
        length = run_length(recipe, len(splits.train))
        # This finds mistakes in the rules before the wait for the data.
        rules_for(recipe, length, prepared.model.module, prepared.model.rules)
        made = _task_job(recipe, prepared, splits, length, config.workers, valid_batch)
        lines, facts = understood(recipe, prepared, splits, counts)
        chosen = [*describe_adapter(recipe, prepared.model), *chosen]
        made = replace(made, notes=[*lines, _describe(recipe, prepared), *chosen], facts=facts)
    train = recipe["train"]
    every: dict[str, Any] = {key: length.updates(train, key) for key in _INTERVALS if key in train}
    for key in (key for key, updates in every.items() if not updates):
        raise train.error(key, f'{key} must be above 0. For once at the end, write "100%".')
    made = replace(
        made,
        rules=rules_for(recipe, length, made.model, made.rules),
        phases=_phase_cycle(recipe),
        last_step=min(length.total, config.steps or length.total),
        patience=recipe.train.patience,
        files={**made.files, RUN_RECIPE: as_text(resolve(recipe, prepared))},
        sources={**made.sources, "recipe": recipe.document.name},
        **every,
    )
    if made.base and made.last_step:
        made = replace(made, after_update=UnmovedAdapters(made.model, made.last_step))
    for key in ("best", "patience", "validate_every"):
        if key in train and made.validate is None:
            raise train.error(key, f"{key} needs a validation set. Give one, or remove this.")
    if made.patience and not made.validate_every:
        raise train.error("patience", "patience counts validations. Add validate_every.")
    return made


def usable_splits(prepared: PreparedModel, splits: Splits) -> tuple[Splits, list[TokenCounts]]:
    """Return the sets without their samples that have no token to learn, if the task has such."""
    if not (encoder := prepared.collator.encoder):
        return splits, []
    train, counts = with_labels(encoder, splits.train, prepared.model.token_limit)
    if splits.valid is None:
        return splits._replace(train=train), [counts]
    valid, more = with_labels(encoder, splits.valid, prepared.model.token_limit)
    return splits._replace(train=train, valid=valid), [counts, more]


def run_length(recipe: Recipe, samples: int) -> RunLength:
    epoch = -(-samples // (recipe.train.batch * recipe.train.accumulate))
    return RunLength(recipe.train.steps or epoch * (recipe.train.epochs or 1), epoch)


def rules_for(
    recipe: Recipe, length: RunLength, model: nn.Module, first: Sequence[Rule] = ()
) -> list[Rule]:
    """Return the `first` rules and the recipe's, checked against the model and each other."""
    top, model_index, precision = recipe.document.top, ModelIndex(model), recipe.train.precision
    rules = [*first, *RuleReader(length, model_index.name_index).rules(top)]
    rules += [Autocast(precision)] if precision != "float32" else []
    if recipe.train.frozen_precision != "float32":
        with recipe["train"].blaming("frozen_precision_on"):
            selector = selector_syntax.parse(recipe.train.frozen_precision_on or "*")
            selector.resolve(model_index.name_index)
        rules.append(FrozenPrecision(recipe.train.frozen_precision, selector))
    with top.blaming():
        planner = Planner(model_index, rules, 0)
        for step in planner.turning_points(0):
            frozen = planner.certain(step).frozen
            if step < length.total and frozen.keys() >= model_index.parameters.keys():
                reasons = (repr(rule) for rule in rules if isinstance(rule, Freeze))
                raise top.error(
                    None,
                    f"no parameter is left to train in update {step + 1}, because of "
                    f"{', '.join(reasons) or 'having none'}. Freeze less.",
                )
    return rules


def scoring_task(recipe: Recipe, prepared: PreparedModel, loader: Loader) -> tuple[Task, list[str]]:
    """Return the task with the loss that validation reports, and the names of its scores."""
    table, example = loss_table(recipe), loader.example()
    task = with_loss(prepared.task, table, prepared.loss_name)
    with table.running("loss", "computing the loss"):
        outputs, _ = trace_calls(prepared.model.module, example.inputs)
    return task, score_names(recipe, task, outputs, example.targets)


def _task_job(
    recipe: Recipe,
    prepared: PreparedModel,
    splits: Splits,
    length: RunLength,
    workers: int,
    valid_batch: int | None,
) -> Job:
    keys, module, errors = recipe.train, prepared.model.module, ErrorList()
    train = Loader(
        splits.train, prepared.collator, augmentation(recipe, prepared.collator), keys.seed
    )
    valid = Loader(splits.valid, prepared.collator) if splits.valid else None
    for loader in filter(None, (train, valid)):
        loader.check(errors)
    errors.require_none()
    weighted = with_class_weights(recipe, prepared.task, splits.train)
    for_training = partial(
        with_loss, weighted, usual=prepared.loss_name, smoothing=keys.label_smoothing
    )
    losses = {
        phase.get("name", str): for_training(phase if "loss" in phase else recipe["train"]).loss
        for phase in recipe.document.top.tables("phase")
    }
    task, scores = scoring_task(recipe, prepared, valid or train)
    if keys.best and keys.best.lstrip("+-") not in scores:
        raise recipe["train"].error("best", f"best should be one of {', '.join(scores)}.")
    best = keys.best or next(iter(scores), "")
    sign = {"min": "-", "max": "+"}.get({"loss": "min", **task.metrics}.get(best, ""))
    assert length.epoch
    epochs = 1 if keys.patience else -(-length.total // (length.epoch * _MOST_VALIDATIONS))
    is_counted, answers = weighted.count(train.example().targets) is not None, None
    if isinstance(encoder := prepared.collator.encoder, LanguageEncoder):
        answers = AnswerSamples(prepared.model, encoder, (valid or train).dataset)
    valid_batch = min(_MOST_BATCHES_AS_ONE * keys.batch, valid_batch or keys.batch)
    validation = Validation(task, valid.batches(valid_batch)) if valid else None
    write = base.write_rest if (base := prepared.model.base) else partial(write_scaled, prepared)
    return Job(
        model=module,
        rules=prepared.model.rules,
        batches=_batches(recipe, train, length.epoch, workers),
        loss=losses or for_training(loss_table(recipe)).loss,
        final_name="final.safetensors",
        write_final=lambda path, _: write(path, module.state_dict()),
        base=base,
        selection=task.selection,
        batch_weight=partial(_weight, weighted) if is_counted else None,
        probe=_probe(prepared),
        planned_step=length.total,
        validate=validation,
        confusion=validation.confusion if validation else lambda: None,
        validate_every=epochs * length.epoch if valid else None,
        best=sign + best if sign else keys.best,
        checkpoint_every=_CHECKPOINT_EVERY,
        before_training=answers.before_training if answers else None,
        samples=answers or partial(_samples, task, encoder, valid or train),
        sources={"model": recipe.model.source or "[layers]", "data": splits.train.source}
        | ({"valid_fingerprint": f"{splits.valid.fingerprint:014x}"} if splits.valid else {}),
    )


def _probe(prepared: PreparedModel) -> Inputs:
    """A language model's logits are so large that a few tokens must do."""
    if prepared.task.head != "language":
        return prepared.example
    return prepared.example.map(lambda tokens: tokens[:1, :_PROBED_TOKENS])


def _weight(task: Task, batch: Batch, *_: Any) -> float:
    return task.count(batch.targets) or 0


def _batches(recipe: Recipe, loader: Loader, epoch_length: int, workers: int) -> IndexedBatches:
    """Each epoch has an order of its own. Every update has the same number of samples, so an
    epoch's last update is filled from its first."""
    keys, views, count = recipe.train, recipe.augment.views, len(loader.dataset)
    samples = keys.batch * keys.accumulate

    @lru_cache(maxsize=2)
    def order(epoch: int) -> Numbers:
        shuffled = np.random.default_rng([keys.seed, epoch]).permutation(count)
        return np.resize(shuffled, epoch_length * samples)

    def make(step: int, places: range) -> Batch:
        epoch, within = divmod(step, epoch_length)
        positions = order(epoch)[within * samples :][places.start : places.stop].tolist()
        return loader.batch(positions, epoch % views if views else epoch)

    return IndexedBatches(
        with_replacement=False,
        make=make,
        samples=samples,
        batch=keys.batch,
        workers=workers if loader.allows_threads else 0,
        distinct=count if loader.is_fixed() else count * views if views else None,
    )


def _samples(
    task: Task, encoder: TokenEncoder | None, loader: Loader, engine: ManagedEngine
) -> list[Sample]:
    if isinstance(encoder, WordEncoder):
        return entity_samples(encoder, loader.dataset, engine)
    dataset, positions = loader.dataset, spread(len(loader.dataset))
    batch, keys = loader.batch(positions), dataset.keys[positions].tolist()
    shown = {n: (dataset.read(key)[0], Path(dataset.name(key)).name) for n, key in enumerate(keys)}
    return report_samples(task, batch, shown, engine)


def _phase_cycle(recipe: Recipe) -> list[str]:
    return [
        phase.get("name", str)
        for phase in recipe.document.top.tables("phase")
        for _ in range(phase.get("updates", Annotated[int, Field(ge=1, le=100_000)], 1))
    ]


def _describe(recipe: Recipe, prepared: PreparedModel) -> str:
    model, images, tokens = prepared.model, prepared.collator.images, prepared.collator.tokens
    count = sum(parameter.numel() for parameter in model.module.parameters())
    text = f"Model: {count:,} {'pretrained ' if model.is_pretrained else ''}parameters"
    text += (
        f", with its head at {', '.join(model.head)}" if model.head and model.is_pretrained else ""
    )
    text += f", for {tokens} tokens" if tokens else ""
    text += f", for pictures of {images.size[1]} x {images.size[0]}" if images else ""
    if model.is_pretrained is None and "pretrained" not in recipe["model"]:
        return f"{text}. It counts as untrained; if it is not, set model.pretrained=true."
    return f"{text}."
