"""Frozen is bit-identical, and a frozen module is a fixed function."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import frostline as fl
from frostline.errors import PlanError
from tests.support import TRAIN_ALL, assert_near, batches, changed, net, scramble, state, train

pytestmark = pytest.mark.parametrize("fast", [False, True])
STATISTICS = {"1.running_mean", "1.running_var", "1.num_batches_tracked"}


def test_nothing_that_a_loop_usually_does_thaws(fast):
    model = net()
    before = state(model.body)
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("body")], fast=fast)
    for x, y in batches(3):
        model.eval()
        model.train().requires_grad_(True)
        model.body[1].train()
        assert not any(module.training for module in model.body.modules())
        model(x).sum().backward()
        with pytest.warns(fl.FrostlineWarning, match=r'body\.0\.weight.*Freeze\("body"\) outranks'):
            train(engine, [(x, y)])
        assert all(parameter.grad is None for parameter in model.body.parameters())
    assert not changed(model.body, before)


def test_copies_and_a_released_model_train_as_usual(fast):
    model = net()
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("stem")], fast=fast)
    torch.save(model, file := io.BytesIO())
    assert b"frostline" not in file.getvalue()
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert other.train().stem[1].training
        assert not model.stem[1].training
    engine.close()
    assert model.train().stem[1].training
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_optimizer_state_keeps_every_bit_and_the_untrained_have_none(fast):
    rules = [fl.Optimize("*", fl.AdamW()), fl.Freeze("body", since=2), fl.Freeze("stem")]
    engine = fl.Engine(net(), rules, fast=fast)
    train(engine, batches(2))
    before = copy.deepcopy(engine._updater.state()["body.0.weight"])
    train(engine, batches(3))
    after = engine._updater.state()
    assert all(torch.equal(after["body.0.weight"][key], before[key]) for key in before)
    assert (before["step"], after["head.weight"]["step"]) == (2, 5)
    assert not any(name.startswith("stem") for name in after)


@pytest.mark.parametrize("moment", ["after forward", "after backward"])
def test_a_manual_freeze_covers_the_update_under_way(fast, moment):
    model = net()
    engine = fl.Engine(model, [TRAIN_ALL], fast=fast)
    train(engine, batches(2))
    before = state(model.body)
    loss = engine(batches(1)[0][0]).sum()
    if moment == "after forward":
        engine.freeze("body")
    engine.backward(loss)
    engine.freeze("body")
    engine.step()
    assert not changed(model.body, before)


def with_dropout():
    trunk = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.5))
    return scramble(nn.Sequential(trunk, nn.Conv2d(4, 2, 1)))


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("stats", ["stored", "batch", "adapt"])
def test_stats_and_dropout(fast, stats, dropout):
    model, x = with_dropout(), torch.randn(4, 3, 5, 5)
    twin, before = copy.deepcopy(model), state(model[0])
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("0", stats=stats, dropout=dropout)], fast=fast)
    twin[0][1].train(stats != "stored")
    twin[0][2].train(dropout)
    torch.manual_seed(5)
    got = engine(x)
    torch.manual_seed(5)
    assert_near(got, twin(x))
    engine.backward(got.sum())
    engine.step()
    assert changed(model[0], before) == (STATISTICS if stats == "adapt" else set())
    twin.load_state_dict(model.state_dict())
    assert_near(engine.eval()(x), twin.eval()(x))


def test_a_sample_does_not_depend_on_its_batch_mates(fast):
    engine = fl.Engine(with_dropout(), [TRAIN_ALL, fl.Freeze("0")], fast=fast)
    x = torch.randn(4, 3, 5, 5)
    assert torch.equal(engine(x)[0], engine(torch.cat([x[:1], 9 * x[1:]]))[0])


def test_a_norm_that_cannot_be_fixed_gets_a_warning(fast):
    model = nn.Sequential(nn.BatchNorm1d(2, track_running_stats=False), nn.Linear(2, 2))
    with pytest.warns(fl.FrostlineWarning, match="batch-mates"):
        fl.Engine(model, [TRAIN_ALL, fl.Freeze("0")], fast=fast)


def test_a_frozen_transformer_keeps_to_the_ordinary_attention_path(fast):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model = nn.ModuleDict({"encoder": nn.TransformerEncoder(layer, 2)})
    model.forward = lambda x, mask: model.encoder(x, src_key_padding_mask=mask)
    x, mask = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    want = model.requires_grad_(False)(x, mask)  # In training mode, which has no other path.
    assert torch.equal(fl.Engine(model, [fl.Freeze("encoder")], fast=fast)(x, mask), want)
    assert torch.backends.mha.get_fastpath_enabled()


class Restless(nn.Linear):
    def __init__(self, write):
        super().__init__(4, 4)
        self.register_buffer("calls", torch.zeros(()))
        self.write = write

    def forward(self, x):
        self.write(self)
        return F.linear(x, self.weight.T, self.bias) + self.calls


def clamp_tracked(module):
    with torch.no_grad():
        module.weight.clamp_(-0.1, 0.1)


WRITERS = {
    "through data": lambda: Restless(lambda m: m.weight.data.mul_(2)),
    "tracked": lambda: Restless(clamp_tracked),
    "new data": lambda: Restless(lambda m: setattr(m.weight, "data", m.weight.data * 2)),
    "by index": lambda: Restless(lambda m: m.bias.data.__setitem__(0, 7.0)),
    "through numpy": lambda: Restless(lambda m: m.weight.detach().numpy().fill(0.5)),
    "counter": lambda: Restless(lambda m: m.calls.add_(1)),
    "new buffer": lambda: Restless(lambda m: setattr(m, "calls", m.calls + 1)),
    "spectral hook": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_modules_that_write_to_themselves(fast, writer, dropout):
    """The output and the gradient through it are the module's own, and its bytes stay."""
    model, x = nn.Sequential(nn.Linear(4, 4), WRITERS[writer]()), torch.randn(3, 4)
    before, start = state(model[1]), copy.deepcopy(model)
    rules = [fl.Optimize("*", fl.SGD(lr=0)), fl.Freeze("1", dropout=dropout)]
    engine = fl.Engine(model, rules, fast=fast)
    for _ in range(3):
        twin = copy.deepcopy(start).train(dropout)
        got, want = engine(x), twin(x)
        assert not changed(model[1], before)
        engine.backward(got.square().sum())
        want.square().sum().backward()
        assert_near(got, want)
        assert_near(model[0].weight.grad, twin[0].weight.grad)
        engine.step()
    engine.check()
    assert [entry["event"] for entry in engine._integrity.ledger.entries] == ["start"]


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_an_embedding_with_max_norm(fast, kind):
    model = nn.Sequential(kind(6, 4, max_norm=0.5), nn.Linear(4, 6), nn.Linear(6, 4))
    model.append(nn.Linear(4, 6, bias=False))[3].weight = model[0].weight
    twin, before, x = copy.deepcopy(model), state(model[0]), torch.tensor([[0, 2], [2, 5]])
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("0", "3")], fast=fast)
    engine.backward(engine(x).square().sum() + engine(x).square().sum())
    twin[0].requires_grad_(False)
    (2 * twin(x).square().sum()).backward()
    assert_near(model[1].weight.grad, twin[1].weight.grad)
    engine.step()
    assert not changed(model[0], before)
    assert changed(twin[0], before)


