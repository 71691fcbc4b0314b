"""Turn recorded nodes into recipes."""

from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from frostline.fast.caching.calls import Replay, name_of
from frostline.fast.caching.recipes import Recipe
from frostline.fast.operations import Function, Normalisation, Rectifier
from frostline.fast.program import Fused, Node, arrange

Describe = Callable[[Tensor], str]
"""A digest of a tensor that all samples share."""


def shared(tensor: Tensor, describe: Describe) -> Recipe:
    return Recipe(describe(tensor), tensor)


def write_recipes(nodes: Sequence[Node], wanted: Collection[Node], describe: Describe) -> None:
    """For each that is left after fusing. Operands from outside have theirs already."""
    for step in arrange(nodes, wanted):
        node, run = step.result, step.run
        flops = 0
        if isinstance(run, Fused):
            flops = 2 * node.shape.numel() * run.conv.weight.shape[1:].numel()
        elif isinstance(run, Replay):
            flops = run.flops(node.shape, [operand.shape for operand in step.operands])
        operands = [operand.recipe for operand in step.operands]
        node.recipe = Recipe.of_step(_words(run, describe), run, operands, flops // node.samples)
        node.recipe.kept = {} if node in wanted else None


def _words(run: object, describe: Describe) -> object:
    def tensors(*parts: Tensor | None) -> list[str | None]:
        return [None if part is None else describe(part) for part in parts]

    if isinstance(run, Fused):
        conv = *tensors(run.conv.weight, run.conv.bias), run.conv.geometry
        return conv, run.norm and _words(run.norm, describe), run.adds, run.rectifier, run.reuse
    if isinstance(run, Normalisation):
        return tensors(run.mean, run.variance, run.scale, run.shift), run.eps
    if isinstance(run, Function):
        return name_of(run.function), run.args, run.kwargs
    return run if isinstance(run, Replay | Rectifier) else name_of(run)
