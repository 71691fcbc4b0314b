"""A solver and its net's multipliers as rules, and warnings about what they leave moving."""

from collections import defaultdict
from collections.abc import Container, Sequence

from frostline.codecs.prototxt import Block
from frostline.errors import PlanError, some, warn
from frostline.formats.caffe.layout import Layout, Stored
from frostline.formats.caffe.modules import BatchNorm
from frostline.formats.caffe.network import Net
from frostline.formats.caffe.solver import optimizer
from frostline.plan.additions import StopGradient
from frostline.plan.decision import Plan, Planner
from frostline.plan.inventory import Inventory, parent_of
from frostline.plan.optimizers import SGD, Optimizer
from frostline.plan.rules import Freeze, Optimize, Rule
from frostline.plan.selectors import Named
from frostline.plan.updating import Clip, Multiply, UpdateUnreached


def rules(net: Net, solver: Block | None, freeze: Sequence[str] = ()) -> list[Rule]:
    """Without a solver, the rate and the decay are 1, so that the multipliers show."""
    layout, found = net.layout, list[Rule]()
    learning = [stored for stored in layout.stored if stored.wanted.learns]
    origin = layout.net.path.name

    def method(decay: float) -> Optimizer:
        return optimizer(solver, decay) if solver else SGD(1, weight_decay=decay, decay_on="*")

    for decay, keys in _by_multiplier(learning, "decay_mult").items():
        found.append(Optimize(_named(layout, keys), method(decay)))
    for rate, keys in _by_multiplier(learning, "lr_mult").items():
        if not rate:
            found.append(Freeze(_named(layout, keys))._from(f"lr_mult: 0 in {origin}"))
        elif rate != 1:
            found.append(Multiply(_named(layout, keys), lr=rate))
    norms = {n: m for n, m in net.named_children() if isinstance(m, BatchNorm)}
    still = {name for name, norm in norms.items() if norm.as_in_training is False}
    moved = (s.keys for s in layout.stored if any(parent_of(key) not in still for key in s.keys))
    still -= {parent_of(key) for keys in moved for key in keys}
    if still:
        rule = Freeze(Named(tuple(name for name in norms if name in still)))
        found.append(rule._from(f"use_global_stats in {origin}"))
    if layout.loss_weights:
        found += _for_unreached(layout, learning, [name for name in norms if name not in still])
    if solver and learning and (limit := solver["clip_gradients"]) >= 0:
        if not limit:
            raise solver.error("clip_gradients", "a limit of 0 zeroes every gradient. Remove it.")
        # Caffe limits the sum over the passes, and the Engine their mean.
        found.append(Clip(norm=limit / solver.at_least("iter_size", 1)))
    return [*found, *(Freeze(selector)._from("--freeze") for selector in freeze)]


def review(net: Net, given: Sequence[Rule], solver: Block | None) -> Plan:
    """Warn where the files do not freeze what they seem to. Gives the plan."""
    layout, plan = net.layout, Planner(Inventory(net), given).certain(0)
    if leaking := _adapting_among_frozen(layout, plan.frozen):
        warn(
            f"BatchNorm {some(leaking)} adapts between frozen layers: as in Caffe, lr_mult: 0 does "
            "not hold its statistics, so the frozen part's output drifts. To freeze it too, give "
            "it batch_norm_param { use_global_stats: true }, or name it in --freeze."
        )
    held = (stored for stored in layout.stored if stored.keys[0] in plan.frozen)
    counted = [s.keys[0] for s in held if s.wanted.learns and _counts_in_caffe(layout, s)]
    if solver and solver["clip_gradients"] > 0 and counted:
        warn(
            f"Caffe would count the gradient of the frozen {some(counted)} in clip_gradients, "
            "because of force_backward or a sharer without lr_mult: 0. Here it is left out."
        )
    return plan


def require_trainable(net: Net, plan: Plan, fresh: Container[str]) -> None:
    """`fresh` has the names of the layers that no file gave."""
    layout = net.layout
    if not layout.loss_weights:
        raise layout.net.error(
            None, "this net has no loss in training. Add a loss layer, or a loss_weight."
        )
    reached = layout.reached()
    learning = [s for s in layout.stored if s.wanted.learns]
    live = (key for stored in learning for key in stored.keys if key not in plan.frozen)
    if reached.isdisjoint(map(parent_of, live)):
        reasons = some(dict.fromkeys(hold.reason for hold in plan.frozen.values()))
        raise PlanError(
            f"{layout.net.path}: no parameter that a loss reaches is left to train, because of "
            f"{reasons or 'how the layers are joined'}. Freeze less, or check propagate_down."
        )
    if unset := [
        layer.node
        for layer in layout.layers
        if (layer.block["name"] or layer.node) in fresh and layer.keys[0] in plan.frozen
    ]:
        warn(
            f"Frozen layers {some(unset)} were loaded from no file, so they keep their fillers' "
            "values. If that is not meant, give --weights with layers of these names."
        )


def _by_multiplier(learning: Sequence[Stored], name: str) -> dict[float, list[str]]:
    found: dict[float, list[str]] = defaultdict(list)
    for stored in learning:
        value = stored.stated[name].at_least(name, 0) if name in stored.stated else 1.0
        found[value] += stored.keys
    return found


def _named(layout: Layout, keys: Sequence[str]) -> Named:
    """With a layer's name in the place of all its keys."""
    chosen, names = set(keys), list[str]()
    for layer in layout.layers:
        own = [key for key in layer.keys if key in chosen]
        names += [layer.node] if own and own == layer.keys else own
    return Named(tuple(names))


def _for_unreached(layout: Layout, learning: Sequence[Stored], norms: Sequence[str]) -> list[Rule]:
    """Caffe runs and updates every layer, whether or not the gradient gets there."""
    reached, found = layout.reached(), list[Rule]()
    idle = (s for s in learning if reached.isdisjoint(map(parent_of, s.keys)))
    if keys := [key for stored in idle for key in stored.keys]:
        found.append(UpdateUnreached(_named(layout, keys)))
    # The Engine restores a norm's statistics if it waits for a gradient and none comes.
    if aside := tuple(name for name in norms if name not in reached):
        found.append(StopGradient(Named(aside)))
    return found


def _counts_in_caffe(layout: Layout, stored: Stored) -> bool:
    return not stored.multiplier("lr_mult") and (layout.net["force_backward"] or stored.unstated)


def _adapting_among_frozen(layout: Layout, frozen: Container[str]) -> list[str]:
    """Those whose nearest layers with parameters before them, and whose Scale, are all frozen."""
    sources: dict[str, frozenset[bool]] = defaultdict(frozenset)
    around: dict[str, frozenset[bool]] = {}
    for layer in layout.layers:
        before = frozenset[bool]().union(*(sources[bottom] for bottom in layer.bottoms))
        if layer.type == "BatchNorm":
            if layer.keys[0] not in frozen:
                around[layer.node] = before
        elif layer.keys:
            before = frozenset([layer.keys[0] in frozen])
            if layer.type == "Scale" and layer.bottoms[0] in around:
                around[layer.bottoms[0]] |= before
        sources.update(dict.fromkeys(layer.tops, before))
    return [name for name, states in around.items() if states == {True}]
