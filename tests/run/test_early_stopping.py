import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl


def fit(scores, *rules, name="top1", **more):
    """The validation after update n gives `scores[n - 1]`, or else the last of them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    data = [(torch.randn(4, 2), torch.randn(4, 1))]
    options = {"epochs": 20, "validate_every": 1, "patience": 3, "progress": False} | more

    def validate(engine):
        return {name: scores[min(engine.steps, len(scores)) - 1]}

    plan = [fl.Optimize("*", fl.SGD(0.1)), *rules]
    return fl.fit(model, plan, data, F.mse_loss, validate=validate, **options)


def test_it_stops_after_as_many_validations_without_a_better_score(tmp_path):
    result = fit([1, 2, 1, 3, 2, 1, 0], out=tmp_path)
    assert (result.steps, result.stopped_early) == (7, True)
    assert result.best.name == "step-00000004.safetensors"


def test_an_equal_score_is_no_improvement_and_a_loss_must_fall():
    assert fit([1]).steps == 4
    assert fit([3, 2, 1, 2], name="loss").steps == 6
    assert fit([1, 2, 3, 4], validate_every=2).steps == 10


def test_it_waits_for_a_thaw_that_the_run_will_reach():
    assert fit([1], fl.Freeze("0", until=10)).steps == 13
    assert fit([1], fl.Freeze("0", until=500)).steps == 4


def test_a_run_that_keeps_improving_ends_as_planned():
    result = fit(list(range(20)))
    assert (result.steps, result.stopped_early) == (20, False)


@pytest.mark.parametrize("pause", [2, 4, 6, 7])
def test_a_resumed_run_stops_at_the_same_update(tmp_path, pause):
    scores = [1, 2, 1, 3, 2, 1, 0]
    fit(scores, out=tmp_path, steps=pause, checkpoint_every=1)
    assert fit(scores, out=tmp_path, resume=True, checkpoint_every=1).steps == 7


def test_patience_needs_validations():
    with pytest.raises(fl.FrostlineError, match="validate_every"):
        fit([1], validate_every=None)
