"""New values in a frozen part are used, or refused clearly; never ignored."""

import copy

import pytest
import torch
from torch import nn

import frostline as fl
from tests.support import TRAIN_ALL, assert_near, batches, net, train

X = batches(1)[0][0]


@pytest.fixture
def engine():
    engine = fl.Engine(net(), [TRAIN_ALL, fl.Freeze("stem", "body", until=100)], probe=X)
    train(engine, batches(2))
    return engine


def events(engine):
    return [entry["event"] for entry in engine._integrity.ledger.entries]


def assert_current(engine):
    assert_near(engine.eval()(X), copy.deepcopy(engine.model)(X))
    engine.check()


@pytest.mark.parametrize(
    "write",
    [
        lambda model: model.load_state_dict(net().state_dict()),
        lambda model: model.body[1].reset_running_stats(),
        lambda model: model.state_dict()["stem.0.weight"].mul_(3),
        lambda model: setattr(model.stem[1], "running_var", torch.full((6,), 9.0)),
        lambda model: setattr(model.stem[0].weight, "data", torch.randn(6, 3, 3, 3)),
    ],
)
def test_tracked_writes_are_followed_and_recorded(engine, write):
    write(engine.model)
    assert_current(engine)
    assert events(engine) == ["start", "rewrite"]


def test_moving_the_model_to_another_type_is_followed():
    engine = fl.Engine(net(), [TRAIN_ALL, fl.Freeze("stem")]).eval()
    want = engine(X)
    engine.model.double()
    assert_near(engine(X.double()).float(), want)


def test_a_write_through_data_needs_refresh(engine):
    engine.model.stem[0].weight.data.mul_(3)
    engine.refresh()
    assert_current(engine)


@pytest.mark.parametrize("next_check", ["check", "save", "steps", "thaw"])
def test_otherwise_the_next_check_stops_the_run(engine, next_check, tmp_path):
    engine.model.body[1].running_mean.data.view(torch.int32)[0] ^= 1
    checks = {
        "check": engine.check,
        "save": lambda: engine.save(tmp_path / "a"),
        "steps": lambda: train(engine, batches(3)),
        "thaw": lambda: engine.unfreeze("body"),
    }
    with pytest.raises(fl.FrozenChangedError, match=r"body\.1\.running_mean.*engine\.refresh"):
        checks[next_check]()
    assert events(engine)[-1] == "breach"
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    "replace",
    [
        lambda model: model.load_state_dict(net().state_dict(), assign=True),
        lambda model: setattr(model, "head", nn.Linear(6, 3)),
    ],
)
def test_replaced_objects_are_refused(engine, replace):
    replace(engine.model)
    with pytest.raises(fl.FrostlineError, match="replaced by another object"):
        engine(X)


def test_the_probe_sees_a_function_change_that_the_bytes_hide(engine):
    engine.model.body[1].eps = 0.5
    with pytest.raises(fl.FrozenChangedError, match="module body no longer gives the same"):
        engine.check()
    engine.refresh()
    assert_current(engine)


def test_the_probe_is_not_upset_by_training_upstream_and_leaves_no_trace():
    model = net()
    model.stem.append(nn.Dropout())
    twin, results = copy.deepcopy(model), []
    for module, probe in ((model, X), (twin, None)):
        torch.manual_seed(3)
        engine = fl.Engine(module, [TRAIN_ALL, fl.Freeze("body")], probe=probe)
        for batch in batches(3):
            train(engine, [batch])
            engine.check()
        results.append(engine(X))
        assert ("body" in engine._integrity.ledger.entries[0].get("probe", ())) == (
            probe is not None
        )
    assert torch.equal(*results)


def test_weights_that_trained_in_between_are_folded_again():
    rules = [TRAIN_ALL, fl.Freeze("stem", when=lambda step: step % 2 == 0)]
    engine = fl.Engine(net(), rules)
    train(engine, batches(2))
    assert_current(engine)
