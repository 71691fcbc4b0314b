"""No guessing: mistakes in the rules are errors before the first step."""

import pytest
import torch
from torch import nn

import frostline as fl
from tests.support import TRAIN_ALL, batches, changed, net, state, train


def tied(share=lambda parameter: parameter):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5, bias=False))
    model[2].weight = share(model[0].weight)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [fl.Optimize("head", fl.SGD())], "stem.0.weight.*no optimizer"),
        (
            lambda: [fl.Freeze(~fl.select("head"), until=50), fl.Optimize("head", fl.SGD())],
            "would train at step 50",
        ),
        (lambda: [fl.Freeze("*", when=bool)], "no optimizer"),
        (lambda: [TRAIN_ALL, fl.Optimize("pool", fl.SGD())], "selects no parameter"),
        (lambda: [TRAIN_ALL, fl.Freeze("tail", since=9)], "matches no module"),
        (lambda: [fl.SGD()], "A rule is"),
        (lambda: [fl.Freeze()], "needs a selector"),
        (lambda: [fl.Freeze(["stem", "body"])], "separate arguments"),
        (lambda: [fl.Freeze("stem", since=5, until=2)], "until must be"),
        (lambda: [fl.Freeze("stem", stats="running")], "stats must be"),
        (lambda: [fl.Optimize("*", torch.optim.SGD)], "one of fl.SGD"),
        (lambda: [fl.Optimize("*", fl.SGD(lr=-1))], "lr must be"),
        (lambda: [fl.Optimize("*", fl.SGD(nesterov=True))], "needs a momentum"),
        (lambda: [fl.Optimize("*", fl.Adam(betas=(0.9, 1)))], "below 1"),
        (lambda: [fl.Freeze(fl.role("biases"))], "no role"),
    ],
)
def test_bad_rules_are_refused_and_leave_the_model_alone(make, message):
    model = net().eval()
    with pytest.raises(fl.FrostlineError, match=message):
        fl.Engine(model, make())
    assert all(p.requires_grad for p in model.parameters())
    assert not model.training


@pytest.mark.parametrize("share", [lambda p: p, lambda p: nn.Parameter(p.data)])
@pytest.mark.parametrize(
    "rule",
    [
        fl.Freeze("0"),
        fl.Freeze("2", since=100),
        fl.Freeze("2", when=lambda step: step > 5),
        fl.Optimize("2", fl.Adam()),
    ],
)
def test_rules_may_not_disagree_about_a_tied_tensor(rule, share):
    with pytest.raises(fl.FrostlineError, match=r"[02]\.weight and [02]\.weight are one tied"):
        fl.Engine(tied(share), [TRAIN_ALL, rule])


@pytest.mark.parametrize(
    ("rules", "moved"),
    [
        ([TRAIN_ALL, fl.Freeze("0", "2")], set()),
        ([TRAIN_ALL, fl.Freeze(fl.role("embedding"))], set()),
        ([fl.Optimize("1", fl.SGD()), fl.Freeze("0")], set()),
        ([fl.Optimize("1..2", fl.SGD())], {"0.weight", "2.weight"}),
    ],
)
def test_a_tied_tensor_is_one_tensor(rules, moved):
    model = tied()
    before = state(model)
    train(fl.Engine(model, rules), [(torch.arange(5), torch.arange(5))] * 2)
    assert changed(model, before) == {"1.weight", "1.bias"} | moved
    assert model[0].weight is model[2].weight


def test_a_refused_manual_call_changes_nothing():
    model = tied()
    engine = fl.Engine(model, [TRAIN_ALL])
    with pytest.raises(fl.FrostlineError, match="tied"):
        engine.freeze("0")
    before = state(model)
    train(engine, [(torch.arange(5), torch.arange(5))])
    assert "0.weight" in changed(model, before)


def test_shared_dropout_cannot_be_on_and_off_but_a_shared_activation_is_harmless():
    def model(shared):
        return nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), shared) for _ in range(2)))

    fl.Engine(model(nn.ReLU()), [TRAIN_ALL, fl.Freeze("0")])
    with pytest.raises(fl.FrostlineError, match="one shared Dropout"):
        fl.Engine(model(nn.Dropout()), [TRAIN_ALL, fl.Freeze("0")])


def test_requires_grad_false_counts_as_a_freeze_that_only_a_manual_call_outranks():
    model = net()
    model.stem.requires_grad_(False)
    before = state(model.stem)
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("stem", until=1)])
    train(engine, batches(3))
    assert not changed(model.stem, before)
    assert "requires_grad=False" in engine.explain()
    engine.unfreeze("stem")
    train(engine, batches(1))
    assert changed(model.stem, before) >= {"0.weight", "1.running_mean"}


@pytest.mark.parametrize(
    ("selector", "training"),
    [
        ("block", [False, False, False]),
        ("block.*", [False, False, False]),
        ("block.0", [False, False, True]),
        ("block.1", [True, True, False]),
        (fl.select("block") & fl.role("weight"), [True, True, True]),
        ("*", [False, False, False]),
    ],
)
def test_which_modules_evaluate(selector, training):
    block = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    model = nn.ModuleDict({"block": block, "head": nn.Linear(2, 2)})
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze(selector)])
    assert [module.training for module in block.modules()] == training
    assert model.training
    assert engine.training
