"""What a net has recorded, and what follows from that: its gradients and its results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from frostline.caffe2._errors import NetError
from frostline.caffe2._operators.registry import OPERATORS, kernel_for
from frostline.caffe2._ops import Op, external_inputs
from frostline.caffe2._updates import UpdateSpec
from frostline.caffe2.proto import caffe2_pb2
from frostline.errors import some


@dataclass(frozen=True)
class Backward:
    forward_length: int
    """The forward pass is so many of the net's first operators."""
    seeds: Mapping[str, str]
    """Maps each loss to the blob that holds its gradient."""
    gradients: Mapping[str, str]
    """Maps each blob that gets a gradient to the blob that holds it."""
    leaves: frozenset[str]
    """These blobs get a gradient and have their value from outside the forward pass."""


@dataclass(eq=False)
class Recording:
    """The contents of a `Net`. `writers` maps each blob to the last operator that writes it."""

    name: str
    ops: list[Op] = field(default_factory=list)
    writers: dict[str, Op] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    backward: Backward | None = None
    device: Any = None

    def __str__(self) -> str:
        return self.name

    def append(self, op: Op) -> None:
        self.ops.append(op)
        self.writers.update(dict.fromkeys(op.outputs, op))

    def extend(self, other: "Recording", device: Any = None) -> None:
        """Append another net's operators, on `device` if that is given, and its backward pass."""
        ops = [op if device is None else replace(op, device=device) for op in other.ops]
        if any(op.is_gradient for op in ops) and (self.backward or self.updates()):
            raise NetError(
                f"{self} and {other} both train, and a net has one backward pass. Join their "
                "forward passes and then call AddGradientOperators, or run them in turn."
            )
        self.inputs += [b for b in other.inputs if b not in self.inputs and b not in self.writers]
        self.outputs += [blob for blob in other.outputs if blob not in self.outputs]
        if other.backward:
            if filled := sorted(other.updates().keys() & self.writers.keys()):
                raise NetError(f"{self} writes {some(filled)}, which {other} trains. Run it first.")
            # The other net's gradients must not reach back through this net's operators.
            for blob in sorted(other.backward.leaves & self.writers.keys()):
                self.append(Op("StopGradient", (blob,), (blob,), {}, self.writers[blob].device))
            length = len(self.ops) + other.backward.forward_length
            self.backward = replace(other.backward, forward_length=length)
        for op in ops:
            self.append(op)

    def placed_ops(self) -> list[Op]:
        """Return the operators, with the net's device for those that have none of their own."""
        return [replace(op, device=self.device) if op.device is None else op for op in self.ops]

    def forward_ops(self) -> list[Op]:
        ops = self.placed_ops()[: self.backward.forward_length if self.backward else None]
        return [op for op in ops if op.update is None]

    def updates(self) -> dict[str, UpdateSpec]:
        return {op.update.param: op.update for op in self.ops if op.update}

    def proto(self) -> Any:
        ops = self.placed_ops()
        return caffe2_pb2.NetDef(
            name=self.name,
            op=[op.proto() for op in ops],
            external_input=list(dict.fromkeys([*self.inputs, *external_inputs(ops)])),
            external_output=self.outputs,
        )


def differentiate(ops: Sequence[Op], seeds: Mapping[str, str]) -> tuple[Backward, list[Op]]:
    """Work out which blobs get a gradient, and list the gradient operators. A blob may be written
    several times, so `live` tracks those whose current value needs a gradient."""
    gradients, live, gradient_ops = dict(seeds), set(seeds), []
    for op in reversed(ops):
        known = OPERATORS.get(op.type)
        sources = live.intersection(op.outputs[known.grad_output :][:1] if known else ())
        live.difference_update(op.outputs)
        if known and sources and (reached := op.inputs[: known.grad_inputs]):
            reads = (*op.inputs, gradients[sources.pop()])
            gradients |= {name: f"{name}_grad" for name in reached}
            live.update(reached)
            writes = tuple(gradients[name] for name in reached)
            gradient_ops.append(Op(f"{op.type}Gradient", reads, writes, op.args, op.device, True))
    return Backward(len(ops), dict(seeds), gradients, frozenset(live)), gradient_ops


def results_of(ops: Iterable[Op]) -> list[str]:
    """Return the blobs whose last values nothing reads, apart from auxiliary outputs."""
    unread: dict[str, None] = {}
    for op in ops:
        for blob in op.inputs if op.outputs else ():
            unread.pop(blob, None)
        results = len(kernel_for(op).results) if op.type in OPERATORS else 1
        unread |= dict.fromkeys(op.outputs[:results])
    return list(unread)
