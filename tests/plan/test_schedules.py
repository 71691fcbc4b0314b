"""Schedules, against PyTorch's schedulers and closed forms."""

import math

import pytest
import torch
from torch.optim import lr_scheduler as theirs

import frostline as fl
from frostline import schedules as ours


def warmed(optimizer):
    parts = [
        theirs.LinearLR(optimizer, 0.1, total_iters=5),
        theirs.CosineAnnealingLR(optimizer, 35),
    ]
    return theirs.SequentialLR(optimizer, parts, [5])


@pytest.mark.parametrize(
    ("schedule", "make"),
    [
        (ours.fixed(0.5), lambda o: theirs.LambdaLR(o, lambda _: 1)),
        (ours.step(0.5, 7, 0.3), lambda o: theirs.StepLR(o, 7, 0.3)),
        (ours.multistep(0.5, [3, 20]), lambda o: theirs.MultiStepLR(o, [3, 20])),
        (ours.exp(0.5, 0.9), lambda o: theirs.ExponentialLR(o, 0.9)),
        (ours.inv(0.5, 0.1, 0.75), lambda o: theirs.LambdaLR(o, lambda t: (1 + t / 10) ** -0.75)),
        (ours.poly(0.5, 25, 0.9), lambda o: theirs.PolynomialLR(o, 25, 0.9)),
        (
            ours.sigmoid(0.5, 9, 2),
            lambda o: theirs.LambdaLR(o, lambda t: (1 - math.tanh(t - 9)) / 2),
        ),
        (ours.cosine(0.5, 40, 0.1), lambda o: theirs.CosineAnnealingLR(o, 40, 0.1)),
        (ours.restarts(0.5, 6), lambda o: theirs.CosineAnnealingWarmRestarts(o, 6)),
        (ours.restarts(0.5, 4, 2, 0.1), lambda o: theirs.CosineAnnealingWarmRestarts(o, 4, 2, 0.1)),
        (ours.one_cycle(0.5, 40), lambda o: theirs.OneCycleLR(o, 0.5, 40)),
        (ours.warm_up(ours.cosine(0.5, 35), 5, start=0.1), warmed),
    ],
)
def test_the_rates_are_pytorchs(schedule, make):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = make(optimizer)
    for step in range(40):
        assert schedule(step) == pytest.approx(scheduler.get_last_lr()[0], rel=1e-9, abs=1e-12)
        optimizer.step()
        scheduler.step()


def test_joined_schedules_each_start_at_their_beginning_and_ends_are_held():
    joined = fl.schedules.join(0.3, ours.exp(1, 0.5), ours.poly(1, 2), at=[2, 4])
    assert [joined(step) for step in range(8)] == [0.3, 0.3, 1, 0.5, 1, 0.5, 0, 0]
    assert (ours.cosine(1, 5, 0.2)(99), ours.one_cycle(1, 2, end=0.1)(99)) == (0.2, 0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ours.step(0.1, every=0),
        lambda: ours.multistep(0.1, [5, 5]),
        lambda: ours.multistep(0.1, 5),
        lambda: ours.cosine(-1, 10),
        lambda: ours.poly(0.1, 2.5),
        lambda: ours.one_cycle(0.1, 10, rise=2),
        lambda: ours.join(0.1, 0.2, at=[]),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(fl.FrostlineError):
        make()
