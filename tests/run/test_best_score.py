"""Which way a score is better."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl
from tests.support import TRAIN_ALL

LOWEST, HIGHEST = 2, 3


def best_step(folder, name, **options):
    scores = {1: 0.5, LOWEST: 0.2, HIGHEST: 0.9, 4: 0.4}
    options |= {"validate": lambda engine: {name: scores[engine.steps]}, "validate_every": 1}
    data = [(torch.randn(4, 2), torch.randn(4, 1))]
    result = fl.fit(nn.Linear(2, 1), [TRAIN_ALL], data, F.mse_loss, steps=4, out=folder, **options)
    return int(result.best.stem.removeprefix("step-"))


@pytest.mark.parametrize(
    ("name", "step"),
    [
        *((name, LOWEST) for name in ("wer", "val/RMSE", "top1_error", "validLoss", "fid")),
        *((name, HIGHEST) for name in ("top1", "mAP50", "eval_f1", "rougeL")),
    ],
)
def test_the_usual_names_speak_for_themselves(tmp_path, name, step):
    assert best_step(tmp_path, name) == step


@pytest.mark.parametrize("name", ["distance", "neg_mse", "overall_terrain_score"])
def test_any_other_is_asked_about(tmp_path, capsys, name):
    with pytest.warns(fl.FrostlineWarning, match=f'best="-{name}" if lower is better'):
        best_step(tmp_path / "open", name)
    assert "does not say whether" in capsys.readouterr().err
    assert best_step(tmp_path / "low", name, best=f"-{name}") == LOWEST
    assert best_step(tmp_path / "high", name, best=name) == HIGHEST


def test_asking_for_the_highest_loss_needs_a_plus_to_be_taken_without_a_warning(tmp_path):
    with pytest.warns(fl.FrostlineWarning, match="keeps the highest loss"):
        assert best_step(tmp_path / "bare", "loss", best="loss") == HIGHEST
    assert best_step(tmp_path / "plus", "loss", best="+loss") == HIGHEST
