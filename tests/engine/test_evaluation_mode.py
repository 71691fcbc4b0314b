"""A frozen module runs in evaluation mode, and freezing changes nothing else about it."""

import copy
import gc
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import frostline as fl
from tests.support import TRAIN_ALL, assert_near, changed, saved_bytes, state

STILL = fl.Optimize("*", fl.SGD(lr=0))


def mlp():
    return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))


class SavingBlock(nn.Module):
    def __init__(self, use_checkpoint=True, dropout=0.0):
        super().__init__()
        self.inner, self.use_checkpoint, self.dropout = mlp(), use_checkpoint, dropout

    def forward(self, x):
        if self.training and self.use_checkpoint:
            y = checkpoint(self.inner, x, use_reentrant=False)
        else:
            y = self.inner(x)
        return F.dropout(y, self.dropout, self.training)


class SavingStack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(mlp() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True) if self.training else block(x)
        return x


class Inheriting(SavingStack):
    def forward(self, x):
        return super().forward(x)


class WithHelper(SavingBlock):
    """Has its switch on a config, and another flag that is none."""

    def __init__(self):
        super().__init__()
        self.config, self.checkpoint_reentrant = SimpleNamespace(checkpointing=True), False

    def forward(self, x):
        return self.features(x)

    def features(self, x):
        if self.training and self.config.checkpointing:
            return checkpoint(self.inner, x, use_reentrant=self.checkpoint_reentrant)
        return self.inner(x)


def test_a_switch_on_a_config_turns_checkpointing_off():
    model, calls = nn.Sequential(nn.Linear(8, 8), WithHelper()), []
    model[1].config.checkpointing = False
    model[1].inner[0].register_forward_hook(lambda *_: calls.append(1))
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("1")])
    engine.backward(engine(torch.randn(16, 8)).sum())
    assert len(calls) == 1


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # The compiler reads it.
@pytest.mark.parametrize("part", ["", "1"])
def test_checkpointing_stays_on_in_a_compiled_model(part):
    model, x = nn.Sequential(nn.Linear(8, 8), SavingBlock()), torch.randn(16, 8)
    twin = copy.deepcopy(model)
    twin[1].requires_grad_(False)
    for one in (model, twin):
        one.get_submodule(part).compile(backend="aot_eager")
    ours, got = saved_bytes(fl.Engine(model, [TRAIN_ALL, fl.Freeze("1")]), x)
    theirs, want = saved_bytes(twin, x)
    assert ours <= theirs and torch.equal(got, want)


@pytest.mark.parametrize("kind", [SavingBlock, SavingStack, Inheriting, WithHelper])
def test_checkpointing_that_goes_by_the_mode_stays_on(kind):
    model, x = nn.Sequential(nn.Linear(8, 8), kind()), torch.randn(16, 8)
    twin = copy.deepcopy(model)
    twin[1].requires_grad_(False)
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("1")])
    (ours, got), (theirs, want) = saved_bytes(engine, x), saved_bytes(twin, x)
    assert ours <= theirs
    assert saved_bytes(model, x)[0] <= theirs
    assert not any(module.training for module in model[1].modules())
    engine.backward(got.square().sum())
    want.square().sum().backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)
    engine.close()
    assert not any({"forward", "_call_impl", "train"} & vars(m).keys() for m in model.modules())


def test_a_checkpointed_block_is_still_a_fixed_function_and_obeys_its_switch():
    model, x = nn.Sequential(nn.Linear(8, 8), SavingBlock(dropout=0.5)), torch.randn(16, 8)
    want, calls = copy.deepcopy(model).eval()(x), []
    model[1].inner[0].register_forward_hook(lambda *_: calls.append(1))
    engine = fl.Engine(model, [STILL, fl.Freeze("1")])
    for is_on in (True, False):
        model[1].use_checkpoint = is_on
        calls.clear()
        engine.backward((got := engine(x)).sum())
        assert torch.equal(got, want)
        assert len(calls) == 1 + is_on


