"""Whatever the fast path does not know gives what plain PyTorch gives."""

import copy
import inspect
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import frostline as fl
from frostline.fast.channels_last_tensor import mark, unmark
from frostline.fast.rows.unseen import computing_for_opaque_calls
from tests.support import TRAIN_ALL, assert_near

pytestmark = pytest.mark.filterwarnings(r"ignore:`torch\.jit\.\w+` is")
PLANS = {"frozen": [fl.Freeze("conv")], "training": []}


def flat(y: torch.Tensor) -> torch.Tensor:
    return y.view(y.size(0), -1)


def doubled_in_place(y: torch.Tensor) -> torch.Tensor:
    y.view(-1).mul_(2)
    return y


def in_thread(function, y):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, y).result()


def in_many_threads(y):
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(flat, y) for _ in range(3)]
        return flat(y.tanh()) + sum(future.result() for future in waiting)


def tangent(function, y):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(y, y.detach().cos()))).tangent


def selectively(y):
    keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mul.Tensor])
    return checkpoint(lambda z: (flat(z) * 2).sin(), y, use_reentrant=False, context_fn=keep)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda context, y: 2 * flat(y).view(y.shape))
    backward = staticmethod(lambda context, gradient: 2 * gradient)


USES = {
    "script": lambda y: torch.jit.script(flat)(y),
    "script that writes": lambda y: torch.jit.script(doubled_in_place)(y + 1),
    "trace": lambda y: torch.jit.trace(flat, torch.ones(2, 2))(y),
    "vmap": torch.vmap(lambda y: y.view(-1)),
    "vmap over channels": torch.vmap(lambda y: y.sin(), in_dims=1, out_dims=1),
    "jvp": lambda y: torch.func.jvp(lambda z: flat(z).sin(), (y,), (y,))[1],
    "grad": torch.func.grad(lambda y: flat(y).sin().sum()),
    "vjp": lambda y: torch.func.vjp(torch.sin, y)[1](y)[0],
    "functionalize": torch.func.functionalize(lambda y: flat(y).sin()),
    "dual": partial(tangent, lambda y: flat(y).sin()),
    "thread": partial(in_thread, flat),
    "numpy in a thread": lambda y: y * in_thread(lambda z: float(z.detach().numpy().max()), y),
    "list in a thread": lambda y: y * in_thread(lambda z: z.tolist()[1][2][3][4] + 1, y),
    "many threads": in_many_threads,
    "compiled": lambda y: torch.compile(flat, backend="eager")(y),
    "compiled, after a product": lambda y: torch.compile(lambda z: flat(z * 2), backend="eager")(y),
    "selective checkpoint": selectively,
    "autograd function": Doubling.apply,
}


class Net(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.conv, self.scale, self.use = nn.Conv2d(8, 8, 3, padding=1), nn.PReLU(), use

    def forward(self, x):
        return self.scale(self.use(self.conv(x).relu()) - 0.5)


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # The compiler reads it.
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("use", USES)
def test_a_convolutions_result_is_an_ordinary_tensor_to_any_code(use, plan):
    model, x = Net(USES[use]), torch.randn(4, 8, 64, 64)
    twin = copy.deepcopy(model)
    engine = fl.Engine(model, [TRAIN_ALL, *PLANS[plan]])
    got, want = engine(x), twin(x)
    assert type(got) is torch.Tensor
    assert_near(got, want, 1e-4)
    engine.backward(got.square().mean())
    want.square().mean().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        if ours.requires_grad:
            assert_near(ours.grad, theirs.grad, 1e-3)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.wide = nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1)

    def forward(self, x):
        return self.conv(x).relu() + self.wide(x)


def second_derivative(run, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)[0]


def traced(run, x):
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        return torch.jit.trace(lambda z: run(z), x + 1, check_trace=False)(x)


AROUND = {
    "dual": tangent,
    "jvp": lambda run, x: torch.func.jvp(run, (x,), (x.cos(),))[1],
    "vmap": lambda run, x: torch.vmap(run)(x[:, None]),
    "grad": lambda run, x: torch.func.grad(lambda z: run(z).square().sum())(x),
    "second derivative": second_derivative,
}


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("transform", AROUND)
def test_transforms_around_the_engine(transform, plan):
    model, x = Branches(), torch.randn(32, 64, 8, 8)
    want = AROUND[transform](copy.deepcopy(model), x)
    assert_near(AROUND[transform](fl.Engine(model, [TRAIN_ALL, *PLANS[plan]]), x), want, 1e-3)


