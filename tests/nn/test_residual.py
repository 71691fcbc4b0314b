import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import frostline as fl
from tests.support import TRAIN_ALL, batches, block, oracle_optimizer, state, train


def stack(survival=0.5, **options):
    blocks = (fl.Residual(block(4, 4), survival=survival, **options) for _ in range(3))
    return nn.Sequential(block(3, 4), *blocks, nn.ReLU(True), nn.Flatten(), nn.Linear(256, 3))


def spy(module):
    """The inputs of its calls."""
    calls = []
    module.register_forward_pre_hook(lambda _, args: calls.append(args[0].detach().clone()))
    return calls


def test_a_dropped_branch_is_not_called_and_the_rest_is_plain_pytorch():
    model = stack()
    twin = copy.deepcopy(model)
    engine, oracle = fl.Engine(model, [TRAIN_ALL]), oracle_optimizer(twin)
    calls, counts = [spy(model[n].branch) for n in (1, 2, 3)], set()
    for x, y in batches(12):
        train(engine, [(x, y)])
        x = twin[0](x)
        for layer, called in zip(twin[1:4], calls, strict=True):
            x = x + layer.branch(x) / 0.5 if called else x.clone()
        oracle.zero_grad()
        F.cross_entropy(twin[4:](x), y).backward()
        oracle.step()
        assert state(model) == state(twin)
        counts.add(sum(map(len, calls)))
        for called in calls:
            called.clear()
    assert len(counts) > 2


def test_all_batches_of_an_update_share_the_draw_which_has_the_right_odds():
    layer = fl.Residual(nn.Linear(2, 2), survival=0.7)
    engine, calls, counts = fl.Engine(layer, [TRAIN_ALL]), spy(layer.branch), []
    for _ in range(300):
        for _ in range(3):
            engine.backward(engine(torch.zeros(2, 2)).sum())  # With nothing to train, if dropped.
        engine.step()
        counts.append(len(calls))
        calls.clear()
    assert set(counts) == {0, 3}
    assert counts.count(3) / 300 == pytest.approx(0.7, abs=0.08)
    assert engine.explain().data["branches"][0]["skipped_updates"] == counts.count(0)


@pytest.mark.parametrize("projects", [False, True])
def test_only_the_kept_samples_go_through(projects):
    shortcut = nn.Linear(3, 3) if projects else nn.Identity()
    layer = fl.Residual(nn.Linear(3, 3), shortcut if projects else None, 0.4, per_sample=True)
    twin = copy.deepcopy(layer.branch)
    clock, calls, counts = fl.Clock().bind(layer), spy(layer.branch), []
    for _ in range(150):
        x = torch.randn(3, 3, requires_grad=True)
        y = layer(x)
        seen = calls.pop() if calls else x[:0]
        kept = (x[:, None] == seen).all(2).any(1, keepdim=True)
        want = shortcut(x) + kept * twin(x) / 0.4
        torch.testing.assert_close(y, want)
        torch.testing.assert_close(*(torch.autograd.grad(v.square().sum(), x) for v in (y, want)))
        counts.append(len(seen))
        clock.step()
    assert set(counts) == {0, 1, 2, 3}
    assert sum(counts) / 450 == pytest.approx(0.4, abs=0.06)


@pytest.mark.parametrize("stores", [True, False])
@pytest.mark.parametrize("frozen", [[], [fl.Freeze("1.branch.1", stats="batch")]])
@pytest.mark.filterwarnings("ignore:Frozen batch norm")
def test_one_kept_sample_gets_through_a_batch_norm_of_vectors(stores, frozen):
    branch = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, track_running_stats=stores))
    model = nn.Sequential(nn.Linear(3, 3), fl.Residual(branch, survival=0.3, per_sample=True))
    engine, calls = fl.Engine(model, [TRAIN_ALL, frozen]), spy(branch)
    for _ in range(10):
        engine.backward(engine(torch.randn(4, 3)).square().mean())
        engine.step()
    assert 1 in map(len, calls)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert branch[1].training == (not frozen)


