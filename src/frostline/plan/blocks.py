"""Find a model's repeated blocks from its structure, without running it.

A layer is a module with a matrix or a kernel, and an adapter counts as part of its layer. A block
normally has several layers. Only a model with no such block has single layers as its blocks.
"""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from inspect import unwrap
from operator import attrgetter

from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from frostline._torch_compat import COMPILED_ORIGINAL, class_of, compiled_original, submodules
from frostline.plan.dataflow import (
    ancestors,
    called_modules,
    forward_of,
    is_plain_container,
    wiring_of,
)
from frostline.plan.forward_source import definition_of
from frostline.plan.model_index import as_module, join, lineage

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
# These come in numbers too, but side by side and not one after another.
_SIDE_BY_SIDE = re.compile(r"^(?!.*multi_?head).*(heads?\d*$|expert|classifier)", re.IGNORECASE)
_MOST_LAYERS_BETWEEN_STAGES = 2
_OUTWEIGHED = 3
"""A module's own repeated children are its blocks if they have this many times the layers of the
blocks that lie deeper, as NASNet's cells have beside the branches of its stem."""

_Found = list[str]


def blocks(model: nn.Module) -> list[str]:
    """Return the names of the model's repeated blocks, in the order in which data passes them.

    They are a transformer's layers or a ResNet's residual blocks, and not the stages that hold
    them. In a plain stack of layers, each one with a matrix or a kernel is a block, but the head.
    """
    model = as_module(model, "blocks()")
    search = _Search(model)
    found = search.of_several_layers(model) or search.of_graph(model) or search.of_one_layer(model)
    return found or search.plain_layers(model)


