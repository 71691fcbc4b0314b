"""Hold what the fast path keeps from one forward pass to the next."""

from collections.abc import Callable, Iterable

from torch import Tensor

from frostline.fast.cache.features import CacheEstimate, FeatureCache
from frostline.fast.frozen_weights import FrozenWeights
from frostline.fast.layout import Layouts
from frostline.fast.rows.trace import RowTrace
from frostline.fast.shapes import ShapeCache
from frostline.fast.trace import Trace
from frostline.fast.trainable import WinogradWeights


class FastPath:
    def __init__(self) -> None:
        self._frozen, self._trainable = FrozenWeights(), WinogradWeights()
        self._shapes = ShapeCache()

    def follow(self, frozen: Iterable[Tensor], linear: Iterable[Tensor] = ()) -> None:
        """Take note of what is frozen now. `linear` has the weights of all linear layers."""
        self._frozen.follow(frozen, linear)
        self._trainable.drop(self._frozen.tensors.values())

    def forget(self, changed: Iterable[Tensor]) -> None:
        """Drop whatever was derived from these tensors, which have new values."""
        if self._frozen.has_derived:
            self._frozen.forget(set(map(id, changed)))

    def trace(self, cache: FeatureCache | CacheEstimate | None = None) -> Trace:
        """Return a new trace, for one forward pass."""
        return Trace(self._frozen, self._shapes, cache)

    def rows(
        self,
        trace: Trace,
        cache: FeatureCache | CacheEstimate | None,
        is_selective: bool,
        has_tokens: bool,
        locate: Callable[[], str],
    ) -> RowTrace:
        """Return a new trace of the calls on tokens, to go with that of the other calls."""
        options = cache, is_selective, has_tokens
        return RowTrace(self._frozen, *options, trace.lock, locate, trace.note_uncached)

    @property
    def packed_bytes(self) -> int:
        return self._frozen.packed_bytes

    def layouts(self, trace: Trace, may_convert: bool) -> Layouts:
        return Layouts(self._trainable, may_convert, trace.lock)
