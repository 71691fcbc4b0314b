"""Build a recipe's model for its data and its task, and try it on a batch before any training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from frostline.data.datasets.indexed import IndexedDataset
from frostline.data.loader import Collator, Loader
from frostline.engine.executor import Inputs
from frostline.errors import FormatError, nearest
from frostline.recipes import layers
from frostline.recipes.adapter_base import (
    KeptBase,
    base_of_start,
    with_kept_keys,
    with_weights_and_adapter,
)
from frostline.recipes.networks import kept_rules, source_of
from frostline.recipes.new_tokens import with_new_tokens
from frostline.recipes.preprocessing import collator_for
from frostline.recipes.recipe import Recipe
from frostline.recipes.tasks import target_names, task_of
from frostline.sources.base import Model, ModelSource, linear_layers
from frostline.sources.experiment import NetworkSource
from frostline.sources.hf import TransformersSource
from frostline.sources.stored_types import widen_where_noticed
from frostline.sources.timm import timm_preprocessor
from frostline.tasks.base import Task, numbered
from frostline.tensors.parts import tensor_leaves

_TEXTS = ["A first text.", "And a second one, which is somewhat longer."]


@dataclass(frozen=True)
class PreparedModel:
    model: Model
    task: Task
    collator: Collator
    example: Inputs
    """This is a batch of two. Its texts have the full length, however the batches are padded."""
    loss_name: str
    """Tables without a `loss` of their own have this one."""


def prepare(
    recipe: Recipe,
    classes: Sequence[str] | None,
    train: IndexedDataset | None,
    is_blank: bool = False,
    kept: KeptBase | None = None,
    defers: bool = False,
) -> PreparedModel:
    """Build the model, with draws from PyTorch's generator. If `is_blank`, no weights are fetched,
    because the caller has its own. Those of an adapter need the `kept` base all the same.
    If it `defers`, the source may leave weights in their files, as `DeferredTensor`s."""
    if kept := kept or (None if is_blank else base_of_start(recipe)):
        recipe = with_kept_keys(recipe, kept)
    is_fetched = not is_blank or bool(kept and not kept.record.is_copied)
    table, source, task = recipe["model"], source_of(recipe), task_of(recipe, classes)
    is_named = "task" in recipe["train"] and "loss" not in recipe["train"]
    loss_name = getattr(task, "loss_name", "") if is_named else recipe.train.loss
    labels, model = _head_labels(recipe, task, train), None
    if source is not None:
        source.head, source.revision = task.head, recipe.model.revision
        if isinstance(source, TransformersSource):
            source.defers = defers and (not is_fetched or recipe.model.pretrained is not False)
        if "adapter" in recipe.document.top or task.head == "language":
            source.storage = recipe.model.storage
        with table.running("source", f"loading {recipe.model.source}"):
            model = _load(recipe, source, labels, not is_fetched)
        model = with_new_tokens(recipe, model, task.head == "language")
        task.outputs_are_probabilities = model.gives_probabilities
    collator = collator_for(recipe, model, train, task)
    example = _example(collator, train)
    if model is None:
        graph = layers.build(recipe, example, len(labels) if labels else None)
        model = Model(module=graph, head=list(linear_layers(graph))[-1:])
    prepared = PreparedModel(model, task, collator, example, loss_name)
    if task.head == "sample":
        model = replace(model, head=_fit_head(recipe, prepared, len(labels or ())))
    else:
        _trial(recipe, prepared)
    has_weights = recipe.model.weights is not None
    is_declared = "head" in table if recipe.model.pretrained is None else recipe.model.pretrained
    if has_weights or is_declared:
        model = replace(model, is_pretrained=True)
    widen_where_noticed(model.module, partial(_trial, recipe, prepared))
    build = partial(_load, recipe, source, labels, is_blank) if source else None
    model = with_weights_and_adapter(recipe, model, task, kept, is_blank, build)
    prepared = replace(prepared, model=model)
    if collator.tokenize and _pads_to_longest(recipe, prepared):
        collator = replace(collator, pads_to_longest=True)
    return replace(prepared, model=model, collator=collator)


def _pads_to_longest(recipe: Recipe, prepared: PreparedModel) -> bool:
    """By default a batch is as short as it can be, unless the model or the task might notice."""
    if recipe.data.padding is not None:
        return recipe.data.padding == "longest"
    return prepared.model.ignores_padding and (
        prepared.task.reads_only_logits or len(tensor_leaves(_trial(recipe, prepared)[0])) == 1
    )


def _head_labels(recipe: Recipe, task: Task, train: IndexedDataset | None) -> Sequence[str] | None:
    """Return a name for each output that the task needs. A user's loss may need any number."""
    table, classes = recipe["train"], task.classes
    if train is not None and task.needs_classes not in (None, bool(classes)):
        has = "classes" if classes else "no classes"
        raise table.error("task", f"this task does not suit the data, which has {has}. Remove it.")
    if task.head == "language" or (not classes and ":" in recipe.train.loss):
        return None
    target = None if classes or train is None else train.read(int(train.keys[0]))[1]
    if columns := [] if classes else target_names(recipe):
        target = np.zeros(len(columns))  # A table's column has one number for each sample.
    with table.running("task", "asking for the head's size"):
        size = task.output_size(target)
    names = classes or columns or None
    return names if size == len(names or ()) else numbered(size) if size else None


