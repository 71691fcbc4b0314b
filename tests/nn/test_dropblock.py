import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import frostline as fl
from tests.support import TRAIN_ALL, batches, net, state, train


def dropped(layer, *shape):
    return layer(torch.ones(shape)) == 0


@pytest.mark.parametrize("rate", [0.05, 0.2, 0.5])
@pytest.mark.parametrize(
    ("size", "rows", "columns"),
    [(1, 8, 8), (2, 8, 8), (3, 14, 14), (4, 9, 20), (7, 14, 14), (7, 7, 7), (5, 3, 24), (9, 4, 4)],
)
def test_the_share_dropped_is_the_rate_and_is_made_of_whole_blocks(size, rows, columns, rate):
    layer = fl.DropBlock(size, rate)
    fl.Clock().bind(layer)
    channels = 2000 if size >= min(rows, columns) else 200
    holes = dropped(layer, 50, channels, rows, columns).float()
    assert holes.mean().item() == pytest.approx(rate, rel=0.05)
    tall, wide = min(size, rows), min(size, columns)
    corners = -F.max_pool2d(-holes[:2], (tall, wide), 1)
    padded = F.pad(corners, (wide - 1, wide - 1, tall - 1, tall - 1))
    assert torch.equal(F.max_pool2d(padded, (tall, wide), 1), holes[:2])


