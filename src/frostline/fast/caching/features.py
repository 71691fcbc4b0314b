"""Look a batch's samples up, compute the ones that are missing, and put them together."""

import math
import platform
import struct
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline import __version__
from frostline.errors import warn
from frostline.fast.caching.recipes import Recipe, digest_of, memory_order
from frostline.fast.caching.settings import Cache
from frostline.fast.caching.stores import FolderStore, MemoryStore, Store
from frostline.fast.folds import Folds

_TOLERANCE = 1e-3
_KEPT_VERDICTS = 1024
_SCALE = struct.Struct("<d")


class Crossing(NamedTuple):
    """A value that leaves the frozen part. All figures are for one sample."""

    keys: tuple[str, ...]
    steps: dict[str, int]
    """FLOPs, by digest."""
    read: int
    stored: int
    """Bytes."""


class Features:
    def __init__(self, cache: Cache) -> None:
        self.cache, self.hits, self.misses = cache, 0, 0
        budget = cache._budget
        self.store: Store = (
            MemoryStore(budget) if cache._in_memory else FolderStore(Path(cache.place), budget)
        )
        self._verdicts: dict[str, bool] = {}

    def fill(self, batch: Tensor, axis: int, samples: int, recipe: Recipe, folds: Folds) -> None:
        """A hit and a miss give the same bytes, in half precision too."""
        shelf = digest_of(recipe.digest, self.cache.half, _arithmetic(batch.device))
        order, is_half = memory_order(batch.stride(), axis), self._is_half(batch)
        for sample, part in enumerate(batch.permute(order).chunk(samples)):
            key = recipe.key(sample)
            if (data := self.store.get(shelf, key)) is not None:
                self.hits += 1
                _unpack(data, part, is_half)
                continue
            value = recipe.compute(sample, sample + 1, folds)
            if shelf not in self._verdicts and value.isfinite().all():
                if len(self._verdicts) == _KEPT_VERDICTS:
                    del self._verdicts[next(iter(self._verdicts))]
                self._verdicts[shelf] = _agrees(recipe, value, axis, sample, samples)
            if not self._verdicts.get(shelf, True):
                batch.copy_(recipe.compute(0, samples, None))
                return
            self.misses += 1
            data = _pack(value.permute(order), is_half)
            self.store.put(shelf, key, data)
            _unpack(data, part, is_half)

    def facts(self) -> dict[str, Any]:
        counts = {"hits": self.hits, "misses": self.misses, "bytes": self.store.used}
        setting = {"place": str(self.cache.place), "budget": self.store.budget}
        return setting | {"lossy": self.cache.half} | counts

    def summary(self) -> str:
        place = f"{self.cache.place}{' (half precision, lossy)' * self.cache.half}"
        size = f"{self.store.used / 1e6:,.0f} of {self.store.budget / 1e6:,.0f} MB"
        counts = f"{self.hits:,} hits and {self.misses:,} misses"
        return f"The cache in {place} holds {size}, and has had {counts}."

    def _is_half(self, batch: Tensor) -> bool:
        return self.cache.half and batch.dtype in (torch.float32, torch.float64)


class Survey:
    """In place of `Features`: computes nothing, and notes what would be stored."""

    def __init__(self) -> None:
        self.crossings: list[Crossing] = []

    def fill(self, batch: Tensor, axis: int, samples: int, recipe: Recipe, folds: Folds) -> None:
        batch.zero_()
        steps = {step.digest: step.flops for step in recipe.steps()}
        read = sum(source.size for source in recipe.sources)
        keys = tuple(map(recipe.key, range(samples)))
        self.crossings.append(Crossing(keys, steps, read, batch.nbytes // samples))


def _agrees(recipe: Recipe, value: Tensor, axis: int, sample: int, samples: int) -> bool:
    """Hold a sample's value against the operations as written, run with a batch-mate."""
    start = max(0, sample - 1)
    stop = min(samples, start + 2)
    plain = recipe.compute(start, stop, None).chunk(stop - start, axis)[sample - start].double()
    if (gap := float((value.double() - plain).abs().max())) <= _TOLERANCE * float(
        plain.abs().max()
    ):
        return True
    warn(
        f"A frozen result differs by {gap:.3g} when its sample is computed alone, so it is not "
        "cached, and its layers run as they are written."
    )
    return False


def _arithmetic(device: torch.device) -> object:
    """All else that decides a result's last bits."""
    backends: Any = torch.backends
    if device.type == "cuda":
        kernels = backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision
        return __version__, torch.__version__, torch.cuda.get_device_name(device), kernels
    onednn = backends.mkldnn
    kernels = onednn.enabled, onednn.conv.fp32_precision, onednn.matmul.fp32_precision  # type: ignore[assignment]
    machine = platform.machine(), backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return __version__, torch.__version__, device.type, machine, kernels


def _pack(value: Tensor, is_half: bool) -> bytearray:
    """Halves are scaled by a power of two, so that none overflows."""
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
