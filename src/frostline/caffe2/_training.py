"""Run a net that has gradients or updates, on an `Engine`.

One run is the engine's forward pass, `backward` and `step`. Operators that come between the
gradients and the updates, such as weight decay, work on the gradient blobs before the step.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from frostline.caffe2._calls import Call, leave_notes, read
from frostline.caffe2._errors import NetError
from frostline.caffe2._gradients import Backward
from frostline.caffe2._graph import Tensors, Translation
from frostline.caffe2._modules import SpatialBN
from frostline.caffe2._ops import Op
from frostline.caffe2._store import Store
from frostline.caffe2._updates import Rate, Update
from frostline.engine.engine import Engine
from frostline.errors import GraphError
from frostline.plan.optimizers import SGD
from frostline.plan.rules import Optimize


class Stages:
    """A net's operators by when they run. All updates are one step, so an operator that follows
    one and touches its results waits for that step."""

    def __init__(self, ops: Sequence[Op], backward: Backward | None) -> None:
        self.backward = backward or Backward(0, {}, {}, frozenset())
        self.forward, rest = ops[: self.backward.forward], ops[self.backward.forward :]
        self.updates: dict[str, Op] = {}
        self.seeding: list[Call] = []
        self.between: list[Call] = []
        self.after: list[Call] = []
        for op in self.forward:
            Call(op)
        self._arrange([op for op in rest if not op.is_gradient])

    def _arrange(self, ops: Sequence[Op]) -> None:
        pending: set[str] = set()
        unseeded = {seed for y, seed in self.backward.seeds.items() if seed == f"{y}_autogen_grad"}
        for op in ops:
            waits = not pending.isdisjoint((*op.inputs, *op.outputs))
            if op.update and waits:
                raise NetError(
                    f"{op} depends on an earlier update in the same net, which is not supported. "
                    "Call one build_* function once, and choose other optimizers by UseOptimizer."
                )
            if op.update:
                self.updates[op.update.param] = op
            elif op.outputs[:1] and op.outputs[0] in unseeded:
                unseeded.remove(op.outputs[0])
                self.seeding.append(Call(op))
            else:
                (self.after if waits else self.between).append(Call(op))
            if op.update or waits:
                pending.update(op.outputs)


class Trainer:
    """Holds nothing that the workspace lacks, so it can be made again at any time."""

    def __init__(self, stages: Stages, store: Store) -> None:
        self._stages, self._store, self._backward = stages, store, stages.backward
        self._net = net = Translation(stages.forward, store, trained=stages.updates)
        self._updates = [op.update for op in stages.updates.values() if op.update]
        for param, op in stages.updates.items():
            if param not in net.held:
                net.node_of(param, op)
        self._losses = {
            net.node_of(loss, Op("AddGradientOperators", (loss,), ())): seed
            for loss, seed in self._backward.seeds.items()
        }
        self._engine = Engine(
            net.graph([*net.inputs, *net.nodes]), self._rules(), fast=False, parallel=False
        )

    def is_current(self) -> bool:
        return all(self._store.blobs.get(blob) is t for blob, t in self._net.shared.items())

    def run(self) -> None:
        self._apply(self._net.before)
        with torch.enable_grad():
            values = self._forward()
            self._publish(values, shared=False)
            self._apply(self._stages.seeding)
            self._differentiate(values)
        self._publish(values, shared=True)
        unreached = self._unreached_statistics()
        self._collect_gradients(values)
        self._apply(self._stages.between)
        moved = [statistic.clone() for statistic in unreached]
        self._step()
        for statistic, value in zip(unreached, moved, strict=True):
            statistic.copy_(value)
        self._apply(self._stages.after)

    def _apply(self, calls: Sequence[Call]) -> None:
        for call in calls:
            call.run(self._store)

    def _rules(self) -> list[Optimize]:
        """Parameters that no operator updates still need their gradients. The first rule only
        lets them have those: they are taken away before each step."""
        net, groups = self._net, defaultdict(list)
        for update in self._updates:
            decay = update.decay_for(net.held[update.param])
            groups[update.recipe, update.rate, decay].append(net.keys[update.param])
        idle = [
            net.keys[blob]
            for blob, tensor in net.held.items()
            if isinstance(tensor, nn.Parameter) and blob not in self._stages.updates
        ]
        rules = [Optimize(Tensors(tuple(idle)), SGD(0.0))] if idle else []
        for (recipe, rate, decay), keys in groups.items():
            schedule = partial(_current, self._store, rate) if rate else None
            rules.append(Optimize(Tensors(tuple(keys)), recipe.rule(schedule, decay)))
        return rules

    def _forward(self) -> dict[str, Any]:
        inputs = []
        for blob, reader in self._net.inputs.values():
            value = read(self._store, blob, reader)
            wanted = blob in self._backward.leaves and torch.is_floating_point(value)
            inputs.append(value.detach().requires_grad_() if wanted else value)
        try:
            outputs = self._engine(*inputs)
        except GraphError as cause:
            raise NetError(str(cause)) from cause
        names = [*self._net.inputs, *self._net.nodes]
        return dict(zip(names, outputs if len(names) > 1 else [outputs], strict=True))

    def _publish(self, values: Mapping[str, Any], shared: bool) -> None:
        """The backward pass needs the old values of shared blobs, so they are written later."""
        for node, blob in self._net.blobs.items():
            if self._net.latest[blob] == node and self._store.is_shared(blob) == shared:
                self._store.put(blob, values[node])
        for call, nodes in () if shared else self._net.notes:
            leave_notes(self._store, call.op, call.kernel, [values[n].detach() for n in nodes])

    def _differentiate(self, values: Mapping[str, Any]) -> None:
        total = torch.zeros((), requires_grad=True)
        for node, blob in self._losses.items():
            loss, seed = values[node], self._store.get(blob)
            if seed.numel() != loss.numel():
                raise NetError(f"{blob} is the gradient of {node}. Give it the same shape.")
            total = total + (loss.float() * seed.to(loss.device).reshape(loss.shape)).sum().cpu()
        for node, blob in self._net.blobs.items():
            gradient = self._backward.gradients.get(blob)
            if gradient == f"{blob}_grad" and values[node].grad_fn is not None:
                values[node].register_hook(partial(self._store.put, gradient))
        self._engine.backward(total)

    def _unreached_statistics(self) -> list[Tensor]:
        """The engine takes back the statistics of a layer that no loss reached. Caffe2 does not."""
        return [
            statistic
            for module, *_ in self._net.nodes.values()
            if isinstance(module, SpatialBN) and module.weight.grad is None
            for statistic in module.buffers()
        ]

    def _collect_gradients(self, values: Mapping[str, Any]) -> None:
        inputs = {given.blob: values[node] for node, given in self._net.inputs.items()}
        for blob, tensor in (inputs | self._net.held).items():
            if blob in self._backward.leaves:
                gradient = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
                self._store.put(self._backward.gradients[blob], gradient)
                tensor.grad = None

    def _step(self) -> None:
        states = [self._lend(update) for update in self._updates]
        if self._engine.step():
            for update, state in zip(self._updates, states, strict=True):
                update.collect(self._store, state)

    def _lend(self, update: Update) -> dict[str, Any]:
        """Give the engine a parameter's gradient, optimizer state and master copy."""
        store, updater = self._store, self._engine._updater
        parameter, key = self._net.held[update.param], self._net.keys[update.param]
        gradient = store.get(update.grad)
        if gradient.shape != parameter.shape:
            raise NetError(f"{update.grad} needs the shape of {update.param}, its parameter.")
        parameter.grad = gradient.to(parameter)
        if update.master:
            master = updater.masters.values[key] = store.share(update.master, parameter.device)
            parameter.detach().copy_(master)
        state = updater._state[key, None]
        update.lend(store, state, parameter.device)
        return state


def _current(store: Store, rate: Rate, step: int) -> float:
    return rate.read(store)
