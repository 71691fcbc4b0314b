"""Tasks and sources of the user's own, beginning with the files of `docs/extending.md`."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.recipes.support import add, refused, trained

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()


@pytest.fixture
def page(tmp_path, monkeypatch):
    """A working directory with the page's files, and images that are as bright as their rating."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(text)
    rng = np.random.default_rng(0)
    for rating in range(1, 6):
        (folder := Path("photos", str(rating))).mkdir(parents=True)
        for number in range(8):
            pixels = rng.integers(0, 20, (6, 6, 3), np.uint8) + 45 * rating
            Image.fromarray(pixels).save(folder / f"{number}.png")
    yield
    sys.modules.pop("parts", None)


def test_the_pages_commands_train_its_task_source_optimizer_and_layer(page, cli):
    runpy.run_path("parts.py", run_name="__main__")
    lines = re.findall(r"^frostline (.*)", PAGE, re.MULTILINE)
    train, verify, scored, predicted, _ = (cli(*line.split(), "--json").data for line in lines)
    assert train["mae"] < 0.2 and verify["frozen_throughout"] == 1
    assert scored == {"mae": pytest.approx(train["mae"]), "images": 10}
    (guess,) = predicted
    assert guess["label"] == "rating" and guess["score"] == pytest.approx(5, abs=0.3)
    shown = json.loads(Path("run/samples.json").read_text())["samples"][0]
    assert (shown["truth"], shown["predictions"][0]["name"]) == ([{"name": "1"}], "rating")
    scores = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    best = min((line for line in scores if "scores" in line), key=lambda one: one["scores"]["mae"])
    assert train["best"].endswith(f"{best['step']:08d}.safetensors")
    assert cli("export", "run", "--format", "safetensors").status == 0


def test_a_task_may_give_its_scores_as_tensors(page, cli):
    trained(cli, "--set", "train.epochs=1")
    commands = ("eval", "run", "--json"), ("predict", "run", "photos/5/0.png", "--json")
    wanted = [cli(*command).data for command in commands]
    text = Path("rating.py").read_text().replace("float(F.l1", "(F.l1").replace(".tolist()", "")
    Path("tensors.py").write_text(text)
    saved = Path("run/recipe.toml").read_text()
    assert "rating.py" in saved
    Path("run/other.toml").write_text(saved.replace("rating.py", "tensors.py"))
    other = "run/other.toml", "--weights", "run/final.safetensors"
    assert cli("eval", *other, "--json").data == pytest.approx(wanted[0])
    assert cli("predict", *other, "photos/5/0.png", "--json").data == wanted[1]


def test_such_a_run_resumes_and_its_recipe_trains_it_again(page, cli):
    short = "--set", "train.epochs=3"
    trained(cli, *short, out="whole")
    trained(cli, *short, "--steps", 2)
    trained(cli, *short, "--resume")
    trained(cli, net="whole/recipe.toml", out="again")
    wanted = load_file("whole/final.safetensors")
    for run in ("run", "again"):
        torch.testing.assert_close(load_file(f"{run}/final.safetensors"), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("rating.py", "(fl.Task)", "", "recipe.toml:8: rating.py:Rating is no subclass of"),
        ("rating.py", "def loss", "def los", "recipe.toml:8: making the task failed: TypeError"),
        ("rating.py", "F.l1_loss", "F.l0_loss", "computing the scores failed at .*rating.py:16"),
        ("rating.py", "F.mse_loss(", "torch.sub(", "computing the loss failed at .*rating.py:13"),
        ("zoo.py", "(fl.ModelSource)", "", "recipe.toml:4: zoo.py:Zoo is no subclass of"),
        ("recipe.toml", '"narrow"', '"tall"', "recipe.toml:5: loading tall failed at .*zoo.py:9"),
        ("recipe.toml", "epochs = 30", 'loss = "l1"', "recipe.toml:9: .* has its own loss"),
        ("recipe.toml", "rating.py:Rating", "clasify", 'The nearest is "classify"'),
        ("recipe.toml", "rating.py:Rating", "regress", "does not suit the data, which has classes"),
    ],
)
def test_a_mistake_is_refused_at_its_line(page, cli, file, old, new, message):
    Path(file).write_text(Path(file).read_text().replace(old, new))
    assert re.search(message, refused(cli))


def test_naming_the_built_in_task_changes_nothing(here, cli):
    trained(cli, "--set", "train.task=classify", out="named")
    trained(cli)
    assert (
        Path("named/final.safetensors").read_bytes() == Path("run/final.safetensors").read_bytes()
    )


def test_regress_has_the_squared_error_as_its_loss(here, cli):
    Path("mine.py").write_text(
        "import torch\ndef data(): return [(torch.full((2,), n / 9), n / 3) for n in range(10)]\n"
    )
    Path("recipe.toml").write_text('data = "mine:data"\n[train]\nepochs = 2\n')
    add('[layers]\nhead = { kind = "Linear", out_features = "classes" }\n')
    named = trained(cli, "--set", "train.task=regress", out="named").data
    assert named["loss"] == trained(cli, "--set", "train.loss=mse").data["loss"]
    assert cli("eval", "named", "--json").data["loss"] == pytest.approx(named["loss"])


def test_one_output_for_two_classes_is_the_probability_of_the_second(here, cli):
    for file in Path("photos/blue").iterdir():
        file.unlink()
    Path("photos/blue").rmdir()
    trained(cli, "--set=layers.head.out_features=1", "--set=train.loss=binary_cross_entropy")
    for name in ("green", "red"):
        best = cli("predict", "run", f"photos/{name}/0.png", "--json").data[0]
        assert best["label"] == name and best["score"] > 0.5
