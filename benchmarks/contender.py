"""Time one contender on one workload, in a process of its own, and print the figures as JSON."""

import json
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import frostline as fl
from benchmarks.workloads import WORKLOADS, Workload

RATE, MOMENTUM, DECAY = 1e-4, 0.9, 5e-4


def _mask(survival: float, per_sample: bool, module: nn.Module, args: Any, y: Tensor) -> Tensor:
    """As torchvision's `stochastic_depth` does it."""
    kept = y.new_empty(len(y) if per_sample else 1, 1, 1, 1).bernoulli_(survival)
    return y * kept.div_(survival)


def plain(work: Workload, fused: bool | None = None) -> Callable[[], float]:
    """Eager PyTorch, with `requires_grad_(False)` and `eval()` on the frozen part."""
    work.model.train()
    for name in work.frozen:
        work.model.get_submodule(name).requires_grad_(False).eval()
    if rule := work.depth:
        blocks = work.model.get_submodule("blocks")
        for k, block in enumerate(blocks, 1):
            survival = 1 - k / len(blocks) * (1 - rule.survival)
            block.bn2.register_forward_hook(partial(_mask, survival, rule.per_sample))
    live = [p for p in work.model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in live if p.ndim > 1], "weight_decay": DECAY},
        {"params": [p for p in live if p.ndim == 1]},
    ]
    optimizer = torch.optim.SGD(groups, lr=RATE, momentum=MOMENTUM, fused=fused)

    def update() -> float:
        total = 0.0
        for images, targets in work.batches:
            loss = work.loss(work.model, images, targets) / len(work.batches)
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        return total

    return update


def by_hand(work: Workload) -> Callable[[], float]:
    """Plain, with channels-last weights and images, and a fused optimizer."""
    layout = torch.channels_last
    work.model.to(memory_format=layout)
    work.batches = [(x.contiguous(memory_format=layout), y) for x, y in work.batches]
    return plain(work, fused=True)


def frostline(work: Workload) -> Callable[[], float]:
    optimizer = fl.SGD(lr=RATE, momentum=MOMENTUM, weight_decay=DECAY)
    rules = [fl.Freeze(*work.frozen) if work.frozen else [], work.depth or []]
    engine = fl.Engine(work.model, [rules, fl.Optimize("*", optimizer)])

    def update() -> float:
        total = 0.0
        for images, targets in work.batches:
            loss = work.loss(engine, images, targets)
            engine.backward(loss)
            total += loss.item() / len(work.batches)
        engine.step()
        return total

    return update


CONTENDERS = {"plain": plain, "channels-last": by_hand, "frostline": frostline}


def main(workload: str, contender: str, updates: int) -> None:
    torch.manual_seed(0)
    work = WORKLOADS[workload]()
    started = time.perf_counter()
    update = CONTENDERS[contender](work)
    losses, marks = [update()], [time.perf_counter()]
    for _ in range(updates):
        losses.append(update())
        marks.append(time.perf_counter())
    figures = {
        "first": marks[0] - started,
        "seconds": [marks[n + 1] - marks[n] for n in range(updates)],
        "losses": [] if work.depth else losses,  # The contenders draw differently.
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
