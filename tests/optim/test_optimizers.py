"""Update rules, multipliers, penalties and clipping, against plain PyTorch and arithmetic."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import frostline as fl
from tests.support import (
    FIXTURES,
    TRAIN_ALL,
    TwoHeads,
    assert_near,
    batches,
    net,
    oracle_optimizer,
    oracle_train,
    state,
    train,
)

COMMON = {"lr": 0.01, "weight_decay": 0.01}
STOCK = [
    (fl.RMSProp, torch.optim.RMSprop, {"momentum": 0.5, "centered": True}),
    (fl.AdaGrad, torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    (fl.AdaDelta, torch.optim.Adadelta, {"rho": 0.8}),
    (None, torch.optim.NAdam, {"betas": (0.8, 0.9)}),
    (None, torch.optim.RAdam, {}),
    (None, torch.optim.ASGD, {}),
    (None, torch.optim.Adamax, {}),
    (None, torch.optim.Adafactor, {}),
    (None, torch.optim.Adagrad, {"initial_accumulator_value": 0.2}),
]


@pytest.mark.parametrize(("ours", "theirs", "more"), STOCK)
def test_the_numbers_are_pytorchs_across_a_freeze_and_a_checkpoint(ours, theirs, more, tmp_path):
    optimizer = ours(**COMMON, **more) if ours else fl.Torch(theirs, **COMMON, **more)
    rules = [fl.Optimize("*", optimizer), fl.Freeze("stem"), fl.Freeze("body", since=2, until=4)]
    model = net()
    twin = copy.deepcopy(model)
    engine, oracle = (
        fl.Engine(model, rules, fast=False),
        oracle_optimizer(twin, theirs, **COMMON, **more),
    )
    twin.stem.requires_grad_(False).eval()
    for step, batch in enumerate(batches(6)):
        if step == 3:
            engine.save(tmp_path / "saved")
            engine = fl.Engine(net(), rules, fast=False)
            engine.load(tmp_path / "saved")
        train(engine, [batch])
        twin.body.requires_grad_(step not in (2, 3)).train(step not in (2, 3))
        oracle_train(twin, oracle, [batch])
    assert state(engine.model) == state(twin)
    assert not any(name.startswith("stem") for name in engine._updater.state())


def descend(rules, gradients, start, engine=None):
    """The values of one matrix after each of these gradients."""
    layer = nn.Linear(*reversed(start.shape), bias=False, dtype=start.dtype)
    layer.weight.data.copy_(start)
    engine = fl.Engine(layer, rules)
    for gradient in gradients:
        engine.backward((layer.weight * gradient).sum())
        engine.step()
        yield layer.weight.detach().clone()


START, GRADIENTS = (
    torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(2))
    for shape in ((3, 4), (30, 3, 4))
)


@pytest.mark.parametrize("nesterov", [False, True])
def test_the_rate_inside_the_momentum(nesterov):
    rate = fl.schedules.step(0.1, every=4)
    optimizer = fl.SGD(rate, 0.9, nesterov=nesterov, rate_inside=True, weight_decay=0.1)
    want, history = START, 0
    for step, got in enumerate(descend(fl.Optimize("*", optimizer), GRADIENTS, START)):
        old, history = history, 0.9 * history + rate(step) * (GRADIENTS[step] + 0.1 * want)
        want = want - (1.9 * history - 0.9 * old if nesterov else history)
        assert_near(got, want, 1e-12)


def test_yellowfin_gives_caffe2s_numbers():
    case = load_file(FIXTURES / "caffe2" / "opt_yellowfin_curvature" / "data.safetensors")
    rule = fl.Optimize("*", fl.YellowFin(0.02, beta=0.95, window=15))
    got = torch.stack(list(descend(rule, case["grad/w"], case["init/w"])))
    torch.testing.assert_close(got, case["param/w"], rtol=1e-4, atol=1e-4)


def test_yellowfins_plain_state_survives_a_checkpoint(tmp_path):
    rules = [fl.Optimize("*", fl.YellowFin(0.01, beta=0.5, window=3))]
    engines = [fl.Engine(net(), rules) for _ in range(2)]
    train(engines[0], batches(4))
    engines[0].save(tmp_path / "saved")
    engines[1].load(tmp_path / "saved")
    for engine in engines:
        train(engine, batches(3))
    assert state(engines[0].model) == state(engines[1].model)


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"l1": 0.3}, lambda p, g: 0.1 * (g + 0.3 * p.sign())),
        ({"weight_decay": 0.3}, lambda p, g: 0.1 * (g + 0.3 * p)),
        ({"l1": 0.3, "weight_decay": 0.2}, lambda p, g: 0.1 * (g + 0.3 * p.sign() + 0.2 * p)),
    ],
)
def test_penalties(options, change):
    want = START
    rule = fl.Optimize("*", fl.SGD(0.1, **options))
    for gradient, got in zip(GRADIENTS, descend(rule, GRADIENTS, START), strict=True):
        want = want - change(want, gradient)
        assert_near(got, want, 1e-12)


def test_any_optimizer_can_decouple_its_decay():
    adam = fl.Adam(0.1, weight_decay=0.2, decoupled_weight_decay=True)
    ways = (adam, fl.AdamW(0.1, weight_decay=0.2))
    assert torch.equal(*(list(descend(fl.Optimize("*", w), GRADIENTS, START))[-1] for w in ways))


def test_l1_on_norm_scales_slims_and_explain_lists_the_channels():
    model = nn.Sequential(nn.BatchNorm1d(6))
    rate = fl.schedules.cosine(0.1, 300)
    optimizer = fl.SGD(rate, l1=0.1, l1_on=fl.role("norm_scale"))
    engine = fl.Engine(model, [fl.Optimize("*", optimizer)])
    for x in torch.randn(300, 32, 6):
        engine.backward(F.mse_loss(engine(x)[:, [0, 3]], x[:, [0, 3]]))
        engine.step()
    assert engine.explain().data["idle_channels"] == {"0": [1, 2, 4, 5]}
    assert "Channels of 0 with a scale under 0.01: 1, 2, 4, 5." in engine.explain()


def test_multipliers_compound_and_make_a_layerwise_decay():
    model = net()
    twin = copy.deepcopy(model)
    rules = [
        fl.layerwise_decay("stem", "body", "neck", factor=0.5),
        fl.Multiply(fl.role("bias"), lr=2),
        fl.Multiply("head", weight_decay=0),
    ]
    engine, groups = fl.Engine(model, [rules, TRAIN_ALL]), []
    for name, parameter in twin.named_parameters():
        factor = {"stem": 1 / 8, "body": 1 / 4, "neck": 1 / 2, "head": 1}[name[:4]]
        factor *= 2 if name.endswith(("0.bias", "head.bias")) else 1
        decay = 0.01 * (parameter.ndim == 4)
        groups.append({"params": parameter, "lr": 0.05 * factor, "weight_decay": decay})
    train(engine, batches(3))
    oracle_train(twin, torch.optim.SGD(groups, momentum=0.9), batches(3))
    assert state(model) == state(twin)
    assert engine.explain().data["layers"][0]["rates"] == [0.05 / 8, 0.05 / 4]


@pytest.mark.parametrize("limits", [{"norm": 0.1}, {"value": 0.01}, {"norm": 0.05, "value": 0.01}])
def test_clipping_sees_the_mean_gradient_of_what_trains(limits):
    model = net()
    twin = copy.deepcopy(model)
    rules = [TRAIN_ALL, fl.Clip(**limits), fl.Freeze("head.bias", rows=[0])]
    engine, oracle = fl.Engine(model, rules, fast=False), oracle_optimizer(twin)
    for x, y in batches(2):
        engine.backward(F.cross_entropy(engine(x), y))
        (F.cross_entropy(twin(x), y) / 2).backward()
    engine.freeze("body")
    engine.step()
    twin.body.zero_grad()
    twin.head.bias.grad[0] = 0
    nn.utils.clip_grad_value_(twin.parameters(), limits.get("value", np.inf))
    nn.utils.clip_grad_norm_(twin.parameters(), limits.get("norm", np.inf))
    oracle.step()
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


def test_a_phase_may_have_its_own_clipping_and_multipliers():
    own = [fl.Clip("head1", norm=1e-3), fl.Multiply("head2", lr=1e-9)]
    model, (x, y) = TwoHeads(), batches(1)[0]
    engine = fl.Engine(model, [fl.Optimize("*", fl.SGD(1.0)), fl.Phase("p", "*", own)])
    before = copy.deepcopy(model)
    with engine.phase("p"):
        engine.backward(sum(F.cross_entropy(output, y) for output in engine(x)))
    engine.step()
    flat = nn.utils.parameters_to_vector
    pairs = zip(model.children(), before.children(), strict=True)
    trunk, head1, head2 = (
        (flat(a.parameters()) - flat(b.parameters())).norm().item() for a, b in pairs
    )
    assert (trunk > 0.1, head1, head2 < 1e-7) == (True, pytest.approx(1e-3, rel=0.01), True)


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_fused_kernels_serve_large_models_through_a_thaw_and_a_checkpoint(kind, layout, tmp_path):
    def make():
        torch.manual_seed(0)
        layers = nn.Embedding(4, 4, sparse=kind == "SGD"), nn.Conv2d(4, 4, 2), nn.Linear(1024, 1024)
        return nn.ModuleList(layers).to(memory_format=layout)

    more = {"momentum": 0.9} if kind == "SGD" else {}
    rules = [fl.Optimize("*", getattr(fl, kind)(0.01, **more)), fl.Freeze("2", until=2)]
    engines = [fl.Engine(make(), rules, fast=fast) for fast in (True, False)]
    for step in range(4):
        for engine in engines:
            table, conv, linear = engine.model
            parts = table(torch.tensor([step])), conv.weight * conv.weight, linear.weight.square()
            engine.backward(sum(part.sum() for part in parts))
            engine.step()
            engine.save(tmp_path / "saved")
            engine.load(tmp_path / "saved")
    torch.testing.assert_close(*(engine.model.state_dict() for engine in engines))
    assert engines[0]._updater._optimizers["2.weight", None]._settings["fused"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fl.Optimize("*", fl.Torch(torch.optim.LBFGS, 1.0)), "compute the loss again"),
        (lambda: fl.Optimize("*", fl.Torch(nn.Linear, 1.0)), "takes a class"),
        (lambda: fl.Optimize("*", fl.Torch(torch.optim.NAdam, 1.0, beta=0.9)), "cannot be made"),
        (lambda: fl.Optimize("*", fl.YellowFin(fl.schedules.fixed(0.1))), "tunes its own"),
        (lambda: fl.Optimize("*", fl.SGD(l1=-1)), "l1 must be"),
        (lambda: fl.Optimize("*", fl.SGD(l1=1, l1_on="nothing")), "matches no"),
        (lambda: fl.Optimize("*", fl.SGD(dampening=0.1, rate_inside=True)), "no dampening"),
        (lambda: fl.Multiply("head", lr=0), "Use fl.Freeze"),
        (lambda: fl.Multiply("pool", lr=2), "selects no parameter"),
        (lambda: fl.Clip(), "needs a limit"),
        (lambda: fl.Clip(1.0), "norm=1.0"),
        (lambda: fl.Clip(norm=0), "above 0"),
        (lambda: fl.Phase("p", "*", fl.EMA()), "cannot hold"),
        (lambda: fl.Autocast(torch.float32), "bfloat16 or"),
    ],
)
def test_bad_rules_are_refused(make, message):
    with pytest.raises(fl.FrostlineError, match=message):
        fl.Engine(net(), [TRAIN_ALL, make()])


def test_a_multiplier_may_not_split_a_tied_tensor():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    with pytest.raises(fl.FrostlineError, match="one tied tensor"):
        fl.Engine(model, [TRAIN_ALL, fl.Multiply("0", lr=0.1)])
