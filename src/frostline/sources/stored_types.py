"""Compute in float32 with a model whose large weights stay in half precision, or quantised."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frostline.plan.packed import can_train

HALVES = (torch.bfloat16, torch.float16)


class _WidenedProduct(torch.autograd.Function):
    """Autograd would keep each float32 weight until the backward pass, and so all of them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return F.linear(x, weight.float(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        for_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return grad @ ctx.saved_tensors[0].float(), None, for_bias


class HalfLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self.weight.dtype not in HALVES or torch.is_autocast_enabled(input.device.type):
            return super().forward(input.float())
        return _WidenedProduct.apply(input.float(), self.weight, self.bias)


class HalfEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


_IN_HALF: dict[type, type] = {nn.Linear: HalfLinear, nn.Embedding: HalfEmbedding}


def in_float32(module: nn.Module, keeps_halves: bool = False) -> nn.Module:
    """Make the module compute in float32. Unlike `float()`, this leaves quantised weights alone."""
    for layer in module.modules():
        is_kept = keeps_halves and type(layer) in _IN_HALF and layer.weight.dtype in HALVES
        if is_kept and can_train(layer.get_parameter("weight")):
            layer.__class__ = _IN_HALF[type(layer)]
        own = dict(layer.named_parameters(recurse=False))
        widen(tensor for name, tensor in own.items() if not (is_kept and name == "weight"))
        widen(layer.buffers(recurse=False))
        if hasattr(layer, "compute_dtype"):  # The 4-bit layers of bitsandbytes have their own.
            vars(layer).update(compute_dtype=torch.float32, compute_type_is_set=True)
    return module


def widen(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_floating_point() and can_train(tensor):
            tensor.data = tensor.data.float()


def half_layers(module: nn.Module) -> list[Any]:
    kept = (m for m in module.modules() if isinstance(m, HalfLinear | HalfEmbedding))
    return [layer for layer in kept if layer.weight.dtype in HALVES]


def widen_where_noticed(module: nn.Module, run: Callable[[], object]) -> None:
    """Widen the layers for which the model rounds its own values, as T5 does to suit a weight."""
    if not (layers := half_layers(module)):
        return

    def look(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].dtype in HALVES:
            widen(layer.parameters())

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(look))
        run()


def is_quantised(module: nn.Module) -> bool:
    return not all(map(can_train, module.parameters()))
