"""Folded weights, kept for as long as the tensors that they were made from stay as they are.

A tensor that a phase thaws and freezes again has often not changed, and folding it anew would cost
more than a checksum. Nothing watches it in between, so the checksum decides.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from frostline.codecs import tensor_bytes
from frostline.fast.kernels import FoldedConvolution
from frostline.fast.operations import Convolution, Normalisation


@dataclass
class _Entry:
    fold: FoldedConvolution
    sources: list[int]
    checksum: object
    in_doubt: bool = False


class Folds:
    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], _Entry] = {}

    def get(self, conv: Convolution, norm: Normalisation | None) -> FoldedConvolution:
        sources = [conv.weight, conv.bias]
        if norm is not None:
            sources += [norm.mean, norm.variance, norm.scale, norm.shift]
        identities = tuple(None if tensor is None else id(tensor) for tensor in sources)
        key = identities, conv.geometry, norm and norm.eps
        entry = self._made.get(key)
        if entry is None or entry.in_doubt:
            tensors = [tensor for tensor in sources if tensor is not None]
            checksum = _checksum(tensors)
            if entry is None or entry.checksum != checksum:
                entry = _Entry(FoldedConvolution(conv, norm), list(map(id, tensors)), checksum)
            entry.in_doubt, self._made[key] = False, entry
        return entry.fold

    def doubt_all_but(self, frozen: Container[int]) -> None:
        """Tensors are given by their `id`."""
        for entry in self._made.values():
            entry.in_doubt = entry.in_doubt or not all(s in frozen for s in entry.sources)

    def forget(self, changed: set[int]) -> None:
        self._made = {k: e for k, e in self._made.items() if changed.isdisjoint(e.sources)}


def _checksum(tensors: Sequence[Tensor]) -> object:
    """On an accelerator folding is the cheaper, so there it equals no other."""
    if not all(tensor.is_cpu for tensor in tensors):
        return object()
    return [(tensor.shape, tensor_bytes.checksum(tensor)) for tensor in tensors]
