"""The engine's numbers are those of a plain PyTorch loop, byte for byte."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl
from tests.support import (
    TRAIN_ALL,
    assert_near,
    batches,
    changed,
    net,
    oracle_optimizer,
    oracle_train,
    state,
    train,
)

OPTIMIZERS = [
    ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"lr": 0.01}),
]


@pytest.mark.parametrize("part", ["stem", "body", "head"])
@pytest.mark.parametrize(("kind", "arguments"), OPTIMIZERS)
def test_freezing_and_thawing_mid_run_match_plain_torch(kind, arguments, part):
    """Momentum has built up by update 3, so a leaky freeze would show."""
    model = net()
    twin = copy.deepcopy(model)
    rules = [fl.Optimize("*", getattr(fl, kind)(**arguments)), fl.Freeze(part, since=3, until=6)]
    engine = fl.Engine(model, rules, fast=False)
    optimizer = oracle_optimizer(twin, getattr(torch.optim, kind), **arguments)
    for step, batch in enumerate(batches(8)):
        live = not 3 <= step < 6
        twin.get_submodule(part).requires_grad_(live).train(live)
        train(engine, [batch])
        oracle_train(twin, optimizer, [batch])
        assert state(model) == state(twin), f"step {step}"
    assert engine.steps == 8


def test_the_later_rule_wins_and_rates_follow_completed_updates():
    model = net()
    twin = copy.deepcopy(model)
    rules = [TRAIN_ALL, fl.Optimize("head", fl.Adam(lr=lambda step: 0.1 / (1 + step)))]
    engine = fl.Engine(model, rules)
    optimizers = oracle_optimizer(twin[:-1]), torch.optim.Adam(twin.head.parameters())
    for step, (x, y) in enumerate(batches(3)):
        train(engine, [(x, y)])
        twin.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        optimizers[1].param_groups[0]["lr"] = 0.1 / (1 + step)
        for optimizer in optimizers:
            optimizer.step()
    assert state(model) == state(twin)


@pytest.mark.parametrize(
    ("decay_on", "moved"),
    [(None, {"1.weight"}), ("*", {"0.weight", "1.weight", "1.bias", "2.weight"})],
)
def test_decay_reaches_weights_only_unless_asked(decay_on, moved):
    model = nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3), nn.LayerNorm(3))
    before = state(model)
    optimizer = fl.SGD(lr=0.1, weight_decay=0.1, decay_on=decay_on)
    engine = fl.Engine(model, [fl.Optimize("*", optimizer)])
    engine.backward(engine(torch.arange(3)).sum() * 0)
    engine.step()
    assert changed(model, before) == moved


def test_accumulation_is_a_weighted_mean():
    model = net().double()
    twin = copy.deepcopy(model)
    rules = [TRAIN_ALL, fl.Freeze(fl.role("statistic"))]
    ((x, y),) = batches(1, size=7)
    engine = fl.Engine(model, rules)
    for part in (slice(0, 2), slice(2, 7)):
        engine.backward(F.cross_entropy(engine(x[part].double()), y[part]), weight=len(y[part]))
    engine.step()
    oracle_train(twin.eval(), oracle_optimizer(twin), [(x.double(), y)])
    for name, want in twin.state_dict().items():
        assert_near(model.state_dict()[name], want, 1e-12)
    assert engine.steps == 1


def test_a_layer_that_no_loss_reaches_is_not_decayed():
    nodes = {"used": (nn.Linear(2, 2), "x"), "spare": (nn.Linear(2, 2), "x")}
    graph = fl.Graph(["x"], nodes, ["used", "spare"])
    engine, before = fl.Engine(graph, [TRAIN_ALL]), state(graph)
    engine.backward(engine(torch.ones(1, 2))[0].sum())
    engine.step()
    assert changed(graph, before) == {"used.weight", "used.bias"}


def test_when_is_asked_about_each_step_that_happens():
    model, pattern, moved = net(), [True, False, True], []
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("stem", when=pattern.__getitem__)])
    for batch in batches(3):
        before = state(model.stem)
        train(engine, [batch])
        moved.append(bool(changed(model.stem, before)))
    assert moved == [False, True, False]


def test_the_model_stays_the_users():
    model = net()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("stem", "body")])
    train(engine, batches(2))
    assert engine.model is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert all(parameter.is_contiguous() for parameter in parameters)
    assert list(model.state_dict()) == keys
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    fresh, x = net().eval(), batches(1)[0][0]
    fresh.load_state_dict(model.state_dict())
    assert_near(engine.eval()(x), fresh(x))


def test_misuse_gets_a_remedy():
    ((x, y),) = batches(1)
    engine = fl.Engine(net(), [TRAIN_ALL])
    with pytest.raises(fl.FrostlineError, match=r"Call engine\.backward"):
        engine.step()
    with pytest.raises(fl.FrostlineError, match="Take the mean"):
        engine.backward(engine(x))
    with pytest.raises(fl.FrostlineError, match="weight must be above 0"):
        engine.backward(engine(x).sum(), weight=0)
    with pytest.warns(fl.FrostlineWarning, match="evaluation mode"):
        train(engine.eval(), [(x, y)])
    with pytest.raises(fl.FrostlineError, match="nothing to train"):
        train(fl.Engine(net(), [fl.Freeze("*")]), [(x, y)])
    with pytest.raises(fl.FrostlineError, match="is not a device"):
        fl.Engine(net(), [TRAIN_ALL], device="gpu")
    with pytest.raises(fl.FrostlineError, match="is not available"):
        fl.Engine(net(), [TRAIN_ALL], device="cuda:99")
    with pytest.raises(fl.FrostlineError, match="no values yet"):
        fl.Engine(nn.LazyLinear(2), [TRAIN_ALL])


@pytest.mark.filterwarnings(r"ignore:`torch\.jit\.\w+` is")
@pytest.mark.parametrize("frozen", ["stem", "body"])
def test_a_scripted_part_with_buffers_trains_and_freezes_as_an_eager_one(frozen):
    eager = net()
    scripted = copy.deepcopy(eager)
    scripted.stem = torch.jit.script(scripted.stem)
    before = state(eager.get_submodule(frozen))
    for model in (eager, scripted):
        engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze(frozen)], fast=False)
        torch.manual_seed(0)
        for x, y in batches(2):
            engine.backward(F.cross_entropy(engine(x), y))
            engine.step()
        engine.check()
    assert state(scripted.get_submodule(frozen)) == before
    torch.testing.assert_close(scripted.state_dict(), eager.state_dict())
