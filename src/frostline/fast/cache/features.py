"""Look a batch's samples up, compute the ones that are missing, and put them together."""

import math
import platform
import struct
from collections.abc import Callable, Sequence
from itertools import filterfalse
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline import __version__
from frostline.errors import warn
from frostline.fast.autocast import autocast_type
from frostline.fast.cache.keys import digest_of, memory_order
from frostline.fast.cache.settings import Cache, budget_of
from frostline.fast.cache.stores import EntryStore, FolderStore, MemoryStore
from frostline.fast.evaluator import Evaluator
from frostline.fast.node import Node
from frostline.plan.dataflow import ancestors
from frostline.tensors.kernel_settings import uses_tf32, without_tf32
from frostline.tensors.transfers import on_host, send

_KEY_VERSION = 3  # Raise it when a description of an operation changes its meaning.
_TOLERANCE = 1e-3
_COARSE_TOLERANCE = 0.1  # In a lower precision, a last bit can grow to the size of its rounding.
_KEPT_CHECKS = 1024
_SCALE = struct.Struct("<d")


class CachedValue(NamedTuple):
    """Describes a value that leaves the frozen part. All figures are for one sample."""

    keys: tuple[str, ...]
    steps: dict[str, int]
    """The FLOPs of each node that it needs, by the node's digest."""
    read: int
    """The bytes of input that are hashed."""
    stored: int
    """The bytes that are stored."""


class RowLookup(NamedTuple):
    """Asks for some rows of each sample, of values that are computed together."""

    digests: list[str]
    """The digest of each value's computation."""
    keys: dict[int, str]
    """The key of each sample that has any rows."""
    parts: list[Sequence[Tensor]]
    """For each value, the host's memory that each sample's rows are written to."""
    device: torch.device
    compute: Callable[[list[int]], list[Sequence[Tensor]]]
    """This returns such parts for the samples that it is given."""
    count_flops: Callable[[], int]


class _Miss(NamedTuple):
    group: str
    key: str
    value: Tensor
    part: Tensor


