"""Turn a Caffe2 model into a `Graph` and the rules that train it, for use with an `Engine`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from frostline.caffe2._arguments import Arguments
from frostline.caffe2._errors import NetError
from frostline.caffe2._graph import GraphBuilder, Tensors
from frostline.caffe2._net import as_list, recording_of
from frostline.caffe2._ops import Op
from frostline.caffe2._policies import policy
from frostline.caffe2._recording import Recording, results_of
from frostline.caffe2._store import STORE
from frostline.caffe2._updates import ITERATION, RateBlob
from frostline.errors import nearest
from frostline.nn.graph import Graph
from frostline.plan.rules import Freeze, Rule
from frostline.plan.schedules import Adjusted, Schedule

__all__ = ["graph", "rules"]


def graph(model: Any, outputs: Sequence[str] | None = None) -> Graph:
    """Return the forward pass of a model, net or `NetDef`. It shares the workspace's parameters.

    The graph takes the blobs that are fed or read from a database, in the order of their first use.
    With `outputs`, it returns those blobs and has only the nodes that they need. Otherwise it
    returns the losses or, without any, the net's results.
    """
    net, builder = recording_of(model), _builder_for(model)
    builder.expose_sums()
    blobs = as_list(_default_outputs(net) if outputs is None else outputs)
    for blob in blobs:
        if blob not in builder.latest:
            raise NetError(
                f"The forward pass of {net} has no blob {str(blob)!r}. Nearest names: "
                f"{nearest(blob, builder.latest)}."
            )
    return builder.graph([builder.latest[b] for b in blobs], pruned=outputs is not None)


def rules(model: Any) -> list[Rule]:
    """Return the model's optimizers, rate policies, weight decay and L1 penalties as rules.

    The rules fit `graph(model)`. Policies go on from the workspace's iteration. Parameters that the
    model does not update are frozen.
    """
    net, builder = recording_of(model), _builder_for(model)
    if not (updates := net.updates()):
        raise NetError(f"{net} has no optimizer. Call a build_* function, or write your own rules.")
    found = builder.optimize_rules(updates, partial(_schedule, net), _penalties(net))
    idle = builder.keys_without_update(updates)
    return [Freeze(Tensors(idle), stats="adapt"), *found] if idle else [*found]


def _builder_for(model: Any) -> GraphBuilder:
    net = recording_of(model)
    trained = set(net.updates())
    fixed: set[str] = set()
    if hasattr(model, "param_init_net"):
        trained.update(model.params)
        fixed.update(model.GetComputedParams(""), recording_of(model.param_init_net).writers)
    return GraphBuilder(net.forward_ops(), STORE, trained, fixed)


def _default_outputs(net: Recording) -> list[str]:
    return list(net.backward.seeds) if net.backward else net.outputs or results_of(net.ops)


def _schedule(net: Recording, rate: RateBlob) -> Schedule:
    source = net.writers[rate.blob]
    if source.type != "LearningRate":
        raise NetError(
            "max_gradient_norm and allow_lr_injection have no native rule. Leave them out and "
            "add fl.Clip(norm=...) or a schedule, or run the net in the workspace."
        )
    args = Arguments(source)
    return Adjusted(policy(args), abs(args.number("base_lr")), int(STORE.get(ITERATION)) + 1)


def _penalties(net: Recording) -> dict[tuple[str, str], float]:
    """Return the penalties that operators add to gradients, by gradient blob and kind."""
    found: dict[tuple[str, str], float] = defaultdict(float)
    waiting = {op.update.grad: op.update.param for op in net.ops if op.update}
    params = set(waiting.values())
    for op in net.ops[net.backward.forward_length if net.backward else 0 :]:
        if op.update:
            waiting.pop(op.update.grad, None)
        elif not op.is_gradient and any(b in waiting or b in params for b in op.outputs):
            kind = _kind_of_penalty(net, op, waiting.get(op.outputs[0]))
            found[op.outputs[0], kind] += float(STORE.get(op.inputs[3]))
    return found


def _kind_of_penalty(net: Recording, op: Op, param: str | None) -> str:
    adds = op.type == "WeightedSum" and len(op.inputs) == 4 and op.inputs[:1] == op.outputs
    if adds and float(STORE.get(op.inputs[1])) == 1:
        term = net.writers.get(op.inputs[2])
        if op.inputs[2] == param:
            return "decay"
        if term is not None and term.type == "Sign" and term.inputs == (param,):
            return "l1"
    raise NetError(
        f"{op} changes a gradient or a parameter in a way that has no native rule. Write your own "
        "rules, or run the net in the workspace."
    )
