"""Count the work that the engine adds to a step, and check the short ways round it."""

from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import frostline as fl
from frostline.engine import small_convolutions
from frostline.engine.interceptor import Interceptor
from frostline.engine.modes import Modes
from frostline.engine.watch import TensorWatch
from frostline.fast.trace import Trace
from frostline.plan.members import Members
from tests.support import batches, changed, net, state, train

DEFAULT_LEAST_PRODUCTS = small_convolutions.LEAST_PRODUCTS


class Residual(nn.Linear):
    def forward(self, x):
        return x + F.relu(super().forward(x))


def stock():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 4))


def engine_of(model, *frozen, **options):
    freezes = [fl.Freeze(*frozen)] if frozen else []
    return fl.Engine(model, [*freezes, fl.Optimize("*", fl.SGD(lr=0.1, momentum=0.9))], **options)


def step(engine):
    engine.backward(engine(torch.randn(8, 4)).square().mean())
    engine.step()


@pytest.fixture
def count(monkeypatch):
    """Return a function that counts the calls of some methods from then on, by their names."""
    calls = Counter()

    def counting(owner, name):
        method = getattr(owner, name)

        def counted(*args, **kwargs):
            calls[name] += 1
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    def start(**owners):
        for name, owner in owners.items():
            counting(owner, name)
        return calls

    return start


@pytest.mark.parametrize("depth", [2, 10])
@pytest.mark.parametrize(("frozen", "places"), [((), 0), (("0",), 6)])
def test_the_passes_over_the_tensors_in_a_step(count, depth, frozen, places):
    """Flags and members are read on entering each of the three calls. Frozen tensors' places are
    read there too, after the forward and the backward pass, and before their checksums."""
    engine = engine_of(nn.Sequential(*(Residual(4, 4) for _ in range(depth))), *frozen)
    step(engine)
    calls = count(_is_in_place=TensorWatch, changed_flags=Modes, are_unchanged=Members)
    count(_start=TensorWatch, _offer=Interceptor, step=torch.optim.SGD)
    count(_read_layouts=TensorWatch, _have_same_entries=Members)
    step(engine)
    assert calls == Counter(_is_in_place=places, changed_flags=3, are_unchanged=3)


@pytest.mark.parametrize(("fast", "passes"), [(True, 0), (False, 1)])
def test_stock_layers_are_not_intercepted(count, fast, passes):
    engine = engine_of(model := stock(), "0", "1", fast=fast)
    calls, before = count(__enter__=Interceptor), state(model)
    step(engine)
    assert calls["__enter__"] == passes
    assert changed(model, before) == {"3.weight", "3.bias"}


def writing(model):
    def write(*_):
        model[0].weight.data.add_(1)

    return write


def own_forward(model, patch, target):
    def forward(*args):
        writing(model)()
        return args[-1]

    patch.setattr(target, "forward", forward)


def other_class(model, patch):
    model[2].__class__ = type("Writing", (nn.ReLU,), {})
    own_forward(model, patch, type(model[2]))


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: model[2].register_forward_hook(writing(model)),
        lambda model, _: model.register_forward_pre_hook(writing(model)),
        lambda model, _: register_module_forward_hook(writing(model)),
        lambda model, patch: own_forward(model, patch, model[2]),
        lambda model, patch: own_forward(model, patch, nn.ReLU),
        other_class,
    ],
    ids=["hook", "pre-hook", "global hook", "instance", "class", "other class"],
)
def test_code_that_is_added_to_stock_layers_later_is_guarded(monkeypatch, change):
    engine = engine_of(model := stock(), "0", "1")
    step(engine)
    before = state(model)
    with change(model, monkeypatch) or nullcontext():
        step(engine)
    assert changed(model, before) == {"3.weight", "3.bias"}
    engine.check()


def test_stock_layers_cannot_write_to_frozen_memory_through_their_input():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.Linear(4, 4))
    engine, before = engine_of(model, "1"), state(model)
    assert (model[1].weight < 0).any()
    engine(model[1].weight.data)
    assert not changed(model, before)


def test_stock_layers_cannot_write_to_frozen_memory_through_their_statistics():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4))
    engine = engine_of(model, "0")
    model[1].running_mean = model[0].running_mean.view(4)
    engine(torch.randn(8, 4))
    assert not model[0].running_mean.any()


def test_reading_calls_after_a_write_get_the_written_values_in_the_backward_pass():
    class Doubling(nn.Linear):
        def forward(self, x):
            x = x.tanh()
            self.weight.data.mul_(2)
            return super().forward(x)

    model = nn.Sequential(nn.Linear(4, 4), Doubling(4, 4))
    engine, x = engine_of(model, "1"), torch.randn(8, 4, requires_grad=True)
    engine.backward(engine(x).sum())
    (want,) = torch.autograd.grad(F.linear(model[0](x).tanh(), 2 * model[1].weight).sum(), x)
    assert torch.equal(x.grad, want)


def test_small_convolutions_run_as_written_and_explain_says_so(count, monkeypatch):
    monkeypatch.setattr(small_convolutions, "LEAST_PRODUCTS", DEFAULT_LEAST_PRODUCTS)
    models = net(), net()
    models[1].load_state_dict(models[0].state_dict())
    engine, calls = engine_of(models[0], "stem", "body"), count(_add=Trace)
    train(engine, batches(3))
    train(engine_of(models[1], "stem", "body", fast=False), batches(3))
    assert not calls
    assert state(models[0]) == state(models[1])
    assert "too small for the fast path" in engine.explain()
    engine(torch.randn(4, 3, 160, 160))
    assert calls["_add"]
    assert "too small for the fast path" not in engine.explain()


def test_small_convolutions_are_still_cached(count, monkeypatch):
    monkeypatch.setattr(small_convolutions, "LEAST_PRODUCTS", DEFAULT_LEAST_PRODUCTS)
    calls = count(_add=Trace)
    train(engine_of(net(), "stem", cache="memory"), batches(1))
    assert calls["_add"]
