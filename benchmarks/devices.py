"""Time updates on an accelerator beside plain PyTorch, with random weights.

    python -m benchmarks.devices [--stand-in] [--small]

On the tests' stand-in the kernels' time is taken out, which leaves the host's work alone.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import frostline as fl
from benchmarks.models import ResNet50
from frostline.engine.devices import choose_device

SGD = {"lr": 1e-6, "momentum": 0.9}
STEM = ("conv1", "bn1", "layer1", "layer2")
FROZEN = {"nothing": (), "all but the last stage": (*STEM, "layer3")}
FROZEN["all but the head"] = (*STEM, "layer3", "layer4")

SECONDS_FOR_A_TURN = 1
"""A slow device makes fewer updates, so that the whole table ends in time."""

Clock = Callable[[], float]


class Workload(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    frozen: tuple[str, ...]
    batch: Any
    """Images and their labels, or the keywords of a model that computes its own loss."""
    autocast: bool = False


def resnet(width: int, size: int, side: int, frozen: str, autocast: bool = False) -> Workload:
    name = f"{'ResNet-50' if width == 64 else 'Narrow ResNet-50'}, {frozen} frozen"
    batch = torch.randn(size, 3, side, side), torch.randint(10, (size,))
    return Workload(name, partial(ResNet50, width), FROZEN[frozen], batch, autocast)


def encoder(width: int, size: int, length: int, autocast: bool = False) -> Workload:
    import transformers as hf

    config = hf.DistilBertConfig(dim=width, hidden_dim=4 * width, n_heads=4, vocab_size=1000)
    mask = torch.arange(length) < torch.randint(4, length + 1, (size, 1))
    batch = {"input_ids": torch.randint(1, 1000, mask.shape) * mask, "attention_mask": mask.long()}
    blocks = (f"distilbert.transformer.layer.{number}" for number in range(4))
    return Workload(
        "DistilBERT, four of six blocks frozen",
        partial(hf.DistilBertForSequenceClassification, config),
        ("distilbert.embeddings", *blocks),
        batch | {"labels": torch.randint(2, (size,))},
        autocast,
    )


def workloads(is_small: bool) -> Iterator[Workload]:
    yield from (resnet(4, 4, 64, frozen) for frozen in FROZEN)
    for autocast in () if is_small else (False, True):
        yield from (resnet(64, 32, 224, frozen, autocast) for frozen in FROZEN)
        yield encoder(768, 32, 128, autocast)


def rules_of(work: Workload) -> list[Any]:
    rules = [fl.Optimize("*", fl.SGD(**SGD)), *map(fl.Freeze, work.frozen)]
    return [*rules, fl.Autocast("bfloat16")] if work.autocast else rules


def plain_step(work: Workload, device: torch.device) -> Callable[[], None]:
    model = work.build().to(device).train()
    for name in work.frozen:
        model.get_submodule(name).requires_grad_(False).eval()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], **SGD)

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16) if work.autocast else nullcontext():
            if isinstance(work.batch, dict):
                loss = model(**{key: value.to(device) for key, value in work.batch.items()}).loss
            else:
                loss = F.cross_entropy(model(work.batch[0].to(device)), work.batch[1].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def engine_step(work: Workload, device: torch.device) -> Callable[[], None]:
    engine = fl.Engine(work.build(), rules_of(work), device=device)

    def step() -> None:
        if isinstance(work.batch, dict):
            engine.backward(engine.loss(**work.batch))
        else:
            engine.backward(F.cross_entropy(engine(work.batch[0]), work.batch[1].to(device)))
        engine.step()

    return step


def seconds_in_fit(work: Workload, device: torch.device, clock: Clock, count: int) -> list[float]:
    """Return the times of some updates of `fit`, after its first three."""
    marks: list[float] = []

    def marking_loss(outputs: Tensor, labels: Tensor) -> Tensor:
        marks.append(clock())
        return F.cross_entropy(outputs, labels)

    model, loss = work.build(), None if isinstance(work.batch, dict) else marking_loss
    if loss is None:
        model.register_forward_pre_hook(lambda *_: marks.append(clock()))
    options = {"steps": count + 4, "device": device, "progress": False}
    fl.fit(model, rules_of(work), [work.batch] * (count + 4), loss, **options)
    return [after - before for before, after in pairwise(marks[-count - 1 :])]


def row(work: Workload, device: torch.device, clock: Clock, rounds: int, count: int) -> str:
    def seconds(step: Callable[[], None]) -> float:
        started = clock()
        step()
        return clock() - started

    steps, times = (plain_step(work, device), engine_step(work, device)), ([], [], [])
    slowest = max([seconds(step) for step in steps * 3][-2:])
    count = max(2, min(count, int(SECONDS_FOR_A_TURN / slowest)))
    for _ in range(rounds):
        for step, own in [*zip(steps, times, strict=False)] * count:
            own.append(seconds(step))
        times[2].extend(seconds_in_fit(work, device, clock, count))
    plain, engine, fit = map(median, times)
    name = work.name + ", in bfloat16" * work.autocast
    return f"| {name} | {1000 * plain:.1f} | {engine / plain:.2f} | {fit / plain:.2f} |"


@contextmanager
def clock_for(device: torch.device) -> Iterator[Clock]:
    if device.type == "standin":
        from tests.devices.stand_in import scope

        with scope() as used:
            yield lambda: time.thread_time() - used.seconds
        return

    def after_queued_work() -> float:
        Tensor.cpu(torch.empty(1, device=device))
        return time.perf_counter()

    yield after_queued_work


def table(device: torch.device, is_small: bool) -> list[str]:
    turns = (5, 6) if is_small else (3, 20)
    with clock_for(device) as clock:
        rows = [row(work, device, clock, *turns) for work in workloads(is_small)]
    return [
        "| An update of | Plain, ms | `Engine`, x plain | `fit`, x plain |",
        "|---" * 4 + "|",
        *rows,
    ]


def main() -> None:
    if is_emulated := "--stand-in" in sys.argv:
        import tests.devices.stand_in  # noqa: F401

        torch.set_num_threads(1)
    print(*table(choose_device("auto"), is_emulated or "--small" in sys.argv), sep="\n")


if __name__ == "__main__":
    main()