class Table(nn.Module):
    """Recomputes a buffer for longer inputs, as rotary position tables do."""

    def __init__(self, persistent):
        super().__init__()
        self.length = 0
        self.register_buffer("scale", None, persistent=persistent)

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.scale = len(x), torch.tensor(float(len(x)))
        return x * self.scale


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("since", [0, 1])
def test_a_cache_that_is_put_back_is_made_again(fast, since, persistent):
    model = nn.Sequential(Table(persistent), nn.Linear(1, 1))
    rules = [fl.Optimize("*", fl.SGD(lr=0)), fl.Freeze("0", since=since)]
    engine = fl.Engine(model, rules, fast=fast)
    for length in (2, 5, 5):
        output = engine(torch.ones(length, 1))
        assert torch.equal(output, model[1](torch.full((length, 1), float(length))))
        engine.backward(output.sum())
        engine.step()
    assert model[0].scale == (2 if since else None)
    engine.check()


def test_a_thaw_leaves_the_users_own_flags_alone(fast):
    model = net()
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("body", until=1)], fast=fast)
    model.stem.requires_grad_(False)
    model.body[1].eval()
    train(engine, batches(2))
    assert not model.stem[0].weight.requires_grad
    assert [module.training for module in model.body] == [True, False, True]


def test_what_an_earlier_engine_left_frozen_gets_a_warning(fast):
    model = net()
    for _ in range(2):
        fl.Engine(model, [TRAIN_ALL, fl.Freeze("stem")], fast=fast)
    with pytest.warns(fl.FrostlineWarning, match="an earlier Engine"):
        fl.Engine(model, [TRAIN_ALL], fast=fast)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stats", ["stored", "batch"])
def test_recomputation_in_the_backward_pass_stores_nothing(fast, stats, reentrant):
    model, x = net(), batches(1)[0][0]
    twin, before = copy.deepcopy(model), state(model.body)
    model.forward = lambda x: model[3:](
        checkpoint(model[1:3], model[0](x), use_reentrant=reentrant)
    )
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("body", stats=stats)], fast=fast)
    engine.backward(engine(x).square().sum())
    twin.body.train(stats == "batch")
    twin(x).square().sum().backward()
    assert_near(model.stem[0].weight.grad, twin.stem[0].weight.grad)
    assert not changed(model.body, before)


@pytest.mark.parametrize("call", ["freeze", "unfreeze", "release"])
def test_a_call_without_a_selector_is_named_in_the_error(call, fast):
    engine = fl.Engine(nn.Linear(2, 2), [fl.Freeze("*")], fast=fast)
    with pytest.raises(PlanError, match=rf"^{call}\(\) needs a selector"):
        getattr(engine, call)()