@pytest.mark.parametrize("shared", [False, True])
def test_channels_have_masks_of_their_own_unless_shared(shared):
    holes = dropped(fl.DropBlock(3, 0.3, shared=shared), 2, 4, 16, 16)
    assert torch.equal(holes[:, 0], holes[:, 1]) == shared
    assert not torch.equal(holes[0], holes[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_each_sample_keeps_its_mean_in_any_precision(dtype):
    x = torch.ones(3, 64, 40, 40, dtype=dtype, requires_grad=True)
    y = fl.DropBlock(5, 0.3)(x)
    assert y.dtype == dtype
    assert y.double().mean((1, 2, 3)).tolist() == pytest.approx([1] * 3, abs=torch.finfo(dtype).eps)
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert not fl.DropBlock(5, 1.0)(x).any()


def test_evaluation_and_a_rate_of_zero_change_nothing():
    x = torch.randn(2, 3, 8, 8)
    assert fl.DropBlock(3, 0.5, ramp_steps=9).eval()(x) is x
    assert fl.DropBlock(3, 0)(x) is x
    assert fl.DropBlock(3, 0.5)(x[:0]).shape == (0, 3, 8, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, 1.5), "rate must be a number from 0 to 1"),
        ((3, -0.1), "rate must be"),
        ((3, float("nan")), "rate must be"),
        ((0, 0.1), "block_size must be"),
        ((0.1, 3), "block_size must be"),
        ((3, 0.1, -1), "ramp_steps must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    for make in (fl.DropBlock, lambda *given: fl.AddDropBlock("stem", *given)):
        with pytest.raises(ValueError, match=message):
            make(*arguments)


def test_a_schedule_that_leaves_its_range_and_a_flat_input_are_refused():
    layer = fl.DropBlock(3, lambda step: 0.6 * step)
    fl.Clock(steps=2).bind(layer)
    with pytest.raises(ValueError, match="rate at step 2 must be"):
        dropped(layer, 1, 1, 8, 8)
    with pytest.raises(ValueError, match=r"DropBlock at flat needs maps .* got \[4, 6\]"):
        train(fl.Engine(net(), [TRAIN_ALL, fl.AddDropBlock("flat", 3, 0.1)]), batches(1))


@pytest.mark.parametrize("schedule", [{"rate": 0.2, "ramp_steps": 5}, {"rate": lambda step: 0.2}])
def test_a_schedule_never_stands_still_in_silence(schedule):
    model = nn.Sequential(nn.Conv2d(1, 1, 1), fl.DropBlock(3, **schedule))
    with pytest.raises(fl.FrostlineError, match="no clock"):
        dropped(model, 1, 1, 8, 8)
    engine = fl.Engine(model, [TRAIN_ALL])
    twin = copy.deepcopy(model)
    dropped(twin, 1, 1, 8, 8)
    engine.close()
    for orphan in (model, twin):
        with pytest.raises(fl.FrostlineError, match="no clock"):
            dropped(orphan, 1, 1, 8, 8)


def test_a_clock_serves_a_loop_without_an_engine():
    layer = fl.DropBlock(2, 0.4, ramp_steps=4)
    clock = fl.Clock(seed=3).bind(layer)
    for share in (0, 0.1, 0.2, 0.3, 0.4, 0.4):
        assert dropped(layer, 16, 64, 12, 12).float().mean().item() == pytest.approx(
            share, rel=0.05
        )
        clock.step()
    assert pickle.loads(pickle.dumps(layer)).clock is None


class Masked(nn.Module):
    """Uses one DropBlock three times: twice in one region of recomputation, and once in another."""

    def __init__(self, wrap=lambda function, x: function(x), norm=nn.BatchNorm2d):
        super().__init__()
        self.stem, self.conv, self.norm = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), norm(4)
        self.drop, self.head, self.wrap = fl.DropBlock(3, 0.4, 20), nn.Linear(4, 3), wrap

    def forward(self, x):
        x = self.wrap(lambda x: self.drop(self.norm(self.conv(self.drop(x)))).tanh(), self.stem(x))
        return self.head(self.wrap(lambda x: self.drop(x).sin(), x).mean((2, 3)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("together", [False, True])
def test_ten_updates_read_ten_and_recomputation_sees_the_same_masks(reentrant, together):
    plain = Masked()
    model = Masked(lambda function, x: checkpoint(function, x, use_reentrant=reentrant))
    model.load_state_dict(plain.state_dict())
    for one in (plain, model):
        engine = fl.Engine(one, [TRAIN_ALL])
        for _ in range(10):
            losses = (F.cross_entropy(engine(x), y) for x, y in batches(4))
            for loss in [sum(losses)] if together else losses:
                engine.backward(loss)
            if one is model:
                engine.eval()(batches(1)[0][0])
                engine.train().explain(batches(1)[0][0])
            engine.step()
        assert (one.drop.clock.steps, one.drop.current_rate) == (10, 0.2)
    assert model.norm.num_batches_tracked == 40
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)


def test_recomputation_without_the_generator_works_for_one_use_and_refuses_several():
    def wrap(function, x):
        return checkpoint(function, x, use_reentrant=False, preserve_rng_state=False)

    model = nn.Sequential(nn.Conv2d(3, 3, 1), fl.DropBlock(3, 0.4))
    engine, x = fl.Engine(model, [TRAIN_ALL]), torch.randn(2, 3, 8, 8)
    for _ in range(2):
        hidden = model[0](x)
        hidden.retain_grad()
        y = wrap(model[1], hidden)
        engine.backward(y.sum())
        assert torch.equal(hidden.grad == 0, y == 0)
    with pytest.raises(fl.FrostlineError, match="preserve_rng_state=True"):
        train(fl.Engine(Masked(wrap), [TRAIN_ALL], steps=5), batches(1))


def masks(sizes, seed=0, steps=5):
    model, found = Masked(norm=nn.Identity), []
    model.drop.register_forward_hook(lambda module, args, output: found.append(output == 0))
    engine = fl.Engine(model, [TRAIN_ALL], seed=seed, steps=steps)
    for size in sizes:
        engine(torch.randn(size, 3, 8, 8))
    return [torch.cat(found[use::3]) for use in range(3)]


def test_masks_follow_seed_step_use_and_position_alone():
    whole = masks([8])
    assert all(map(torch.equal, whole, masks([2, 2, 2, 2])))
    assert not torch.equal(whole[0], whole[1])
    assert not torch.equal(whole[0], masks([8], seed=1)[0])
    assert not torch.equal(masks([8], steps=30)[0], masks([8], steps=31)[0])


def test_running_a_copy_does_not_move_the_originals_masks():
    model, x = Masked(), torch.randn(2, 3, 8, 8)
    want = fl.Engine(model, [TRAIN_ALL], steps=9)(x)
    engine = fl.Engine(model, [TRAIN_ALL], steps=9)
    copy.deepcopy(model)(x)
    assert torch.equal(engine(x), want)


def test_copies_read_the_same_clock():
    model = Masked()
    engine = fl.Engine(model, [TRAIN_ALL])
    copies = copy.deepcopy(model).drop, model.drop._replicate_for_data_parallel()
    train(engine, batches(5))
    assert [layer.current_rate for layer in copies] == [0.1, 0.1]


def test_the_rule_equals_the_layer_and_leaves_no_trace():
    model = net()
    twin = copy.deepcopy(model)
    rules = [TRAIN_ALL, fl.Freeze("stem"), fl.AddDropBlock(fl.upto("body"), 3, 0.3, ramp_steps=4)]
    engine, seen = fl.Engine(model, rules), {}
    for name in ("body", "neck"):
        model.get_submodule(name).register_forward_pre_hook(
            lambda module, args, name=name: seen.update({name: args[0].detach().clone()})
        )
    train(engine, batches(3))
    assert state(model).keys() == state(twin).keys()
    assert "DropBlock now drops 22.5% at body." in engine.explain()
    x = torch.randn(64, 3, 8, 8)
    engine(x)
    layer = nn.ModuleDict({"body": fl.DropBlock(3, 0.3, ramp_steps=4)})
    fl.Clock(steps=3).bind(layer)
    twin.load_state_dict(model.state_dict())
    torch.testing.assert_close(seen["body"], twin.stem.eval()(x))
    torch.testing.assert_close(seen["neck"], layer.body(twin.body(seen["body"])))
    stored = pickle.loads(pickle.dumps(model.body[1:]))
    engine.close()
    assert not model.body._forward_hooks
    assert stored.training
