"""Run one contender on one workload, in a process of its own.

The process makes a first update, and saves the weights before and after it. It then makes one more
update for each line that it reads, and answers each with a line of JSON.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import frostline as fl
from benchmarks.runner import peak_megabytes, timed
from benchmarks.workloads import WORKLOADS, Workload
from frostline.fast.memory import keep_freed_memory
from frostline.nn.clock import RandomKey

RATE, MOMENTUM, DECAY = 1e-3, 0.9, 5e-4
Update = Callable[[], None]


def _mask(kept: Tensor, module: nn.Module, args: Any, y: Tensor) -> Tensor:
    return y * kept


def _masking(work: Workload) -> Callable[[int], None]:
    """Mask the branches as torchvision does. Return a function that makes frostline's draws."""
    rule, count = work.depth, len(work.batches[0][0])
    blocks = list(work.model.get_submodule("blocks")) if rule else []
    masks = [torch.ones(count if rule.per_sample else 1, 1, 1, 1) for _ in blocks]
    for block, mask in zip(blocks, masks, strict=True):
        block.bn2.register_forward_hook(partial(_mask, mask))

    def draw(step: int) -> None:
        for k, mask in enumerate(masks):
            survival = 1 - (k + 1) / len(masks) * (1 - rule.survival)
            key = RandomKey(0, step, f"blocks.{k}", 0, ())
            places = range(count) if rule.per_sample else [None]
            kept = [key.uniform(place) < survival for place in places]
            mask.copy_(torch.tensor(kept).view(mask.shape) / survival)

    return draw


def plain(work: Workload, wrap: Callable[[nn.Module], Any] | None = None, **options: Any) -> Update:
    """Train in eager PyTorch, with `requires_grad_(False)` and `eval()` on the frozen part."""
    work.model.train()
    for name in work.frozen:
        work.model.get_submodule(name).requires_grad_(False).eval()
    draw, steps = _masking(work), iter(range(sys.maxsize))
    live = [p for p in work.model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in live if p.ndim > 1], "weight_decay": DECAY},
        {"params": [p for p in live if p.ndim == 1]},
    ]
    optimizer = torch.optim.SGD(groups, lr=RATE, momentum=MOMENTUM, **options)
    forward = wrap(work.model) if wrap else work.model

    def update() -> None:
        draw(next(steps))
        for images, targets in work.batches:
            (work.loss(forward, images, targets) / len(work.batches)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return update


def tuned(work: Workload, wrap: Callable[[nn.Module], Any] = torch.compile) -> Update:
    """Train as `plain` does, with channels-last tensors, a fused optimizer and `torch.compile`."""
    layout = torch.channels_last
    work.model.to(memory_format=layout)
    work.batches = [(x.contiguous(memory_format=layout), y) for x, y in work.batches]
    return plain(work, wrap, fused=True)


def _under_autocast(model: nn.Module, compile: bool = False) -> Callable[..., Tensor]:
    run = torch.compile(model) if compile else model

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return run(*args, **kwargs).float()

    return forward


def perturbed(work: Workload) -> Update:
    work.batches = [(x + 1e-5 * torch.randn_like(x), y) for x, y in work.batches]
    return plain(work)


def frostline(work: Workload, more: Any = (), **options: Any) -> Update:
    optimizer = fl.SGD(lr=RATE, momentum=MOMENTUM, weight_decay=DECAY)
    rules = [fl.Freeze(*work.frozen) if work.frozen else [], work.depth or [], more]
    engine = fl.Engine(work.model, [rules, fl.Optimize("*", optimizer)], **options)

    def update() -> None:
        for number, (images, targets) in enumerate(work.batches, 1):
            engine.backward(work.loss(engine, images, targets), last=number == len(work.batches))
        engine.step()

    return update


def distributed(work: Workload) -> Update:
    torch.distributed.init_process_group("gloo")
    return plain(work, nn.parallel.DistributedDataParallel)


PRECISIONS = {
    "int8": [fl.FrozenPrecision("int8")],
    "bfloat16": [fl.FrozenPrecision("bfloat16")],
    "autocast": [fl.Autocast("bfloat16")],
    "int8-autocast": [fl.FrozenPrecision("int8"), fl.Autocast("bfloat16")],
}
CONTENDERS: dict[str, Callable[[Workload], Update]] = {
    "plain": plain,
    "tuned": tuned,
    "perturbed": perturbed,
    "frostline": frostline,
    "cached": partial(frostline, cache="memory"),
    "compiled": partial(frostline, compile=True),
    "no-fast": partial(frostline, fast=False),
    "ddp": distributed,
    "bf16": partial(tuned, wrap=_under_autocast),
    "bf16-compiled": partial(tuned, wrap=partial(_under_autocast, compile=True)),
    **{name: partial(frostline, more=rules) for name, rules in PRECISIONS.items()},
}


def main(workload: str, contender: str, changes: str) -> None:
    if contender not in ("no-fast", "ddp"):
        keep_freed_memory()  # The fast path does this for its whole process.
    torch.manual_seed(0)
    work = WORKLOADS[workload]()
    save_file(
        {n: p.detach().contiguous() for n, p in work.model.named_parameters()}, f"{changes}.0"
    )
    losses, compute_loss = [], work.loss

    def noting_loss(*args: Any) -> Tensor:
        losses.append((loss := compute_loss(*args)).detach())
        return loss

    work.loss, started = noting_loss, time.perf_counter()
    update = CONTENDERS[contender](work)
    seconds = time.perf_counter() - started + timed(update)
    save_file(
        {n: p.detach().contiguous() for n, p in work.model.named_parameters()}, f"{changes}.1"
    )
    while True:
        answer = {"seconds": seconds, "megabytes": peak_megabytes(), "first_loss": float(losses[0])}
        print(json.dumps(answer), flush=True)
        if not sys.stdin.readline():
            return
        seconds = timed(update)


if __name__ == "__main__":
    main(*sys.argv[1:])
