"""Build the DAG that `[layers]` describes. Input sizes are found by running an example."""

import operator
from collections import OrderedDict
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from frostline.codecs.memory import memory_limit, too_much
from frostline.codecs.text import MOST_LAYERS
from frostline.engine.executor import Inputs
from frostline.errors import nearest
from frostline.nn.dropblock import DropBlock
from frostline.nn.graph import Graph
from frostline.recipes.document import Table
from frostline.recipes.recipe import Recipe
from frostline.sources.caffe.operations import Concat
from frostline.sources.user_code import keywords_of, takes_any_keyword


def _concat(dim: int = 1) -> nn.Module:
    return Concat(dim)


class Mean(nn.Module):
    """Takes the mean over the rows and columns of a map."""

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(2).mean(2)


def _sum(*values: Tensor) -> Tensor:
    return reduce(operator.add, values)


_FUNCTIONS: dict[str, Callable[..., Any]] = {"Add": torch.add, "Multiply": torch.mul}
_KINDS: dict[str, Any] = {
    name: kind
    for name, kind in vars(nn).items()
    if isinstance(kind, type) and issubclass(kind, nn.Module) and "Lazy" not in name
}
_KINDS |= {"Concat": _concat, "Mean": Mean, "DropBlock": DropBlock, **_FUNCTIONS}
_INPUT_SIZES = {"in_channels": 1, "num_features": 1, "num_channels": 1, "in_features": -1}
_INPUT_SIZES |= {"normalized_shape": -1, "input_size": -1, "d_model": -1}
_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_OURS = ("kind", "from", "norm", "activation")


@torch.no_grad()
def build(recipe: Recipe, example: Inputs, classes: int | None) -> Graph:
    """Build the graph. A layer reads the one before it, unless it names others with `from`."""
    names = ["input"] if len(example.args) == 1 else [f"input{n}" for n in range(len(example.args))]
    inputs = dict(zip(names, example.args, strict=True)) | example.kwargs
    layers, values, nodes = recipe["layers"], dict(inputs), dict[str, tuple[Any, ...]]()
    if not 0 < len(layers.values) <= MOST_LAYERS:
        raise layers.error(None, f"[layers] needs from 1 to {MOST_LAYERS:,} layers.")
    room, last = memory_limit(), next(iter(inputs))
    for name in layers.values:
        table = layers.table(name)
        if name in inputs or "." in name or hasattr(Graph, name) or name == "training":
            raise table.error(None, f'a layer cannot be named "{name}". Rename it.')
        given = table.get("from", str | tuple[str, ...], last)
        sources = (given,) if isinstance(given, str) else given
        for source in sources or ("",):
            if source not in values:
                raise table.error(
                    "from",
                    f'"{source}" is not an input, nor a layer above this one. Nearest: '
                    f"{nearest(source, values)}.",
                )
        arguments = [values[source] for source in sources]
        shapes = ", ".join(str(list(getattr(one, "shape", ()))[1:]) for one in arguments)
        with table.running(None, f"layer {name}, given {shapes},"):
            make = _maker(table, arguments, classes)
            with torch.device("meta"):
                needed = _bytes(make())
            if (room := room - needed) < 0:
                limit = memory_limit()
                raise table.error(None, f"this makes it {too_much(limit - room, limit)}.")
            operation, values[name] = _with_norm_and_activation(table, make(), arguments)
        nodes[name], last = (operation, *sources), name
    with recipe["model"].blaming("outputs"):
        return Graph(list(inputs), nodes, recipe.model.outputs or [last])


def _maker(table: Table, arguments: list[Any], classes: int | None) -> Callable[[], Any]:
    is_users = ":" in table.get("kind", str)
    kind = table.function("kind") if is_users else table.choice("kind", _KINDS)
    if kind in _FUNCTIONS.values():
        table.require_known(_OURS)
        is_long_sum = kind is torch.add and len(arguments) > 2
        return lambda: _sum if is_long_sum else kind
    keys = keywords_of(kind)
    if not takes_any_keyword(kind):
        table.require_known([*_OURS, *(key for key in keys if key not in ("device", "dtype"))])
    given = {key: arguments[0].shape[axis] for key, axis in _INPUT_SIZES.items() if key in keys}
    given |= {"bias": False} if "bias" in keys and table.get("norm", bool, False) else {}
    for key, value in table.without(*(key for key in _OURS if key not in keys)).values.items():
        if value == "classes" and classes is None:
            raise table.error(key, "the data has no classes. Give --data, or a number here.")
        given[key] = classes if value == "classes" else value
    for key, parameter in keys.items():
        if parameter.default is parameter.empty and key not in given:
            table.get(key, Any)
    return lambda: kind(**given)


def _with_norm_and_activation(
    table: Table, operation: Any, arguments: list[Any]
) -> tuple[Any, Any]:
    """Return the layer with the batch norm and the activation that follow it, and their output."""
    is_module, own = isinstance(operation, nn.Module), keywords_of(type(operation).__init__)
    copies = [one.clone() if isinstance(one, Tensor) else one for one in arguments]
    value = (operation.eval() if is_module else operation)(*copies)
    after: dict[str, nn.Module] = {}
    if "norm" not in own and table.get("norm", bool, False):
        after["norm"] = _NORMS[value.ndim](value.shape[1])
    if "activation" not in own and "activation" in table:
        after["activation"] = table.choice("activation", _KINDS)()
    if after and (not is_module or len(arguments) > 1):
        raise table.error(next(iter(after)), "after a merge, this needs a layer of its own.")
    if not after:
        return operation, value
    whole = nn.Sequential(OrderedDict(layer=operation, **after))
    return whole, nn.Sequential(*after.values()).eval()(value)


def _bytes(operation: Any) -> int:
    tensors = operation.state_dict().values() if isinstance(operation, nn.Module) else ()
    return sum(tensor.nbytes for tensor in tensors)
