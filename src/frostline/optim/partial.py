"""Update a parameter of which some rows are frozen."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from frostline.plan.rows import Rows


def clear_gradient(parameter: Tensor, rows: Rows) -> None:
    """So that whoever clips or measures gradients sees only what trains."""
    if parameter.grad is not None:
        parameter.grad = parameter.grad.to_dense()
        rows.clear(parameter.grad)


@contextmanager
def keeping_rows(parameter: Tensor, rows: Rows, state: dict[str, Any]) -> Iterator[None]:
    """Around an optimizer's step. A zero gradient would not stop decay and momentum, so the rows
    of the parameter and of its state are put back. In state that is new, they are zero."""

    def elementwise() -> list[str]:
        return [k for k, v in state.items() if k != "step" and getattr(v, "shape", 0) == shape]

    shape = parameter.shape
    clear_gradient(parameter, rows)
    state.update({key: state[key].to_dense() for key in elementwise()})
    values, before = rows.read(parameter), {key: rows.read(state[key]) for key in elementwise()}
    try:
        yield
    finally:
        rows.write(parameter, values)
        for key in elementwise():
            if key in before:
                rows.write(state[key], before[key])
            else:
                rows.clear(state[key])
