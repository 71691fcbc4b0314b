"""Bring a recipe's model and data together, and try the one on the other before any training."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from frostline.data.labelled.examples import Examples
from frostline.data.labelled.loading import Encoding, Loader
from frostline.engine.executor import Inputs
from frostline.errors import FormatError, nearest
from frostline.formats.recipes import code, hubs, layers, networks
from frostline.formats.recipes.document import keywords_of
from frostline.formats.recipes.encoding import encoding_for
from frostline.formats.recipes.model import Model, linear_layers
from frostline.formats.recipes.recipe import Recipe
from frostline.formats.recipes.weights import start_from

_TEXTS = ["A first text.", "And a second one, which is somewhat longer."]


@dataclass(frozen=True)
class Assembly:
    model: Model
    encoding: Encoding
    tokens: int | None
    example: Inputs
    """A batch of two."""
    classes: Sequence[str] | None


def assemble(
    recipe: Recipe, classes: Sequence[str] | None, train: Examples | None, is_blank: bool = False
) -> Assembly:
    """`is_blank` fetches no weights, because the caller has its own. Draws from PyTorch's
    generator."""
    table, model, named = recipe["model"], None, classes
    classes = classes or _outputs_for(recipe, train)
    if recipe.model.source is not None:
        with code.running(table, "source", f"loading {recipe.model.source}"):
            model = _open(recipe, classes, is_blank)
    encoding, tokens = encoding_for(recipe, model, train)
    example = Inputs.of(_example(encoding, train))
    if model is None:
        names = (
            ["input"] if len(example.args) == 1 else [f"input{n}" for n in range(len(example.args))]
        )
        inputs = dict(zip(names, example.args, strict=True)) | example.kwargs
        graph = layers.build(recipe, inputs, len(classes) if classes else None)
        model = Model(module=graph, head=list(linear_layers(graph))[-1:])
    model = _with_head(recipe, model, example, classes)
    has_weights = recipe.model.weights is not None
    if has_weights and not is_blank and networks.file_of(recipe) is None:
        with table.blaming("weights"):
            start_from(model, table.path("weights"))
    is_said = "head" in table if recipe.model.pretrained is None else recipe.model.pretrained
    model = replace(model, is_pretrained=model.is_pretrained or has_weights or is_said)
    return Assembly(model, encoding, tokens, example, named)


def _outputs_for(recipe: Recipe, train: Examples | None) -> list[str] | None:
    """Our losses need an output for each value of a target that is a number or a vector."""
    if train is None or ":" in recipe.train.loss:
        return None
    target = train.read(int(train.keys[0]))[1]
    shape = getattr(target, "shape", () if isinstance(target, float) else None)
    if shape is None or len(shape) > 1:
        return None
    return [str(number) for number in range(shape[0] if shape else 1)]


def hub_name(recipe: Recipe) -> str:
    """The source, with a folder of `hf:` made absolute."""
    source = str(recipe.model.source)
    name = source.removeprefix("hf:")
    for start in (recipe.document.folder, Path()) if name != source else ():
        if os.path.isdir(folder := start / name):  # noqa: PTH112
            return f"hf:{folder.resolve()}"
    return source


def _open(recipe: Recipe, classes: Sequence[str] | None, is_blank: bool) -> Model:
    keys, table = recipe.model, recipe["model"]
    hub, _, name = hub_name(recipe).partition(":")
    arguments = dict(keys.arguments or {})
    if hub in ("timm", "hf"):
        opener = hubs.from_timm if hub == "timm" else hubs.from_hf
        return opener(name, classes, keys.pretrained is not False and not is_blank, arguments)
    if path := networks.file_of(recipe):
        has_weights = keys.weights is not None and not is_blank
        model = networks.classifier(path, table.path("weights") if has_weights else None)
        return replace(model, rules=networks.kept(recipe, model.rules))
    function = code.find(table, "source")
    counts = {key: len(classes or ()) for key in ("classes", "num_classes") if classes}
    module = function(**{k: n for k, n in counts.items() if k in keywords_of(function)} | arguments)
    if not isinstance(module, nn.Module):
        raise FormatError(f"{keys.source} gives a {type(module).__name__}. Return an nn.Module.")
    return Model(module=module, pictures=hubs.timm_pictures(module))


def _example(encoding: Encoding, train: Examples | None) -> Any:
    if train:
        return Loader(train, encoding).batch([0, len(train) - 1])[0]
    if not encoding.pictures:
        return encoding.batch(_TEXTS)
    shape = 2, *encoding.pictures.size, encoding.pictures.channels
    return encoding.batch(list(np.random.default_rng(0).integers(0, 256, shape, np.uint8)))


def _with_head(
    recipe: Recipe, model: Model, example: Inputs, classes: Sequence[str] | None
) -> Model:
    """A function's model gets a new last layer if `head` names it, or if it has the wrong size."""
    table, name, linear = recipe["model"], recipe.model.head, linear_layers(model.module)
    if name is not None and name not in linear:
        raise table.error("head", f'"{name}" is no Linear layer. Nearest: {nearest(name, linear)}.')
    outputs, called = _trial(recipe, model, example)
    last = name or next((n for n in reversed(called) if n in linear), None)
    is_ours = recipe.train.loss == "cross_entropy"
    if classes and last and (name or _is_unfit(recipe, model, outputs, linear[last], len(classes))):
        old = linear[last]
        new = nn.Linear(old.in_features, len(classes), old.bias is not None)
        model.module.set_submodule(last, new.to(old.weight))
        outputs, _ = _trial(recipe, model, example)
    if classes and is_ours and (shape := _shape(recipe, model, outputs)) != [len(classes)]:
        raise table.error(
            "source",
            f"the model gives {shape} values for a sample, but the data has {len(classes)} "
            f"classes. Give its last layer{''.join(f', {n},' for n in model.head[-1:])} one "
            "output for each.",
        )
    return replace(model, head=[last] if last and (name or not model.head) else model.head)


def _is_unfit(recipe: Recipe, model: Model, outputs: Any, last: nn.Linear, wanted: int) -> bool:
    """One output serves two classes, if the loss is binary."""
    if model.head or ":" in recipe.train.loss or last.out_features == wanted:
        return False
    is_binary = (last.out_features, wanted) == (1, 2) and recipe.train.loss != "cross_entropy"
    return not is_binary and _shape(recipe, model, outputs) == [last.out_features]


def _shape(recipe: Recipe, model: Model, outputs: Any) -> list[int]:
    with recipe["model"].blaming("source"):
        return list(model.logits(outputs).shape[1:]) or [1]


def _trial(recipe: Recipe, model: Model, example: Inputs) -> tuple[Any, list[str]]:
    shapes = ", ".join(
        str(list(getattr(v, "shape", ()))) for v in (*example.args, *example.kwargs.values())
    )
    with code.running(recipe["model"], "source", f"running the model on {shapes}"):
        return calls_of(model.module, example)


@torch.no_grad()
def calls_of(module: nn.Module, example: Inputs) -> tuple[Any, list[str]]:
    """Its outputs in evaluation, and the names of its modules in the order of their calls."""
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
