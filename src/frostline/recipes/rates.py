"""Fit learning rates to a pretrained model.

Adam moves each weight by about the rate, whatever the size of its gradient. So one rate cannot suit
all models: those in common use differ tenfold in the size of their features and of their weights.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from math import isfinite
from statistics import median

import torch
from torch import Tensor, nn

from frostline.errors import PlanError
from frostline.plan.model_index import ModelIndex, lineage
from frostline.plan.rules import Freeze
from frostline.plan.selectors import last, resolve_all
from frostline.recipes.lengths import RunLength
from frostline.recipes.model import PreparedModel, trace_calls
from frostline.recipes.recipe import Recipe
from frostline.recipes.rules import RuleReader

USUAL_RATE = 0.003
_SLOWEST, _FASTEST = 1e-4, 0.03
_ADAPTER_RATE, _FASTEST_ADAPTER = 0.001, 0.002
_SLOWEST_FOR_TEXTS, _FASTEST_FOR_TEXTS = 0.001, 0.005
_STEP_SIZE = 0.0072
"""The last stage's rate is this share of a typical weight in it."""
_MOST_SPEED_UP = 3
"""A whole model trains this many times more slowly."""
_VECTOR_RATE, _LANGUAGE_RATE, _LANGUAGE_VECTOR_RATE = 0.003, 5e-5, 0.001


def adapter_rate(prepared: PreparedModel) -> float:
    """An update moves LoRA's output by the rate times the layer's width, so a language model gets
    about 1 divided by its width. With a new head, or another adapter, that says little."""
    module = prepared.model.module
    widths = [p.shape[-1] for name, p in module.named_parameters() if ".lora_A." in name]
    if prepared.task.head != "language" or not widths:
        return _ADAPTER_RATE
    return rounded(min(1 / median(widths), _FASTEST_ADAPTER))


def head_rate(prepared: PreparedModel) -> float:
    """A text model's head has a hidden layer, or follows one that trains, so it goes more slowly.
    Only where its inputs are small, as MiniLM's, does their size matter."""
    rate = _rate_for_inputs(prepared)
    if not prepared.collator.tokens:
        return rate
    return rounded(min(max(rate / 6, _SLOWEST_FOR_TEXTS), _FASTEST_FOR_TEXTS))


def _rate_for_inputs(prepared: PreparedModel) -> float:
    """Return the rate at which an update can move the outputs of the head by about 1."""
    module, head, sums = prepared.model.module, set(prepared.model.head), list[float]()

    def measure(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        fan_in = layer.get_parameter("weight")[0].numel()
        sums.extend(fan_in * x.abs().mean().item() for x in inputs[:1])

    hooks = [
        layer.register_forward_pre_hook(measure)
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and not head.isdisjoint(lineage(name))
    ]
    try:
        trace_calls(module, prepared.example)
    finally:
        for hook in hooks:
            hook.remove()
    return rounded(min(max(1 / sums[0], _SLOWEST), _FASTEST)) if _usable(sums[:1]) else USUAL_RATE


def language_rate(recipe: Recipe, prepared: PreparedModel) -> float:
    """Return the rate for a language model without an adapter."""
    speed_up = _speed_up(recipe, prepared)
    return rounded(speed_up * _LANGUAGE_RATE) if speed_up else _LANGUAGE_VECTOR_RATE


def body_multiplier(recipe: Recipe, prepared: PreparedModel, rate: float) -> float:
    """Return the multiple of the head's `rate` for all else that the user's own plan trains."""
    if speed_up := _speed_up(recipe, prepared):
        return multiplier([prepared.model.module], rate, speed_up * _STEP_SIZE / _MOST_SPEED_UP)
    return rounded(min(1, _VECTOR_RATE / rate))


def _speed_up(recipe: Recipe, prepared: PreparedModel) -> float | None:
    """Return how much faster than a whole model the user's plan can train, or None if no matrix
    trains before the head. The layers' changes add up, so the fewer train, the faster they may."""
    index = ModelIndex(prepared.model.module)
    names = index.name_index
    rules = [
        *prepared.model.rules,
        *RuleReader(RunLength(100, 10), names).rules(recipe.document.top),
    ]
    lasting = (r for r in rules if isinstance(r, Freeze) and not r.since and r.until is None)
    whole = (r.selectors for r in lasting if r.when is None and r.rows is None)
    frozen = resolve_all(chain.from_iterable(whole), names)
    head = frozenset[str]()
    with suppress(PlanError):  # The model has no blocks.
        head = last(0).resolve(names)
    matrices = [n for n, p in index.parameters.items() if p.ndim > 1 and n not in head]
    trained = [n for n in matrices if n not in frozen and index.parameters[n].requires_grad]
    return min(len(matrices) / len(trained), _MOST_SPEED_UP) if trained else None


@torch.no_grad()
def multiplier(modules: Iterable[nn.Module], rate: float, share: float = _STEP_SIZE) -> float:
    """Return the multiple of `rate` that is this share of a typical weight, but at most 1."""
    sizes = _usable(
        torch.linalg.vector_norm(tensor.float()).item() / tensor.numel() ** 0.5
        for module in modules
        for tensor in module.parameters()
        if tensor.ndim > 1 and tensor.numel()
    )
    return rounded(min(1, share * median(sizes) / rate)) if sizes else 1


def _usable(values: Iterable[float]) -> list[float]:
    return [value for value in values if isfinite(value) and value > 0]


def rounded(value: float) -> float:
    """Keep one digit, so that the rate is easy to read and the same on every processor."""
    return float(f"{value:.0e}")