class Rescaling(nn.Module):
    """Divides its layers' weights in evaluation mode, once, and makes up for that."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        self.is_rescaled = False

    def forward(self, x):
        if self.is_rescaled == self.training:
            self.is_rescaled = not self.training
            with torch.no_grad():
                for layer in (self.first, self.second):
                    layer.weight.mul_(0.25 if self.is_rescaled else 4)
        return self.second(self.first(x)) * (16 if self.is_rescaled else 1)


class Transposing(nn.Linear):
    """Gives its weight other memory, and notes that in an attribute that was not there."""

    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        if not self.training and not hasattr(self, "packed"):
            self.weight.data, self.packed = self.weight.data.T.contiguous(), True
        return x @ (self.weight if hasattr(self, "packed") else self.weight.T) + self.bias


class Replacing(nn.Module):
    """Replaces the parameter of its child."""

    def __init__(self):
        super().__init__()
        self.layer, self.factor = nn.Linear(8, 8, bias=False), 1

    def forward(self, x):
        if not self.training and self.factor == 1:
            self.layer.weight = nn.Parameter(self.layer.weight / 2, requires_grad=False)
            self.factor = 2
        return self.layer(x) * self.factor


class Rebuilding(nn.Linear):
    """Makes a buffer anew for each shape of input."""

    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("grid", torch.zeros(1, 1))
        self.shape = ()

    def forward(self, x):
        if x.shape != self.shape:
            self.grid, self.shape = torch.arange(len(x))[:, None].float(), x.shape
        return super().forward(x) + self.grid


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("kind", [Rescaling, Transposing, Replacing, Rebuilding])
def test_a_module_that_rearranges_its_weights_gives_its_own_output(kind, recomputed):
    model, x = nn.Sequential(nn.Linear(8, 8), kind()), torch.randn(4, 8)
    twin, before = copy.deepcopy(model), state(model[1])
    twin(x).square().sum().backward()
    if recomputed:
        model.forward = lambda x: checkpoint(model[1], model[0](x), use_reentrant=True)
    engine = fl.Engine(model, [STILL, fl.Freeze("1")])
    for _ in range(3):
        engine.backward((got := engine(x)).square().sum())
        assert_near(got, twin(x))
        assert_near(model[0].weight.grad, twin[0].weight.grad)
        engine.step()
        assert_near(model(x), twin(x))
        assert not changed(model[1], before)
    engine.check()


def test_a_half_frozen_module_is_not_left_half_rearranged():
    model, x = nn.Sequential(Rescaling()), torch.randn(4, 8)
    want, before = model(x), state(model)
    engine = fl.Engine(model, [STILL, fl.Freeze("0.first")])
    for training in (False, False, True, False, True):
        with torch.no_grad():
            assert_near(engine.train(training)(x), want)
        assert not changed(model, before)


def test_a_module_that_trains_keeps_its_own_counts_and_flags():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(4, 8, max_norm=0.1), nn.Linear(8, 1)
            self.calls, self.has_run = 0, False

        def forward(self, x):
            self.calls, self.has_run = self.calls + 1, True
            return self.head(self.table(x))

    engine = fl.Engine(Counting(), [TRAIN_ALL, fl.Freeze("table")])
    for _ in range(3):
        engine(torch.arange(4))
    assert (engine.model.calls, engine.model.has_run) == (3, True)


class Merging(nn.Linear):
    """Adds its adapter to the weight in `eval()`, and subtracts it in `train()`."""

    def __init__(self):
        super().__init__(8, 8)
        self.adapter, self.merged = nn.Parameter(torch.randn(8, 8) / 7), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight if self.merged else self.weight + self.adapter, self.bias)


@pytest.mark.parametrize("frozen", ["0.weight", "0"])
def test_a_train_method_cannot_merge_into_a_frozen_weight(frozen):
    model, x = nn.Sequential(Merging(), nn.Linear(8, 8)), torch.randn(4, 8)
    base = model[0].weight.detach().clone()

    def validate(engine):
        want = model[1](F.linear(x, base + model[0].adapter, model[0].bias))
        assert_near(engine(x), want)
        return {"loss": F.mse_loss(want, x)}

    rules = [TRAIN_ALL, fl.Freeze(frozen)]
    fl.fit(model, rules, [(x, x)], F.mse_loss, steps=4, validate=validate, validate_every=1)
    assert torch.equal(model[0].weight, base)


def test_a_freeze_in_evaluation_mode_does_not_keep_the_merge():
    model, x = nn.Sequential(Merging()), torch.randn(4, 8)
    engine = fl.Engine(model, [TRAIN_ALL]).eval()
    engine.freeze("0.weight")
    assert not model[0].training
    engine.backward(engine.train()(x).sum())
    assert model[0].adapter.grad.any()


class Jitter(nn.Module):
    def forward(self, x):
        return self.shaken(x)

    def shaken(self, x):
        return x + torch.rand_like(x) if self.training else x


def neftune(module, args, output):
    return output + torch.zeros_like(output).uniform_(-1, 1) if module.training else output


@pytest.mark.parametrize("source", ["module", "hook"])
def test_noise_that_a_freeze_turns_off_gets_a_warning_that_says_how_to_keep_it(source):
    def build():
        trunk = nn.Sequential(nn.Linear(8, 8), Jitter() if source == "module" else nn.Dropout())
        if source == "hook":
            trunk[0].register_forward_hook(neftune)
        return nn.Sequential(trunk, nn.Linear(8, 1))

    x = torch.randn(4, 8)
    with pytest.warns(fl.FrostlineWarning, match=r"0\.[01] is frozen.*noise.*dropout=True"):
        quiet = fl.Engine(build(), [TRAIN_ALL, fl.Freeze("0")])
    assert torch.equal(quiet(x), quiet(x))
    noisy = fl.Engine(build(), [TRAIN_ALL, fl.Freeze("0", dropout=True)])
    assert not torch.equal(noisy(x), noisy(x))


def test_nothing_is_left_on_the_calls_once_the_engine_is_gone():
    model = nn.Sequential(nn.Linear(8, 8), SavingBlock(), Rescaling())
    fl.Engine(model, [TRAIN_ALL, fl.Freeze("1", "2")])(torch.randn(4, 8))
    gc.collect()
    assert not any("_call_impl" in vars(module) for module in model.modules())
