"""Count each module's FLOPs, with PyTorch's counter, and see which gradients it must compute."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from frostline.engine.executor import Executor, Inputs
from frostline.nn.graph import Graph


@dataclass
class Cost:
    """Of a module's own work, without its submodules'."""

    forward: int = 0
    backward: int = 0
    passes_gradient: bool = False


@dataclass(frozen=True)
class _Outline:
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def outline(inputs: Inputs) -> Inputs | None:
    """The shapes of a call, with no hold on its memory. None if shapes do not describe it."""
    leaves = tree_leaves((inputs.args, inputs.kwargs))
    if not all(leaf is None or isinstance(leaf, Tensor | int | float | str) for leaf in leaves):
        return None
    if any(isinstance(leaf, Tensor) and leaf.is_nested for leaf in leaves):
        return None
    return inputs.map(lambda tensor: _Outline(tensor.shape, tensor.dtype, tensor.device))


def zeros_for(outlined: Inputs | None, model: nn.Module) -> Inputs | None:
    if outlined is None and isinstance(model, Graph) and model.input_shapes:
        like = next(model.parameters(), torch.empty(0))
        return Inputs(tuple(like.new_zeros(1, *shape) for shape in model.input_shapes.values()))
    if outlined is None:
        return None

    def zeros(form: _Outline) -> Tensor:
        return torch.zeros(form.shape, dtype=form.dtype, device=form.device)

    return Inputs(*tree_map_only(_Outline, zeros, (outlined.args, outlined.kwargs)))


def measure(executor: Executor, inputs: Inputs, as_if_all_trained: bool) -> dict[str, Cost]:
    """Costs by module name. Each gradient of a product costs what the product did."""
    from torch.utils.flop_counter import FlopCounterMode

    counter = FlopCounterMode(display=False)
    costs: dict[str, Cost] = defaultdict(Cost)
    stack: list[tuple[int, int, bool]] = []  # Count on entry, count within children, gradient.

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        stack.append((counter.get_total_flops(), 0, _needs_gradient((args, kwargs))))

    def leave(name: str, module: nn.Module, args: Any, output: Any) -> None:
        start, inner, passes = stack.pop()
        spent = counter.get_total_flops() - start
        if stack:
            stack[-1] = stack[-1][0], stack[-1][1] + spent, stack[-1][2]
        weights = [p for p in module.parameters(recurse=False) if p.ndim > 1]
        gradients = passes + any(p.requires_grad for p in weights)
        if not weights:
            gradients = 2 * _needs_gradient(output)
        costs[name].forward += spent - inner
        costs[name].backward += (spent - inner) * gradients
        costs[name].passes_gradient |= passes

    with ExitStack() as undo:
        for name, module in executor.inventory.model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(partial(leave, name)))
        for parameter in executor.inventory.parameters.values() if as_if_all_trained else ():
            if parameter.is_floating_point() and not parameter.requires_grad:
                undo.callback(parameter.requires_grad_, False)
                parameter.requires_grad_(True)
        # No backward pass follows, so nothing needs to be saved for one.
        unsaved = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
        with torch.enable_grad(), unsaved, counter:
            executor.inspect(inputs.map(Tensor.clone), fast=False)
    return dict(costs)


def _needs_gradient(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(value))
