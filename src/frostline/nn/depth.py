"""Find where a `StochasticDepth` rule applies in a model, and attach its gates there."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import nn

from frostline._torch_compat import submodules
from frostline.errors import PlanError, some, warn
from frostline.nn.attachments import Attachments, has_users_forward
from frostline.nn.blocks import GatedBlock, trace_in_advance
from frostline.nn.clock import Clock
from frostline.nn.graph import Graph, GraphGates
from frostline.nn.layers import Shortcut
from frostline.nn.residual import Gate, Residual
from frostline.plan.dataflow import is_plain_container
from frostline.plan.forward_rules import StochasticDepth
from frostline.plan.model_index import ModelIndex, join, lineage, parent_of
from frostline.plan.selectors import outermost

_NO_SUM = "it has no sum of a shortcut and a branch with parameters that nothing else reads"


@dataclass(frozen=True)
class Site:
    """Holds a block, a `Residual` or a sum in a `Graph`, with the modules of each branch."""

    name: str
    module: nn.Module
    branches: tuple[tuple[nn.Module, ...], ...]
    gates: tuple[Gate, ...] = ()
    inlined: Sequence[str] = ()
    """The submodules that hold a block's sums."""


def sites(model_index: ModelIndex, rule: StochasticDepth, clock: Clock) -> list[Site]:
    """Return the rule's sites with their gates. Survival falls linearly with depth."""
    search = _Search(model_index, rule)
    found = search.sites()
    search.check_coverage(found)
    is_traced = any(not isinstance(site.module, Graph | Residual) for site in found)
    if is_traced and any(isinstance(m, nn.DataParallel) for m in model_index.modules.values()):
        raise PlanError(
            f"{rule!r} cannot reach the replicas that nn.DataParallel makes. Give the Engine the "
            "model inside it, or build the blocks with fl.Residual."
        )
    return [
        replace(site, gates=_gates(site, 1 - k / len(found) * (1 - rule.survival), rule, clock))
        for k, site in enumerate(found, 1)
    ]


def own_site(name: str, residual: Residual) -> Site:
    branch = (residual.branch,) if isinstance(residual.branch, nn.Module) else ()
    return Site(name, residual, (branch,), (residual.current_gate(),))


def attach(all_sites: Iterable[Site], attachments: Attachments) -> None:
    graphs: dict[nn.Module, dict[str, Gate]] = defaultdict(dict)
    for site in all_sites:
        if isinstance(site.module, Graph):
            graphs[site.module][site.name.rpartition(".")[2]] = site.gates[0]
        elif isinstance(site.module, Residual):
            attachments.set(site.module, "_gate", site.gates[0])
        else:
            gated = GatedBlock(site.name, site.module, site.inlined, site.gates)
            attachments.instead(site.module, gated)
    for graph, gates in graphs.items():
        attachments.set(graph, "_gates", GraphGates(gates))


def _gates(site: Site, survival: float, rule: StochasticDepth, clock: Clock) -> tuple[Gate, ...]:
    count = len(site.branches)
    names = [site.name] if count == 1 else [f"{site.name}/{n}" for n in range(1, count + 1)]
    return tuple(Gate(name, survival, rule.per_sample, clock) for name in names)


class _Search:
    def __init__(self, model_index: ModelIndex, rule: StochasticDepth) -> None:
        self._modules, self._rule = model_index.modules, rule
        self._outermost = outermost(rule.selector, model_index.name_index)
        self._chosen = rule.selector.resolve(model_index.name_index)
        self._everything = self._chosen.issuperset(model_index.name_index.modules)
        self._reasons: dict[str, str] = {}
        self._inlined: set[nn.Module] = set()

    def sites(self) -> list[Site]:
        first_names = {module: name for name, module in reversed(self._modules.items())}
        chosen = {module for name, module in self._modules.items() if name in self._chosen}
        found: list[Site] = []
        for module in dict.fromkeys(self._modules.values()):
            name = first_names[module]
            if isinstance(module, Graph):
                found += self._in_graph(name, module, chosen)
            elif (
                module in chosen or (not name and self._everything)
            ) and module not in self._inlined:
                found += self._in_block(name, module)
        return found

    def check_coverage(self, found: list[Site]) -> None:
        """Refuse a named block that has no branch, and warn of one that a wider selection took."""
        modules = self._modules
        owners = {site.module for site in found}
        covered = {name for name, module in modules.items() if module in owners}
        covered = {outer for name in covered | {s.name for s in found} for outer in lineage(name)}
        parents = {parent_of(name) for name in covered}
        left_out = []
        for name, module in modules.items():
            if name in covered or name not in self._chosen:
                continue
            parent = modules[parent_of(name)]
            in_graph = isinstance(parent, Graph)
            may_be_block = isinstance(module, Shortcut) if in_graph else _has_parameters(module)
            if may_be_block and name in self._outermost and not self._everything:
                raise self._refusal(name)
            beside_blocks = parent_of(name) in parents and is_plain_container(parent)
            if may_be_block and (in_graph or (beside_blocks and name in self._reasons)):
                left_out.append(name)
        if not found:
            raise self._refusal(self._outermost[0])
        if left_out:
            warn(
                f"{self._rule!r} leaves out {some(left_out)}, where it finds no residual branch: "
                f"{self._reasons.get(left_out[0], _NO_SUM)}."
            )

    def _refusal(self, name: str) -> PlanError:
        inside = (n for n in self._reasons if name in lineage(n))
        block = next(inside, name)
        return PlanError(
            f"{self._rule!r} finds no residual branch in {block} "
            f"({type(self._modules[block]).__name__}): {self._reasons.get(block, _NO_SUM)}. "
            "Select only blocks whose forward has the sum, or build this one with fl.Residual."
        )

    def _in_graph(self, name: str, graph: Graph, chosen: set[nn.Module]) -> Iterator[Site]:
        for branch in graph.residual_branches(graph.output_names):
            if submodules(graph).get(branch.sum_node) in chosen or chosen.issuperset(
                branch.modules
            ):
                yield Site(join(name, branch.sum_node), graph, (branch.modules,))

    def _in_block(self, name: str, block: nn.Module) -> Iterator[Site]:
        if isinstance(block, Residual):
            if block.scaling == "test":
                raise PlanError(
                    f'{self._rule!r} scales in training, but {name} has scaling="test". Give that '
                    "Residual its own survival, and leave it out of the rule."
                )
            yield own_site(name, block)
        elif any(map(_has_parameters, block.children())) and not is_plain_container(block):
            try:
                if has_users_forward(block):
                    raise RuntimeError("it has been replaced on the instance")
                traced = trace_in_advance(block)
            except Exception as cause:
                self._reasons[name] = (
                    f"its forward cannot be traced, as {str(cause).split('. ')[0]}"
                )
                return
            if not traced.branches:
                self._reasons[name] = _NO_SUM
                return
            if self._rule.per_sample and traced.is_sequence_first:
                raise PlanError(
                    f"{self._rule!r} takes the first axis to count samples, but {name} has "
                    "batch_first=False. Build it with batch_first=True, or drop by batch."
                )
            self._inlined |= {block.get_submodule(part) for part in traced.inlined}
            yield Site(name, block, tuple(b.modules for b in traced.branches), (), traced.inlined)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
