"""Keep what is derived from frozen tensors, such as folded weights, while they stay as they are.

A tensor that a phase thaws and freezes again has often not changed, and folding it anew would cost
more than a checksum. Nothing watches it in between, so the checksum decides.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor

from frostline.codecs.memory import memory_limit, processes_here
from frostline.fast.cache.keys import digest_of
from frostline.fast.kernels.checks import has_onednn
from frostline.fast.kernels.folded import FoldedConvolution
from frostline.fast.kernels.linear import PackedLinear
from frostline.fast.operations import BatchNorm, Convolution
from frostline.tensors.changes import ChangeTracker, content_key
from frostline.tensors.raw_bytes import checksum

_PACKED_BYTES = 2 * 10**9
_LEAST_TO_PACK = 2**14


@dataclass
class _Entry:
    value: Any
    sources: ChangeTracker[int]
    was_thawed: bool = False


class FrozenWeights:
    """Knows the frozen tensors by their `id`, and holds their digests and derived values."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._digests: dict[int, str] = {}
        self._packable: set[int] = set()
        self._derived: dict[object, _Entry] = {}

    def derive(self, make: Callable[[], Any], tensors: list[Tensor | None], key: object) -> Any:
        """Return `make()`, which must hold on to the tensors and depend only on them and `key`."""
        key = key, *map(id, tensors)
        entry = self._derived.get(key)
        if entry is None or entry.was_thawed:
            sources = entry.sources if entry else ChangeTracker[int](_signature)
            changed = sources.changed((id(t), t) for t in tensors if t is not None)
            value = entry.value if entry and not changed else make()
            sources.signatures.update(changed)
            entry = self._derived[key] = _Entry(value, sources)
        return entry.value

    def fold(self, conv: Convolution, norm: BatchNorm | None) -> FoldedConvolution:
        statistics = [norm.mean, norm.variance, norm.scale, norm.shift] if norm else []
        tensors, key = [conv.weight, conv.bias, *statistics], (conv.geometry, norm and norm.eps)
        return self.derive(lambda: FoldedConvolution(conv, norm), tensors, key)

    def can_pack(self, weight: Tensor, bias: Tensor | None = None) -> bool:
        is_frozen = id(weight) in self._packable and (bias is None or id(bias) in self.tensors)
        return is_frozen and has_onednn(weight)

    def pack(self, layers: Sequence[Sequence[Any]], transposed: Sequence[bool]) -> PackedLinear:
        """Return one linear layer for these pairs of a weight and a bias."""

        def make() -> PackedLinear:
            # A weight that is packed both alone and with others counts twice.
            if self.packed_bytes > packing_budget():
                kept = self._derived.items()
                self._derived = {k: e for k, e in kept if type(e.value) is not PackedLinear}
            pairs = zip(layers, transposed, strict=True)
            weights = [weight.t() if flips else weight for (weight, _), flips in pairs]
            return PackedLinear(weights, [bias for _, bias in layers])

        return self.derive(
            make, [tensor for layer in layers for tensor in layer], tuple(transposed)
        )

    @property
    def packed_bytes(self) -> int:
        values = (entry.value for entry in self._derived.values())
        return sum(value.nbytes for value in values if type(value) is PackedLinear)

    def digest(self, tensor: Tensor) -> str:
        """Return the digest of a tensor that all samples share. That of a frozen one is kept."""
        if (digest := self._digests.get(id(tensor))) is None:
            digest = digest_of(tensor.shape, tensor.stride(), tensor.dtype, checksum(tensor))
            if id(tensor) in self.tensors:
                self._digests[id(tensor)] = digest
        return digest

    def follow(self, frozen: Iterable[Tensor], linear: Iterable[Tensor] = ()) -> None:
        """`linear` has the weights of linear layers. They are packed in that order, as long as two
        copies of each fit the budget, so the same ones are packed when a run resumes."""
        # A subclass, such as a quantised weight, may mean anything.
        self.tensors = {id(t): t for t in frozen if type(t.data) is Tensor}
        self._digests = {key: text for key, text in self._digests.items() if key in self.tensors}
        self._packable, room = set(), packing_budget()
        for weight in linear:
            is_new = id(weight) in self.tensors and id(weight) not in self._packable
            if is_new and weight.numel() >= _LEAST_TO_PACK and 2 * weight.nbytes <= room:
                self._packable.add(id(weight))
                room -= 2 * weight.nbytes
        for entry in self._derived.values():
            entry.was_thawed |= not entry.sources.signatures.keys() <= self.tensors.keys()

    @property
    def has_derived(self) -> bool:
        """Return whether there is anything to forget."""
        return bool(self._derived or self._digests)

    def forget(self, changed: set[int]) -> None:
        entries = self._derived.items()
        self._derived = {k: e for k, e in entries if changed.isdisjoint(e.sources.signatures)}
        for key in changed & self._digests.keys():
            del self._digests[key]


@cache
def packing_budget() -> int:
    """Return the bytes that packed linear layers may take: 2 GB, or an eighth of the memory."""
    return int(min(_PACKED_BYTES, max(0, memory_limit()) / 8 / processes_here()))


def _signature(tensor: Tensor) -> object:
    """Return a checksum. On an accelerator deriving is cheaper, so there nothing equals it."""
    return content_key(tensor) if tensor.is_cpu else object()
