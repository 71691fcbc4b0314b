"""Time a return to a known plan, against one step of ResNet-18 at 112 x 112 with batch 32."""

import sys
import time
from statistics import mean, median

import torch
import torch.nn.functional as F

import frostline as fl
from benchmarks import page
from benchmarks.models import resnet18
from benchmarks.runner import timed

TRUNK = ["stem", "blocks"]
CYCLES = 100
"""A cycle has two updates. This many put the ledger's occasional hashing into the mean."""


def main() -> None:
    torch.manual_seed(0)
    phases = [fl.Phase("trunk", TRUNK), fl.Phase("head", ["head"])]
    engine = fl.Engine(resnet18(), [fl.Optimize("*", fl.SGD(lr=1e-4, momentum=0.9)), phases])
    images, classes = torch.randn(32, 3, 112, 112), torch.randint(10, (32,))

    def update(count: int = 2, side: int = 32) -> None:
        engine.backward(F.cross_entropy(engine(images[:count, :, :side, :side]), classes[:count]))
        engine.step()

    def by_phase() -> float:
        updating = 0.0
        started = time.perf_counter()
        for phase in phases:
            with engine.phase(phase.name):
                updating += timed(update)
        return (time.perf_counter() - started - updating) / 2

    def by_hand() -> float:
        spent = 0.0
        for change in (engine.freeze, engine.unfreeze):
            spent += timed(lambda: change(*TRUNK))  # noqa: B023
            update()
        return spent / 2

    step = median(timed(lambda: update(32, 112)) for _ in range(7))
    table = [f"| Switch | First, ms | Later, mean ms | Share of a step of {step:.2f} s |"]
    table.append("|---|---|---|---|")
    for name, cycle in (("Into a phase and out", by_phase), ("`freeze` or `unfreeze`", by_hand)):
        first, later = cycle(), mean(cycle() for _ in range(CYCLES))
        table.append(f"| {name} | {first * 1000:.0f} | {later * 1000:.1f} | {later / step:.2%} |")
    page.show("switching", table, "--write" in sys.argv)


if __name__ == "__main__":
    main()
