"""Run a net. One that has gradients or updates runs on an `Engine`.

One run is then the engine's forward pass, `backward` and `step`. Operators that come between the
gradients and the updates, such as weight decay, work on the gradient blobs before the step.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from frostline.caffe2._checked_op import CheckedOp, read_input
from frostline.caffe2._errors import NetError
from frostline.caffe2._graph import GraphBuilder, Tensors
from frostline.caffe2._modules import SpatialBN
from frostline.caffe2._operators.logs import start_logs
from frostline.caffe2._operators.readers import opening_once
from frostline.caffe2._ops import Op, external_inputs
from frostline.caffe2._recording import Backward, Recording
from frostline.caffe2._store import BlobStore
from frostline.caffe2._updates import RateBlob, UpdateSpec
from frostline.engine.managed import ManagedEngine
from frostline.errors import GraphError
from frostline.plan.optimizers import SGD
from frostline.plan.rules import Optimize
from frostline.plan.schedules import Schedule


class CreatedNet:
    """A net whose operators and inputs have been checked, so that it is ready to run."""

    def __init__(self, net: Recording, store: BlobStore, declared: Iterable[str] = ()) -> None:
        ops, self._store = opening_once(net.placed_ops()), store
        if net.backward is None and (gradient_ops := [op for op in ops if op.is_gradient]):
            raise NetError(
                f"{gradient_ops[0].type} cannot be read from a NetDef. Load the forward pass, and "
                "call AddGradientOperators on that."
            )
        trains = net.backward is not None or bool(net.updates())
        self._stages = Stages(ops, net.backward) if trains else None
        self._ops = [] if trains else [CheckedOp(op) for op in ops]
        self._trainer: NetTrainer | None = None
        declared = list(map(str, declared))
        for blob, reader in external_inputs(ops).items():
            if blob not in store.blobs and blob not in declared:
                raise NetError(
                    f"In the net {net}, {reader} reads the blob {blob!r}, which is not in the "
                    "workspace. Run model.param_init_net, or feed it, before creating the net."
                )
        for blob in (*declared, *(blob for op in ops for blob in op.outputs)):
            store.blobs.setdefault(blob, None)
        start_logs(ops, store)

    def run(self) -> None:
        for op in self._ops:
            op.run(self._store)
        if self._stages is not None:
            trainer, self._trainer = self._trainer, None  # A trainer that fails is not reused.
            if trainer is None or not trainer.is_current():
                trainer = NetTrainer(self._stages, self._store)
            trainer.run()
            self._trainer = trainer


class Stages:
    """Sorts a net's operators by when they run. All updates make one step, so an operator that
    follows an update and touches its results waits for that step, and so does one that overwrites
    what a waiting operator reads."""

    def __init__(self, ops: Sequence[Op], backward: Backward | None) -> None:
        self.backward = backward or Backward(0, {}, {}, frozenset())
        length = self.backward.forward_length
        self.forward, rest = ops[:length], ops[length:]
        self.updates: dict[str, Op] = {}
        self.seeding: list[CheckedOp] = []
        self.between: list[CheckedOp] = []
        self.after: list[CheckedOp] = []
        for op in self.forward:
            CheckedOp(op)
        self._arrange([op for op in rest if not op.is_gradient])

    def _arrange(self, ops: Sequence[Op]) -> None:
        pending: set[str] = set()
        awaited: set[str] = set()
        unseeded = {seed for y, seed in self.backward.seeds.items() if seed == f"{y}_autogen_grad"}
        for op in ops:
            waits = not pending.isdisjoint((*op.inputs, *op.outputs))
            if op.update and waits:
                raise NetError(
                    f"{op} depends on an earlier update in the same net, which is not supported. "
                    "Call one build_* function once, and choose other optimizers by UseOptimizer."
                )
            waits = waits or (not op.update and not awaited.isdisjoint(op.outputs))
            if op.update:
                self.updates[op.update.param] = op
            elif op.outputs[:1] and op.outputs[0] in unseeded:
                unseeded.remove(op.outputs[0])
                self.seeding.append(CheckedOp(op))
            else:
                (self.after if waits else self.between).append(CheckedOp(op))
            if op.update or waits:
                pending.update(op.outputs)
            if waits:
                awaited.update(op.inputs)


class NetTrainer:
    """Trains a net. It holds nothing that the workspace lacks, so it can be rebuilt at any time."""

    def __init__(self, stages: Stages, store: BlobStore) -> None:
        self._stages, self._store, self._backward = stages, store, stages.backward
        self._builder = builder = GraphBuilder(stages.forward, store, trained=stages.updates)
        self._updates = {param: op.update for param, op in stages.updates.items() if op.update}
        for param, op in stages.updates.items():
            if param not in builder.tensors:
                builder.node_of(param, op)
        self._losses = {
            builder.node_of(loss, Op("AddGradientOperators", (loss,), ())): seed
            for loss, seed in self._backward.seeds.items()
        }
        graph = builder.graph([*builder.inputs, *builder.nodes])
        self._engine = ManagedEngine(graph, self._rules(), fast=False, parallel=False)

    def is_current(self) -> bool:
        return all(self._store.blobs.get(blob) is t for blob, t in self._builder.shared.items())

    def run(self) -> None:
        self._apply(self._builder.before)
        with torch.enable_grad():
            values = self._forward()
            self._observe(values)
            self._store_outputs(values, shared=False)
            self._apply(self._stages.seeding)
            self._differentiate(values)
        self._store_outputs(values, shared=True)
        unreached = self._unreached_statistics()
        self._collect_gradients(values)
        self._apply(self._stages.between)
        moved = [statistic.clone() for statistic in unreached]
        self._step()
        for statistic, value in zip(unreached, moved, strict=True):
            statistic.copy_(value)
        self._apply(self._stages.after)

    def _apply(self, ops: Sequence[CheckedOp]) -> None:
        for op in ops:
            op.run(self._store)

    def _rules(self) -> list[Optimize]:
        """Return the engine's rules. Parameters that no operator updates still need gradients, so
        they get a rule too. It never moves them, as their gradients are removed before each step.
        """
        rules = self._builder.optimize_rules(self._updates, partial(_schedule, self._store), {})
        idle = self._builder.keys_without_update(self._updates)
        return [Optimize(Tensors(idle), SGD(0.0)), *rules] if idle else rules

    def _forward(self) -> dict[str, Any]:
        inputs = []
        for blob, reader in self._builder.inputs.values():
            value = read_input(self._store, blob, reader)
            wanted = blob in self._backward.leaves and torch.is_floating_point(value)
            inputs.append(value.detach().requires_grad_() if wanted else value)
        try:
            outputs = self._engine(*inputs)
        except GraphError as cause:
            raise NetError(str(cause)) from cause
        names = [*self._builder.inputs, *self._builder.nodes]
        return dict(zip(names, outputs if len(names) > 1 else [outputs], strict=True))

    def _observe(self, values: Mapping[str, Any]) -> None:
        for checked, nodes in self._builder.observers:
            sources = zip(checked.op.inputs, nodes, strict=True)
            inputs = [values[n].detach() if n else self._store.get(blob) for blob, n in sources]
            checked.act(self._store, inputs)

    def _store_outputs(self, values: Mapping[str, Any], shared: bool) -> None:
        """Store blobs. Shared ones come after the backward pass, which needs their old values."""
        for node, blob in self._builder.blobs.items():
            if self._builder.latest[blob] == node and self._store.is_shared(blob) == shared:
                self._store.put(blob, values[node])
        for checked, nodes in () if shared else self._builder.auxiliary:
            checked.store_auxiliary(self._store, [values[n].detach() for n in nodes])

    def _differentiate(self, values: Mapping[str, Any]) -> None:
        total = torch.zeros((), requires_grad=True)
        for node, blob in self._losses.items():
            loss, seed = values[node], self._store.get(blob)
            if seed.numel() != loss.numel():
                raise NetError(f"{blob} is the gradient of {node}. Give it the same shape.")
            total = total + (loss.float() * seed.to(loss.device).reshape(loss.shape)).sum().cpu()
        for node, blob in self._builder.blobs.items():
            gradient = self._backward.gradients.get(blob)
            if gradient == f"{blob}_grad" and values[node].grad_fn is not None:
                values[node].register_hook(partial(self._store.put, gradient))
        self._engine.backward(total)

    def _unreached_statistics(self) -> list[Tensor]:
        """Return the statistics that no loss reached. The engine restores them; Caffe2 does not."""
        return [
            statistic
            for module, *_ in self._builder.nodes.values()
            if isinstance(module, SpatialBN) and module.weight.grad is None
            for statistic in module.buffers()
        ]

    def _collect_gradients(self, values: Mapping[str, Any]) -> None:
        inputs = {given.blob: values[node] for node, given in self._builder.inputs.items()}
        for blob, tensor in (inputs | self._builder.tensors).items():
            if blob in self._backward.leaves:
                gradient = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
                self._store.put(self._backward.gradients[blob], gradient)
                tensor.grad = None

    def _step(self) -> None:
        states = [self._prepare(update) for update in self._updates.values()]
        if self._engine.step():
            for update, state in zip(self._updates.values(), states, strict=True):
                update.store_state(self._store, state)

    def _prepare(self, update: UpdateSpec) -> dict[str, Any]:
        """Give the engine a parameter's gradient, master copy and state, and return that state."""
        store, updater = self._store, self._engine.updater
        parameter, key = self._builder.tensors[update.param], self._builder.keys[update.param]
        gradient = store.get(update.grad)
        if gradient.shape != parameter.shape:
            raise NetError(f"{update.grad} needs the shape of {update.param}, its parameter.")
        parameter.grad = gradient.to(parameter)
        if update.master:
            master = updater.masters.values[key] = store.share(update.master, parameter.device)
            parameter.detach().copy_(master)
        state = updater.state_of(key)
        update.load_state(store, state, parameter.device)
        return state


def _schedule(store: BlobStore, rate: RateBlob) -> Schedule:
    return lambda step: rate.read(store)
