"""Time what the engine adds to a step, on layers so small that their arithmetic hardly counts."""

import sys
import time
from collections.abc import Callable
from itertools import product
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import frostline as fl
from benchmarks import page

LAYERS = 10
WIDTH = BATCH = 8
TURNS, STEPS_IN_A_TURN = 100, 5
OPTIMIZERS = {"SGD": {"lr": 1e-3, "momentum": 0.9}, "AdamW": {"lr": 1e-3}}

Step = Callable[[], None]


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.relu(self.linear(x))


KINDS: dict[str, Callable[[], nn.Module]] = {
    "Linear": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()),
    "Own class": Residual,
    "Batch norm": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()),
    "Convolution": lambda: nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.ReLU()),
}


def workload(kind: str) -> tuple[nn.Sequential, Tensor, Tensor]:
    """Return a model with layers of this kind, an input and a target."""
    torch.manual_seed(0)
    x, y = torch.randn(2, BATCH, WIDTH, *((8, 8) if kind == "Convolution" else ()))
    return nn.Sequential(*(KINDS[kind]() for _ in range(LAYERS))), x, y


def plain_step(kind: str, frozen: int, name: str, foreach: bool | None = None) -> Step:
    model, x, y = workload(kind)
    model[:frozen].requires_grad_(False).eval()
    make = getattr(torch.optim, name)
    optimizer = make(model[frozen:].parameters(), **OPTIMIZERS[name], foreach=foreach)

    def step() -> None:
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def engine_step(kind: str, frozen: int, name: str) -> Step:
    model, x, y = workload(kind)
    optimizer = getattr(fl, name)(**OPTIMIZERS[name], decay_on="*")
    freezes = [fl.Freeze(*map(str, range(frozen)))] if frozen else []
    engine = fl.Engine(model, [fl.Optimize("*", optimizer), *freezes])

    def step() -> None:
        engine.backward(F.mse_loss(engine(x), y))
        engine.step()

    return step


def milliseconds(step: Step) -> float:
    """Return the processor time of a step, as the mean of one turn."""
    started = time.process_time()
    for _ in range(STEPS_IN_A_TURN):
        step()
    return 1000 * (time.process_time() - started) / STEPS_IN_A_TURN


def row(kind: str, frozen: int, name: str) -> str:
    case = kind, frozen, name
    steps = plain_step(*case), plain_step(*case, foreach=True), engine_step(*case)
    turns = [list(map(milliseconds, steps)) for _ in range(TURNS)]
    figures = zip(
        *((plain, ours - plain, ours - tuned) for plain, tuned, ours in turns), strict=True
    )
    cells = kind, str(frozen), name, *(f"{median(figure):.2f}" for figure in figures)
    return f"| {' | '.join(cells)} |"


def main() -> None:
    torch.set_num_threads(1)
    table = [
        "| Layers | Frozen | Optimizer | Plain, ms | The engine adds, ms "
        "| It adds to `foreach=True`, ms |",
        "|---" * 6 + "|",
        *(row(*case) for case in product(KINDS, (0, LAYERS // 2), OPTIMIZERS)),
    ]
    page.show("overhead", [*table, "", page.hardware()], "--write" in sys.argv)


if __name__ == "__main__":
    main()
