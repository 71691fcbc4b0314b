"""What the fast path keeps from one forward pass to the next."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from frostline.fast.folds import Folds
from frostline.fast.tape import Tape


class FastPath:
    def __init__(self) -> None:
        self._frozen: dict[int, Tensor] = {}
        self._folds = Folds()
        self._shapes: dict[Any, Any] = {}

    def follow(self, frozen: Iterable[Tensor]) -> None:
        """Take note of what is frozen now."""
        # A subclass, such as a quantised weight, may mean anything.
        self._frozen = {id(t): t for t in frozen if type(t.data) is Tensor}
        self._folds.doubt_all_but(self._frozen)

    def forget(self, changed: Iterable[Tensor]) -> None:
        """These have new values."""
        self._folds.forget({id(tensor) for tensor in changed})

    def tape(self) -> Tape:
        return Tape(self._frozen, self._folds, self._shapes)
