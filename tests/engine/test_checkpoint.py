import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import frostline as fl
from tests.support import TRAIN_ALL, batches, net, state, train

RULES = [fl.Optimize("*", fl.AdamW(0.01)), fl.Freeze("stem", since=1, until=4)]


def engine_with_dropout(rules=RULES):
    model = net()
    model.neck.append(nn.Dropout())
    return fl.Engine(model, rules)


@pytest.mark.parametrize("stop", [0, 2, 4])
def test_going_on_from_a_checkpoint_gives_the_same_bytes(tmp_path, stop):
    whole, data = engine_with_dropout(), batches(6)
    whole.freeze("body")
    train(whole, data[:stop])
    whole.save(tmp_path / "saved")
    train(whole, data[stop:])
    resumed = engine_with_dropout()
    train(resumed, data[:2])
    resumed.load(tmp_path / "saved")
    assert resumed.steps == stop
    train(resumed, data[stop:])
    assert state(resumed.model) == state(whole.model)


def flip_last_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "rules", "message"),
    [
        (flip_last_bit, RULES, "does not match its digest"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), RULES, "not a whole"),
        (lambda path: path.unlink(), RULES, "does not exist"),
        (lambda path: save_file({"a": torch.ones(1)}, path), RULES, "not a frostline checkpoint"),
        (lambda path: save_file({}, path, {"frostline": '{"format": 99}'}), RULES, "Upgrade"),
        (lambda path: fl.Engine(net()[:-1], RULES).save(path), RULES, "another network: head"),
        (lambda path: None, [TRAIN_ALL, RULES[1]], "optimizer AdamW, but now has SGD"),
        (lambda path: None, RULES[:1], "whether stem.0.bias"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(tmp_path, damage, rules, message):
    first = engine_with_dropout()
    train(first, batches(2))
    first.save(tmp_path / "saved")
    damage(tmp_path / "saved")
    second = engine_with_dropout(rules)
    before = state(second.model)
    with pytest.raises(fl.FrostlineError, match=message):
        second.load(tmp_path / "saved")
    assert (state(second.model), second.steps) == (before, 0)


def test_saving_in_the_middle_of_an_update_is_refused(tmp_path):
    engine = engine_with_dropout()
    engine.backward(engine(batches(1)[0][0]).sum())
    with pytest.raises(fl.FrostlineError, match=r"Call step\(\) first"):
        engine.save(tmp_path / "saved")


def test_extra_state_is_not_lost_in_silence(tmp_path):
    class Keeper(nn.Linear):
        def get_extra_state(self):
            return 3

    with pytest.warns(fl.FrostlineWarning, match="get_extra_state"):
        fl.Engine(Keeper(1, 1), [TRAIN_ALL]).save(tmp_path / "saved")
