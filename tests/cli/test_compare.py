"""`frostline compare` sets runs of every kind side by side."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl
from tests.recipes.support import draw_classes, trained
from tests.support import FIXTURES

STORED = sorted(path.parent for path in (FIXTURES / "formats").rglob("run.json"))
RECIPE = """
[data]
train = "photos"
size = 8
[train]
steps = 1
batch = 4
[layers]
flat = {kind = "Flatten"}
head = {kind = "Linear", out_features = 3}
[[optimize]]
optimizer = "sgd"
lr = 0.1
"""


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Model(nn.Sequential):
    def forward(self, x):
        return {"loss": F.mse_loss(super().forward(x), x[:, :1])}


def fit(out, *rules, valid=0, **options):
    torch.manual_seed(0)
    model, data = Model(nn.Linear(4, 5), nn.Linear(5, 1)), [{"x": x} for x in torch.randn(6, 3, 4)]
    options = {"validate": data[4 + valid :], "validate_every": 1, "progress": False} | options
    fl.fit(model, [fl.Optimize("*", fl.SGD(0.1)), *rules], data[:4], steps=4, out=out, **options)


def test_runs_of_fit_differ_in_what_was_changed_and_nothing_else(cli):
    fit("a", fl.Freeze("0.weight"))
    fit("b", fl.Freeze("0.weight", rows=[0, 1]), seed=1)
    found = cli("compare", "a", "b", "--json").data
    assert list(found["differences"]) == ["seed", "rules"] and found["validation_data"] == "same"
    counts = [(run["trainable_parameters"], run["frozen_parameters"]) for run in found["runs"]]
    assert counts == [(11, 20), (23, 8)]
    text = cli("compare", "a", "b").out
    assert 'Freeze("0.weight")' in text and "Optimize" not in text and "validation" not in text

    fit("c", fl.Freeze("0.weight"), valid=1)
    assert "different validation data, and do not compare: a and c." in cli("compare", "a", "c").out
    assert "Nothing that these runs recorded" in cli("compare", "a", "a").out


def test_the_best_score_goes_by_the_runs_own_choice_and_an_unfinished_run_is_called_so(cli):
    def validate(engine):
        value = [2, 1, float("nan")][engine.steps - 1]
        return {"gap": value, "top1": value, "a\x1b[2J": value}

    with pytest.raises(IndexError):
        fit("a", validate=validate, best="-gap")
    done = cli("compare", "a", "a", "--json")
    run = done.data["runs"][0]
    assert run["state"] == "unfinished" and "NaN" not in done.out
    assert run["scores"]["gap"] == {"last": None, "last_step": 3, "best": 1, "best_step": 2}
    assert run["scores"]["top1"]["best"] == 2
    assert done.data["validation_data"] == "unknown" and "\x1b" not in cli("compare", "a").out


def test_recipes_differ_by_their_keys_and_their_held_out_samples(cli):
    draw_classes(Path("photos"), each=5)
    Path("recipe.toml").write_text(RECIPE)
    for out, setting in (("a", "optimize.lr=0.1"), ("b", "optimize.lr=0.2"), ("c", "data.seed=1")):
        trained(cli, "--set", setting, out=out)
    found = cli("compare", "a", "b", "--json").data
    assert set(found["differences"]) == {"rules", "optimize.0.lr"}
    assert found["differences"]["optimize.0.lr"] == [0.1, 0.2]
    assert found["validation_data"] == "same"
    assert cli("compare", "a", "c", "--json").data["validation_data"] == "different"


def test_darknet_runs_differ_by_their_keys_and_their_valid_list(cli, tiny):
    cli(*tiny.train, "--steps", 1, "--out", "a")
    tiny.cfg.write_text(tiny.cfg.read_text().replace("[net]", "[net]\n# Turned.\nflip = 0"))
    cli(*tiny.train, "--steps", 1, "--out", "b")
    found = cli("compare", "a", "b", "--json").data
    assert found["differences"]["net.flip"] == [None, "0"] and found["validation_data"] == "same"
    assert not any(key.startswith("layer") for key in found["differences"])
    (valid,) = tiny.data.parent.glob("valid*.txt")
    valid.write_text(valid.read_text().splitlines()[0])
    cli(*tiny.train, "--steps", 1, "--out", "c")
    assert cli("compare", "b", "c", "--json").data["validation_data"] == "different"


def test_every_stored_run_is_read(cli):
    runs = cli("compare", *STORED, "--json").data["runs"]
    for folder, run in zip(STORED, runs, strict=True):
        lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        assert run["steps"] == lines[-1]["step"] and run["seconds"] > 0
        last = [line["scores"] for line in lines if "scores" in line] or [{}]
        assert {name: score["last"] for name, score in run["scores"].items()} == last[-1]
    assert len(runs) > 8 and cli("compare", *STORED).status == 0


def test_what_is_no_run_or_is_damaged_is_named(cli):
    shutil.copytree(STORED[0], "a")
    Path("a/run.json").write_text("{}")
    for folder, cause in (("a", "records are damaged"), ("b", "holds no run")):
        refused = cli("compare", STORED[0], folder)
        assert refused.status == 2 and f"{folder}: " in refused.err and cause in refused.err
