"""A Caffe2 model as frostline's own: a `Graph`, and the rules that train it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import nn

from frostline.caffe2._arguments import Arguments
from frostline.caffe2._errors import NetError
from frostline.caffe2._graph import Tensors, Translation, results_of
from frostline.caffe2._net import Net, as_net, listed
from frostline.caffe2._ops import Op
from frostline.caffe2._policies import policy
from frostline.caffe2._store import STORE
from frostline.caffe2._updates import ITERATION, Rate
from frostline.errors import nearest
from frostline.nn.graph import Graph
from frostline.plan.rules import Freeze, Optimize, Rule
from frostline.plan.schedules import Adjusted, Schedule

__all__ = ["graph", "rules"]

_Penalties = dict[str, dict[str, float]]
"""By gradient blob: the strengths `decay` and `l1`."""


def graph(model: Any, outputs: Sequence[str] | None = None) -> Graph:
    """The forward pass of a model, net or `NetDef`, on the workspace's own parameters.

    It takes the blobs that are fed or read from a database, in the order of their first use. It
    gives `outputs`, and then has only what they need; by default the losses, or else the results.
    """
    net, translation = as_net(model), _translate(model)
    translation.open_sums()
    blobs = listed(_usual_outputs(net) if outputs is None else outputs)
    for blob in blobs:
        if blob not in translation.latest:
            raise NetError(
                f"The forward pass of {net} has no blob {str(blob)!r}. Nearest names: "
                f"{nearest(blob, translation.latest)}."
            )
    return translation.graph([translation.latest[b] for b in blobs], pruned=outputs is not None)


def rules(model: Any) -> list[Rule]:
    """The model's optimizers, rate policies, weight decay and L1 penalties, for its `graph`.

    Policies go on from the workspace's iteration. What the model does not update is frozen.
    """
    net, translation = as_net(model), _translate(model)
    updates = {op.update.param: op.update for op in net._ops if op.update}
    if not updates:
        raise NetError(f"{net} has no optimizer. Call a build_* function, or write your own rules.")
    penalties, groups = _penalties(net), defaultdict(list)
    for param, update in updates.items():
        added = penalties[update.grad]
        decay = added["decay"] + update.decay_for(translation.held[param])
        groups[update.recipe, update.rate, decay, added["l1"]].append(translation.keys[param])
    found: list[Rule] = [
        Optimize(Tensors(tuple(keys)), recipe.rule(_schedule(net, rate), decay, l1))
        for (recipe, rate, decay, l1), keys in groups.items()
    ]
    idle = tuple(
        translation.keys[blob]
        for blob, tensor in translation.held.items()
        if isinstance(tensor, nn.Parameter) and blob not in updates
    )
    return [Freeze(Tensors(idle), stats="adapt"), *found] if idle else found


def _translate(model: Any) -> Translation:
    net = as_net(model)
    trained = {op.update.param for op in net._ops if op.update}
    fixed: set[str] = set()
    if hasattr(model, "param_init_net"):
        trained.update(model.params)
        fixed.update(model.GetComputedParams(""), model.param_init_net._written)
    return Translation(net._forward(), STORE, trained, fixed)


def _usual_outputs(net: Net) -> list[str]:
    return list(net._backward.seeds) if net._backward else net._outputs or results_of(net._ops)


def _schedule(net: Net, rate: Rate | None) -> Schedule | None:
    if rate is None:
        return None
    source = net._written[rate.blob]
    if source.type != "LearningRate":
        raise NetError(
            "max_gradient_norm and allow_lr_injection have no native rule. Leave them out and "
            "add fl.Clip(norm=...) or a schedule, or run the net in the workspace."
        )
    args = Arguments(source)
    return Adjusted(policy(args), abs(args.real("base_lr")), int(STORE.get(ITERATION)) + 1)


def _penalties(net: Net) -> _Penalties:
    """Read the operators that change a gradient before its update, or a parameter."""
    found: _Penalties = defaultdict(lambda: {"decay": 0.0, "l1": 0.0})
    waiting = {op.update.grad: op.update.param for op in net._ops if op.update}
    params = set(waiting.values())
    for op in net._ops[net._backward.forward if net._backward else 0 :]:
        if op.update:
            waiting.pop(op.update.grad, None)
        elif not op.is_gradient and any(b in waiting or b in params for b in op.outputs):
            kind = _kind_of_penalty(net, op, waiting.get(op.outputs[0]))
            found[op.outputs[0]][kind] += float(STORE.get(op.inputs[3]))
    return found


def _kind_of_penalty(net: Net, op: Op, param: str | None) -> str:
    adds = op.type == "WeightedSum" and len(op.inputs) == 4 and op.inputs[:1] == op.outputs
    if adds and float(STORE.get(op.inputs[1])) == 1:
        term = net._written.get(op.inputs[2])
        if op.inputs[2] == param:
            return "decay"
        if term is not None and term.type == "Sign" and term.inputs == (param,):
            return "l1"
    raise NetError(
        f"{op} changes a gradient or a parameter in a way that has no native rule. Write your own "
        "rules, or run the net in the workspace."
    )
