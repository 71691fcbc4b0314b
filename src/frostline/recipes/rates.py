"""Fit learning rates to a pretrained model.

Adam moves each weight by about the rate, whatever the size of its gradient. So one rate cannot suit
all models: those in common use differ tenfold in the size of their features and of their weights.
"""

from collections.abc import Iterable
from math import isfinite
from statistics import median

import torch
from torch import Tensor, nn

from frostline.plan.model_index import lineage
from frostline.recipes.model import PreparedModel, trace_calls

USUAL_RATE = 0.003
_SLOWEST, _FASTEST = 1e-4, 0.03
_ADAPTER_RATE, _FASTEST_ADAPTER = 0.001, 0.002
_SLOWEST_FOR_TEXTS, _FASTEST_FOR_TEXTS = 0.001, 0.005


def adapter_rate(prepared: PreparedModel) -> float:
    """An update moves LoRA's output by the rate times the layer's width, so a language model gets
    about 1 divided by its width. With a new head, or another adapter, that says little."""
    module = prepared.model.module
    widths = [p.shape[-1] for name, p in module.named_parameters() if ".lora_A." in name]
    if prepared.task.head != "language" or not widths:
        return _ADAPTER_RATE
    return rounded(min(1 / median(widths), _FASTEST_ADAPTER))


def head_rate(prepared: PreparedModel) -> float:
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


def text_rate(prepared: PreparedModel) -> float:
    """A text model's head has a hidden layer, or follows one that trains, so it goes more slowly
    than `head_rate` says. Only where its inputs are small, as MiniLM's, does that matter."""
    return rounded(min(max(head_rate(prepared) / 6, _SLOWEST_FOR_TEXTS), _FASTEST_FOR_TEXTS))


@torch.no_grad()
def multiplier(modules: Iterable[nn.Module], share: float, rate: float) -> float:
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
