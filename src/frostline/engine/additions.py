"""Attach what rules add to the forward pass: cut gradients, DropBlock and stochastic depth."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from frostline._torch_compat import tree_map_only
from frostline.errors import PlanError
from frostline.nn import depth
from frostline.nn.attachments import Attachments
from frostline.nn.clock import Clock, Clocked
from frostline.nn.dropblock import DropBlock
from frostline.nn.residual import Residual
from frostline.plan.forward_rules import AddDropBlock, ForwardRule, StochasticDepth
from frostline.plan.model_index import ModelIndex, join
from frostline.plan.selectors import outermost


class Additions:
    """Finds each rule's places, or raises. The model stays as it is until rules are applied."""

    def __init__(self, model_index: ModelIndex, rules: Sequence[ForwardRule], clock: Clock) -> None:
        self._model_index, self._clock = model_index, clock
        self._places = {rule: _called_modules(model_index, rule) for rule in rules}
        self._sites = {
            rule: depth.sites(model_index, rule, clock)
            for rule in rules
            if isinstance(rule, StochasticDepth)
        }
        self._layers = {
            rule: {name: self._drop_block(rule, name) for name in self._places[rule]}
            for rule in rules
            if isinstance(rule, AddDropBlock)
        }
        self._attached, self._lifetime = Attachments(), Attachments()
        self._in_force: Sequence[ForwardRule] = ()
        self.cuts: list[str] = []
        self.drop_blocks: dict[str, DropBlock] = {}
        self._by_rule: dict[str, depth.Site] = {}

    @property
    def sites(self) -> list[depth.Site]:
        """Return all places with stochastic depth, by a rule or by their own arguments."""
        modules = self._model_index.model.named_modules()
        own = {n: depth.own_site(n, m) for n, m in modules if isinstance(m, Residual)}
        return [site for site in (own | self._by_rule).values() if site.gates[0].survival < 1]

    def bind_clock(self) -> None:
        modules = self._model_index.modules.values()
        if self._sites or self._layers or any(isinstance(m, Clocked) for m in modules):
            self._clock.bind(self._model_index.model)
        self._lifetime.on_removal(self._clock.state.stop)

    def apply(self, rules: Sequence[ForwardRule]) -> None:
        """Put these rules in force. Where two of a kind select the same module, the later wins."""
        if rules == self._in_force:
            return
        self._attached.remove()
        self._in_force, self.cuts, self.drop_blocks, self._by_rule = rules, [], {}, {}
        for rule in rules:
            if isinstance(rule, StochasticDepth):
                self._by_rule |= {site.name: site for site in self._sites[rule]}
            elif isinstance(rule, AddDropBlock):
                self.drop_blocks |= self._layers[rule]
            else:
                self.cuts += self._places[rule]
        modules = self._model_index.modules
        depth.attach(self._by_rule.values(), self._attached)
        for module, layer in {modules[name]: v for name, v in self.drop_blocks.items()}.items():
            self._attached.after(module, partial(_drop, layer))
        for module in {modules[name] for name in self.cuts}:
            self._attached.before(module, _cut)

    def remove(self) -> None:
        self.apply(())
        self._lifetime.remove()

    def _drop_block(self, rule: AddDropBlock, name: str) -> DropBlock:
        layer = DropBlock(rule.block_size, rule.rate, rule.ramp_steps, shared=rule.shared)
        layer.clock, layer.clock_name = self._clock, name
        return layer


def _called_modules(model_index: ModelIndex, rule: ForwardRule) -> list[str]:
    """Return the outermost selected modules. A `ModuleList` is never called: its members count."""

    def members(name: str) -> list[str]:
        module = model_index.modules[name]
        if type(module).forward is not nn.Module.forward:
            return [name]
        return [inner for key, _ in module.named_children() for inner in members(join(name, key))]

    tops = outermost(rule.selector, model_index.name_index)
    if found := [name for top in tops for name in members(top)]:
        return found
    raise PlanError(f"{rule!r} selects no module that has a forward pass. Name another.")


def _drop(layer: DropBlock, module: nn.Module, args: Any, output: Any) -> Any:
    return layer(output) if module.training else None


def _cut(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t.detach() if t.requires_grad else t, (args, kwargs))
