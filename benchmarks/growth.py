"""Measure how time grows with the number of layers, and memory with the number of updates."""

import gc
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl
from benchmarks import page
from benchmarks.runner import timed

TRAIN = fl.Optimize("*", fl.SGD(0.01, momentum=0.9))


def layer() -> nn.Module:
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())


def head() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(4 * 8 * 8, 3))


def milliseconds(work: Callable[[], object]) -> float:
    gc.collect()
    return 1000 * timed(work)


def times(layers: int) -> list[float]:
    """Return the times of planning, of a first pass, and of a pass that hits the cache."""
    model = nn.Sequential(nn.Sequential(*(layer() for _ in range(layers))), head())
    x = torch.ones(2, 4, 8, 8)
    made: list[fl.Engine] = []
    planning = milliseconds(
        lambda: made.append(fl.Engine(model, [TRAIN, fl.Freeze("0")], cache="memory"))
    )
    return [planning, *(milliseconds(lambda: made[0](x)) for _ in range(2))]


def by_depth() -> list[str]:
    table = [
        "| Frozen layers | Planning, ms | First pass, ms | A pass that hits, ms |",
        "|---|---|---|---|",
    ]
    for layers in (100, 300, 1000):
        least = map(min, zip(*(times(layers) for _ in range(5)), strict=True))
        table.append(f"| {layers:,} | {' | '.join(f'{ms:.0f}' for ms in least)} |")
    return table


def by_updates() -> list[str]:
    """Tabulate the memory of a run with phases, skipped blocks, a cache and checkpoints."""
    model = nn.Sequential(layer(), fl.Residual(layer(), survival=0.5), fl.DropBlock(2, 0.1), head())
    rules = [TRAIN, fl.Freeze("0"), fl.Phase("all", "*"), fl.Phase("head", "3"), fl.EMA()]
    data = [(torch.randn(8, 4, 8, 8), torch.randint(3, (8,))) for _ in range(20)]
    resident: dict[int, float] = {}

    def note(engine: Any) -> dict[str, float]:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident[engine.steps] = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
        return {}

    with tempfile.TemporaryDirectory() as out:
        fl.fit(
            model,
            rules,
            data,
            F.cross_entropy,
            steps=5000,
            out=out,
            cache=fl.Cache(gigabytes=0.002),
            progress=False,
            validate=note,
            validate_every=1000,
            checkpoint_every=100,
        )
    return [
        f"| After update | {' | '.join(f'{step:,}' for step in resident)} |",
        "|---" * (1 + len(resident)) + "|",
        f"| Resident MB | {' | '.join(f'{size:.1f}' for size in resident.values())} |",
    ]


def main() -> None:
    page.show("updates", by_updates(), "--write" in sys.argv)
    page.show("depth", by_depth(), "--write" in sys.argv)


if __name__ == "__main__":
    main()
