"""Small seeded trainings from Python, through `fit` and through an `Engine`."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import frostline as fl
from tests.release.inputs import filled


def samples(count, *shape):
    draw = np.random.RandomState(4)
    values = torch.tensor(draw.uniform(-1, 1, (count, *shape)), dtype=torch.float32)
    return values, torch.tensor(draw.randint(0, 3, count))


def small_model():
    trunk = nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU())
    branch = fl.Residual(nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh()), survival=0.7)
    head = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(12, 3))
    return filled(nn.Sequential(trunk, nn.Conv2d(3, 3, 1), branch, head))


def _fit(rules, loss, out, **options):
    x, y = samples(16, 2, 4, 4)
    return fl.fit(
        small_model(),
        rules,
        DataLoader(TensorDataset(x, y), batch_size=2, shuffle=True),
        loss,
        validate=lambda engine: {"loss": F.cross_entropy(engine(x), y)},
        validate_every=3,
        checkpoint_every=3,
        out=out,
        seed=1,
        device="cpu",
        progress=False,
        **options,
    )


def fit_thaw(out, steps=6, resume=False):
    """Fit with a thaw after the first checkpoint, an average and the cache."""
    rules = [
        fl.Freeze("0"),
        fl.Freeze("1", until=4),
        fl.OnThaw("1", warmup_steps=2),
        fl.Optimize("*", fl.AdamW(fl.schedules.cosine(0.02, 8), weight_decay=0.1)),
        fl.Multiply("2", lr=0.5),
        fl.EMA(decay=0.5),
    ]
    options = {"steps": steps, "resume": resume, "accumulate": 2, "cache": "memory"}
    return _fit(rules, F.cross_entropy, out, **options)


def fit_phases(out, steps=6, resume=False):
    """Fit with two phases, each with a loss and an optimizer of its own."""
    rules = [
        fl.Freeze("0"),
        fl.Phase("head", "3", [fl.Optimize("3", fl.Adam(0.02))]),
        fl.Phase("body", ["1", "2"], [fl.Optimize("1..2", fl.SGD(0.1, momentum=0.9))]),
    ]
    losses = {"head": F.cross_entropy, "body": F.multi_margin_loss}
    return _fit(rules, losses, out, steps=steps, resume=resume, phases={"head": 1, "body": 1})


def _loop(engine, x, y, batch, until):
    while engine.steps < until:
        part = slice(engine.steps * batch, (engine.steps + 1) * batch)
        engine.backward(F.cross_entropy(engine(x[part]), y[part]))
        engine.step()
    engine.check()
    return engine


def small_engine(until=6, start=None):
    """Train by hand under many kinds of rule, from the beginning or from a saved file."""
    torch.manual_seed(0)
    rate = fl.schedules.warm_up(fl.schedules.cosine(0.1, 8), 2)
    rules = [
        fl.Freeze("0"),
        fl.Freeze("3.2", rows=[0]),
        fl.Optimize("1..2", fl.SGD(rate, momentum=0.9, rate_inside=True)),
        fl.Optimize("3", fl.RMSProp(0.01)),
        fl.Clip(norm=0.5),
        fl.AddDropBlock("1", 1, 0.1),
        fl.EMA(decay=0.5),
    ]
    engine = fl.Engine(small_model(), rules, seed=1)
    if start:
        engine.load(start)
    return _loop(engine, *samples(24, 2, 4, 4), batch=4, until=until)


def wide_engine(fast=True):
    """Train convolutions that are wide enough for each method of the fast path."""

    def block(inputs, outputs, size=3, stride=1):
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    torch.manual_seed(0)
    stem = block(3, 32, stride=2), nn.MaxPool2d(2), fl.Residual(block(32, 32))
    trunk = nn.Sequential(*stem, block(32, 256, stride=2), block(256, 256), block(256, 256, 1))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 3))
    model = nn.Sequential(trunk, block(256, 256), block(256, 256, 1), head)
    rules = [fl.Freeze("0"), fl.Freeze("1", until=1), fl.Optimize("*", fl.SGD(0.05, momentum=0.9))]
    engine = fl.Engine(model, rules, fast=fast)
    return _loop(engine, *samples(36, 3, 64, 64), batch=12, until=3)
