import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import frostline as fl
from frostline.fast.kernels import tiles, winograd
from tests.fast.test_fast_path import Kernels
from tests.support import TRAIN_ALL, assert_near, scramble


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("side", tiles.POINTS)
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 1), (2, 5, 7, 7), (3, 70, 13, 6), (1, 3, 8, 17), (2, 9, 61, 75), (25, 8, 15, 15)],
)
def test_values_and_gradients_against_float64(shape, side, layout, monkeypatch):
    monkeypatch.setattr(winograd, "_BAND_BYTES", 0)
    monkeypatch.setattr(winograd, "_CHUNK_BYTES", 0)
    x = torch.randn(shape).contiguous(memory_format=layout)
    ours = [t.requires_grad_() for t in (x, torch.randn(131, shape[1], 3, 3), torch.randn(131))]
    exact = [t.detach().double().requires_grad_() for t in ours]
    transformed = winograd.transform(ours[1], side)
    got, want = (
        winograd.WinogradConvolution.apply(*ours, transformed, False),
        F.conv2d(*exact, padding=1),
    )
    grad = torch.randn_like(got)
    assert_near(got, want, 5e-5)
    wanted = torch.autograd.grad(want, exact, grad.double())
    for found, right in zip(torch.autograd.grad(got, ours, grad), wanted, strict=True):
        assert_near(found, right, 5e-5)


@pytest.mark.parametrize("use", ["plain", "checkpoint", "second order"])
def test_wide_layers_take_it_and_agree_with_pytorch(use):
    def block():
        return nn.Sequential(nn.Conv2d(256, 256, 3, padding=1), nn.BatchNorm2d(256), nn.SiLU(True))

    model, x = scramble(nn.Sequential(block(), block(), block())), torch.randn(16, 256, 7, 8)
    twin = copy.deepcopy(model)
    twin[0].eval()
    if use == "checkpoint":
        model.forward = lambda x: checkpoint(model[1:], model[0](x), use_reentrant=False)
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("0")])
    with Kernels() as ran:
        got = engine(x)
    assert len(ran.having("convolution")) == (2 if use == "checkpoint" else 0)
    want = twin(x)
    assert_near(got, want, 1e-4)
    assert got.stride() == want.stride()
    losses = [out.sin().sum() for out in (got, want)]
    if use == "second order":
        losses = [
            torch.autograd.grad(loss, m[1][0].weight, create_graph=True)[0].square().sum()
            for loss, m in zip(losses, (model, twin), strict=True)
        ]
    engine.backward(losses[0])
    losses[1].backward()
    for index in (1, 2):
        assert_near(model[index][0].weight.grad, twin[index][0].weight.grad, 2e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("arguments", "options", "sides"),
    [
        ((256, 300, 1), {"bias": False}, (5, 7)),
        ((256, 300, 1), {"stride": 2}, (5, 7)),
        ((256, 300, 1), {"stride": (1, 3)}, (5, 7)),
        ((128, 130, 3), {"padding": 1}, (3, 5)),
        ((128, 130, 3), {"padding": 1, "stride": 2}, (8, 5)),
    ],
)
def test_wide_layers_on_small_maps_are_one_product(arguments, options, sides, layout):
    model = nn.Sequential(nn.Conv2d(*arguments, **options), nn.SiLU(True), nn.Dropout())
    twin = copy.deepcopy(model).eval()
    x = torch.randn(3, arguments[0], *sides).contiguous(memory_format=layout).requires_grad_()
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("2")])
    with Kernels() as ran:
        got = engine(x)
    want = twin(x)
    assert not ran.having("convolution")
    assert got.stride() == want.stride()
    assert_near(got, want)
    ours = torch.autograd.grad(got.square().sum(), [x, *model.parameters()])
    wanted = torch.autograd.grad(want.square().sum(), [x, *twin.parameters()])
    for found, right in zip(ours, wanted, strict=True):
        assert_near(found, right)


def test_weights_are_transformed_once_an_update_and_follow_any_write():
    model, x = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1)), torch.randn(8, 64, 16, 16)
    engine = fl.Engine(model, [TRAIN_ALL])
    with mock.patch.object(winograd, "transform", wraps=winograd.transform) as transform:
        for _ in range(2):
            for _ in range(3):
                engine.backward(engine(x).square().mean())
            engine.step()
        assert transform.call_count == 2
    engine(x)
    model[0].weight.data.neg_()
    assert_near(engine(x), model(x), 5e-5)
