"""What must not grow faster than it should: time with depth, and memory with updates."""

import gc
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl
from benchmarks import page

TRAIN = fl.Optimize("*", fl.SGD(0.01, momentum=0.9))


def layer() -> nn.Module:
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())


def head() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(4 * 8 * 8, 3))


def milliseconds(work: Callable[[], object]) -> float:
    gc.collect()
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def times(layers: int) -> list[float]:
    model, x = (
        nn.Sequential(nn.Sequential(*(layer() for _ in range(layers))), head()),
        torch.ones(2, 4, 8, 8),
    )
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
    """With phases, skipped blocks, a cache, checkpoints and a ledger."""
    model = nn.Sequential(layer(), fl.Residual(layer(), survival=0.5), fl.DropBlock(2, 0.1), head())
    rules = [TRAIN, fl.Freeze("0"), fl.Phase("all", "*"), fl.Phase("head", "3"), fl.EMA()]
    data = [(torch.randn(8, 4, 8, 8), torch.randint(3, (8,))) for _ in range(20)]
    resident: dict[int, float] = {}

    def note(engine: Any) -> dict[str, float]:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident[engine.steps] = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
        return {}

    with tempfile.TemporaryDirectory() as out:
        options: dict[str, Any] = {
            "validate": note,
            "validate_every": 1000,
            "checkpoint_every": 100,
        }
        fl.fit(
            model,
            rules,
            data,
            F.cross_entropy,
            steps=5000,
            out=out,
            cache=fl.Cache(gigabytes=0.002),
            progress=False,
            **options,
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
