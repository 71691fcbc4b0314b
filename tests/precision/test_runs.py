"""`FrozenPrecision` in checkpoints, runs and commands."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import frostline as fl
from tests.parallel.ranks import results
from tests.precision.support import MODELS, SGD, dense, error, needs
from tests.support import state

pytestmark = needs("int8")
INT8 = fl.FrozenPrecision("int8")
STORED = Path(__file__).parents[1] / "fixtures" / "precision" / "format-1.safetensors"
RECIPE = """
[model]
source = "tests.precision.test_runs:wide"
pretrained = true
[data]
train = "tests.precision.test_runs:samples"
split = 0.25
[train]
steps = 6
batch = 16
checkpoint_every = 3
[[freeze]]
select = ["0", "1"]
[[optimize]]
optimizer = "SGD"
lr = 0.01
"""


def wide():
    model = dense(512)[0]
    model[2] = torch.nn.Linear(512, 2)
    return model


def samples():
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, torch.arange(64) % 2)


def train(engine, batches):
    for x in batches:
        engine.backward(engine(x).square().mean())
        engine.step()


@pytest.mark.parametrize("cache", [None, "memory"])
@pytest.mark.parametrize("make", MODELS)
def test_a_resumed_engine_keeps_its_calibration_and_its_bytes(make, cache, tmp_path):
    model, inputs = make()
    twin, batches = copy.deepcopy(model), [inputs(6) * size for size in (1, 2, 3, 4)]
    rules = [SGD, fl.Freeze("0", "1.0"), fl.Freeze("1", since=3), INT8]
    whole, resumed = (fl.Engine(each, rules, cache=cache) for each in (model, twin))
    train(whole, batches[:2])
    whole.save(tmp_path / "saved.safetensors")
    resumed(inputs(2))  # Loading replaces what this has decided.
    resumed.load(tmp_path / "saved.safetensors")
    for engine in (whole, resumed):
        train(engine, batches[2:])
    assert state(twin) == state(model)
    assert len(resumed.explain().data["frozen_precision"]["layers"]["int8"]) >= 4


def on_own_batches(rank, path):
    (model, inputs), rules = dense(), [SGD, fl.Freeze("0", "1"), INT8]
    twin, batches = copy.deepcopy(model), [inputs(8) + rank for _ in range(3)]
    train(engine := fl.Engine(model, rules), batches[:1])
    engine.save(path)
    train(engine, batches[1:])
    (resumed := fl.Engine(twin, rules)).load(path)
    train(resumed, batches[1:])
    return state(model), state(twin), engine(torch.ones(2, 8)).tolist()


def test_all_ranks_take_one_calibration_and_resume_exactly(tmp_path):
    first, second = results(2, on_own_batches, tmp_path / "saved.safetensors")
    assert first == second
    assert first[0] == first[1]


def test_decisions_of_format_1_open(capsys):
    engine = fl.Engine(model := dense(48)[0], [SGD, fl.Freeze("0", "1"), INT8])
    engine.load(STORED)
    x = torch.randn(8, 8)
    assert 1e-4 < error(engine(x), model(x)) < 0.05
    assert engine.explain().data["frozen_precision"]["layers"] == {
        "int8": [f"1.{number}.weight" for number in (0, 2, 4, 6)]
    }
    assert "Frozen precision" not in capsys.readouterr().err


def test_fit_scores_the_model_in_full_precision(tmp_path, capsys):
    model, inputs = dense()
    data = [(inputs(8)[:, 0], torch.randint(10, (8,))) for _ in range(3)]
    x = inputs(8)

    def validate(engine):
        return {"gap": error(engine(x), model(x))}

    rules = [SGD, fl.Freeze("0", "1"), INT8]
    result = fl.fit(
        model, rules, data, epochs=1, loss=F.cross_entropy, validate=validate, out=tmp_path / "run"
    )
    assert result.scores["gap"] < 1e-5
    assert (
        "int8 in 4 frozen layers. On the first batch, that changed the loss"
        in capsys.readouterr().err
    )


def test_the_command_records_it_and_keeps_the_full_model(cli, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text(RECIPE)
    plain, whole, parts = (tmp_path / name for name in ("plain", "whole", "parts"))
    common, flag = ("train", recipe, "--device", "cpu", "--cache", "off"), "--frozen-precision"

    done = cli(*common, "--out", plain)
    assert done.err.count("--frozen-precision int8") == 1, done.err
    done = cli(*common, "--out", whole, flag, "int8", "--json")
    assert "Frozen precision: int8 in 4 frozen layers" in done.err
    last = json.loads((whole / "metrics.jsonl").read_text().splitlines()[-1])["scores"]
    assert cli("eval", whole, "--json").data["loss"] == pytest.approx(last["loss"], rel=1e-5)
    assert cli("verify", whole).status == 0
    entries = list(map(json.loads, (whole / "ledger.jsonl").read_text().splitlines()))
    assert [len(e["precision"]["layers"]["int8"]) for e in entries if "precision" in e] == [4]
    assert cli("report", whole).status == 0
    assert "int8 in 4 frozen layers" in (whole / "report.html").read_text()

    cli(*common, "--out", parts, "--set", "train.frozen_precision=int8", "--steps", 3)
    refused = cli(*common, "--out", parts, "--resume")
    assert refused.status == 2 and "FrozenPrecision" in refused.err
    assert cli(*common, "--out", parts, flag, "int8", "--resume").status == 0
    exact, first, second = (load_file(run / "final.safetensors") for run in (plain, whole, parts))
    for name, tensor in first.items():
        assert torch.equal(tensor, second[name])
        assert torch.equal(tensor, exact[name]) == (not name.startswith("2."))


def test_a_network_file_takes_the_flag_and_a_wrong_value_is_refused(cli, tiny):
    done = cli(*tiny.train, "--out", tiny.run, "--steps", 1, "--frozen-precision", "int8")
    assert done.status == 0 and "Frozen precision: " in done.err
    refused = cli(*tiny.train, "--frozen-precision", "int4")
    assert refused.status == 2 and "int8" in refused.err
