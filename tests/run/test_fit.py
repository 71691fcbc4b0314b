import copy
import json
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import frostline as fl
from tests.support import TRAIN_ALL, batches, net, oracle_optimizer, oracle_train, state

RULES = [TRAIN_ALL, fl.Freeze("stem")]


def fit(model, data=None, loss=F.cross_entropy, rules=RULES, **options):
    options = {"progress": False, "device": "cpu"} | options
    return fl.fit(model, rules, batches(3) if data is None else data, loss, **options)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_fit_is_the_plain_loop_and_leaves_a_run_that_verifies(tmp_path, cli):
    model, out = net(), tmp_path / "run"
    twin = copy.deepcopy(model)

    def validate(engine):
        assert not engine.training
        return {"at": engine.steps, "mean": engine(batches(1)[0][0]).mean()}

    result = fit(
        model, steps=7, out=out, fast=False, validate=validate, validate_every=3, checkpoint_every=2
    )
    twin.stem.requires_grad_(False).eval()
    oracle_train(twin, oracle_optimizer(twin), (batches(3) * 3)[:7])
    fresh = net()
    fresh.load_state_dict(load_file(result.final))
    assert state(fresh) == state(model) == state(twin)
    assert (result.steps, result.scores["at"], result.frozen) == (7, 7, 7)
    assert [line["step"] for line in metrics(out) if "scores" in line] == [3, 6, 7]
    assert [path.stem[-1] for path in sorted((out / "checkpoints").iterdir())] == ["6", "7"]
    assert all(parameter.requires_grad for parameter in model.parameters())
    verdict = cli("verify", out, "--json")
    assert (verdict.status, verdict.data["frozen_throughout"]) == (0, 7)


def test_accumulation_weighs_batches_by_size_and_ends_with_the_epoch(tmp_path):
    ((x, y),) = batches(1, size=10)
    model = net().double()
    twin, x = copy.deepcopy(model).eval(), x.double()
    data = DataLoader(TensorDataset(x, y), batch_size=3)
    rules = [TRAIN_ALL, fl.Freeze(fl.role("statistic"))]
    fit(model, data, rules=rules, epochs=1, accumulate=4)
    oracle_train(twin, oracle_optimizer(twin), [(x, y)])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    fit(model, data, rules=rules, epochs=2, accumulate=3, out=tmp_path / "run")
    assert [line["images"] for line in metrics(tmp_path / "run")] == [9, 1, 9, 1]


def test_the_seed_decides_everything_and_validation_changes_nothing():
    start, ((x, y),) = net(), batches(1, size=12)
    start.neck.append(nn.Dropout())
    data = DataLoader(TensorDataset(x, y), batch_size=4, shuffle=True)

    def outcome(**options):
        fit(model := copy.deepcopy(start), data, epochs=2, **options)
        return state(model)

    generator = torch.get_rng_state()
    noisy = {"validate": lambda engine: {"noise": torch.rand(())}, "validate_every": 1}
    assert outcome(seed=1) == outcome(seed=1, **noisy) != outcome(seed=2)
    assert torch.equal(generator, torch.get_rng_state())


def test_keyword_inputs():
    nodes = {"stem": (nn.Linear(2, 2), "a"), "head": (nn.Bilinear(2, 2, 1), "stem", "b")}
    data = [({"b": torch.ones(3, 2), "a": torch.ones(3, 2)}, torch.full((3, 1), 2.0))]
    assert fit(fl.Graph(["a", "b"], nodes, ["head"]), data, F.mse_loss, steps=150).loss < 1e-3


@pytest.mark.parametrize("tracked", [False, True])
def test_any_write_to_a_frozen_tensor_stops_the_run(tmp_path, cli, tracked):
    model = net()

    def loss(output, target):
        (model.stem[0].bias if tracked else model.stem[0].bias.data).add_(1)
        return F.cross_entropy(output, target)

    with pytest.raises(fl.FrozenChangedError, match=r"stem\.0\.bias"):
        fit(model, loss=loss, steps=5, out=tmp_path / "run")
    result = cli("verify", tmp_path / "run")
    assert result.status == 1
    assert "stem.0.bias was frozen at step 0" in result.out


def test_a_loss_that_is_not_finite_never_reaches_the_weights():
    model, data = net(), batches(3)
    data[2][0][0] = torch.nan
    with pytest.raises(fl.FrostlineError, match="nan in update 3"):
        fit(model, data, steps=5)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


def test_ctrl_c_finishes_the_update_and_saves(tmp_path, cli):
    def loss(output, target):
        os.kill(os.getpid(), signal.SIGINT)
        return F.cross_entropy(output, target)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt, match="after update 1"):
            fit(net(), loss=loss, steps=5, out=tmp_path / "run")
    finally:
        signal.signal(signal.SIGINT, before)
    verdict = cli("verify", tmp_path / "run", "--json").data
    assert (verdict["ok"], verdict["finished"], verdict["last_step"]) == (True, False, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "say how long"),
        ({"steps": 0}, "steps must be"),
        ({"steps": 1, "data": []}, "no batches"),
        ({"epochs": 2, "data": iter(batches(1))}, "only once"),
        ({"steps": 1, "data": [torch.ones(2)]}, r"\(inputs, targets\)"),
        ({"steps": 1, "rules": []}, "no optimizer"),
    ],
)
def test_bad_arguments_are_refused_before_a_folder_is_made(tmp_path, options, message):
    with pytest.raises(fl.FrostlineError, match=message):
        fit(net(), out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_an_adapter_in_a_hook_is_no_breach():
    model = net()
    model.head.adapter = nn.Conv2d(3, 6, 1)
    model.stem[0].register_forward_hook(lambda _, args, out: out + model.head.adapter(args[0]))
    before = state(model.head.adapter)
    assert fit(model, steps=3).frozen == 7
    assert state(model.head.adapter) != before


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model():
    model = net()
    before = state(model.stem)
    compiled = torch.compile(model, backend="eager")
    assert fit(compiled, rules=[TRAIN_ALL, fl.Freeze("*.stem.0", "*.stem.1")], steps=2).steps == 2
    assert state(model.stem) == before
