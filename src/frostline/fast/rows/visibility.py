"""Read from an attention mask which keys each query can see."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline.fast.rows.row_sets import Numbers
from frostline.tensors.transfers import on_host

HIDDEN = -1e4  # A score with this much added has a weight of exactly 0 after the softmax.
_NEARLY_HIDDEN = -1e3


@dataclass(frozen=True, eq=False)
class Visibility:
    """Holds for each query a range of its sample's keys, outside which it sees none."""

    starts: Numbers
    stops: Numbers
    """A query that sees nothing has an empty range."""
    is_whole_mask: bool
    """Whether the ranges say all that the mask does."""
    samples: int
    keys: int

    @cached_property
    def is_causal(self) -> bool:
        """Return whether some query sees fewer keys than the one after it."""
        stops = self.stops.reshape(self.samples, -1)
        return bool((stops[:, :-1] < stops[:, 1:]).any())

    def unseen_keys(self) -> Any:
        """Return for each key whether no query can see it, as is true of padding."""
        starts, stops = (a.reshape(self.samples, -1) for a in (self.starts, self.stops))
        first, keys = np.where(stops > starts, starts, self.keys).min(1), np.arange(self.keys)
        return ((keys < first[:, None]) | (keys >= stops.max(1)[:, None])).reshape(-1)

    @classmethod
    def of(
        cls, mask: Tensor | None, is_causal: bool, samples: int, queries: int, keys: int
    ) -> "Visibility":
        starts, stops, is_whole_mask = np.array(0), np.array(keys), True
        if mask is not None:
            starts, stops, is_whole_mask = _ranges(mask, keys)
        elif is_causal:
            stops = np.minimum(np.arange(1, queries + 1), keys)
        starts, stops = (
            np.broadcast_to(a, (samples, queries)).reshape(-1) for a in (starts, stops)
        )
        return cls(starts, stops, is_whole_mask, samples, keys)


def _ranges(mask: Tensor, keys: int) -> tuple[Numbers, Numbers, bool]:
    is_plain, mask = not mask.requires_grad, mask.detach()[(None,) * (4 - mask.ndim)]
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    visible, biases = mask, []
    if mask.dtype != torch.bool:
        # Where all of a query's keys are hidden by a finite amount, the softmax spreads over them.
        visible = ~(mask <= HIDDEN) | (mask.amax(-1, keepdim=True) <= _NEARLY_HIDDEN)
        biases.append((visible & (mask != 0)).any())
    found, *biases = on_host([visible.any(1), *biases])
    seen, is_plain = found.expand(-1, -1, keys).numpy(), is_plain and not any(biases)
    counts, starts = seen.sum(-1), seen.argmax(-1)
    stops = np.where(counts > 0, keys - seen[..., ::-1].argmax(-1), 0)
    return starts, stops, is_plain and mask.shape[1] == 1 and bool((stops - starts == counts).all())