class _Search:
    def __init__(self, model: nn.Module) -> None:
        self._layers: dict[nn.Module, int] = {}
        for module in reversed(list(model.modules())):
            self._count_layers(module)
        self._alike: dict[object, list[nn.Module]] = {}
        for module in model.modules():
            if self._layers[module]:
                self._alike.setdefault(_kind(module), []).append(module)
        lists = (m for name, m in model.named_modules() if name.rpartition(".")[2] == "blocks")
        self._listed_as_blocks = {_uncompiled(m) for found in lists for m in found.children()}

    def of_several_layers(self, module: nn.Module) -> _Found:
        siblings = Counter(_kind(child) for _, child in self._children(module))
        is_container = isinstance(module, _CONTAINERS)

        def visit(child: nn.Module) -> _Found:
            if self._layers[child] < 2:
                return []
            inside = self.of_several_layers(child)
            if not _is_callable(child) or (inside and is_plain_container(child)):
                return inside
            (name, first), *others = child.named_children()
            may_be_stage = _is_named_stage(child) or (is_container and is_plain_container(child))
            if may_be_stage and not (others or inside or is_plain_container(_uncompiled(first))):
                return [name]  # It is a stage of one block.
            if not is_container:
                is_stage = self._stacked(child) or (inside and _is_named_stage(child))
                return [""] if siblings[_kind(child)] > 1 and not is_stage else inside
            is_listed = isinstance(module, nn.ModuleList) or child in self._listed_as_blocks
            is_repeated = is_listed or len(self._alike[_kind(child)]) > 1
            return [""] if is_repeated and not (inside and self._is_stage(child)) else inside

        found = self._collect(module, visit)
        stacked, own = [n for n in found if "." in n], [n for n in found if "." not in n]
        if stacked and is_container:
            return found
        sizes = [sum(self._layers[attrgetter(n)(module)] for n in ns) for ns in (stacked, own)]
        return (
            stacked if sizes[0] * _OUTWEIGHED >= sizes[1] else self._with_those_between(module, own)
        )

    def of_graph(self, model: nn.Module) -> _Found:
        """Return the layers of a `Graph` that another layer reads, directly or not."""
        if not (wiring := wiring_of(model)):
            is_wrapper = len(list(model.children())) == 1
            return self._collect(model, self.of_graph) if is_wrapper else []
        layers = dict(self._children(model))
        readers = (name for name, child in model.named_children() if self._layers[child])
        read = ancestors(
            [source for name in readers for source in wiring[name]], wiring.__getitem__
        )
        return [name for name in model.node_order if name in layers and name in read]  # type: ignore[union-attr]

    def of_one_layer(self, module: nn.Module) -> _Found:
        siblings = Counter(_kind(child) for _, child in self._children(module))

        def visit(child: nn.Module) -> _Found:
            if self._layers[child] > 1 or not _is_callable(child):
                return self.of_one_layer(child)
            is_listed = isinstance(module, nn.ModuleList) or not _is_layer(child)
            return [""] if is_listed and siblings[_kind(child)] > 1 else []

        return self._collect(module, visit)

    def plain_layers(self, model: nn.Module) -> _Found:
        def visit(module: nn.Module) -> _Found:
            is_one = self._layers[module] == 1 and _is_callable(module)
            return [""] if is_one else self._collect(module, visit)

        found = self._collect(model, visit)
        others = sum(self._layers[child] for child in model.children()) - len(found)
        return found if others else found[:-1]

    def _count_layers(self, module: nn.Module) -> int:
        if module not in self._layers:
            if _is_layer(module):
                base = getattr(module, "base_layer", module)
                self._layers[module] = int(not isinstance(base, _EMBEDDINGS))
            else:
                own = sum(map(_is_matrix, module.parameters(recurse=False)))
                inside = sum(map(self._count_layers, module.children()))
                self._layers[module] = inside + own * isinstance(module, nn.MultiheadAttention)
        return self._layers[module]

    def _children(self, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for name, held in () if _is_layer(module) else module.named_children():
            child = _uncompiled(held)
            words = name, class_of(child).__name__
            is_beside = any(map(_SIDE_BY_SIDE.match, words))
            # A whole model may be named for its head.
            if self._layers[child] and (not is_beside or hasattr(child, "base_model_prefix")):
                yield name, child

    def _collect(self, module: nn.Module, visit: Callable[[nn.Module], _Found]) -> _Found:
        """Return what `visit` finds in the children, where "" stands for a child itself."""
        found = []
        for name, child in self._children(module):
            path = name if submodules(module)[name] is child else join(name, COMPILED_ORIGINAL)
            found += [join(path, inner) if inner else name for inner in visit(child)]
        return _in_order_of_data(module, found)

    def _with_those_between(self, module: nn.Module, found: _Found) -> _Found:
        """Add the children that are one of a kind, but have blocks before and after them."""
        names = [name for name, child in self._children(module) if self._layers[child] > 1]
        places = [names.index(name) for name in found]
        between = names[min(places, default=0) : max(places, default=-1) + 1]
        return found if len(between) == len(found) else _in_order_of_data(module, between)

    def _stacked(self, module: nn.Module) -> list[nn.Module]:
        """Return the members of the module's largest list of blocks of one kind."""
        lists = []
        waiting = [module]
        for outer in waiting:
            children = [child for _, child in self._children(outer)]
            waiting += children
            members = [child for child in children if self._layers[child] > 1]
            if isinstance(outer, _CONTAINERS) and len(set(map(class_of, members))) == 1:
                lists.append(members)
        return max(lists, key=lambda members: sum(map(self._layers.get, members)), default=[])  # type: ignore[arg-type]

    def _is_stage(self, module: nn.Module) -> bool:
        """Return whether modules of this kind are little more than lists of blocks."""
        if _is_named_stage(module):
            return True
        if module in self._listed_as_blocks:
            return False
        longest = 0
        for other in self._alike[_kind(module)]:
            members = self._stacked(other)
            inside = sum(self._layers[member] for member in members)
            if self._layers[other] - inside > min(inside - 1, _MOST_LAYERS_BETWEEN_STAGES):
                return False
            longest = max(longest, len(members))
        return longest > 1


def _is_matrix(tensor: nn.Parameter) -> bool:
    return is_lazy(tensor) or tensor.ndim > 1


def _is_layer(module: nn.Module) -> bool:
    if hasattr(type(module), "adapter_layer_names") or is_parametrized(module):
        return any(map(_is_matrix, module.parameters()))
    inner = (tensor for child in module.children() for tensor in child.parameters())
    return any(map(_is_matrix, module.parameters(recurse=False))) and not any(
        map(_is_matrix, inner)
    )


def _is_named_stage(module: nn.Module) -> bool:
    return "stage" in class_of(module).__name__.lower()


def _is_callable(module: nn.Module) -> bool:
    return forward_of(module) is not nn.Module.forward


def _uncompiled(module: nn.Module) -> nn.Module:
    original = compiled_original(module)
    return module if original is None else original


def _kind(module: nn.Module) -> object:
    """Return what modules have in common that repeat each other."""
    if class_of(module) is nn.Sequential:
        return tuple(class_of(getattr(child, "base_layer", child)) for child in module)  # type: ignore[attr-defined]
    return class_of(getattr(module, "base_layer", module))


def _in_order_of_data(module: nn.Module, names: _Found) -> _Found:
    """Sort by the calls in a trace of `forward`, or else by the names in its code."""
    owners = {name.partition(".")[0] for name in names}
    if len(owners) < 2 or is_plain_container(module):
        return names
    order: list[str] = list(module.node_order) if wiring_of(module) else []  # type: ignore[arg-type]
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        order = order or called_modules(module)
    if not order:
        code = getattr(unwrap(forward_of(module)), "__code__", None)
        order = list(code.co_names) if code and owners <= set(code.co_names) else []
        order = _with_lists_in_step(module, order, owners)
    places = {name: place for place, name in reversed(list(enumerate(order)))}
    found = {name: [places[n] for n in lineage(name) if n in places] for name in names}
    return sorted(names, key=found.__getitem__) if all(found.values()) else names


def _with_lists_in_step(module: nn.Module, order: list[str], owners: set[str]) -> list[str]:
    """Interleave the members of lists that one loop goes through, such as XLM's attention layers
    and MLPs."""
    lists = {name: m for name, m in module.named_children() if isinstance(m, nn.ModuleList)}
    if len(owners := owners & set(lists) & set(order)) < 2:
        return order
    if (tree := definition_of(forward_of(module))) is None:
        return order
    for loop in (node for node in ast.walk(tree) if isinstance(node, ast.For)):
        used = owners & {node.attr for node in ast.walk(loop) if isinstance(node, ast.Attribute)}
        if len(used) > 1 and len(lengths := {len(lists[name]) for name in used}) == 1:
            together, owners = [name for name in order if name in used], owners - used
            members = [f"{name}.{n}" for n in range(lengths.pop()) for name in together]
            rest, start = [name for name in order if name not in used], order.index(together[0])
            order = [*rest[:start], *members, *rest[start:]]
    return order
