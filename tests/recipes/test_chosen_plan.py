"""The plan that `train` chooses, and that a run keeps the one that it began with."""

import tomllib
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import save_file
from torch import nn

from frostline.recipes import defaults
from frostline.recipes.model import prepare
from frostline.recipes.rates import adapter_rate
from frostline.recipes.recipe import Override, open_recipe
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


def chosen(cli, net, *arguments):
    """Return the recipe that `init` writes."""
    done = cli("init", net, *arguments, "--out", "chosen.toml")
    assert done.status == 0, done.err
    plan = tomllib.loads(Path("chosen.toml").read_text())
    Path("chosen.toml").unlink()
    return plan


def test_rates_follow_the_size_of_the_features_and_of_the_weights(here, cli):
    def rates(feature, weight):
        net = net_of_mine()
        nn.init.zeros_(net.top[1].weight)
        nn.init.constant_(net.top[1].bias, feature)
        nn.init.constant_(net.top[0].weight, weight)
        save_file(net.state_dict(), "start.safetensors")
        plan = chosen(cli, "mine:Net", *PRETRAINED)
        return plan["optimize"][0]["lr"], plan["multiply"][0]["lr"]

    # The head has 256 inputs.
    assert rates(100 / 256, 0.1) == (0.01, 0.07)
    assert rates(1000 / 256, -0.1) == (0.001, 0.7)
    assert rates(1000 / 256, 0.01) == (0.001, 0.07)
    assert rates(1e-6, 100) == (0.03, 1) and rates(0, 0) == (0.003, 1)


def test_labels_are_smoothed_only_with_the_chosen_optimizer_and_cross_entropy(mine, cli):
    def smoothing(*settings, asked=PRETRAINED):
        sets = (f"--set={one}" for one in settings)
        return chosen(cli, "mine:Net", *asked, *sets)["train"].get("label_smoothing")

    assert (smoothing(), smoothing("train.label_smoothing=0")) == (0.1, 0)
    assert smoothing("train.loss=binary_cross_entropy") is None
    assert smoothing(asked=PRETRAINED[:2]) is None
    assert "smoothing" not in cli("check", "recipe.toml", "--set=model.head=head").out


def test_a_text_model_trains_its_last_third_from_the_start(here, cli):
    import transformers as hf

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    sizes = {"dim": 8, "hidden_dim": 8, "n_heads": 2, "n_layers": 6, "vocab_size": len(words)}
    hf.DistilBertModel(hf.DistilBertConfig(**sizes)).save_pretrained("bert")
    hf.DistilBertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained("bert")
    rows = [f"{word} {n},{word}" for word in ("good", "bad") for n in range(5)]
    Path("texts.csv").write_text("\n".join(["text,label", *rows]))
    plan = chosen(cli, "hf:bert", "--data", "texts.csv")
    stage = "distilbert.transformer.layer.4 | distilbert.transformer.layer.5"
    assert plan["freeze"] == [{"select": f"~({stage} | pre_classifier | classifier)"}]
    assert plan["multiply"][0]["select"] == stage and "on_thaw" not in plan
    assert plan["train"]["epochs"] == 20

    def body_rate(frozen):
        plan = chosen(cli, "hf:bert", "--data", "texts.csv", f"--set=freeze.select={frozen}")
        return plan["optimize"][0]["lr"] * plan["multiply"][0]["lr"]

    # The weights are about 0.02 in size, and the fewer of them train, the faster they do.
    rates = [body_rate(one) for one in ("~last(1)", "~last(3)", "*.embeddings", "~role(bias)")]
    assert rates == pytest.approx([1.5e-4, 1e-4, 5e-5, 3e-3])

    plan = chosen(cli, "hf:bert", "--data", "texts.csv", "--set=adapter.r=2")
    assert plan["adapter"]["r"] == 2 and "freeze" not in plan
    assert plan["train"]["label_smoothing"] == 0.1
    assert chosen(cli, "hf:bert", "--data", "texts.csv", "--set=adapter=false")["adapter"] is False


@pytest.mark.parametrize(
    ("head", "has_adapter", "samples", "batch", "epochs", "lr"),
    [
        ("language", False, 5, 5, 3, 5e-5),
        ("language", False, 19_999, 8, 3, 5e-5),
        ("language", True, 20_000, 8, 1, 1e-3),
    ],
)
def test_a_language_model_gets_only_an_optimizer(
    mine, head, has_adapter, samples, batch, epochs, lr
):
    settings = "data.size=8", "model.pretrained=true"
    recipe = open_recipe(Path("mine:Net"), [*map(Override.parse, settings)])
    prepared = prepare(recipe, ["a", "b"], None)
    prepared.task.head = head
    recipe.document.data |= {"adapter": {}} if has_adapter else {}
    plan = defaults.with_defaults(recipe, prepared, samples)[0].document.data
    schedule = {"kind": "cosine", "warm_up": "3%"}
    assert plan["optimize"] == [{"optimizer": "AdamW", "lr": lr, "schedule": schedule}]
    assert plan["train"] == {"batch": batch, "epochs": epochs}
    assert not plan.keys() & {"freeze", "multiply", "on_thaw"}


@pytest.mark.parametrize(("width", "rate"), [(16, 0.002), (576, 0.002), (4096, 0.0002)])
def test_a_wider_language_model_gets_a_slower_lora(width, rate):
    layer = nn.ModuleDict({"q": nn.ModuleDict({"lora_A": nn.Linear(width, 2, bias=False)})})
    task, model = SimpleNamespace(head="language"), SimpleNamespace(module=layer)
    assert adapter_rate(SimpleNamespace(task=task, model=model)) == rate


def test_a_run_keeps_a_rule_whose_table_is_empty(here, cli):
    trained(cli, "--steps=1", "--set=only_norms={}")
    assert tomllib.loads(Path("run/recipe.toml").read_text())["only_norms"] == {}
