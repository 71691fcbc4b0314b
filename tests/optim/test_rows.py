"""Frozen rows, against a model in which they are a tensor of their own."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

import frostline as fl
from tests.support import TRAIN_ALL, batches, net, train

TOKENS = torch.arange(6)
DECAYING = {"lr": 0.1, "weight_decay": 0.1}


def embed(engine, steps=1):
    for _ in range(steps):
        engine.backward((engine(TOKENS) - 1).square().sum())
        engine.step()


@pytest.mark.parametrize(
    "rows",
    [range(3), slice(3), slice(-3), [2, 0, 1], [0, 1, -4], torch.arange(3), torch.arange(6) < 3],
)
@pytest.mark.parametrize(
    ("kind", "more"), [("SGD", {"momentum": 0.9}), ("AdamW", {"amsgrad": True})]
)
def test_frozen_rows_keep_their_bits_and_the_others_train_as_usual(rows, kind, more):
    table = nn.Embedding(6, 16)
    old, new = table.weight.detach()[:3].clone(), nn.Parameter(table.weight.detach()[3:].clone())
    optimizer = getattr(fl, kind)(**DECAYING, **more, decay_on="*")
    engine = fl.Engine(table, [fl.Freeze("weight", rows=rows), fl.Optimize("*", optimizer)])
    oracle = getattr(torch.optim, kind)([new], **DECAYING, **more)
    for _ in range(4):
        embed(engine)
        oracle.zero_grad()
        (torch.cat([old, new]) - 1).square().sum().backward()
        oracle.step()
    assert torch.equal(table.weight, torch.cat([old, new]))
    kept = engine._updater.state()["weight"]
    assert not any(tensor[:3].any() for key, tensor in kept.items() if key != "step")
    engine.check()


def test_the_old_classes_of_a_head_after_momentum_has_built_up():
    model = net()
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("head", rows=[0, 2], since=2, until=5)])

    def now():
        momentum = engine._updater.state()["head.weight"]["momentum_buffer"]
        return torch.column_stack([model.head.weight, model.head.bias, momentum])

    train(engine, batches(2))
    before = now()
    engine.backward(engine(batches(1)[0][0]).sum())
    assert model.head.bias.grad.tolist() == [0, 4, 0]
    train(engine, batches(3))
    assert (now() != before).any(1).tolist() == [False, True, False]
    train(engine, batches(1))
    assert (now() != before).all()


@pytest.mark.parametrize("options", [{"max_norm": 0.5}, {"sparse": True}])
def test_embeddings_that_write_to_themselves_or_are_sparse(options):
    table = nn.Embedding(6, 4, **options)
    rules = [fl.Optimize("*", fl.SGD(lr=0.1, momentum=0.9)), fl.Freeze("*", rows=[1, 4], since=1)]
    engine = fl.Engine(table, rules)
    embed(engine)
    before = table.weight.detach().clone()
    embed(engine, 3)
    assert (table.weight == before).all(1).nonzero().flatten().tolist() == [1, 4]
    engine.check()


def test_rules_add_their_rows_up_and_the_hand_outranks_them():
    table = nn.Embedding(6, 4)
    engine = fl.Engine(table, [TRAIN_ALL, fl.Freeze("*", rows=[0]), fl.Freeze("*", rows=[5])])
    before = table.weight.detach().clone()
    embed(engine)
    assert (table.weight == before).all(1).nonzero().flatten().tolist() == [0, 5]
    assert engine.explain().data["frozen_parameters"] == 8
    engine.unfreeze("*")
    embed(engine)
    assert (table.weight != before).all()


def test_the_ledger_covers_the_rows_and_no_others():
    table = nn.Embedding(6, 4)
    engine = fl.Engine(table, [TRAIN_ALL, fl.Freeze("*", rows=range(2))])
    embed(engine, 2)
    table.weight.data[2] += 1
    engine.check()
    table.weight.data[1, 3] += 1
    with pytest.raises(fl.FrozenChangedError, match=r"weight\[0:2\]"):
        engine.check()


def test_verify_reads_the_rows_again(tmp_path, cli):
    out, rules = tmp_path / "run", [TRAIN_ALL, fl.Freeze("head", rows=range(2))]
    fl.fit(net(), rules, batches(4), F.cross_entropy, epochs=1, out=out, progress=False)
    assert cli("verify", out, "--json").data["frozen_throughout"] == 2
    assert (
        "head.bias[0:2]"
        in json.loads((out / "ledger.jsonl").read_text().splitlines()[-1])["frozen"]
    )
    tensors = {name: t.clone() for name, t in load_file(out / "final.safetensors").items()}
    tensors["head.bias"][1] += 1
    save_file(tensors, out / "final.safetensors")
    assert "frozen tensor head.bias[0:2] differs" in cli("verify", out).out


@pytest.mark.parametrize(
    "rows",
    [[6], range(7), slice(9), [], slice(0), 3, "0:3", [0.5], [True], [[0, 1]], torch.ones(6)],
)
def test_bad_rows_are_refused(rows):
    with pytest.raises(fl.FrostlineError, match="rows must"):
        fl.Engine(nn.Embedding(6, 4), [TRAIN_ALL, fl.Freeze("weight", rows=rows)])


def test_rows_of_a_tied_tensor_need_both_its_names():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6, bias=False))
    model[1].weight = model[0].weight
    with pytest.raises(fl.FrostlineError, match="one tied tensor"):
        fl.Engine(model, [TRAIN_ALL, fl.Freeze("1", rows=[0])])
    before = model[0].weight.detach().clone()
    embed(fl.Engine(model, [TRAIN_ALL, fl.Freeze(fl.role("embedding"), rows=[0])]))
    assert (model[0].weight == before).all(1).nonzero().flatten().tolist() == [0]
