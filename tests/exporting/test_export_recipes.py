"""Exporting the models of recipes, and runs of `fit`."""

import importlib
import json
import sys

import onnx
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import frostline as fl
from tests.support import TRAIN_ALL, batches, state

MODEL = """
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)

    def forward(self, x):
        return x + self.norm(self.conv(x))

def make():
    model = nn.Sequential(Block(), Block(), nn.Flatten(), nn.Linear(192, 3))
    model[1].conv.weight = model[0].conv.weight
    return model
"""
DATA = '[data]\nclasses = ["a", "b", "c"]\nsize = 8\n'


def test_a_run_of_fit_leaves_its_rules_behind(cli, tmp_path, monkeypatch):
    (tmp_path / "exported_model.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "exported_model", raising=False)
    make = importlib.import_module("exported_model").make
    model, run = make().to(memory_format=torch.channels_last), tmp_path / "run"
    rules = [TRAIN_ALL, fl.StochasticDepth("*"), fl.AddDropBlock("0", block_size=2, rate=0.2)]
    fl.fit(model, rules, batches(2), F.cross_entropy, epochs=1, out=run, progress=False)
    (recipe := tmp_path / "a.toml").write_text(f'[model]\nsource = "exported_model:make"\n{DATA}')
    assert "with random ones" in cli("export", recipe).err

    out = tmp_path / "a.safetensors"
    result = cli("export", recipe, "--weights", run, "--format", "native", "--out", out)
    assert result.status == 0, result.err
    (fresh := make()).load_state_dict(load_file(out), strict=True)
    assert state(fresh) == state(model)
    assert cli("export", run, "--format", "safetensors").status == 0
    assert (run / "model.safetensors").read_bytes() == out.read_bytes()

    assert cli("export", recipe, "--weights", run, "--out", tmp_path / "a.onnx").status == 0
    about = {p.key: json.loads(p.value) for p in onnx.load(tmp_path / "a.onnx").metadata_props}
    assert (about["classes"], about["preprocessing"]["size"]) == (["a", "b", "c"], [8, 8])


@pytest.mark.parametrize("data", ["", DATA])
def test_a_recipe_around_a_cfg_gives_darknets_weights(cli, tmp_path, data):
    text = "[net]\nwidth=8\nheight=8\nchannels=3\n[connected]\noutput=3\n[softmax]\n"
    (tmp_path / "a.cfg").write_text(text)
    train = 'train = "photos"\n' if data else ""
    (tmp_path / "a.toml").write_text(f'[model]\nsource = "a.cfg"\n{data}{train}')
    save_file((model := fl.load(tmp_path / "a.cfg")).state_dict(), tmp_path / "a.safetensors")
    files = "--weights", tmp_path / "a.safetensors", "--out", tmp_path / "a.weights"
    assert cli("export", tmp_path / "a.toml", *files).status == 0
    assert state(fl.load(tmp_path / "a.cfg", tmp_path / "a.weights")) == state(model)
