"""What the fast path keeps from one forward pass to the next."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from frostline.codecs.tensor_bytes import checksum
from frostline.fast.caching.features import Features, Survey
from frostline.fast.caching.recipes import digest_of
from frostline.fast.caching.tape import CachingTape
from frostline.fast.folds import Folds
from frostline.fast.layout import Layouts
from frostline.fast.tape import Tape
from frostline.fast.transforms import Transforms


class FastPath:
    def __init__(self) -> None:
        self._frozen: dict[int, Tensor] = {}
        self._folds = Folds()
        self._shapes: dict[Any, Any] = {}
        self._digests: dict[int, str] = {}
        self._transforms = Transforms()

    def follow(self, frozen: Iterable[Tensor]) -> None:
        """Take note of what is frozen now."""
        # A subclass, such as a quantised weight, may mean anything.
        self._frozen = {id(t): t for t in frozen if type(t.data) is Tensor}
        self._transforms.drop(self._frozen.values())
        self._folds.doubt_all_but(self._frozen)
        self._digests = {key: known for key, known in self._digests.items() if key in self._frozen}

    def forget(self, changed: Iterable[Tensor]) -> None:
        """These have new values."""
        keys = {id(tensor) for tensor in changed}
        self._folds.forget(keys)
        for key in keys & self._digests.keys():
            del self._digests[key]

    def tape(self, features: Features | Survey | None = None) -> Tape:
        parts = self._frozen, self._folds, self._shapes
        return CachingTape(*parts, features, self._describe) if features else Tape(*parts)

    def layouts(self, may_turn: bool) -> Layouts:
        return Layouts(self._transforms, may_turn)

    def _describe(self, tensor: Tensor) -> str:
        if (known := self._digests.get(id(tensor))) is None:
            known = digest_of(tensor.shape, tensor.stride(), tensor.dtype, checksum(tensor))
            if id(tensor) in self._frozen:
                self._digests[id(tensor)] = known
        return known
