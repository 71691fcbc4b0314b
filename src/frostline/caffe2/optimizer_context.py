"""Give optimizers to the parameters that are created inside a context."""

from collections.abc import Mapping
from contextvars import Token
from typing import Any, Self

from frostline.caffe2._scoping import OPTIMIZERS_BY_TAG

DEFAULT_OPTIM = "DEFAULT"


class UseOptimizer:
    """Gives an optimizer to each parameter that is created inside the `with` block.

    It takes one optimizer, or a dict from tag to optimizer. The keys of an inner block replace
    those of an outer one, and a parameter's tag goes before `"DEFAULT"`.
    """

    def __init__(self, optimizers: Any) -> None:
        self._own = optimizers if isinstance(optimizers, Mapping) else {DEFAULT_OPTIM: optimizers}
        self._tokens: list[Token[Any]] = []

    def __enter__(self) -> Self:
        self._tokens.append(OPTIMIZERS_BY_TAG.set({**(OPTIMIZERS_BY_TAG.get() or {}), **self._own}))
        return self

    def __exit__(self, *problem: Any) -> None:
        OPTIMIZERS_BY_TAG.reset(self._tokens.pop())
