"""Keep what is derived from frozen tensors, such as folded weights, while they stay as they are.

A tensor that a phase thaws and freezes again has often not changed, and folding it anew would cost
more than a checksum. Nothing watches it in between, so the checksum decides.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline.codecs.memory import memory_limit, processes_here
from frostline.fast.autocast import product_type
from frostline.fast.cache.keys import digest_of
from frostline.fast.kernels.checks import has_onednn
from frostline.fast.kernels.folded import FoldedConvolution
from frostline.fast.kernels.int8_convolution import Int8Convolution
from frostline.fast.kernels.int8_linear import Int8Linear
from frostline.fast.kernels.linear import PackedLinear
from frostline.fast.operations import BatchNorm, Convolution
from frostline.fast.precision.calibration import Calibration
from frostline.tensors.changes import ChangeTracker, content_key
from frostline.tensors.raw_bytes import checksum

_PACKED_BYTES = 2 * 10**9
_LEAST_TO_PACK = 2**14


class Arithmetic(NamedTuple):
    """Tells apart the ways in which one frozen layer can be computed."""

    result_type: torch.dtype
    calibration: str
    """The digest of its calibration, if it has a lower precision by rule."""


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
        self._convertible: set[int] = set()
        self.calibrations: dict[int, Calibration] = {}
        """These weights compute in a lower precision while they are frozen."""
        self.lowered: set[int] = set()
        """These of them have done so."""
        self._derived: dict[object, _Entry] = {}

    def derive(self, make: Callable[[], Any], tensors: list[Tensor | None], key: object) -> Any:
        """Return `make()`, which must hold on to the tensors and depend only on them and `key`."""
        key = key, *map(id, tensors)
        entry = self._derived.get(key)
        if entry is None or entry.was_thawed:
            sources = entry.sources if entry else ChangeTracker[int](_signature)
            changed = sources.changed((id(t), t) for t in tensors if t is not None)
            with torch.inference_mode(False):
                value = entry.value if entry and not changed else make()
            sources.signatures.update(changed)
            entry = self._derived[key] = _Entry(value, sources)
        return entry.value

    def calibration_of(self, weight: Tensor, is_transposed: bool = False) -> Calibration | None:
        """Return how this weight computes in a lower precision, if it does so now."""
        found = self.calibrations.get(id(weight))
        if found is None or id(weight) not in self.tensors or found.is_transposed != is_transposed:
            return None
        self.lowered.add(id(weight))
        return found

    def converts(self, weight: Tensor, is_transposed: bool = False) -> bool:
        """Return whether the weight computes in another type than its own, from a kept copy."""
        if self.calibration_of(weight, is_transposed):
            return True
        is_cast = product_type(weight.dtype, weight.device) != weight.dtype
        return is_cast and id(weight) in self._convertible

    def converted(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the tensor in this type. If it is frozen, it is converted only once."""
        if id(tensor) not in self.tensors:
            return tensor.to(dtype)
        return self.derive(lambda: (tensor.detach().to(dtype), tensor), [tensor], dtype)[0]

    def arithmetic(self, weight: Tensor, is_transposed: bool = False) -> Arithmetic:
        """Return how a product with this weight is computed now."""
        result_type = product_type(weight.dtype, weight.device)
        calibration = self.calibration_of(weight, is_transposed)
        return Arithmetic(result_type, calibration.digest if calibration else "")

    def fold(self, conv: Convolution, norm: BatchNorm | None) -> FoldedConvolution:
        arithmetic, calibration = self.arithmetic(conv.weight), self.calibration_of(conv.weight)

        def make() -> FoldedConvolution:
            if calibration and calibration.precision == "int8":
                return Int8Convolution(conv, norm, calibration)
            dtype = torch.bfloat16 if calibration else arithmetic.result_type
            return FoldedConvolution(conv, norm, dtype)

        statistics = [norm.mean, norm.variance, norm.scale, norm.shift] if norm else []
        key = conv.geometry, norm and norm.eps, arithmetic
        return self.derive(make, [conv.weight, conv.bias, *statistics], key)

    def can_pack(self, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> bool:
        if bias is not None and id(bias) not in self.tensors:
            return False
        is_as_stored = product_type(weight.dtype, weight.device) == weight.dtype
        is_packable = is_as_stored and id(weight) in self._packable and has_onednn(weight)
        return self.converts(weight, is_transposed) or is_packable

    def pack(self, layers: Sequence[Sequence[Any]], transposed: Sequence[bool]) -> PackedLinear:
        """Return one linear layer for these pairs of a weight and a bias, of one `arithmetic`."""
        arithmetic = self.arithmetic(layers[0][0], transposed[0])
        calibration = self.calibration_of(layers[0][0], transposed[0])

        def make() -> PackedLinear:
            # A weight that is packed both alone and with others counts twice.
            if not calibration and sum(e.value.nbytes for e in self._budgeted()) > packing_budget():
                over = set(map(id, self._budgeted()))
                self._derived = {k: e for k, e in self._derived.items() if id(e) not in over}
            pairs = zip(layers, transposed, strict=True)
            weights = [weight.t() if flips else weight for (weight, _), flips in pairs]
            biases, result_type = [bias for _, bias in layers], arithmetic.result_type
            if calibration and calibration.precision == "int8":
                return Int8Linear(weights, biases, result_type, calibration)
            dtype = torch.bfloat16 if calibration else result_type
            return PackedLinear(weights, biases, dtype, result_type)

        tensors = [tensor for layer in layers for tensor in layer]
        return self.derive(make, tensors, (*transposed, arithmetic))

    def _budgeted(self) -> list[_Entry]:
        """Return the packed layers that count towards the budget: those that nobody asked for."""
        return [
            entry
            for entry in self._derived.values()
            if isinstance(entry.value, PackedLinear)
            and self.lowered.isdisjoint(entry.sources.signatures)
        ]

    @property
    def packed_bytes(self) -> int:
        values = (entry.value for entry in self._derived.values())
        return sum(value.nbytes for value in values if isinstance(value, PackedLinear))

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
        # Autocast's copies have half the size, and there are at most two of each.
        self._convertible, room = set(), packing_budget()
        for key, tensor in self.tensors.items():
            if tensor.ndim > 1 and tensor.is_floating_point() and 4 * tensor.numel() <= room:
                self._convertible.add(key)
                room -= 4 * tensor.numel() if tensor.is_cpu else 2 * tensor.numel()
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
