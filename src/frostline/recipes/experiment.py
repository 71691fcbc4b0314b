"""Open what a command's NET names, and carry out the commands for a recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from frostline.codecs.error_list import ErrorList
from frostline.codecs.weight_folders import weights_file
from frostline.data.loader import Loader
from frostline.data.requests import Item, Request
from frostline.data.transforms.language import LanguageEncoder
from frostline.data.transforms.words import WordEncoder
from frostline.engine.distributed.communicator import Communicator
from frostline.errors import FormatError
from frostline.plan.rng import seeded
from frostline.recipes.adapter_base import base_of_weights
from frostline.recipes.adapter_export import adapter_export
from frostline.recipes.adapters import describe_adapter
from frostline.recipes.datasets import named_classes, open_splits, split_to_score, with_reading
from frostline.recipes.defaults import with_defaults
from frostline.recipes.generation import prompt_batches
from frostline.recipes.job import job, rules_for, run_length, scoring_task, usable_splits
from frostline.recipes.labelled_tokens import with_labels
from frostline.recipes.model import PreparedModel, prepare
from frostline.recipes.moved import read_recipe
from frostline.recipes.networks import open_network, self_trained, source_of
from frostline.recipes.predicting import image_batches, text_batches, with_columns
from frostline.recipes.preprocessing import IMAGE_KEYS, TEXT_KEYS
from frostline.recipes.recipe import Override, Recipe, absolute, configured_recipe, with_run_options
from frostline.recipes.resolved import kept_padding, kept_reading, require_same
from frostline.recipes.summary import check_texts, marked_sample, understood
from frostline.recipes.tagging import entity_batches
from frostline.recipes.target_scale import fold_target_scale, follow_weights
from frostline.recipes.tasks import SCALE_KEYS
from frostline.recipes.weights import load_whole
from frostline.run.config import TrainConfig
from frostline.run.job import Job
from frostline.run.samples import spread
from frostline.sources.experiment import (
    Experiment,
    Exportable,
    Inference,
    NativeFormat,
    NetworkSource,
    OnnxModel,
    Setup,
)
from frostline.sources.registry import (
    RUN_RECIPE,
    is_network_file,
    is_recipe,
    model_file_of,
    open_network_file,
)
from frostline.sources.user_code import REFERENCE
from frostline.tasks.base import Summary
from frostline.tasks.registry import TASKS

_ASSUMED_SAMPLES = 1000
_KEYS_OF_WEIGHTS = (
    *(*IMAGE_KEYS, *TEXT_KEYS, *SCALE_KEYS),
    *("classes", "fingerprint", "seed", "limit", "valid_limit", "inputs", "target", "split_column"),
)


def open_experiment(config: TrainConfig) -> Experiment:
    """A network file gets an empty recipe around it, if it is asked what only a recipe can do."""
    net, data = config.net, config.data
    if is_recipe(net) or config.needs_recipe:
        return RecipeExperiment(config)
    source = open_network_file(net)
    needs_recipe = data is not None and is_network_file(net) and not source.takes_data(data)
    needs_recipe |= config.valid is not None and not source.takes_valid
    return RecipeExperiment(config) if needs_recipe else source


def open_trained(
    net: Path, weights: Path | None, inputs: Sequence[str] = (), target: str | None = None
) -> tuple[Experiment, Path]:
    """Return the experiment and its weights. A run's folder stands for both."""
    if weights is None and str(net).startswith(("hf:", "timm:")):
        raise FormatError(
            f"{net}: has no trained weights from frostline. Give the folder of the run that "
            "trained it, or add --weights FILE. An export is for its own library to load."
        )
    if weights is None and not net.is_dir():
        raise FormatError(
            f"{net}: describes a network but has no trained weights, so it would run with random "
            "ones. Add --weights FILE, or give a run's folder."
        )
    described = model_file_of(net) if net.is_dir() and not is_recipe(net) else net
    if described != net and (inputs or target):
        raise FormatError(f"{net}: this network reads no table. Omit --inputs and --target.")
    config = TrainConfig(net=described, inputs=inputs, target=target)
    return open_experiment(config), weights_file(weights or net)


