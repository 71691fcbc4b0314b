"""Apply one operator to the workspace's blobs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from frostline.caffe2._errors import NetError
from frostline.caffe2._operators import OPERATORS, Kernel, kernel_for
from frostline.caffe2._ops import Op
from frostline.caffe2._scoping import device_of
from frostline.caffe2._store import Later, Store
from frostline.errors import FormatError

_SINGLE_ONLY = ("Conv", "FC", "SpatialBN", "Relu", "MaxPool", "AveragePool", "SoftmaxWithLoss")


class DatabaseError(FormatError, RuntimeError):
    """A net's database is missing or damaged."""


class Call:
    """An operator whose arguments have been checked."""

    def __init__(self, op: Op) -> None:
        self.op, self.kernel = op, kernel_for(op)

    @torch.no_grad()
    def run(self, store: Store) -> None:
        op, kernel = self.op, self.kernel
        if op.type == "SpatialBN":
            for statistic in op.inputs[3:]:
                store.share(statistic, device_of(op.device))
        inputs = [read(store, name, op) for name in op.inputs]
        try:
            results = self._compute(inputs)
        except FormatError as cause:
            raise DatabaseError(f"{op}: {cause}") from cause
        except (RuntimeError, ValueError, IndexError, TypeError, ArithmeticError) as cause:
            shapes = ", ".join(str(list(getattr(value, "shape", ()))) for value in inputs)
            raise NetError(f"{op} cannot take inputs of shapes {shapes}: {cause}") from cause
        for name, value in zip(op.outputs, results, strict=False):
            store.put(name, value)
        if kernel.notes:
            leave_notes(store, op, kernel, [results[0], *inputs])

    def _compute(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self.kernel.effect:
            return self.kernel.effect(*inputs)
        return [function(*inputs) for function in self.kernel.results]


def read(store: Store, name: str, reader: Op) -> Any:
    """A blob on its reader's device, if it has a type that Caffe2 would take."""
    value = store.get(name)
    if not isinstance(value, Tensor):
        return value
    known = OPERATORS.get(reader.type)
    is_label = known is not None and known.labelled and name == reader.inputs[1]
    if is_label and value.dtype == torch.int64:
        raise NetError(f"{reader}: {name} is int64. Feed labels with .astype(np.int32).")
    if reader.type in _SINGLE_ONLY and value.dtype == torch.float64:
        raise NetError(f"{reader}: {name} is float64. Feed it with .astype(np.float32).")
    return value.to(device_of(reader.device))


def leave_notes(store: Store, op: Op, kernel: Kernel, values: Sequence[Any]) -> None:
    """`values` are the first result and the inputs."""
    for index, note in kernel.notes.items():
        if index < len(op.outputs):
            store.put(op.outputs[index], Later(partial(note, *values)))