class FeatureCache:
    """Fills batches from a store, and counts hits and misses."""

    def __init__(self, cache: Cache) -> None:
        self.cache, self.hits, self.misses = cache, 0, 0
        budget = budget_of(cache)
        self.store: EntryStore = (
            MemoryStore(budget)
            if cache.place == "memory"
            else FolderStore(Path(cache.place), budget)
        )
        self._agrees: dict[str, bool] = {}
        """Whether each computation's first finite result agreed with the layers as written."""
        self.on_lookup: Callable[[str, str], None] | None = None
        """It hears the computation's digest and the key of each sample, whether it hits or not."""

    def fill(self, batch: Tensor, node: Node) -> None:
        """Write the node's value to `batch`. A hit and a miss always give the same bytes."""
        assert node.fingerprint is not None
        group = self._group(node.fingerprint.digest, batch.device)
        order = memory_order(batch.stride(), node.axis)
        if self.on_lookup:
            for sample in range(node.samples):
                self.on_lookup(node.fingerprint.digest, node.fingerprint.key(sample))
        is_half = self._is_half(batch)
        # An accelerator's batch is put together on the host, with one transfer in each direction.
        whole = batch if batch.is_cpu else torch.empty_like(batch, device="cpu")
        missed: list[_Miss] = []
        for sample, part in enumerate(whole.permute(order).chunk(node.samples)):
            key = node.fingerprint.key(sample)
            if (data := self.store.get(group, key)) is not None:
                self.hits += 1
                _unpack(data, part, is_half)
            elif (value := self._compute_alone(group, node, sample)) is not None:
                self.misses += 1
                missed.append(_Miss(group, key, value.permute(order), part))
                if value.is_cpu:
                    self._store([missed.pop()])
            else:
                batch.copy_(compute_samples(node, 0, node.samples, as_written=True))
                return
        if whole is not batch:
            self._store(missed)
            batch.copy_(send(whole, batch.device))

    def fill_rows(self, lookup: RowLookup) -> list[int]:
        """Write to all parts, and return the samples that missed. Those are computed together."""
        groups = [self._group(digest, lookup.device) for digest in lookup.digests]
        missing = []
        for sample, key in lookup.keys.items():
            if self.on_lookup:
                self.on_lookup(lookup.digests[0], key)
            pairs = [(g, p[sample]) for g, p in zip(groups, lookup.parts, strict=True)]
            found = [(self.store.get(group, key), part) for group, part in pairs if len(part)]
            if any(data is None for data, _ in found):
                missing.append(sample)
                continue
            for data, part in found:
                _unpack(data, part, self._is_half(part))
        self.hits += len(lookup.keys) - len(missing)
        self.misses += len(missing)
        computed = lookup.compute(missing) if missing else []
        self._store(
            [
                _Miss(group, lookup.keys[sample], value, parts[sample])
                for group, parts, values in zip(groups, lookup.parts, computed, strict=False)
                for sample, value in zip(missing, values, strict=True)
                if len(value)
            ]
        )
        return missing

    def facts(self) -> dict[str, Any]:
        counts = {"hits": self.hits, "misses": self.misses, "bytes": self.store.used}
        setting = {"place": str(self.cache.place), "budget": self.store.budget}
        return setting | {"lossy": self.cache.half} | counts

    def summary(self) -> str:
        place = f"{self.cache.place}{' (half precision, lossy)' * self.cache.half}"
        size = f"{self.store.used / 1e6:,.0f} of {self.store.budget / 1e6:,.0f} MB"
        counts = f"{self.hits:,} hits and {self.misses:,} misses"
        return f"The cache in {place} holds {size}, and has had {counts}."

    def _group(self, digest: str, device: torch.device) -> str:
        how = _arithmetic(device), autocast_type(device)
        return digest_of(digest, _KEY_VERSION, self.cache.half, *how)

    def _is_half(self, value: Tensor) -> bool:
        return self.cache.half and value.dtype in (torch.float32, torch.float64)

    def _store(self, missed: list[_Miss]) -> None:
        """Store each value under its key, and write it to its part of a batch."""
        values = on_host([miss.value for miss in missed])
        for (group, key, _, part), value in zip(missed, values, strict=True):
            data = _pack(value, self._is_half(value))
            if self.store.get(group, key) is None:
                self.store.put(group, key, data)
            _unpack(data, part, self._is_half(value))

    def _compute_alone(self, group: str, node: Node, sample: int) -> Tensor | None:
        """Return one sample's value, or None if it cannot be computed faithfully by itself."""
        try:
            value = compute_samples(node, sample, sample + 1)
        except ValueError:  # PyTorch refuses to normalise a lone value, as one sample may have.
            return None
        if group not in self._agrees and value.isfinite().all():
            if len(self._agrees) == _KEPT_CHECKS:
                del self._agrees[next(iter(self._agrees))]
            self._agrees[group] = _agrees_with_batch(node, value, sample)
        return value if self._agrees.get(group, True) else None


