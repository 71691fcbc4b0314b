"""Update a parameter of which some rows are frozen."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from frostline._torch_compat import local_shard
from frostline.plan.rows import Rows
from frostline.tensors.shards import is_shard


def clear_gradient(parameter: Tensor, rows: Rows) -> None:
    """Zero the frozen rows, so that whoever clips or measures gradients sees only what trains."""
    if parameter.grad is not None and is_shard(parameter):
        if own := rows.in_shard(parameter):
            own.clear(local_shard(parameter.grad))
    elif parameter.grad is not None:
        parameter.grad = parameter.grad.to_dense()
        rows.clear(parameter.grad)


@contextmanager
def preserving(tensor: Tensor, rows: Rows | None) -> Iterator[None]:
    """Restore these rows of the tensor, if there are any, at the end of the block."""
    with ExitStack() as undo:
        if rows is not None:
            undo.callback(rows.write, tensor, rows.read(tensor))
        yield


@contextmanager
def keeping_rows(parameter: Tensor, rows: Rows, state: dict[str, Any]) -> Iterator[None]:
    """Surround an optimizer's step. A zero gradient would not stop decay and momentum, so the rows
    of the parameter and of its state are restored. In state that is new, they are zero."""

    def elementwise() -> list[str]:
        return [k for k, v in state.items() if k != "step" and getattr(v, "shape", 0) == shape]

    shape = parameter.shape
    clear_gradient(parameter, rows)
    state.update({key: state[key].to_dense() for key in elementwise()})
    before = {key: rows.read(state[key]) for key in elementwise()}
    try:
        with preserving(parameter, rows):
            yield
    finally:
        for key in elementwise():
            if key in before:
                rows.write(state[key], before[key])
            else:
                rows.clear(state[key])