def test_a_trace_of_the_engine_records_the_frozen_layers():
    model, x = Branches(), torch.randn(2, 64, 8, 8)
    engine = fl.Engine(model, [fl.Freeze("*")])
    assert_near(traced(engine, x), model(x))


class Swapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 4, 3)
        self.kernels = list(torch.randn(3, 4, 3, 3, 3))

    def forward(self, x, first):
        total = self.conv(x)
        for kernel in self.kernels[first:]:
            self.conv.weight.data = kernel
            total = total + self.conv(x).relu()
        return total + self.conv(self.stem(x))


@pytest.mark.parametrize("cache", [None, "memory"])
def test_a_forward_pass_that_points_a_frozen_layer_at_other_kernels(cache):
    model, x = Swapping(), torch.randn(2, 3, 8, 8)
    start = copy.deepcopy(model)
    engine = fl.Engine(model, [fl.Optimize("*", fl.SGD(lr=0)), fl.Freeze("conv")], cache=cache)
    for first in (0, 1, 2, 3):
        twin = copy.deepcopy(start)
        got, want = engine(x, first), twin(x, first)
        assert_near(got, want)
        engine.backward(got.square().sum())
        want.square().sum().backward()
        assert_near(model.stem.weight.grad, twin.stem.weight.grad)
        engine.step()
    assert torch.equal(model.conv.weight, start.conv.weight)


@pytest.mark.parametrize("how", ["same address", "other offset", "other strides"])
def test_new_data_between_passes_is_followed_wherever_it_lies(how):
    model, x = nn.Sequential(nn.Conv2d(3, 3, 3)), torch.randn(2, 3, 8, 8)
    weight, bank = model[0].weight, torch.randn(2, 3, 3, 3, 3)
    weight.data = bank[0].clone() if how == "same address" else bank[0]
    engine = fl.Engine(model, [fl.Freeze("0")])
    engine(x).sum()
    if how == "same address":
        for _ in range(2):
            weight.data = weight.data * 2
    else:
        weight.data = bank[1] if how == "other offset" else bank[0].transpose(0, 1)
    assert_near(engine(x), F.conv2d(x, weight, model[0].bias))
    engine.check()


@pytest.mark.parametrize("norm", [nn.GroupNorm(8, 8), nn.GroupNorm(1, 8)])
def test_the_cache_leaves_a_layer_alone_that_cannot_take_one_sample(norm):
    nn.init.normal_(norm.bias)
    model = nn.Sequential(nn.Sequential(nn.Conv2d(3, 8, 4), norm, nn.Flatten()), nn.Linear(8, 2))
    x = torch.randn(4, 3, 4, 4)
    want = model(x)
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("0")], cache="memory")
    for _ in range(2):
        assert_near(engine(x), want, 1e-3)


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.stem, self.encoder = nn.Linear(16, 16), nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(16, 3)

    def forward(self, x, padding):
        return self.head(self.encoder(self.stem(x), src_key_padding_mask=padding).mean(1))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("frozen", [(), ("encoder",), ("encoder.layers.0",)])
@pytest.mark.parametrize("training", [True, False])
def test_an_encoder_treats_padding_as_it_would_unfrozen(frozen, training):
    model, x = Padded(), torch.randn(3, 6, 16)
    padding = torch.arange(6) >= torch.tensor([[6], [4], [2]])
    twin = copy.deepcopy(model).train(training)
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("stem", *frozen)]).train(training)
    with torch.set_grad_enabled(training):
        for run in (engine, model):
            assert_near(run(x, padding), twin(x, padding))


def test_scripts_stay_watched_if_the_first_conversion_was_in_a_pass_on_rows(monkeypatch):
    script, kind = torch.jit.trace(flat, torch.ones(2, 2, 2, 2)), torch.jit.ScriptFunction
    monkeypatch.setattr(kind, "__call__", inspect.unwrap(kind.__call__))
    with computing_for_opaque_calls():
        mark(torch.ones(1), unmark)
    mark(images := torch.ones(2, 2, 2, 2), unmark)
    script(images)
    assert type(images) is torch.Tensor
