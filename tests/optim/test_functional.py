"""Check that the functional forms give the bits of PyTorch's optimizer objects."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import frostline as fl
from frostline.optim.functional import FunctionalStep
from tests.support import state


@pytest.mark.parametrize(
    ("name", "arguments", "direct_steps"),
    [
        ("SGD", {"momentum": 0}, 4),
        ("SGD", {"momentum": 0.9, "dampening": 0.1}, 3),
        ("Adam", {"betas": (0.8, 0.9), "eps": 1e-6}, 3),
        ("AdamW", {"amsgrad": True}, 3),
    ],
)
def test_the_bits_are_those_of_a_plain_loop(monkeypatch, name, arguments, direct_steps):
    runs, run = [], FunctionalStep.run
    monkeypatch.setattr(FunctionalStep, "run", lambda *args: runs.append(run(*args)))
    twin = deepcopy(model := nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))
    arguments = arguments | {"lr": 0.1, "weight_decay": 0.01}
    engine = fl.Engine(model, [fl.Optimize("*", getattr(fl, name)(**arguments, decay_on="*"))])
    oracle = getattr(torch.optim, name)(twin.parameters(), **arguments)
    for x in torch.randn(4, 8, 4):
        engine.backward(engine(x).square().mean())
        engine.step()
        oracle.zero_grad()
        twin(x).square().mean().backward()
        oracle.step()
        assert state(model) == state(twin)
    assert len(runs) == direct_steps


def test_a_hook_for_all_optimizers_sees_every_step():
    engine, seen = fl.Engine(nn.Linear(4, 1), [fl.Optimize("*", fl.AdamW())]), []
    with register_optimizer_step_post_hook(lambda *_: seen.append(engine.steps)):
        for x in torch.randn(3, 4):
            engine.backward(engine(x))
            engine.step()
    assert seen == [0, 1, 2]