class RecipeExperiment(Experiment):
    def __init__(self, config: TrainConfig) -> None:
        self._net, self._recipe = config.net, configured_recipe(config)

    def complete(self, config: TrainConfig) -> TrainConfig:
        return with_run_options(config, self._recipe)

    def job(self, config: TrainConfig) -> Job:
        recipe, classes = self._recipe, list[str]()
        if config.first_step is not None:
            read = partial(kept_reading, config.out)
            kept = Communicator.join().run_on_main("starting a run", read)
            classes = kept.pop("classes", [])
            if self_trained(recipe):
                kept.pop("split_column", None)
            recipe = _with_data_keys(recipe, kept)
        made = job(recipe, config, classes)
        if config.first_step is not None:
            require_same(config.out, made.files[RUN_RECIPE])
        return made

    def check(self, config: TrainConfig) -> Summary:
        made = self.job(config)
        lines = [
            *made.notes,
            *marked_sample(made.facts),
            f"{self._net}: {len(made.rules)} rules, for {made.last_step:,} updates.",
        ]
        parameters = sum(parameter.numel() for parameter in made.model.parameters())
        return "\n".join(lines), {"steps": made.last_step, "parameters": parameters, **made.facts}

    def setup(self, config: TrainConfig) -> Setup:
        """This needs no data, unless the network trains by its own file."""
        recipe = self._recipe
        if self_trained(recipe):
            made = self.job(config)
            return Setup(made.model, made.rules, made.probe)
        splits = open_splits(recipe) if recipe.data.train else None
        recipe = with_reading(recipe, splits) if splits else recipe
        classes, train = (splits.classes, splits.train) if splits else (named_classes(recipe), None)
        prepared = prepare(recipe, classes, train)
        splits, counts = usable_splits(prepared, splits) if splits else (None, [])
        samples = len(splits.train) if splits else _ASSUMED_SAMPLES
        recipe, chosen = with_defaults(recipe, prepared, samples)
        model = prepared.model
        chosen = [*describe_adapter(recipe, model), *chosen]
        rules = rules_for(recipe, run_length(recipe, samples), model.module, model.rules)
        assumed = [f"There is no data, so {samples:,} samples are assumed."]
        data = understood(recipe, prepared, splits, counts)[0] if splits else assumed
        example, notes = prepared.example.map(lambda x: x[:1]), [*data, *chosen]
        if splits and prepared.collator.tokens:
            positions = spread(samples, recipe.train.batch)
            batch, targets, *_ = Loader(splits.train, prepared.collator).batch(positions)
        elif encoder := prepared.collator.encoder:
            batch, targets = prepared.example, encoder.batch(*encoder.examples())[1]
        else:
            batch, targets = example, None
        select = prepared.task.selection(targets)
        return Setup(model.module, rules, example, notes, batch=batch, select=select)

    def for_evaluation(self, weights: Path, data: Path | None) -> Inference:
        if network := self._network():
            for key in {"inputs", "target"} & self._recipe["data"].values.keys():
                raise self._recipe["data"].error(key, f"{network.name} reads no table. Omit this.")
            if data is None and not network.names_its_data and self._recipe.data.train:
                data = self._recipe["data"].path("valid" if self._recipe.data.valid else "train")
            return network.for_evaluation(weights, data)
        recipe, errors = self._recipe_for(weights), ErrorList()
        if data and recipe.data.train is None:
            recipe = recipe.changed(Override("data.train", absolute(data), "--data"))
        prepared = _with_weights(recipe, weights)
        dataset = split_to_score(recipe, data, prepared.task.classes)
        if encoder := prepared.collator.encoder:
            dataset, _ = with_labels(encoder, dataset, prepared.model.token_limit)
        loader = Loader(dataset, prepared.collator)
        loader.check(errors)
        errors.require_none()
        check_texts(prepared, loader.dataset)
        task, _ = scoring_task(recipe, prepared, loader)
        return Inference(prepared.model.module, task, loader.batches(recipe.train.batch))

    def for_prediction(self, weights: Path, files: Sequence[Path], names: Path | None) -> Inference:
        return self.for_request(weights, Request(paths=files), names)[0]

    def for_request(
        self, weights: Path, request: Request, names: Path | None
    ) -> tuple[Inference, Sequence[Item]]:
        if network := self._network():
            return network.for_request(weights, request, names)
        recipe = self._recipe_for(weights)
        if names:
            recipe = recipe.changed(Override("data.classes", str(names.absolute()), "--names"))
        prepared, size = _with_weights(recipe, weights), recipe.train.batch
        request, task = with_columns(request, recipe), prepared.task
        if images := prepared.collator.images:
            batches = image_batches(images, items := request.images(), size)
        elif isinstance(encoder := prepared.collator.encoder, LanguageEncoder):
            items = request.prompts()
            task, batches = prompt_batches(prepared.model, encoder, items, request, size)
        elif isinstance(encoder, WordEncoder):
            items = request.texts(may_be_words=True)
            task, batches = entity_batches(
                prepared.model, task.classes, encoder, items, request.tokens, size
            )
        elif prepared.collator.tokenize:
            batches = text_batches(prepared, items := request.texts(), size, request.tokens)
        else:
            raise FormatError(
                f"{self._net}: this model takes its own kind of input. Use it from Python."
            )
        module = prepared.model.module
        return Inference(module, task, batches, unit="pictures" if images else "texts"), items

    def for_export(self, weights: Path) -> Exportable:
        if network := self._network():
            found = network.for_export(weights)
            return replace(found, files=[network.path, *found.files])
        prepared = _with_weights(self._recipe_for(weights), weights, self._recipe.train.shard)
        model, images, tokens = prepared.model, prepared.collator.images, prepared.collator.tokens
        fold_target_scale(prepared)
        metadata: dict[str, Any] = {}
        if classes := prepared.task.classes:
            metadata["classes"] = list(classes)
        if images or tokens:
            metadata["preprocessing"] = images.as_keys() if images else {"tokens": tokens}
        if model.set_loss:
            model.set_loss(getattr(prepared.task, "loss_name", ""))
        save = model.save
        return Exportable(
            model.module.state_dict(),
            partial(OnnxModel, model.module, prepared.example, *model.onnx_names, metadata),
            NativeFormat(model.suffix, lambda path: save(path, images)) if save else None,
            adapter=adapter_export(prepared),
            source=source.relocated(str) if (source := source_of(self._recipe)) else "",
            classes=classes or (),
            is_language_model=prepared.task.head == "language",
        )

    def _network(self) -> NetworkSource | None:
        """Return the network file that says all the rest, if there is one. A run has a copy."""
        if self._net.is_dir() and (copy := model_file_of(self._net)).name != RUN_RECIPE:
            return open_network(self._recipe, copy)
        return self_trained(self._recipe)

    def _recipe_for(self, weights: Path) -> Recipe:
        """Weights in a run's folder bring that run's classes, preprocessing and split, but never
        its code: what runs is what the command names."""
        beside = (folder / RUN_RECIPE for folder in weights.absolute().parents[:2])
        if (kept := next(filter(Path.is_file, beside), None)) is None:
            return self._recipe
        run = read_recipe(kept).top
        own, theirs = self._recipe["data"], run.table("data")
        if "train" not in own and not REFERENCE.fullmatch(theirs.get("train", str, "a:b")):
            keys = [k for k, v in theirs.values.items() if not REFERENCE.fullmatch(str(v))]
        else:
            keys = [key for key in theirs.values if key in _KEYS_OF_WEIGHTS]
            keys += ["split"] if "split" in theirs and "valid" not in own else []
        keys = [key for key in keys if key not in own or not own.where(key).startswith("--")]
        overrides = [Override(f"data.{k}", theirs.values[k], theirs.where(k)) for k in keys]
        task = run.table("train").get("task", str, "")
        if task.lower() in TASKS and self._recipe.train.task is None:
            overrides.append(Override("train.task", task, "the run"))
        return _with_data_keys(self._recipe.changed(*overrides), kept_padding(theirs))


def _with_data_keys(recipe: Recipe, kept: Mapping[str, Any]) -> Recipe:
    """Return the recipe with a run's keys of [data], wherever it does not name its own."""
    left = [key for key in kept if key not in recipe["data"]]
    return recipe.changed(*(Override(f"data.{key}", kept[key], "the run") for key in left))


def _with_weights(recipe: Recipe, weights: Path, defers: bool = False) -> PreparedModel:
    """The data is opened only if the recipe does not say what the model takes and gives."""
    classes, train = named_classes(recipe), None
    has_targets = classes or recipe.data.layout or (recipe.data.target and recipe.data.fingerprint)
    is_known = has_targets and ("size" in recipe["data"] or "tokens" in recipe["data"])
    if not is_known and recipe.data.train is not None:
        train, _, classes, _ = splits = open_splits(recipe)
        recipe = with_reading(recipe, splits)
    kept = base_of_weights(weights)
    with seeded(0):
        prepared = prepare(recipe, classes, train, is_blank=True, kept=kept, defers=defers)
    load_whole(prepared.model.module.eval(), weights, kept.record if kept else None)
    follow_weights(prepared, weights)
    return prepared