def test_samples_keep_their_draws_and_masks_however_the_update_is_cut():
    branch = nn.Sequential(nn.Conv2d(2, 2, 1), fl.DropBlock(2, 0.3))
    inner = fl.Residual(branch, survival=0.7, per_sample=True)
    layer, x = fl.Residual(inner, survival=0.6, per_sample=True), torch.randn(12, 2, 6, 6)
    outputs = []
    for size in (12, 3, 1):
        fl.Clock(seed=4).bind(layer)
        outputs.append(torch.cat([layer(part) for part in x.split(size)]))
    torch.testing.assert_close(outputs[1:], outputs[:1] * 2)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("clocked", [False, True])
def test_recomputation_repeats_the_draws(per_sample, reentrant, clocked):
    layers = nn.Sequential(*(fl.Residual(nn.Linear(3, 3), None, 0.5, per_sample) for _ in range(6)))
    x, gradients = torch.randn(5, 3, requires_grad=True), []
    for run in (layers, lambda x: checkpoint(layers, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        if clocked:
            fl.Clock().bind(layers)
        x.grad = None
        (run(x).square().sum() + run(x).sum()).backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


def test_evaluation_and_freezing_run_every_branch_and_the_paper_scales_there():
    branch, x = nn.Linear(3, 3), torch.randn(4, 3)
    assert torch.equal(fl.Residual(branch, survival=0.2).eval()(x), x + branch(x))
    paper = fl.Residual(branch, survival=0.5, scaling="test")
    assert torch.equal(paper.eval()(x), x + branch(x) * 0.5)
    outputs = [paper.train()(x) for _ in range(20)]
    assert {(torch.equal(y, x), torch.equal(y, x + branch(x))) for y in outputs} == {
        (True, False),
        (False, True),
    }
    model = nn.Sequential(fl.Residual(branch, survival=0.0), nn.Linear(3, 3))
    assert torch.equal(fl.Engine(model, [TRAIN_ALL, fl.Freeze("0")])(x), model[1](x + branch(x)))


def test_a_branch_that_starts_in_place_leaves_the_shortcut_alone():
    layer, x = fl.Residual(nn.Sequential(nn.ReLU(True), nn.Linear(3, 3))), torch.randn(4, 3)
    assert torch.equal(layer(x.clone()), x + layer.branch[1](x.relu()))


def test_a_resumed_run_draws_the_same(tmp_path):
    engine = fl.Engine(stack(per_sample=True), [TRAIN_ALL], seed=7)
    train(engine, batches(3))
    engine.save(tmp_path / "saved")
    resumed = fl.Engine(stack(per_sample=True), [TRAIN_ALL])
    resumed.load(tmp_path / "saved")
    for one in (engine, resumed):
        train(one, batches(3))
    assert state(resumed.model) == state(engine.model)


@pytest.mark.parametrize("options", [{"survival": 1.1}, {"shortcut": 0.5}, {"scaling": "paper"}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(fl.FrostlineError):
        fl.Residual(nn.Linear(2, 2), **options)


def test_dropping_excuses_only_a_loss_that_it_left_with_nothing_to_train():
    dropped = fl.Residual(nn.Linear(2, 2), survival=0.0)
    engine, x = fl.Engine(nn.Sequential(dropped, nn.Linear(2, 2)), [TRAIN_ALL]), torch.ones(1, 2)
    with pytest.raises(fl.FrostlineError, match="nothing to train"):
        engine.backward(engine(x).sum().detach())
    engine = fl.Engine(dropped, [TRAIN_ALL])
    for loss in [engine(x).sum(), engine(x).sum()]:
        engine.backward(loss)
    assert engine.step()


class Opening(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu, self.rest = nn.ReLU(True), nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))

    def forward(self, x):
        return checkpoint(self.rest, self.relu(x), use_reentrant=False)


def test_a_custom_branch_may_write_in_place_and_recompute_one_kept_sample():
    layer, x = fl.Residual(Opening(), survival=0.3, per_sample=True), torch.randn(4, 3)
    assert torch.equal(layer.eval()(x.clone()), x + layer.branch.rest(x.relu()))
    engine, calls = fl.Engine(layer, [TRAIN_ALL]), spy(layer.branch)
    for _ in range(10):
        engine.backward(engine(x).square().sum())
        engine.step()
    assert 1 in map(len, calls)
    assert not layer.branch.rest[1]._forward_hooks
