"""What the fast path keeps from one forward pass to the next."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from frostline.fast.kernels import Folds
from frostline.fast.tape import Tape


class FastPath:
    def __init__(self) -> None:
        self._frozen: dict[int, Tensor] = {}
        self._folds = Folds()
        self._shapes: dict[Any, Any] = {}

    def follow(self, frozen: Iterable[Tensor], rewritten: Iterable[Tensor] = ()) -> None:
        """Take note of what is frozen now, and of which of those tensors have new values."""
        # A subclass, such as a quantised weight, may mean anything.
        self._frozen = {id(t): t for t in frozen if type(t.data) is Tensor}
        self._folds.keep_only(self._frozen.keys() - {id(tensor) for tensor in rewritten})

    def tape(self) -> Tape:
        return Tape(self._frozen, self._folds, self._shapes)
