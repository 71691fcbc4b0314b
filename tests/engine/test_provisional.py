"""Not run means not touched: what an update leaves alone, and what it takes back."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import frostline as fl
from tests.support import (
    TRAIN_ALL,
    TwoHeads,
    batches,
    changed,
    net,
    oracle_optimizer,
    oracle_train,
    state,
    train,
)

X, Y = batches(1)[0]


@pytest.mark.parametrize("kind", ["ordinary", "no scale", "adapting"])
@pytest.mark.parametrize("trunk", [[], [fl.Freeze("trunk")]])
def test_a_head_that_no_loss_uses_keeps_every_bit(kind, trunk):
    model = TwoHeads()
    if kind == "no scale":
        model.head1[0], model.head2[0] = (nn.BatchNorm2d(6, affine=False) for _ in range(2))
    rules = [fl.Freeze("head?.0", stats="adapt")] if kind == "adapting" else []
    engine = fl.Engine(model, [TRAIN_ALL, trunk, rules])
    for used, idle in ((0, model.head2), (1, model.head1), (0, model.head2)):
        before, whole = state(idle), state(model)
        engine.backward(F.cross_entropy(engine(X)[used], Y))
        engine.step()
        assert state(idle) == before
        assert f"head{used + 1}.0.running_mean" in changed(model, whole)


def test_a_head_that_any_batch_of_the_update_uses_keeps_its_statistics():
    model = TwoHeads()
    engine = fl.Engine(model, [TRAIN_ALL])
    for used in (0, 1):
        engine.backward(F.cross_entropy(engine(X)[used], Y))
    engine.step()
    assert model.head1[0].num_batches_tracked == model.head2[0].num_batches_tracked == 2


def test_adapting_statistics_move_beside_a_layer_that_is_never_used():
    model = net()
    model.stem[1].spare = nn.Linear(2, 2)
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("stem.0", "stem.1", stats="adapt")])
    engine.unfreeze("stem.1.spare")
    train(engine, batches(2))
    assert model.stem[1].num_batches_tracked == 2


def test_a_boolean_tensor_is_a_switch_also_between_backward_and_step():
    model, switch = net(), torch.tensor(False)
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("body", when=switch)])
    train(engine, batches(2))
    before = state(model.body)
    engine.backward(F.cross_entropy(engine(X), Y))
    switch.fill_(True)
    engine.step()
    train(engine, batches(2))
    assert state(model.body) == before
    switch.fill_(False)
    train(engine, batches(1))
    assert changed(model.body, before) >= {"0.weight", "1.weight", "1.running_mean"}


@pytest.mark.parametrize("when", [True, torch.tensor(1.0), torch.tensor([True, False])])
def test_other_switches_are_refused(when):
    with pytest.raises(fl.FrostlineError, match="boolean tensor of one element"):
        fl.Freeze("body", when=when)


def test_when_needs_no_answer_for_a_step_that_never_comes():
    rule = fl.Freeze("stem", when=[True, False].__getitem__)
    engine = fl.Engine(net(), [TRAIN_ALL, rule, fl.Phase("all", "*")])
    for batch in batches(2):
        with engine.phase("all"):
            train(engine, [batch])
    assert engine.steps == 2


@pytest.mark.parametrize("moment", ["forward", "backward"])
def test_a_thaw_waits_for_the_next_forward_pass(moment):
    model = net()
    engine, before = fl.Engine(model, [TRAIN_ALL, fl.Freeze("body")]), state(model.body)
    loss = F.cross_entropy(engine(X), Y)
    if moment == "forward":
        engine.unfreeze("body")
    engine.backward(loss)
    engine.unfreeze("body")
    engine.step()
    assert state(model.body) == before
    train(engine, batches(1))
    assert changed(model.body, before) >= {"0.weight", "1.weight", "1.running_mean"}


def test_weights_loaded_after_a_forward_pass_survive_a_freeze():
    model, other = net(), net()
    engine = fl.Engine(model, [TRAIN_ALL])
    engine(X)
    model.load_state_dict(other.state_dict())
    engine.freeze("stem")
    assert state(model) == state(other)


class Recomputing(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.net, self.reentrant = net(), reentrant

    def forward(self, x):
        x = checkpoint(self.net[1:3], self.net.stem(x), use_reentrant=self.reentrant)
        return self.net[3:](x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputing_does_not_move_statistics_twice(reentrant):
    model = Recomputing(reentrant)
    twin = copy.deepcopy(model.net)
    train(fl.Engine(model, [TRAIN_ALL]), batches(3))
    oracle_train(twin, oracle_optimizer(twin), batches(3))
    assert state(model.net) == state(twin)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_freeze_after_the_forward_pass_does_not_change_what_is_recomputed(reentrant):
    model = Recomputing(reentrant)
    twin, before = copy.deepcopy(model.net), state(model.net.body)
    engine = fl.Engine(model, [TRAIN_ALL])
    loss = F.cross_entropy(engine(X), Y)
    engine.freeze("net.body")
    engine.backward(loss)
    engine.step()
    oracle_train(twin, oracle_optimizer(twin), [(X, Y)])
    assert state(model.net.body) == before
    assert state(model.net.stem) == state(twin.stem)
    engine.check()


def test_a_stopped_gradient_is_not_a_freeze():
    model = TwoHeads()
    twin = copy.deepcopy(model)
    engine, oracle = fl.Engine(model, [TRAIN_ALL, fl.StopGradient("head2")]), oracle_optimizer(twin)
    for x, y in batches(3):
        engine.backward(sum(F.cross_entropy(output, y) for output in engine(x)))
        engine.step()
        features = twin.trunk(x)
        oracle.zero_grad()
        outputs = twin.head1(features), twin.head2(features.detach())
        sum(F.cross_entropy(output, y) for output in outputs).backward()
        oracle.step()
    assert state(model) == state(twin)
    assert "no gradient passes back through head2" in engine.explain()
    engine.close()
    model(X)[1].sum().backward()
    assert model.trunk[0].weight.grad is not None


def test_what_lies_behind_a_stopped_gradient_is_not_touched():
    model = net()
    before = state(model)
    train(fl.Engine(model, [TRAIN_ALL, fl.StopGradient("body")]), batches(2))
    assert {name.partition(".")[0] for name in changed(model, before)} == {"body", "neck", "head"}


def test_when_also_governs_a_model_that_is_called_directly():
    model = net()
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("stem", when=lambda step: step % 2 == 0)])
    for step in range(4):
        before = state(model.stem)
        engine.backward(F.cross_entropy(model(X), Y))
        engine.step()
        assert (state(model.stem) == before) == (step % 2 == 0)


def test_rows_thaw_at_the_next_forward_pass_too():
    model = net()
    engine, row = (
        fl.Engine(model, [TRAIN_ALL, fl.Freeze("head", rows=[0])]),
        model.head.bias[0].item(),
    )
    loss = F.cross_entropy(engine(X), Y)
    engine.unfreeze("head")
    engine.backward(loss)
    engine.step()
    assert model.head.bias[0] == row
