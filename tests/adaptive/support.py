"""A small stack of blocks, and a run in which they settle."""

import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl

BLOCKS, STEPS = [f"layers.{n}" for n in range(4)], 24
SETTLE = fl.FreezeSettled(threshold=0.5, every=2)


def rate(step):
    return 0.02 * 0.85**step


ADAM = fl.Optimize("*", fl.Adam(rate, eps=1e-4))


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.up, self.drop, self.down = (
            nn.Linear(width, width),
            nn.Dropout(dropout),
            nn.Linear(width, width),
        )

    def forward(self, x):
        return x + self.down(self.drop(torch.tanh(self.up(x))))


class Stack(nn.Module):
    def __init__(self, width=5, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(width, 3)  # It is declared first, and called last.
        self.stem = nn.Linear(4, width)
        self.layers = nn.ModuleList(Block(width, dropout) for _ in BLOCKS)

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def batch(number):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(number))
    return x, x[:, :3].argmax(1)


def train(engine, until=STEPS):
    """Each update has two batches, which the ranks share."""
    while engine.steps < until:
        for part in range(2)[engine.rank :: engine.world_size]:
            x, y = batch(2 * engine.steps + part)
            dtype = next(engine.model.parameters()).dtype
            engine.backward(F.cross_entropy(engine(x.to(dtype)).float(), y))
        engine.step()
    return engine


def plain_update(model, optimizer, step):
    optimizer.zero_grad()
    for part in range(2):
        x, y = batch(2 * step + part)
        (F.cross_entropy(model(x), y) / 2).backward()
    optimizer.param_groups[0]["lr"] = rate(step)
    optimizer.step()


def decisions(engine):
    return [e["decision"] for e in engine._integrity.ledger.entries if "decision" in e]


def outline(made):
    return [(decision["step"], decision["stages"]) for decision in made]


def frozen(model):
    """Return the stem, the blocks and the head, as far as they are wholly frozen."""
    parts = ((name, model.get_submodule(name)) for name in ("stem", *BLOCKS, "head"))
    return [name for name, part in parts if not any(p.requires_grad for p in part.parameters())]


def fit(rule, steps=STEPS, model=None, **options):
    model, data = model or Stack(dropout=0.1), [batch(number) for number in range(4)]
    options = {"checkpoint_every": 5, "device": "cpu"} | options
    fl.fit(model, [ADAM, rule], data, F.cross_entropy, steps=steps, **options)
    return model
