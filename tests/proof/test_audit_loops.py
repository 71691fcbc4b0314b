"""Loops whose optimizers and gradients are handled in less usual ways."""

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

import frostline as fl
from frostline.proof.audit.tensors import overlap

STATISTICS = {f"0.1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")}


def net():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)), nn.Linear(8, 2))


def mlp():
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))


def loop(model, optimizer, updates, passes=1, run=None):
    for _ in range(updates):
        optimizer.zero_grad()
        for _ in range(passes):
            ((run or model)(torch.randn(2, 4)) - torch.randn(2, 2)).square().sum().backward()
        optimizer.step()


def causes(found):
    return {finding.cause for finding in found.warnings}


def test_restoring_weights_at_the_end_hides_nothing():
    model = net()
    with fl.audit(model) as found:
        loop(model, SGD(model[1].parameters(), 0.1), 3)
        model.load_state_dict(model.state_dict())
    assert (set(found.leaks), causes(found)) == (STATISTICS, {"batch", "no_optimizer"})


def test_gradients_from_autograd_grad_are_not_masked():
    model = mlp()
    parameters, optimizer = list(model.parameters()), Adam(model.parameters())
    with fl.audit(model) as found:
        for _ in range(4):
            gradients = torch.autograd.grad(model(torch.randn(2, 4)).sum(), parameters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
    assert not found.leaks and not found.warnings


def test_clamped_gradients_that_cancel_are_not_masked_but_a_mask_is():
    model = mlp()
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    optimizer = Adam(model.parameters())
    with fl.audit(model) as found:
        loop(model, optimizer, 4, passes=2)
    assert not found.leaks and not found.warnings
    model[2].weight.register_hook(lambda gradient: gradient * torch.tensor([[0], [1]]))
    with fl.audit(model) as found:
        loop(model, optimizer, 4, passes=2)
    assert set(found.leaks) == {"2.weight"}


def test_an_optimizer_that_was_replaced_and_lives_on_hides_nothing():
    model = net()
    with fl.audit(model) as found:
        loop(model, old := Adam(model.parameters()), 2)
        loop(model, Adam(model[1].parameters()), 5)
    assert old.state and set(found.leaks) == STATISTICS


@pytest.mark.parametrize("turns", [1, 3])
def test_a_wide_and_a_narrow_optimizer_may_take_turns(turns):
    model = net()
    wide, narrow = Adam(model.parameters()), Adam(model[1].parameters())
    with fl.audit(model) as found:
        for _ in range(3):
            loop(model, wide, 1)
            loop(model, narrow, turns)
    assert not found.leaks and not found.warnings


def test_an_optimizer_that_holds_only_a_replaced_head():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = Adam(model[2].parameters())
    model[2] = nn.Linear(32, 2)
    with fl.audit(model) as found:
        loop(model, optimizer, 2)
    assert {(w.name, w.cause) for w in found.warnings} == {
        ("2.weight", "no_optimizer"),
        ("2.bias", "no_optimizer"),
    }


def test_a_detached_trunk_normalises_by_the_batch():
    model = net()
    with fl.audit(model) as found:
        loop(model, Adam(model.parameters()), 3, run=lambda x: model[1](model[0](x).detach()))
    assert (set(found.leaks), causes(found)) == (STATISTICS, {"batch"})


def test_a_strided_view_overlaps_what_it_reaches():
    whole = torch.zeros(4, 4)
    assert overlap(whole[:, 0], whole[3]) and not overlap(whole[0], whole[3])
