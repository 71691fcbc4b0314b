"""A later change of `requires_grad` is followed or refused, and never undone in silence."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import frostline as fl
from tests.support import (
    TRAIN_ALL,
    batches,
    changed,
    net,
    oracle_optimizer,
    oracle_train,
    state,
    train,
)


def test_flags_thaw_and_freeze_as_in_plain_pytorch_with_matching_modes():
    model, data = net(), batches(2)
    model.stem.requires_grad_(False)
    twin = copy.deepcopy(model)
    engine, optimizer = fl.Engine(model, [TRAIN_ALL], fast=False), oracle_optimizer(twin)
    for part, trains in (("stem", False), ("stem", True), ("body", False), ("body", True)):
        model.get_submodule(part).requires_grad_(trains)
        twin.get_submodule(part).requires_grad_(trains).train(trains)
        train(engine, data)
        oracle_train(twin, optimizer, data)
        assert state(model) == state(twin)


def test_what_a_flag_freezes_later_is_in_the_ledger_and_stays_so_after_close():
    engine = fl.Engine(model := net(), [TRAIN_ALL])
    model.body.requires_grad_(False)
    train(engine, batches(1))
    model.body[0].weight.data += 1
    with pytest.raises(fl.FrozenChangedError, match="requires_grad=False"):
        engine.check()
    model.neck.requires_grad_(False)
    engine.close()
    assert [part[0].weight.requires_grad for part in model[:3]] == [True, False, False]


def test_a_phase_does_not_set_a_flag_that_the_user_cleared():
    engine = fl.Engine(model := net(), [TRAIN_ALL, fl.Phase("head", "head")])
    model.body.requires_grad_(False)
    before = state(model.body)
    with engine.phase("head"):
        train(engine, batches(1))
    train(engine, batches(1))
    assert not changed(model.body, before)


def test_clearing_a_flag_takes_back_unfreeze():
    engine = fl.Engine(model := net(), [TRAIN_ALL, fl.Freeze("body")])
    engine.unfreeze("body")
    model.body.requires_grad_(False)
    before = state(model.body)
    train(engine, batches(1))
    assert not changed(model.body, before)


def test_a_flag_that_is_cleared_for_a_reference_pass_loses_no_gradient():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(3, 4)
    twin = copy.deepcopy(model)
    engines = [fl.Engine(one, [TRAIN_ALL]) for one in (model, twin)]
    for engine in engines:
        for scale in (1, 2):
            engine.backward(engine(scale * x).sum())
            if engine.model is model:
                model[0].requires_grad_(False)
                engine(x)
                model[0].requires_grad_(True)
        engine.step()
    assert state(model) == state(twin)


def test_a_flag_with_no_optimizer_behind_it_gets_a_warning():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))
    engine = fl.Engine(model, [fl.Optimize("1", fl.SGD())])
    model.requires_grad_(True)
    with pytest.warns(fl.FrostlineWarning, match=r"0\.weight, 0\.bias, which stays frozen.*optim"):
        engine(torch.randn(3, 4))


@pytest.mark.parametrize("way", ["flag", "call"])
def test_a_run_that_is_thawed_by_hand_verifies_and_resumes(tmp_path, cli, way):
    def run(out, steps):
        torch.manual_seed(0)
        model = net()
        model.stem.requires_grad_(False)

        def validate(engine):
            if engine.steps == 2:
                model.stem.requires_grad_(True) if way == "flag" else engine.unfreeze("stem")
            return {}

        how = {"validate": validate, "validate_every": 2, "resume": True, "progress": False}
        fl.fit(model, [TRAIN_ALL], batches(3), F.cross_entropy, steps=steps, out=out, **how)
        return state(model)

    start = run(tmp_path / "parts", 2)
    run(tmp_path / "parts", 3)
    end = run(tmp_path / "parts", 5)
    assert end == run(tmp_path / "whole", 5)
    assert end["stem.0.weight"] != start["stem.0.weight"]
    assert [cli("verify", tmp_path / name).status for name in ("parts", "whole")] == [0, 0]


def test_a_parameter_that_changes_its_shape_under_the_optimizer_is_refused():
    engine = fl.Engine(table := nn.Embedding(4, 2), [fl.Optimize("*", fl.Adam())])
    for rows in (4, 6):
        table.weight.data = torch.randn(rows, 2)
        if rows == 6:
            with pytest.raises(fl.FrostlineError, match=r"weight.*\[4, 2\].*\[6, 2\].*new Engine"):
                engine.backward(engine(torch.arange(4)).sum())
                engine.step()
        else:
            engine.backward(engine(torch.arange(4)).sum())
            engine.step()


class Reentrant(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block, self.head = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(checkpoint(self.block, self.stem(x), use_reentrant=True))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(("since", "steps"), [(0, 2), (0, 12), (3, 20)])
def test_what_is_set_to_train_and_gets_no_gradient_is_named_once(since, steps):
    data, rules = (
        [(torch.randn(3, 4), torch.randn(3, 1))],
        [TRAIN_ALL, fl.Freeze("stem", since=since)],
    )
    with pytest.warns(fl.FrostlineWarning) as told:
        fl.fit(Reentrant(), rules, data, F.mse_loss, steps=steps, progress=False)
    (message,) = [str(one.message) for one in told if one.category is fl.FrostlineWarning]
    assert message.startswith("block.bias, block.weight is set to train")
    assert "use_reentrant=False" in message


@pytest.mark.parametrize(
    "rule", [fl.Freeze("0", "2"), fl.Freeze("0", "2", since=3), fl.Freeze("0", "2", rows=[0])]
)
def test_a_thaw_by_hand_of_tied_names_and_rows_is_no_departure_from_the_plan(tmp_path, cli, rule):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(3, 4)
    model[2].weight = model[0].weight

    def validate(engine):
        engine.unfreeze("0", "2")
        return {}

    how = {"validate": validate, "validate_every": 2, "out": tmp_path, "progress": False}
    fl.fit(model, [TRAIN_ALL, rule], [(x, x)], F.mse_loss, steps=5, **how)
    assert cli("verify", tmp_path, "--json").data["ok"]


@pytest.mark.parametrize("found", [True, False])
def test_a_gradient_that_a_cleared_flag_drops_is_named(found):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(3, 4)
    model[1].requires_grad_(found)
    engine, before = fl.Engine(model, [TRAIN_ALL]), state(model[1])

    def two_batches():
        for trains in (True, False):
            model[1].requires_grad_(trains)
            engine.backward(engine(x).sum())

    two_batches()
    with pytest.warns(fl.FrostlineWarning, match=r"drops the gradient of 1\.bias, 1\.weight"):
        engine.step()
    assert not changed(model[1], before)
    two_batches()
    model[1].requires_grad_(True)
    engine.step()
    assert changed(model[1], before) == {"weight", "bias"}
