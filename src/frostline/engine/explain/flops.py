"""Count each module's FLOPs, with PyTorch's counter, and see which gradients it must compute."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from frostline._torch_compat import tree_leaves
from frostline.engine.executor import Executor, Inputs
from frostline.nn.graph import Graph
from frostline.tensors.parts import is_plain_leaf, needs_gradient


@dataclass
class Cost:
    """Holds the FLOPs of a module's own work, without that of its submodules."""

    forward: int = 0
    backward: int = 0
    passes_gradient: bool = False


def shapes_of(inputs: Inputs) -> Inputs | None:
    """Replace each tensor with a function that makes zeros like it, so that no memory is held.
    Return None if shapes do not describe the call."""
    if not inputs.kwargs and all(type(t) is Tensor and not t.is_nested for t in inputs.args):
        return Inputs(tuple(map(_zeros_like, inputs.args)))
    leaves = tree_leaves((inputs.args, inputs.kwargs))
    if not all(is_plain_leaf(leaf) and not getattr(leaf, "is_nested", False) for leaf in leaves):
        return None
    return inputs.map(_zeros_like)


def _zeros_like(tensor: Tensor) -> partial[Tensor]:
    return partial(torch.zeros, tensor.shape, dtype=tensor.dtype, device=tensor.device)


def zeros_for(shapes: Inputs | None, model: nn.Module) -> Inputs | None:
    """Make inputs from the result of `shapes_of`, or else from a graph's own input shapes."""
    if shapes is None and isinstance(model, Graph) and model.input_shapes:
        like = next(model.parameters(), torch.empty(0))
        return Inputs(tuple(like.new_zeros(1, *shape) for shape in model.input_shapes.values()))
    return shapes and shapes.map(lambda zeros: zeros(), kind=partial)


def measure(executor: Executor, inputs: Inputs, as_if_all_trained: bool) -> dict[str, Cost]:
    """Return the costs by module name. Each gradient of a product costs what the product did."""
    from torch.utils.flop_counter import FlopCounterMode

    counter = FlopCounterMode(display=False)
    costs: dict[str, Cost] = defaultdict(Cost)
    # Each call has the count on entry, the count within children, and whether a gradient passes.
    stack: list[tuple[int, int, bool]] = []

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        stack.append((counter.get_total_flops(), 0, needs_gradient((args, kwargs))))

    def leave(name: str, module: nn.Module, args: Any, output: Any) -> None:
        start, inner, passes = stack.pop()
        spent = counter.get_total_flops() - start
        if stack:
            stack[-1] = stack[-1][0], stack[-1][1] + spent, stack[-1][2]
        weights = [p for p in module.parameters(recurse=False) if p.ndim > 1]
        gradients = passes + any(p.requires_grad for p in weights)
        if not weights:
            gradients = 2 * needs_gradient(output)
        costs[name].forward += spent - inner
        costs[name].backward += (spent - inner) * gradients
        costs[name].passes_gradient |= passes

    with ExitStack() as undo:
        for name, module in executor.model_index.model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(partial(leave, name)))
        for parameter in executor.model_index.parameters.values() if as_if_all_trained else ():
            if parameter.is_floating_point() and not parameter.requires_grad:
                undo.callback(parameter.requires_grad_, False)
                parameter.requires_grad_(True)
        # No backward pass follows, so nothing needs to be saved for one.
        unsaved = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
        with torch.enable_grad(), unsaved, counter:
            executor.inspect(inputs.map(Tensor.clone), fast=False)
    return dict(costs)