class CacheEstimate:
    """Takes the place of a `FeatureCache`. It computes nothing, and notes what would be stored."""

    def __init__(self) -> None:
        self.values: list[CachedValue] = []

    def fill(self, batch: Tensor, node: Node) -> None:
        assert node.fingerprint is not None
        batch.zero_()
        needed = ancestors([node], lambda each: each.operands)
        steps = {each.fingerprint.digest: each.flops for each in needed if each.fingerprint}
        read = sum(given.sample_bytes for given in node.fingerprint.inputs)
        keys = tuple(map(node.fingerprint.key, range(node.samples)))
        self.values.append(CachedValue(keys, steps, read, batch.nbytes // node.samples))

    def fill_rows(self, lookup: RowLookup) -> list[int]:
        keys = tuple(lookup.keys.values())
        stored = sum(part.zero_().nbytes for parts in lookup.parts for part in parts)
        steps = {lookup.digests[0]: lookup.count_flops() // len(keys)}
        self.values.append(CachedValue(keys, steps, 0, stored // len(keys)))
        return []


def compute_samples(
    target: Node, start: int, stop: int, as_written: bool = False, keeps: bool = True
) -> Tensor:
    """Compute these samples of a node from fresh copies of the inputs.

    Of a single sample, it `keeps` and reuses the values that the model may still ask for.
    """
    sample = start if stop == start + 1 and keeps and not as_written else None

    def is_known(node: Any) -> bool:
        return not node.operands or sample in (node.fingerprint.kept or ())

    def read(node: Any, start: int, stop: int) -> Tensor:
        if node.operands:
            return node.fingerprint.kept[sample]
        return node.fingerprint.inputs[0].read(start, stop) if node.samples else node.value

    if is_known(target):
        return read(target, start, stop)
    needed = ancestors([target], lambda node: filterfalse(is_known, node.operands))
    nodes: list[Any] = sorted(needed, key=attrgetter("fingerprint.position"))
    kept = [] if sample is None else [node for node in nodes if node.fingerprint.kept is not None]
    values = Evaluator(nodes, {target, *kept}, read, as_written).run(start, stop)
    for node in kept:
        node.fingerprint.kept[sample] = values[node]
    return values[target]


def _agrees_with_batch(node: Node, value: Tensor, sample: int) -> bool:
    """Compare a sample's value with that of the layers as written, run beside another sample."""
    start = max(0, sample - 1)
    stop = min(node.samples, start + 2)
    was_rounded = uses_tf32(value.device)
    with without_tf32(value.device):
        value = compute_samples(node, sample, sample + 1, keeps=False) if was_rounded else value
        pair = compute_samples(node, start, stop, as_written=True)
    plain = pair.chunk(stop - start, node.axis)[sample - start].cpu().double()
    gap = float((value.cpu().double() - plain).abs().max())
    is_coarse = any(each.is_coarse for each in ancestors([node], attrgetter("operands")))
    if gap <= (_COARSE_TOLERANCE if is_coarse else _TOLERANCE) * float(plain.abs().max()):
        return True
    warn(
        f"A frozen result differs by {gap:.3g} when its sample is computed alone, so it is not "
        "cached, and its layers run as they are written."
    )
    return False


def _arithmetic(device: torch.device) -> object:
    """Return everything outside the model that decides a result's last bits."""
    backends: Any = torch.backends
    if device.type != "cpu":
        kernels = backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision
        name_of = getattr(torch.get_device_module(device.type), "get_device_name", str)
        return __version__, torch.__version__, name_of(device), kernels
    onednn = backends.mkldnn
    kernels = onednn.enabled, onednn.conv.fp32_precision, onednn.matmul.fp32_precision  # type: ignore[assignment]
    machine = platform.machine(), backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return __version__, torch.__version__, device.type, machine, kernels


def _pack(value: Tensor, is_half: bool) -> bytearray:
    """Return the bytes to store. Halves are scaled by a power of two, so that none overflows."""
    if not is_half:
        data = bytearray(value.nbytes)
        _as_tensor(data, value.dtype, value.shape).copy_(value)
        return data
    largest = float(value.abs().nan_to_num(0, 0, 0).max())
    scale = 2.0 ** max(-100, math.frexp(largest)[1] - 14)
    return _pack((value / scale).half(), False) + _SCALE.pack(scale)


def _unpack(data: Any, into: Tensor, is_half: bool) -> None:
    into.copy_(_as_tensor(data, torch.float16 if is_half else into.dtype, into.shape))
    if is_half:
        into.mul_(_SCALE.unpack(data[-_SCALE.size :])[0])


def _as_tensor(data: Any, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.frombuffer(data, dtype=dtype, count=shape.numel()).view(shape)
