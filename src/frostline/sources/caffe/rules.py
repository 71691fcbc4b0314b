"""Turn a solver and its net's multipliers into rules, and warn about what they leave moving."""

from collections import defaultdict
from collections.abc import Container, Sequence

from frostline.codecs.prototxt import Block
from frostline.errors import PlanError, some, warn
from frostline.plan.forward_rules import StopGradient
from frostline.plan.model_index import ModelIndex
from frostline.plan.optimizers import SGD, Optimizer
from frostline.plan.planner import Plan, Planner
from frostline.plan.rules import Freeze, Optimize, Rule, with_origin
from frostline.plan.selector_syntax import parse_flag
from frostline.plan.selectors import Named
from frostline.plan.update_rules import Clip, Multiply, UpdateUnreached
from frostline.sources.caffe.layout import Layout, NetBlob
from frostline.sources.caffe.modules import BatchNorm
from frostline.sources.caffe.network import Net
from frostline.sources.caffe.solver import optimizer


def rules(net: Net, solver: Block | None, freeze: Sequence[str] = ()) -> list[Rule]:
    """Return the rules. Without a solver, rate and decay are 1, so that the multipliers show."""
    layout, found = net.layout, list[Rule]()
    learning = [stored for stored in layout.stored if stored.spec.learns]
    origin = layout.net.path.name

    def optimizer_for(decay: float) -> Optimizer:
        return optimizer(solver, decay) if solver else SGD(1, weight_decay=decay, decay_on="*")

    for decay, keys in _by_multiplier(learning, "decay_mult").items():
        found.append(Optimize(_named(layout, keys), optimizer_for(decay)))
    for rate, keys in _by_multiplier(learning, "lr_mult").items():
        if not rate:
            found.append(with_origin(Freeze(_named(layout, keys)), f"lr_mult: 0 in {origin}"))
        elif rate != 1:
            found.append(Multiply(_named(layout, keys), lr=rate))
    norms = {n: m for n, m in net.named_children() if isinstance(m, BatchNorm)}
    fixed = {name for name, norm in norms.items() if norm.as_in_training is False}
    moved = (s.keys for s in layout.stored if any(_node_of(key) not in fixed for key in s.keys))
    fixed -= {_node_of(key) for keys in moved for key in keys}
    if fixed:
        rule = Freeze(Named(tuple(name for name in norms if name in fixed)))
        found.append(with_origin(rule, f"use_global_stats in {origin}"))
    if layout.loss_weights:
        found += _for_unreached(layout, learning, [name for name in norms if name not in fixed])
    if solver and learning and (limit := solver["clip_gradients"]) >= 0:
        if not limit:
            raise solver.error("clip_gradients", "a limit of 0 zeroes every gradient. Remove it.")
        # Caffe limits the sum over the passes, and the Engine their mean.
        found.append(Clip(norm=limit / solver.at_least("iter_size", 1)))
    return [*found, *(with_origin(Freeze(parse_flag(selector)), "--freeze") for selector in freeze)]


def review(net: Net, given: Sequence[Rule], solver: Block | None) -> Plan:
    """Warn where the files do not freeze what they seem to, and return the plan."""
    layout, plan = net.layout, Planner(ModelIndex(net), given).certain(0)
    if leaking := _adapting_among_frozen(layout, plan.frozen):
        warn(
            f"BatchNorm {some(leaking)} adapts between frozen layers: as in Caffe, lr_mult: 0 does "
            "not hold its statistics, so the frozen part's output drifts. To freeze it too, give "
            "it batch_norm_param { use_global_stats: true }, or name it in --freeze."
        )
    frozen = (stored for stored in layout.stored if stored.keys[0] in plan.frozen)
    counted = [s.keys[0] for s in frozen if s.spec.learns and _counts_in_caffe(layout, s)]
    if solver and solver["clip_gradients"] > 0 and counted:
        warn(
            f"Caffe would count the gradient of the frozen {some(counted)} in clip_gradients, "
            "because of force_backward, or of a layer that shares it without lr_mult: 0. Here it "
            "is left out."
        )
    return plan


def require_trainable(net: Net, plan: Plan, fresh: Container[str]) -> None:
    """Check that a loss reaches something that trains. `fresh` names layers that no file gave."""
    layout = net.layout
    if not layout.loss_weights:
        raise layout.net.error(
            None, "this net has no loss in training. Add a loss layer, or a loss_weight."
        )
    reached = layout.reached()
    learning = [s for s in layout.stored if s.spec.learns]
    training = (key for stored in learning for key in stored.keys if key not in plan.frozen)
    if reached.isdisjoint(map(_node_of, training)):
        reasons = some(dict.fromkeys(cause.reason for cause in plan.frozen.values()))
        raise PlanError(
            f"{layout.net.path}: no parameter that a loss reaches is left to train, because of "
            f"{reasons or 'how the layers are joined'}. Freeze less, or check propagate_down."
        )
    if unloaded := [
        layer.node
        for layer in layout.layers
        if (layer.block["name"] or layer.node) in fresh and layer.keys[0] in plan.frozen
    ]:
        warn(
            f"Frozen layers {some(unloaded)} were loaded from no file, so they keep their fillers' "
            "values. If that is not meant, give --weights with layers of these names."
        )


def _node_of(key: str) -> str:
    return key.partition(".")[0]


def _by_multiplier(learning: Sequence[NetBlob], name: str) -> dict[float, list[str]]:
    found: dict[float, list[str]] = defaultdict(list)
    for stored in learning:
        found[stored.multiplier(name)] += stored.keys
    return found


def _named(layout: Layout, keys: Sequence[str]) -> Named:
    """Select these keys, with a layer's name in place of its keys if all of them are chosen."""
    chosen, names = set(keys), list[str]()
    for layer in layout.layers:
        own = [key for key in layer.keys if key in chosen]
        is_whole = own and own == layer.keys and layer.type != "Python"  # That may have parts.
        names += [layer.node] if is_whole else own
    return Named(tuple(names))


def _for_unreached(layout: Layout, learning: Sequence[NetBlob], norms: Sequence[str]) -> list[Rule]:
    """Return rules that run and update the layers that no gradient reaches, as Caffe does."""
    reached, found = layout.reached(), list[Rule]()
    idle = (s for s in learning if reached.isdisjoint(map(_node_of, s.keys)))
    if keys := [key for stored in idle for key in stored.keys]:
        found.append(UpdateUnreached(_named(layout, keys)))
    # The Engine restores a norm's statistics if it waits for a gradient and none comes.
    if unreached := tuple(name for name in norms if name not in reached):
        found.append(StopGradient(Named(unreached)))
    return found


def _counts_in_caffe(layout: Layout, stored: NetBlob) -> bool:
    has_gradient = layout.net["force_backward"] or stored.lacks_lr_mult
    return has_gradient and not stored.multiplier("lr_mult")


def _adapting_among_frozen(layout: Layout, frozen: Container[str]) -> list[str]:
    """Return the adapting norms whose Scale and nearest earlier layers with blobs are frozen."""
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
