"""What `train` was asked for. Each format makes a `Job` of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from frostline.proof.digests import file_digest


@dataclass(frozen=True, kw_only=True)
class Request:
    net: Path
    data: Path | None = None
    weights: Path | None = None
    freeze: Sequence[str] = ()
    steps: int | None = None
    """Stop this many updates after the run's first, with the schedule as it is."""
    clear: bool = False
    seed: int = 0
    views: int | None = None
    """Give each image this many augmentations, the same throughout the run."""
    workers: int = 0
    """Threads that may load batches."""
    first_step: int | None = None
    """Of a run that is being resumed. A checkpoint will then replace all weights."""

    def sources(self) -> dict[str, str]:
        found = {
            key: str(path) for key in ("net", "data", "weights") if (path := getattr(self, key))
        }
        return found | ({"weights_sha256": file_digest(self.weights)} if self.weights else {})
