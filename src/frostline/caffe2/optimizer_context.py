"""Give optimizers to the parameters that are created inside a context."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Self

from frostline.caffe2._scoping import holding

DEFAULT_OPTIM = "DEFAULT"

_open: ContextVar[Mapping[str, Any] | None] = ContextVar("optimizers", default=None)


class UseOptimizer:
    """Takes one optimizer, or a dict from tag to optimizer. Inner keys replace outer ones, and a
    parameter's tag goes before `"DEFAULT"`."""

    def __init__(self, optimizers: Any) -> None:
        self._own = optimizers if isinstance(optimizers, Mapping) else {DEFAULT_OPTIM: optimizers}
        self._entered: list[AbstractContextManager[None]] = []

    def __enter__(self) -> Self:
        self._entered.append(holding(_open, {**(_open.get() or {}), **self._own}))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *problem: Any) -> None:
        self._entered.pop().__exit__(*problem)


def _optimizer_for(tags: Iterable[str]) -> Any:
    merged = _open.get() or {}
    return next((merged[key] for key in (*tags, DEFAULT_OPTIM) if key in merged), None)
