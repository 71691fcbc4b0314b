"""Observers are told all that happens in `fit`, and change none of it."""

import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl
from tests.support import TRAIN_ALL, batches, net, state

DATA = batches(4)


class Recorder(fl.Observer):
    def __init__(self):
        self.calls = []

    def on_start(self, settings):
        self.calls.append(("start", settings))

    def on_update(self, step, metrics):
        self.calls.append(("update", metrics))

    def on_validation(self, step, scores):
        self.calls.append(("validation", {"step": step, "scores": scores}))

    def on_end(self, result):
        self.calls.append(("end", result))

    def on_failure(self, error):
        self.calls.append(("failure", error))


def noisy():
    torch.manual_seed(0)
    return nn.Sequential(net(), nn.Dropout())


def fit(*observers, model=None, fails_at=None, **options):
    model, losses = model or noisy(), []

    def loss(outputs, targets):
        losses.append(None)
        if len(losses) == fails_at:
            raise RuntimeError("stopped")
        return F.cross_entropy(outputs, targets) * (1 + random.random() + np.random.rand())

    def validate(engine):
        return {"loss": F.cross_entropy(engine(DATA[0][0]), DATA[0][1]), "map@50": 0.5}

    options = {"steps": 4, "validate_every": 2, "checkpoint_every": 2, "progress": False} | options
    rules = [TRAIN_ALL, fl.Freeze("0.stem")]
    result = fl.fit(model, rules, DATA, loss, validate=validate, observers=observers, **options)
    return state(model), result


def test_an_observer_is_told_what_the_folder_is(tmp_path):
    _, result = fit(seen := Recorder(), out=tmp_path, seed=3)
    (_, settings), *between, last = seen.calls
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line for _, line in between] == lines and len(lines) == 6
    assert last == ("end", result)
    assert json.loads(json.dumps(settings)) == settings
    wanted = {"seed": 3, "step": 0, "last_step": 4, "batch": 4, "frozen_parameters": 180}
    assert settings.items() >= wanted.items() and 'Freeze("0.stem")' in settings["rules"]


def test_a_failure_takes_the_place_of_the_end_and_a_resumed_run_says_where_it_is(tmp_path):
    with pytest.raises(RuntimeError, match="stopped") as raised:
        fit(first := Recorder(), out=tmp_path, fails_at=4)
    assert first.calls[-1] == ("failure", raised.value)
    fit(second := Recorder(), out=tmp_path, resume=True)
    assert second.calls[0][1]["step"] == 2
    assert [line["step"] for kind, line in second.calls if kind == "update"] == [3, 4]


def test_meddling_and_failing_observers_change_no_byte():
    model = noisy()

    class Meddler(fl.Observer):
        def on_update(self, step, metrics):
            metrics.clear()
            torch.manual_seed(random.getrandbits(8) + np.random.randint(9))
            torch.set_grad_enabled(False)
            model.eval()(DATA[1][0])

        def on_validation(self, step, scores):
            scores["loss"] = 0

        def on_end(self, result):
            result.scores.clear()

    class Broken(Recorder):
        def on_update(self, step, metrics):
            super().on_update(step, metrics)
            raise OSError("no space")

        on_validation = on_update

    with pytest.warns(fl.FrostlineWarning, match=r"Broken\.on_\w+ failed.*no space") as warned:
        weights, result = fit(Meddler(), broken := Broken(), seen := Recorder(), model=model)
    wanted, plain = fit()
    assert (weights, result.scores, result.loss) == (wanted, plain.scores, plain.loss)
    assert len(warned) == 2 and len(seen.calls) == 8 and "loss" in seen.calls[1][1]
    assert [kind for kind, _ in broken.calls] == ["start", *["update"] * 3, "end"]


def test_an_observer_that_writes_to_the_model_stops_the_run():
    model = noisy()

    class Writer(fl.Observer):
        def on_update(self, step, metrics):
            model[0].head.bias.zero_()

    with pytest.raises(fl.FrostlineError, match=r"Writer wrote to 0\.head\.bias"):
        fit(Writer(), model=model)


@pytest.mark.parametrize("wrong", [Recorder, print, "mlflow"])
def test_anything_else_is_refused_before_the_run(wrong, tmp_path):
    with pytest.raises(fl.FrostlineError, match=r"instances of fl\.Observer"):
        fit(wrong, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
