"""A stored run that uses every part of format 1 still opens, whole."""

import torch
from safetensors.torch import load_file
from torch import nn

import frostline as fl
from tests.support import FIXTURES

RUN = FIXTURES / "formats" / "run-1-phases"
RULES = [
    fl.Optimize("*", fl.Adam(0.01)),
    fl.Freeze("0", until=2),
    fl.Freeze("2", rows=[1]),
    fl.OnThaw("0", warmup_steps=10),
    fl.Phase("all", "*"),
    fl.Phase("head", "2", fl.Optimize("2", fl.YellowFin(0.01))),
    fl.LossScale(4, growth_interval=4),
    fl.EMA(decay=0.5),
]


def model():
    residual = fl.Residual(nn.Linear(2, 2), survival=0.5)
    return nn.Sequential(nn.Linear(2, 2), residual, nn.Linear(2, 2)).bfloat16()


def test_it_verifies(cli):
    verdict = cli("verify", RUN, "--json").data
    assert (verdict["ok"], verdict["phases"]) == (True, {"all": 3, "head": 3})
    assert verdict["frozen_throughout"] == 2


def test_its_checkpoint_loads_and_saves_to_the_same_tensors(tmp_path):
    path, engine = RUN / "checkpoints" / "step-00000006.safetensors", fl.Engine(model(), RULES)
    engine.load(path)
    assert (engine.steps, engine.loss_scale) == (6, 8)
    assert engine.explain().data["layers"][0]["rates"] == [0.005]
    assert len(engine._updater.state()["2.weight@head"]["window"]) == 3
    average = load_file(RUN / "average.safetensors")
    torch.testing.assert_close(dict(engine.averaged().state_dict()), average, rtol=0, atol=0)
    engine.save(tmp_path / "again")
    torch.testing.assert_close(load_file(tmp_path / "again"), load_file(path), rtol=0, atol=0)
