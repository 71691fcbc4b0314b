"""Write the files that Darknet writes into the `backup` folder, under its names."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

from frostline.engine.managed import ManagedEngine
from frostline.sources.darknet.network import Network
from frostline.sources.darknet.weights import save_weights

_LAST_EVERY, _NUMBERED_EVERY, _NUMBERED_IN_LONG_RUNS = 100, 1000, 10_000


def base_name(cfg: Path) -> str:
    return cfg.name.partition(".")[0]


class Backups:
    """Names and writes the backups of one run. `best` is the score to beat."""

    def __init__(self, folder: Path, cfg: Path, best: float = -math.inf) -> None:
        self._folder, self._base, self._best = folder, base_name(cfg), best

    def path(self, ending: str | int) -> Path:
        return self._folder / f"{self._base}_{ending}.weights"

    def is_beaten_by(self, score: float) -> bool:
        return score > self._best

    def callback(self, network: Network) -> Callable[[ManagedEngine, Mapping[str, float]], None]:
        """Return what to call after each update. Of its scores, the first counts."""
        is_long = network.net.integer("max_batches", 0) >= _NUMBERED_IN_LONG_RUNS
        every = _NUMBERED_IN_LONG_RUNS if is_long and network.head_names else _NUMBERED_EVERY

        def observe(engine: ManagedEngine, scores: Mapping[str, float]) -> None:
            steps, score = engine.steps, next(iter(scores.values()), math.nan)
            due = {"last": steps % _LAST_EVERY == 0, str(steps): steps % every == 0}
            if self.is_beaten_by(score):
                self._best, due["best"] = score, True
            for ending in filter(due.get, due):
                save_weights(network, self.path(ending), steps)

        return observe
