"""Small models and comparisons that several test files use."""

import json
import os
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import frostline as fl

FIXTURES = Path(__file__).parent / "fixtures"
CASES = FIXTURES / "darknet"
SGD_ARGUMENTS = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}
TRAIN_ALL = fl.Optimize("*", fl.SGD(**SGD_ARGUMENTS))


def shared(relative):
    """A public file that is not kept in this repository."""
    root = Path(os.environ.get("FROSTLINE_SHARED", Path(__file__).parents[2] / "shared"))
    if not (root / relative).exists():
        reason = f"{relative} is not under {root}; set FROSTLINE_SHARED"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return (root / relative).resolve()


def block(inputs, outputs):
    layers = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True)
    return nn.Sequential(*layers)


def net():
    """stem, body and neck, then a linear head; with statistics that are not the defaults."""
    parts = OrderedDict(stem=block(3, 6), body=block(6, 6), neck=block(6, 6))
    parts |= {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "head": nn.Linear(6, 3)}
    return scramble(nn.Sequential(parts))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = block(3, 6)
        self.head1, self.head2 = (
            nn.Sequential(nn.BatchNorm2d(6), nn.Flatten(), nn.Linear(6 * 64, 3)) for _ in range(2)
        )

    def forward(self, x):
        features = self.trunk(x)
        return self.head1(features), self.head2(features)


def scramble(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.running_mean, module.running_var, module.weight, module.bias):
                if tensor is not None:
                    tensor.data.uniform_(0.5, 1.5)
            module.running_mean.sub_(1)
    return model


def batches(count, size=4):
    generator = torch.Generator().manual_seed(1)
    return [
        (
            torch.randn(size, 3, 8, 8, generator=generator),
            torch.randint(3, (size,), generator=generator),
        )
        for _ in range(count)
    ]


def train(engine, data):
    for x, y in data:
        engine.backward(F.cross_entropy(engine(x), y))
        engine.step()


def oracle_optimizer(model, kind=torch.optim.SGD, **arguments):
    """torch.optim, with decay on kernels and matrices only."""
    matrices = [p for p in model.parameters() if p.ndim > 1]
    vectors = [p for p in model.parameters() if p.ndim <= 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    return kind(groups, **(arguments or SGD_ARGUMENTS))


def oracle_train(model, optimizer, data):
    for x, y in data:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def state(module):
    return {name: t.detach().numpy().tobytes() for name, t in module.state_dict().items()}


def changed(module, before):
    return {name for name, now in state(module).items() if now != before[name]}


def assert_near(got, want, within=1e-5):
    """Relative to the scale of what is wanted."""
    assert got.shape == want.shape
    assert (got - want).abs().max() <= within * want.abs().max()


def saved_bytes(run, *args, **kwargs):
    """The bytes that a call keeps for the backward pass, and its result."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        result = run(*args, **kwargs)
    return sum(sizes), result


class Case:
    """One of Darknet's reference cases."""

    def __init__(self, name):
        self.folder = CASES / name
        self.facts = json.loads((self.folder / "case.json").read_text())

    @classmethod
    def having(cls, check):
        names = sorted(path.parent.name for path in CASES.glob("*/case.json"))
        return [pytest.param(cls(n), id=n) for n in names if check in cls(n).facts["checks"]]

    @property
    def tensors(self):
        return load_file(self.folder / "case.safetensors")

    def network(self, weights="net.weights"):
        return fl.load(self.folder / "net.cfg", self.folder / weights)

    def assert_close(self, check, got, want, what=""):
        got, want = torch.as_tensor(got).double(), torch.as_tensor(want).double()
        limits = self.facts["tolerance"][check]
        torch.testing.assert_close(got, want, **limits, msg=lambda text: f"{what}: {text}")


TINY_CFG = """\
[net]
batch=4
subdivisions=2
width=32
height=32
channels=3
learning_rate=0.01
decay=0.05
max_batches=6
hue=.1
saturation=1.5

[convolutional]
batch_normalize=1
filters=4
size=3
stride=2
pad=1
activation=leaky

[dropout]

[convolutional]
batch_normalize=1
filters=8
size=3
stride=2
pad=1
activation=leaky
stopbackward=1

[convolutional]
filters=14
activation=linear

[yolo]
classes=2
num=2
anchors=8,8, 12,12
"""
