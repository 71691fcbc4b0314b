"""Hold what the fast path keeps from one forward pass to the next."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from frostline.fast.autocast import PassAutocast
from frostline.fast.cache.features import CacheEstimate, FeatureCache
from frostline.fast.frozen_weights import FrozenWeights
from frostline.fast.layout import Layouts
from frostline.fast.precision.converted_layers import ConvertedLayers
from frostline.fast.rows.host_values import HostValues
from frostline.fast.rows.trace import RowTrace
from frostline.fast.shapes import ShapeCache
from frostline.fast.trace import Trace
from frostline.fast.trainable import WinogradWeights


class FastPath:
    def __init__(self) -> None:
        self.frozen, self._trainable = FrozenWeights(), WinogradWeights()
        self._shapes = ShapeCache()

    def follow(
        self, frozen: Iterable[Tensor], linear: Iterable[Tensor] = (), idle: Iterable[Tensor] = ()
    ) -> None:
        """Take note of what is frozen now. `linear` has the weights of all linear layers, and
        `idle` has further frozen tensors, from which nothing is to be derived."""
        self.frozen.follow(frozen, linear)
        self._trainable.drop([*self.frozen.tensors.values(), *idle])

    def forget(self, changed: Iterable[Tensor]) -> None:
        """Drop whatever was derived from these tensors, which have new values."""
        if self.frozen.has_derived:
            self.frozen.forget(set(map(id, changed)))

    def trace(self, device: torch.device, cache: FeatureCache | CacheEstimate | None) -> Trace:
        """Return a new trace, for one forward pass of a model on this device."""
        return Trace(self.frozen, self._shapes, cache, PassAutocast(device))

    def converted_layers(self, trace: Trace, device: torch.device) -> ConvertedLayers | None:
        """Return what runs the pass's other frozen layers in a lower precision, if it has one."""
        is_lower = self.frozen.calibrations or trace.autocast.type_on(device)
        return ConvertedLayers(self.frozen, trace.autocast, trace.is_intact) if is_lower else None

    def rows(
        self,
        trace: Trace,
        cache: FeatureCache | CacheEstimate | None,
        is_selective: bool,
        has_tokens: bool,
        locate: Callable[[], str],
        host: HostValues,
    ) -> RowTrace:
        """Return a new trace of the calls on tokens, to go with that of the other calls."""
        options = cache, is_selective, has_tokens, trace.autocast
        return RowTrace(self.frozen, *options, trace.lock, locate, trace.note_uncached, host)

    @property
    def packed_bytes(self) -> int:
        return self.frozen.packed_bytes

    def layouts(self, trace: Trace, may_convert: bool, frozen: ConvertedLayers | None) -> Layouts:
        return Layouts(self._trainable, may_convert, trace.lock, trace.autocast, frozen)
