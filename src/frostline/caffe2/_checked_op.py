"""Apply one operator to the workspace's blobs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from frostline.caffe2._errors import DatabaseError, NetError
from frostline.caffe2._operators.registry import OPERATORS, kernel_for
from frostline.caffe2._ops import Op
from frostline.caffe2._scoping import device_of
from frostline.caffe2._store import BlobStore, LazyValue
from frostline.errors import FormatError

_NO_FLOAT64 = ("Conv", "FC", "SpatialBN", "Relu", "MaxPool", "AveragePool", "SoftmaxWithLoss")


class CheckedOp:
    """An operator whose arguments have been checked, and which is ready to run."""

    def __init__(self, op: Op) -> None:
        self.op, self.kernel = op, kernel_for(op)

    @torch.no_grad()
    def run(self, store: BlobStore) -> None:
        op, kernel = self.op, self.kernel
        if op.type == "SpatialBN":
            for statistic in op.inputs[3:]:
                store.share(statistic, device_of(op.device))
        inputs = [read_input(store, name, op) for name in op.inputs]
        self.act(store, inputs)
        with self._explaining(inputs):
            results = self._compute(inputs)
        for name, value in zip(op.outputs, results, strict=False):
            store.put(name, value)
        if kernel.auxiliary:
            self.store_auxiliary(store, [results[0], *inputs])

    def act(self, store: BlobStore, inputs: Sequence[Any]) -> None:
        """Do the part of the operator's work that is on files, if it has one."""
        if self.kernel.action:
            with self._explaining(inputs):
                self.kernel.action(store, *inputs)

    def store_auxiliary(self, store: BlobStore, values: Sequence[Any]) -> None:
        """Store the auxiliary outputs lazily. `values` are the first result and the inputs."""
        for index, function in self.kernel.auxiliary.items():
            if index < len(self.op.outputs):
                store.put(self.op.outputs[index], LazyValue(partial(function, *values)))

    @contextmanager
    def _explaining(self, inputs: Sequence[Any]) -> Iterator[None]:
        try:
            yield
        except FormatError as cause:
            raise DatabaseError(f"{self.op}: {cause}") from cause
        except (RuntimeError, ValueError, IndexError, TypeError, ArithmeticError) as cause:
            shapes = ", ".join(str(list(getattr(value, "shape", ()))) for value in inputs)
            raise NetError(f"{self.op} cannot take inputs of shapes {shapes}: {cause}") from cause

    def _compute(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self.kernel.side_effect:
            return self.kernel.side_effect(*inputs)
        return [function(*inputs) for function in self.kernel.results]


def read_input(store: BlobStore, name: str, reader: Op) -> Any:
    """Return a blob on its reader's device. Refuse a dtype that Caffe2 would not take."""
    value = store.get(name)
    if not isinstance(value, Tensor):
        return value
    known = OPERATORS.get(reader.type)
    is_label = known is not None and known.has_labels and name == reader.inputs[1]
    if is_label and value.dtype == torch.int64:
        raise NetError(f"{reader}: {name} is int64. Feed labels with .astype(np.int32).")
    if reader.type in _NO_FLOAT64 and value.dtype == torch.float64:
        raise NetError(f"{reader}: {name} is float64. Feed it with .astype(np.float32).")
    return value.to(device_of(reader.device))
