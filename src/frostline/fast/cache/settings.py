"""The user's settings for the cache, and the budget that follows from them."""

import os
from dataclasses import KW_ONLY, dataclass
from typing import Any

from frostline.codecs.files import PathLike
from frostline.codecs.memory import memory_limit, processes_here
from frostline.errors import PlanError
from frostline.plan import arguments

_MEMORY_GIGABYTES, _DISK_GIGABYTES = 4.0, 20.0


@dataclass(frozen=True)
class Cache:
    """Keep the frozen part's outputs in `"memory"` or in a folder, up to so many `gigabytes`.

    `half` stores them in 16 bits. That is lossy: it changes them by up to 5e-4 of their scale.
    """

    place: PathLike = "memory"
    _: KW_ONLY
    gigabytes: float | None = None
    half: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.place, str | os.PathLike) or self.place in ("", "auto", "off"):
            raise PlanError(
                f'cache must be None, "memory", a folder or an fl.Cache, got {self.place!r}.'
            )
        if self.gigabytes is not None:
            arguments.amount("Cache", "gigabytes", self.gigabytes, may_be_zero=False)


def budget_of(cache: Cache) -> int:
    """Return the cache's limit in bytes. By default the processes of a machine share a quarter of
    the memory that they may have."""
    if cache.gigabytes is not None:
        return int(cache.gigabytes * 1e9)
    if cache.place != "memory":
        return int(_DISK_GIGABYTES * 1e9)
    share = max(0, memory_limit()) / 4 / processes_here()
    return int(min(_MEMORY_GIGABYTES * 1e9, share))


def as_cache(value: Any) -> Cache | None:
    return value if value is None or isinstance(value, Cache) else Cache(value)
