"""Narrow trainable layers run channels-last, and no code of the user's can tell."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import frostline as fl
from frostline.nn.samples import add_to, take
from tests.support import TRAIN_ALL, assert_near

X = torch.randn(8, 4, 64, 64, generator=torch.Generator().manual_seed(0))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x.view(-1) * 2).view(x.shape)

    @staticmethod
    def backward(ctx, grad):
        return grad.view(-1).view(grad.shape) * 2


def through_a_view(model, y):
    y[:, :2].mul_(3)
    y.view(len(y), -1)[:, ::5] = 0
    return model.second(y)


def kept_for_later(model, y):
    model.kept = y
    return model.second(y)


USES = {
    "view": lambda model, y: model.second(y).view(8, -1),
    "returned": lambda model, y: model.second(y) + y,
    "written through a view": through_a_view,
    "kept": kept_for_later,
    "dropout": lambda model, y: model.second(F.dropout(y)),
    "function": lambda model, y: model.second(Doubling.apply(y)),
    "mean": lambda model, y: y.relu().mean((2, 3)),
    "mean that keeps": lambda model, y: y * y.relu().mean(dim=[-2, -1], keepdim=True),
    "mean of rows": lambda model, y: y.relu().mean((1, 2)),
    "pooled to one": lambda model, y: F.adaptive_avg_pool2d(y, 1).relu_(),
    "pooled": lambda model, y: F.max_pool2d(y, 2, return_indices=True)[0],
    "with the user's layout": lambda model, y: X.contiguous(memory_format=torch.channels_last) + y,
    "added in place": lambda model, y: X.clone().add_(y),
    **{
        f"recomputed {kind}": lambda model, y, kind=kind: checkpoint(
            lambda v: model.second(v.relu().view(v.shape)).view(8, -1), y, use_reentrant=kind
        )
        for kind in (False, True)
    },
}


class Model(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
        self.second, self.idle, self.use = nn.Conv2d(4, 4, 3, padding=1), nn.Linear(1, 1), use
        self.kept = X

    def forward(self, x):
        return self.use(self, self.first(x))


class Convolutions(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.row_major = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution.default:
            self.row_major.append(args[0].is_contiguous())
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("use", USES)
def test_values_strides_and_gradients_are_plain_pytorchs(use):
    model = Model(USES[use])
    twin = copy.deepcopy(model)
    engine, seen = fl.Engine(model, [TRAIN_ALL, fl.Freeze("idle")]), Convolutions()
    torch.manual_seed(1)
    with seen:
        got = engine(X)
    torch.manual_seed(1)
    want = twin(X)
    assert not seen.row_major[0]
    assert (got.stride(), model.kept.stride()) == (want.stride(), twin.kept.stride())
    assert_near(got, want)
    engine.backward(got.sin().mean())
    want.sin().mean().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        if theirs.grad is not None:
            assert_near(ours.grad, theirs.grad, within=1e-3)


def test_gradients_that_the_user_asks_for_are_row_major_and_can_be_differentiated():
    model, x = Model(lambda model, y: kept_for_later(model, y) + y), X.clone().requires_grad_()
    twin, found = copy.deepcopy(model), []
    for run, one in ((fl.Engine(model, [TRAIN_ALL]), model), (twin, twin)):
        loss = run(x).sin().mean()
        assert torch.autograd.grad(loss, one.kept, retain_graph=True)[0].is_contiguous()
        gradients = torch.autograd.grad(loss, (x, one.second.weight), create_graph=True)
        sum(gradient.view(-1).norm() for gradient in gradients).backward()
        found.append(one.first[0].weight.grad)
    assert_near(*found, within=1e-3)


@pytest.mark.parametrize("per_sample", [False, True])
def test_stochastic_depth_stays_channels_last_and_agrees_with_the_plain_path(per_sample):
    blocks = (fl.Residual(nn.Conv2d(4, 4, 3, padding=1), None, 0.7, per_sample) for _ in range(6))
    model = nn.Sequential(nn.Conv2d(4, 4, 1), *blocks)
    engines = [fl.Engine(copy.deepcopy(model), [TRAIN_ALL], fast=fast) for fast in (True, False)]
    with Convolutions() as seen:
        got = engines[0](X)
    want = engines[1](X)
    assert len(seen.row_major) > 2
    assert not any(seen.row_major)
    assert got.is_contiguous()
    assert_near(got, want)
    for engine, output in zip(engines, (got, want), strict=True):
        engine.backward(output.sin().mean())
    assert_near(*(engine.model[0].weight.grad for engine in engines), within=1e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_taking_and_adding_samples_against_finite_differences(layout):
    x = torch.randn(3, 2, 2, 2, dtype=torch.float64).contiguous(memory_format=layout)
    rows = torch.tensor([0, 2])

    def residual(x):
        return add_to(x, rows, take(x, rows).sin(), 0.3)

    torch.testing.assert_close(residual(x), x.index_add(0, rows, x[rows].sin() / 0.3))
    assert torch.autograd.gradcheck(residual, x.requires_grad_())
    assert torch.autograd.gradgradcheck(residual, x)


def test_the_one_pass_sum_has_the_bytes_of_the_plain_one():
    x, y = X.clone().requires_grad_(), X.sin().requires_grad_()
    got, want = add_to(x, None, y, 0.73), x + y / 0.73
    assert torch.equal(got, want)
    assert all(map(torch.equal, *(torch.autograd.grad(z, (x, y), X) for z in (got, want))))


@pytest.mark.parametrize("channels", [3, 7, 12])
@pytest.mark.parametrize("padding", [0, 1])
def test_a_narrow_strided_projection_gets_the_right_weight_gradient(channels, padding):
    model = nn.Sequential(
        nn.Conv2d(4, channels, 3, padding=1), nn.Conv2d(channels, 16, 1, 2, padding)
    )
    twin, engine = copy.deepcopy(model).double(), fl.Engine(model, [TRAIN_ALL])
    engine.backward(engine(X).sin().sum())
    twin(X.double()).sin().sum().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, within=1e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("kind", ["live", "bare", "stored", "second order"])
def test_batch_norm_stays_accurate_on_flat_images(kind, layout):
    norm = nn.BatchNorm2d(8, affine=kind != "bare", track_running_stats=kind != "bare")
    model, x = (
        nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), norm),
        torch.full((16, 3, 130, 130), 0.9),
    )
    x[:, :, 9:40, 9:40] = torch.rand(16, 3, 31, 31)
    x = x.contiguous(memory_format=layout)
    twin, engine = copy.deepcopy(model).double(), fl.Engine(model, [TRAIN_ALL])
    for one in (model, twin):
        one[1].train(kind != "stored")
    exact = x.double().requires_grad_()
    got, want = engine(x.requires_grad_()), twin(exact)
    assert_near(got, want, 1e-4)
    assert got.is_contiguous(memory_format=layout)
    for output, images in ((got, x), (want, exact)):
        loss = (output - 1).pow(4).mean()
        if kind == "second order":
            loss = torch.autograd.grad(loss, images, create_graph=True)[0].square().sum()
        loss.backward()
    # A convolution's weight gradient is 1e-3 off on such images in plain PyTorch too.
    for ours, theirs in zip((x, *norm.parameters()), (exact, *twin[1].parameters()), strict=True):
        assert_near(ours.grad, theirs.grad, 1e-3)
    for ours, theirs in zip(model.buffers(), twin.buffers(), strict=True):
        assert_near(ours, theirs, 1e-4)


@pytest.mark.parametrize("kind", ["its own weights", "no gradient", "frozen", "small and grey"])
def test_batch_norm_stays_accurate_however_its_input_came_to_be_channels_last(kind):
    x = torch.full((7, 1, 130, 130) if kind == "small and grey" else (16, 3, 130, 130), 0.9)
    x[:, :, 9:40, 9:40].uniform_()
    model = nn.Sequential(nn.Conv2d(x.shape[1], 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 1, 1))
    twin = copy.deepcopy(model).double()
    want = twin(x.double())
    if kind == "its own weights":
        model.to(memory_format=torch.channels_last)
    else:
        x = x.to(memory_format=torch.channels_last)
    held = {"frozen": fl.Freeze("0", "1", stats="batch"), "no gradient": fl.Freeze("2")}
    engine = fl.Engine(model, [TRAIN_ALL, *([held[kind]] if kind in held else [])])
    with torch.set_grad_enabled(kind != "no gradient"):
        assert_near(engine(x), want, 2e-5)
    variance = torch.ones(8) if kind == "frozen" else twin[1].running_var
    assert_near(model[1].running_var, variance, 1e-6)
