"""Place each parameter among a model's blocks from the autograd graph of a real forward pass."""

from collections import defaultdict
from graphlib import TopologicalSorter

import torch
from torch.utils._pytree import tree_leaves

import frostline as fl
from frostline.plan.model_index import NameIndex


class RealFlow:
    def __init__(self, model, run):
        """`run` makes a forward pass. Every parameter must need a gradient."""
        self.model, self.results = model, defaultdict(list)
        self.parameters = dict(model.named_parameters(remove_duplicate=False))
        hooks = [module.register_forward_hook(self._note) for module in model.modules()]
        run()
        for hook in hooks:
            hook.remove()
        self.sources, waiting = {}, [node for nodes in self.results.values() for node in nodes]
        for node in waiting:
            if node not in self.sources:
                self.sources[node] = [source for source, _ in node.next_functions if source]
                waiting += self.sources[node]

    def _note(self, module, args, output):
        leaves = tree_leaves(dict(output) if isinstance(output, dict) else output)
        tensors = (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
        self.results[module] += [tensor.grad_fn for tensor in tensors if tensor.grad_fn]

    def _feeding(self, names):
        inner = (m for name in names for m in self.model.get_submodule(name).modules())
        waiting = [node for m in inner if self._has_weights(m) for node in self.results.get(m, ())]
        found = set(waiting)
        for node in waiting:
            waiting += (new := set(self.sources[node]) - found)
            found |= new
        return found

    @staticmethod
    def _has_weights(module):
        return next(module.parameters(), None) is not None

    def _names_in(self, nodes):
        used = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        return {name for name, tensor in self.parameters.items() if id(tensor) in used}

    def upto(self, name):
        return self._names_in(self._feeding([name]))

    def in_order_of_calls(self, names):
        places = {module: place for place, module in enumerate(self.results)}
        called = [name for name in names if self.model.get_submodule(name) in places]
        return called, sorted(called, key=lambda name: places[self.model.get_submodule(name)])

    def depths(self, blocks):
        """Return for each parameter in use the last block before it: -1 for none, and the count of
        blocks if it feeds none."""
        modules = [self.model.get_submodule(name) for name in blocks]
        inside = {id(p): n for n, m in reversed(list(enumerate(modules))) for p in m.parameters()}
        passed, feeding, lowest = {}, self._feeding(blocks), {}
        for node in TopologicalSorter(self.sources).static_order():
            own = inside.get(id(getattr(node, "variable", None)), -1)
            passed[node] = max([own, *(passed[source] for source in self.sources[node])])
        early, used = self._names_in(feeding), self._names_in(self.sources)
        for name in used:
            owner, key = name.rpartition(".")[0], id(self.parameters[name])
            while owner and self.model.get_submodule(owner) not in self.results:
                owner = owner.rpartition(".")[0]
            calls = [passed[n] for n in self.results[self.model.get_submodule(owner)]]
            is_around = not owner or any(block.startswith(f"{owner}.") for block in blocks)
            depth = (
                len(blocks) if name not in early else -1 if is_around else min(calls, default=-1)
            )
            lowest[key] = min(inside.get(key, depth), lowest.get(key, len(blocks)))
        return {name: lowest[id(self.parameters[name])] for name in used}


def names_of(model):
    """Index a model that may be on the meta device."""
    tensors = *model.named_parameters(remove_duplicate=False), *model.named_buffers()
    modules = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    aliases = defaultdict(list)
    for name, tensor in tensors:
        aliases[tensor].append(name)
    roles = {name: "other" for name, _ in tensors}
    return NameIndex(tuple(modules), roles, model, ties=list(aliases.values()))


def disagreements(model, run):
    """Yield where `blocks`, `last` and `upto` differ from what a forward pass does."""
    flow, blocks, names = RealFlow(model, run), fl.blocks(model), names_of(model)
    listed, called = flow.in_order_of_calls(blocks)
    if listed != called:
        yield f"blocks: {next((a, b) for a, b in zip(listed, called, strict=True) if a != b)}"
    depths = flow.depths(blocks)
    for count in sorted({0, 1, len(blocks) // 2, len(blocks)}):
        wanted = {name for name, depth in depths.items() if depth >= len(blocks) - count}
        chosen = fl.last(count).match(names).chosen & depths.keys()
        yield from _differences(f"last({count})", chosen, wanted)
    middle = blocks[len(blocks) // 2]
    chosen = fl.upto(middle).resolve(names) & depths.keys()
    own = {name for name in depths if name.startswith(f"{middle}.")}
    yield from _differences(f"upto({middle})", chosen, flow.upto(middle) | own)


def _differences(label, chosen, wanted):
    for kind, names in (("lacks", wanted - chosen), ("also has", chosen - wanted)):
        if names:
            yield f"{label} {kind} {len(names)}: {', '.join(sorted(names)[:3])}"
