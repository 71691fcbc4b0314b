"""Half precision, loss scaling and moving averages."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import frostline as fl
from tests.support import TRAIN_ALL, batches, net, oracle_optimizer, oracle_train, state, train


def bits(tensors):
    return {
        name: t.detach().clone().flatten().view(torch.uint8).tolist() for name, t in tensors.items()
    }


def everything(engine):
    kept = engine._updater.state()
    optimizer = {(name, key): value for name in kept for key, value in kept[name].items()}
    return bits(engine.model.state_dict() | optimizer | engine._updater.copies())


def ones(dtype, rules):
    layer = nn.Linear(2, 2, bias=False, dtype=dtype)
    nn.init.ones_(layer.weight)
    return layer, fl.Engine(layer, rules)


def push(engine, times, gradient=1.0):
    for _ in range(times):
        engine.backward(engine.model.weight.float().sum() * gradient)
        engine.step()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_update_too_small_for_half_precision_accumulates_in_the_master(dtype):
    for master, want in ((False, 1.0), (True, 0.99)):
        layer, engine = ones(dtype, fl.Optimize("*", fl.SGD(1e-4, master=master)))
        push(engine, 1)
        assert (layer.weight == 1).all()
        push(engine, 99)
        assert torch.equal(layer.weight, torch.full((2, 2), want).to(dtype))


def test_pure_float16_sgd_is_pytorchs():
    layer, engine = ones(torch.float16, fl.Optimize("*", fl.SGD(0.01, 0.9, master=False)))
    twin = copy.deepcopy(layer)
    oracle, twin.weight.grad = (
        torch.optim.SGD(twin.parameters(), 0.01, 0.9),
        torch.ones_like(twin.weight),
    )
    for _ in range(5):
        push(engine, 1)
        oracle.step()
    assert torch.equal(layer.weight, twin.weight)
    assert not engine._updater.copies()


def test_a_master_follows_new_weights():
    layer, engine = ones(torch.float16, fl.Optimize("*", fl.SGD(1e-4)))
    push(engine, 2)
    layer.weight.data[0] = 0.5
    push(engine, 8)
    assert torch.equal(layer.weight[:, 0], torch.tensor([0.4992, 0.999]).half())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_frozen_half_tensor_keeps_its_bits_and_so_do_its_master_and_average(dtype, tmp_path):
    rules = [fl.Optimize("*", fl.AdamW(0.01)), fl.EMA(decay=0.5), fl.Freeze("body", since=2)]
    rules.append(fl.Freeze("head.bias", rows=[1], since=2))
    data = [(x.to(dtype), y) for x, y in batches(2)]
    engine = fl.Engine(net().to(dtype), rules)
    train(engine, data)
    before, row = (
        everything(engine),
        [t[1].clone() for k, t in engine._updater.copies().items() if "head.b" in k],
    )
    train(engine, data)
    moved = {str(name) for name, now in everything(engine).items() if now != before[name]}
    assert {"master/stem.0.weight", "average/stem.0.weight"} <= moved
    assert "master/body.0.weight" in before
    assert not any("body" in name for name in moved)
    assert row == [t[1] for k, t in engine._updater.copies().items() if "head.b" in k]
    engine.save(tmp_path / "saved")
    resumed = fl.Engine(net().to(dtype), rules)
    resumed.load(tmp_path / "saved")
    for one in (engine, resumed):
        train(one, data)
    assert everything(resumed) == everything(engine)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_scaling_give_the_numbers_of_pytorchs_recipe(dtype):
    model = net()
    twin = copy.deepcopy(model)
    scales = [fl.LossScale(2.0**22, growth_interval=2)] if dtype == torch.float16 else []
    rules = [TRAIN_ALL, fl.Autocast(dtype), scales, fl.Freeze("stem"), fl.Clip(norm=0.2)]
    engine, oracle, updated = fl.Engine(model, rules, fast=False), oracle_optimizer(twin), []
    scaler = torch.amp.GradScaler("cpu", 2.0**22, growth_interval=2, enabled=bool(scales))
    twin.stem.requires_grad_(False).eval()
    for x, y in batches(16):
        engine.backward(F.cross_entropy(engine(x), y))
        updated.append(engine.step())
        with torch.autocast("cpu", dtype):
            output = twin(x)
        oracle.zero_grad()
        scaler.scale(F.cross_entropy(output.float(), y)).backward()
        scaler.unscale_(oracle)
        nn.utils.clip_grad_norm_(twin.parameters(), 0.2)
        scaler.step(oracle)
        scaler.update()
        assert engine.loss_scale == scaler.get_scale()
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    assert set(updated) == ({False, True} if scales else {True})
    assert engine.steps == sum(updated) == model.body[1].num_batches_tracked


def test_an_overflow_leaves_everything_as_it_was(tmp_path):
    rules = [fl.Optimize("*", fl.Adam()), fl.Autocast("float16"), fl.LossScale(4), fl.EMA()]
    engine, (x, y) = fl.Engine(net(), rules), batches(1)[0]
    train(engine, batches(2))
    before = everything(engine)
    engine.backward(F.cross_entropy(engine(x), y))
    engine.backward(F.cross_entropy(engine(x), y) * 1e9)
    assert not engine.step()
    assert (everything(engine), engine.steps, engine.loss_scale) == (before, 2, 2)
    assert all(p.grad is None for p in engine.model.parameters())
    engine.save(tmp_path / "saved")
    resumed = fl.Engine(net(), rules)
    resumed.load(tmp_path / "saved")
    assert resumed.loss_scale == 2


def test_an_overflow_without_scaling_warns_and_one_that_never_ends_raises():
    layer, engine = ones(torch.float16, TRAIN_ALL)
    with pytest.warns(fl.FrostlineWarning, match="overflowed"):
        push(engine, 1, gradient=1e6)
    assert (layer.weight == 1).all()
    with pytest.raises(fl.FrostlineError, match="however small"):
        push(ones(torch.float32, [TRAIN_ALL, fl.LossScale()])[1], 50, gradient=torch.inf)


def test_fit_makes_all_its_updates_in_spite_of_overflows_and_writes_the_average(tmp_path, cli):
    model, out = net(), tmp_path / "run"
    rules = [TRAIN_ALL, fl.Autocast("float16"), fl.LossScale(2.0**30), fl.EMA(), fl.Freeze("stem")]
    result = fl.fit(model, rules, batches(3), F.cross_entropy, steps=5, out=out, progress=False)
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5]
    assert (result.steps, lines[-1]["loss_scale"] < 2**30) == (5, True)
    average = load_file(out / "average.safetensors")
    assert torch.equal(average["stem.0.weight"], model.stem[0].weight.cpu())
    assert not torch.equal(average["head.weight"], model.head.weight.cpu())
    assert cli("verify", out).status == 0


@pytest.mark.parametrize("since", [0, 2])
def test_the_average_is_pytorchs(since):
    model = net()
    twin = copy.deepcopy(model)
    engine = fl.Engine(model, [TRAIN_ALL, fl.EMA(decay=0.8, since=since)])
    oracle, utils = oracle_optimizer(twin), torch.optim.swa_utils
    average = utils.AveragedModel(twin, multi_avg_fn=utils.get_ema_multi_avg_fn(0.8))
    for step, batch in enumerate(batches(6)):
        if step == since:
            average.update_parameters(twin)
        train(engine, [batch])
        oracle_train(twin, oracle, [batch])
        if step >= since:
            average.update_parameters(twin)
    averaged = engine.averaged()
    assert state(averaged) == state(average.module)
    assert (state(model), model.training, averaged.training) == (state(twin), True, False)
    with pytest.raises(fl.FrostlineError, match=r"Add fl\.EMA"):
        fl.Engine(net(), [TRAIN_ALL]).averaged()
