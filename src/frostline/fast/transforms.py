"""Winograd's form of the weights that train, made once for all the batches of an update."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from frostline.codecs import tensor_bytes
from frostline.fast import winograd


@dataclass
class _Entry:
    checksum: str = ""
    current: dict[int, Tensor] = field(default_factory=dict)
    spare: dict[int, Tensor] = field(default_factory=dict)
    """By the side of the tile. Fresh memory of this size would cost more than the transform."""


class Transforms:
    def __init__(self) -> None:
        self._entries = WeakIdKeyDictionary()

    def get(self, weight: Tensor, side: int) -> Tensor:
        """A checksum tells whether the weight has changed, so no kind of write can be missed."""
        if not isinstance(weight, nn.Parameter):
            return winograd.transform(weight, side)
        entry = self._entries.setdefault(weight, _Entry())
        checksum = tensor_bytes.checksum(weight)
        if checksum != entry.checksum:
            entry.checksum, entry.current, entry.spare = checksum, {}, entry.current
        if side not in entry.current:
            entry.current[side] = winograd.transform(weight, side, entry.spare.pop(side, None))
        return entry.current[side]

    def drop(self, frozen: Iterable[Tensor]) -> None:
        for tensor in frozen:
            self._entries.pop(tensor, None)
