"""The plan that `train` chooses, and that a run keeps the one that it began with."""

from copy import deepcopy
from pathlib import Path

import pytest
from safetensors.torch import save_file

from frostline.recipes import defaults
from tests.recipes.support import trained
from tests.recipes.test_recipe_runs import final, net_of_mine

PRETRAINED = "--data", "photos", "--weights", "start.safetensors"
EARLIER_PLAN = {
    "train.batch": 12,
    "train.epochs": 3,
    "optimize": [
        {"optimizer": "AdamW", "lr": 0.003, "schedule": {"kind": "cosine", "warm_up": "3%"}}
    ],
    "freeze": [
        {"select": "~(top | fc)"},
        {"select": "top", "until": "50%"},
        {"select": "role(statistic)"},
    ],
    "multiply": [{"select": "top", "lr": 0.1}],
    "on_thaw": [{"select": "top", "warmup_steps": "10%"}],
}


@pytest.fixture
def mine(here):
    save_file(net_of_mine().state_dict(), "start.safetensors")


@pytest.mark.parametrize(
    "settings",
    [(), ("--set=multiply.lr=0.5", '--set=multiply.1={ select = "fc", lr = 2 }')],
    ids=["as chosen", "changed"],
)
def test_a_run_keeps_the_plan_of_an_earlier_release(mine, cli, monkeypatch, settings):
    asked = *PRETRAINED, *settings
    with monkeypatch.context() as earlier:
        earlier.setattr(defaults, "_choices", lambda *_: [(deepcopy(EARLIER_PLAN), "")])
        trained(cli, *asked, net="mine:Net", out="whole")
        trained(cli, *asked, "--steps", 2, net="mine:Net")
    stored = Path("run/recipe.toml").read_bytes()
    for change in ("train.epochs=4", "train.batch=6", "optimize.lr=0.1", "freeze.1.until=5"):
        done = cli("train", "mine:Net", *asked, "--resume", "--set", change)
        assert done.status == 2 and "cannot resume" in done.err, change
    assert "Kept as the run's" in trained(cli, *asked, "--resume", net="mine:Net").err
    assert final("run") == final("whole") and Path("run/recipe.toml").read_bytes() == stored


def test_freezes_of_the_users_own_are_not_kept_and_another_model_is_named(mine, cli):
    trained(cli, *PRETRAINED, "--freeze", "low", "--steps", 1, net="mine:Net")
    assert "cannot resume" in cli("train", "mine:Net", *PRETRAINED, "--resume").err
    Path("other.toml").write_text(Path("recipe.toml").read_text().partition("[train]")[0])
    assert "cannot resume" in cli("train", "other.toml", "--resume").err
