"""Which plans get a full run, and which is chosen, from scores that are made up."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from frostline.sweep.record import PlanResult, SweepRecord, Trial
from frostline.sweep.selection import Standings

NOISE = 0.007


def played(scores, full_runs=99, metric="top1"):
    """`scores` has each plan's short and full score, from the quickest plan to the slowest.
    Return the choice, and the plans that got a full run."""
    record, ran = SweepRecord(settings={}, metric=metric, updates=100), []

    def trial(score):
        return Trial(updates=1, score=score, error=NOISE, overhead=0)

    for place, (name, (short, full)) in enumerate(scores.items(), 1):
        runs = {"full": trial(full)} if short is None else {"short": trial(short)}
        record.plans.insert(0, PlanResult(name=name, cold_seconds=place, **runs))
    while len(ran) < full_runs and (contenders := Standings(record).contenders()):
        contenders[0].full = trial(scores[contenders[0].name][1])
        ran.append(contenders[0].name)
    return Standings(record).choice(), ran


MISLEADING = {"0": (0.53, 0.855), "1": (0.62, 0.888), "2": (0.68, 0.890), "4": (0.68, 0.893)}


def test_a_plan_that_starts_slowly_is_still_chosen():
    choice, ran = played(MISLEADING)
    assert (choice.plan.name, ran) == ("1", ["0", "1", "2", "4"])
    assert "0.8880, is within the noise (0.0070) of the best, 0.8930 for 4" in choice.reason
    assert "the nearest is 0, with 0.8550" in choice.reason


def test_a_loss_is_better_low():
    losses = {name: (1 - short, 1 - full) for name, (short, full) in MISLEADING.items()}
    choice, ran = played(losses, metric="-loss")
    assert (choice.plan.name, len(ran), choice.best) == ("1", 4, pytest.approx(0.107))


def test_a_head_without_a_short_run_drops_nothing():
    choice, ran = played({"head": (None, 0.88), "1": (0.87, 0.91), "2": (0.87, 0.91)})
    assert (choice.plan.name, ran) == ("1", ["1", "2"])


def test_plans_get_full_runs_for_as_long_as_each_one_pays():
    flat = {str(n): (0.5, 0.6 + 0.1 * min(n, 2)) for n in range(6)}
    choice, ran = played(flat)
    assert (choice.plan.name, ran) == ("2", ["0", "1", "2", "3"])
    assert choice.outcomes["4"] == ("dropped", "unlikely to beat 2, which is quicker")


def test_gains_that_are_each_within_the_noise_add_up():
    rising = {str(n): (0.5, 0.6 + 0.005 * n) for n in range(5)}
    assert played(rising)[0].plan.name == "3"


def test_quick_plans_are_dropped_once_they_cannot_catch_up():
    scores = {"0": (0.30, 0.35), "1": (0.40, 0.45), "2": (0.50, 0.55), "all": (0.90, 0.93)}
    choice, ran = played(scores)
    assert (choice.plan.name, ran) == ("all", ["0", "all"])
    assert choice.outcomes["2"] == ("dropped", "unlikely to catch up with all")


def test_a_choice_without_a_full_run_is_called_a_forecast():
    choice, _ = played({"0": (0.5, 0.8), "1": (0.6, 0.9)}, full_runs=1)
    assert choice.plan.name == "1" and "0.8465 by forecast" in choice.reason
    assert "0.6000 in a short run" in played({"0": (0.5, 0.8), "1": (0.6, 0.9)}, 0)[0].reason


def test_an_early_lead_within_the_noise_forecasts_no_gain():
    choice, _ = played({"0": (0.5, 0.8), "1": (0.5, 0.9), "2": (0.505, 0.85)}, full_runs=2)
    assert (choice.plan.name, choice.best) == ("1", 0.9)


@given(st.lists(st.floats(0, 0.7), min_size=1, max_size=8), st.floats(0, 0.3))
def test_if_leads_last_the_choice_is_near_the_best_of_all(shorts, gain):
    scores = {str(n): (short, short + gain) for n, short in enumerate(shorts)}
    choice, _ = played(scores)
    assert scores[choice.plan.name][1] >= max(shorts) + gain - NOISE - 1e-9
