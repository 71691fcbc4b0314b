"""What a thawed tensor goes on with, and the ready-made schedules."""

import copy

import pytest
import torch
from torch import nn

import frostline as fl
from tests.support import TRAIN_ALL, batches, changed, net, oracle_train, state, train


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_thaw_against_adam_by_hand(reset, warmup, by_hand, tmp_path):
    model = net()
    twin = copy.deepcopy(model)
    rules = [fl.Optimize("*", fl.Adam(lr=0.01)), fl.OnThaw("*", reset=reset, warmup_steps=warmup)]
    rules += [] if by_hand else [fl.Freeze("body", since=2, until=5)]
    engine = fl.Engine(model, rules, fast=False)
    rest = [p for name, p in twin.named_parameters() if not name.startswith("body")]
    oracle = torch.optim.Adam([{"params": twin.body.parameters()}, {"params": rest}], lr=0.01)
    for step, batch in enumerate(batches(10)):
        if by_hand and step in (2, 5):
            (engine.freeze if step == 2 else engine.unfreeze)("body")
        if step in (5, 6):
            engine.save(tmp_path / "saved")
            engine = fl.Engine(net(), rules, fast=False)
            engine.load(tmp_path / "saved")
        train(engine, [batch])
        twin.body.requires_grad_(not 2 <= step < 5).train(not 2 <= step < 5)
        for parameter in twin.body.parameters() if reset and step == 5 else ():
            del oracle.state[parameter]
        if warmup and step >= 5:
            oracle.param_groups[0]["lr"] = 0.01 * min(1, (step - 4) / warmup)
        oracle_train(twin, oracle, [batch])
        assert state(engine.model) == state(twin), step
    assert engine._updater.state()["body.0.weight"]["step"] == (5 if reset else 7)


def test_what_has_never_trained_holds_no_optimizer_memory():
    rules = [fl.Optimize("*", fl.Adam()), fl.Freeze("stem", "body", "neck", until=2)]
    engine = fl.Engine(net(), rules)
    train(engine, batches(2))
    assert engine._updater.state().keys() == {"head.weight", "head.bias"}


def test_a_phase_is_no_thaw():
    phases = [fl.Phase("all", "*"), fl.Phase("head", "head")]
    engines = [fl.Engine(net(), [TRAIN_ALL, phases])]
    rule = fl.OnThaw("*", reset=True, warmup_steps=9)
    engines.append(fl.Engine(copy.deepcopy(engines[0].model), [TRAIN_ALL, phases, rule]))
    for engine in engines:
        for name, batch in zip(["all", "head", "all"], batches(3), strict=True):
            with engine.phase(name):
                train(engine, [batch])
    assert state(engines[0].model) == state(engines[1].model)


def moved_at_each_step(rules, steps):
    model = net()
    engine = fl.Engine(model, [rules, TRAIN_ALL])
    for batch in batches(steps):
        before = state(model)
        train(engine, [batch])
        yield changed(model, before)


@pytest.mark.parametrize(
    ("schedule", "lowest"),
    [(fl.thaw_top_down, [3, 3, 2, 2, 1, 1, 0]), (fl.freeze_bottom_up, [0, 0, 1, 1, 2, 2, 3])],
)
def test_stages(schedule, lowest):
    stages = ["stem", "body", "neck", "head"]
    moved = moved_at_each_step(schedule(*stages[:3], every=2), len(lowest))
    for names, first in zip(moved, lowest, strict=True):
        assert {name.partition(".")[0] for name in names} == set(stages[first:])


def test_only_norms_and_only_biases():
    names, model = state(net()).keys(), net()
    norms = {
        n for n in names if isinstance(model.get_submodule(n.rpartition(".")[0]), nn.BatchNorm2d)
    }
    assert next(moved_at_each_step(fl.only_norms(), 1)) == norms
    assert next(moved_at_each_step(fl.only_norms("head"), 1)) == norms | {
        "head.weight",
        "head.bias",
    }
    assert next(moved_at_each_step(fl.only_biases(), 1)) == {n for n in names if n.endswith("bias")}


@pytest.mark.parametrize(
    "make",
    [
        lambda: fl.thaw_top_down(every=0),
        lambda: fl.freeze_bottom_up("stem", every=0),
        lambda: fl.OnThaw("*", warmup_steps=-1),
        lambda: fl.Engine(net(), [TRAIN_ALL, fl.OnThaw("pool")]),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(fl.FrostlineError):
        make()