def _load(
    recipe: Recipe, source: ModelSource, labels: Sequence[str] | None, is_blank: bool
) -> Model:
    keys = recipe.model
    if isinstance(source, NetworkSource):
        has_weights = keys.weights is not None and not is_blank
        model = source.as_classifier(recipe["model"].path("weights") if has_weights else None)
        return replace(model, rules=kept_rules(recipe, model.rules))
    pretrained = keys.pretrained is not False and not is_blank
    loaded = source.load(labels, pretrained, dict(keys.arguments or {}))
    if isinstance(loaded, Model):
        return loaded
    if not isinstance(loaded, nn.Module):
        raise FormatError(f"{keys.source} gives a {type(loaded).__name__}. Return an nn.Module.")
    return Model(module=loaded, read_images=partial(timm_preprocessor, loaded), is_pretrained=None)


def _example(collator: Collator, train: IndexedDataset | None) -> Inputs:
    if train and not collator.encoder:
        return Loader(train, collator).example().inputs
    if collator.encoder:
        return Inputs.of(collator.encoder.batch(*collator.encoder.examples())[0])
    if not collator.images:
        return Inputs.of(collator(_TEXTS))
    shape = 2, *collator.images.size, collator.images.channels
    return Inputs.of(collator(list(np.random.default_rng(0).integers(0, 256, shape, np.uint8))))


def _fit_head(recipe: Recipe, prepared: PreparedModel, size: int) -> Sequence[str]:
    """Return the names of the head's modules. The last layer is replaced if `head` names it, or if
    the source has not made a head and the layer's size is wrong."""
    table, name, model = recipe["model"], recipe.model.head, prepared.model
    linear, loss = linear_layers(model.module), prepared.loss_name
    if name is not None and name not in linear:
        raise table.error("head", f'"{name}" is no Linear layer. Nearest: {nearest(name, linear)}.')

    def shape(outputs: Any) -> list[int]:
        with table.blaming("source"):
            return list(prepared.task.logits(outputs).shape[1:]) or [1]

    outputs, called = _trial_at_size(recipe, prepared)
    last = name or next((n for n in reversed(called) if n in linear), None)
    if size and last:
        old = linear[last]
        # Under a binary loss, one output serves two classes.
        is_binary = (old.out_features, size) == (1, 2) and loss != "cross_entropy"
        may_stay = model.head or ":" in loss or old.out_features == size or is_binary
        if name or (not may_stay and shape(outputs) == [old.out_features]):
            new = nn.Linear(old.in_features, size, old.bias is not None)
            model.module.set_submodule(last, new.to(old.weight))
            outputs, _ = _trial(recipe, prepared)
    if size and loss == "cross_entropy" and shape(outputs) != [size]:
        raise table.error(
            "source",
            f"the model gives {shape(outputs)} values for a sample, but the data has {size} "
            f"classes. Give its last layer{''.join(f', {n},' for n in model.head[-1:])} one "
            "output for each.",
        )
    return [last] if last and (name or not model.head) else model.head


def _trial_at_size(recipe: Recipe, prepared: PreparedModel) -> tuple[Any, list[str]]:
    """A model that fails on images is adapted to their size, if its source can do that."""
    images, resize = prepared.collator.images, prepared.model.resize
    try:
        return _trial(recipe, prepared)
    except FormatError:
        if not (images and resize):
            raise
    with recipe["data"].running("size", "adapting the model to this size"):
        resize(images.size)
    return _trial(recipe, prepared)


def _trial(recipe: Recipe, prepared: PreparedModel) -> tuple[Any, list[str]]:
    given = *prepared.example.args, *prepared.example.kwargs.values()
    shapes = ", ".join(str(list(getattr(value, "shape", ()))) for value in given)
    with recipe["model"].running("source", f"running the model on {shapes}"):
        return trace_calls(prepared.model.module, prepared.example)


@torch.no_grad()
def trace_calls(module: nn.Module, example: Inputs) -> tuple[Any, list[str]]:
    """Return the outputs in evaluation mode, and the modules' names in the order of their calls."""
    called: list[str] = []
    modes = {inner: inner.training for inner in module.modules()}
    hooks = [
        inner.register_forward_pre_hook(lambda *_, name=name: called.append(name))
        for name, inner in module.named_modules()
        if not isinstance(inner, torch.jit.ScriptModule)
    ]
    try:
        copy = example.map(torch.clone)
        return module.eval()(*copy.args, **copy.kwargs), called
    finally:
        for hook in hooks:
            hook.remove()
        for inner, mode in modes.items():
            inner.training = mode
