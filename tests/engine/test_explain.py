import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import frostline as fl
from tests.support import TRAIN_ALL, batches, net, state

X = batches(1)[0][0]


def counted(forward):
    with FlopCounterMode(display=False) as counter:
        forward(X).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("part", ["stem", "body", "head"])
def test_flops_agree_with_pytorchs_counter(part):
    model = net()
    twin, before = copy.deepcopy(model), state(model)
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze(part)], fast=False)
    facts = engine.explain(X).data
    assert state(model) == before
    assert facts["flops_if_all_trained"] == counted(twin)
    twin.get_submodule(part).requires_grad_(False)
    assert facts["flops"] == counted(twin) == counted(engine)


def test_it_gives_state_rule_optimizer_and_what_stands_in_the_way():
    model = net()
    model.body.register_forward_hook(lambda *_: None)
    rules = [TRAIN_ALL, fl.Freeze("body", until=9), fl.Optimize("head", fl.AdamW(lr=0.002))]
    engine = fl.Engine(model, rules)
    assert "FLOPs need an input" in engine.explain()
    engine(X)
    generator = torch.get_rng_state()
    text = engine.explain()
    assert torch.equal(generator, torch.get_rng_state())
    rows = {line.split()[0]: line.split()[1:] for line in text.splitlines() if line}
    assert rows["body.0"][:3] == ["Conv2d", "frozen", "[1]"]
    assert rows["head"][:5] == ["Linear", "trains", "AdamW", "0.002", "0.01"]
    assert rows["neck.1"][:5] == ["BatchNorm2d", "trains", "SGD", "0.05", "0"]
    assert '[1] Freeze("body", until=9)' in text
    notes = " ".join(text.data["notes"])
    assert "trainable layers come before them: stem.0, stem.1" in notes
    assert "Hooks on body run eagerly" in notes
