"""Whole runs from recipes, and the commands around them."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file

from frostline.recipes.job import job
from frostline.recipes.recipe import Override, open_recipe
from frostline.run.config import TrainConfig
from tests.caffe.support import datum, given, layer, pictures, write_lmdb, written
from tests.recipes.support import add, draw_classes, refused, trained
from tests.support import FIXTURES, changed, state

MODEL = """
from torch import nn

def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs), nn.ReLU())

class Net(nn.Module):
    def __init__(self, outputs=7):
        super().__init__()
        self.fc = nn.Linear(4 * 8 * 8, outputs)  # Declared first, and called last.
        self.top = block(4, 4)
        self.low = nn.Sequential(block(3, 4), block(4, 4), block(4, 4))

    def forward(self, x):
        return self.fc(self.top(self.low(x)).view(len(x), -1))

def sized(classes):
    return Net(classes)
"""


def final(folder):
    return Path(folder, "final.safetensors").read_bytes()


def net_of_mine(*arguments):
    Path("mine.py").write_text(MODEL)
    exec(MODEL, names := {})
    return names["Net"](*arguments)


def test_a_recipe_gives_the_bytes_of_a_plain_loop(here, cli):
    model = net_of_mine(3)
    save_file(model.state_dict(), "start.safetensors")
    Path("recipe.toml").write_text(
        'model = { source = "mine:sized", weights = "start.safetensors" }\n'
        'data = { train = "photos", split = 0, mean = 0.5, std = 0.25 }\n'
        "train = { epochs = 2, batch = 10, seed = 3, fast = false, label_smoothing = 0.1 }\n"
        'freeze = [{ select = "low" }, { select = "top", until = "1 epoch" }]\n'
        'optimize = { optimizer = "sgd", lr = 0.1, momentum = 0.9 }\n'
    )
    trained(cli)
    paths = sorted(Path("photos").glob("*/*"))
    x = torch.tensor(np.stack([Image.open(p) for p in paths])).permute(0, 3, 1, 2).contiguous()
    x, y = (x / 255 - 0.5) / 0.25, torch.arange(30) // 10
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    model.low.requires_grad_(False).eval()
    for epoch in range(2):
        model.top.requires_grad_(epoch > 0).train(epoch > 0)
        for batch in np.random.default_rng([3, epoch]).permutation(30).reshape(3, 10):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), y[batch], label_smoothing=0.1).backward()
            optimizer.step()
    wanted = state(model)
    model.load_state_dict(load_file("run/final.safetensors"))
    assert not changed(model, wanted)


def test_train_verify_score_and_predict(here, cli):
    add('[[freeze]]\nselect = "more"\n')
    done = trained(cli)
    assert done.data["top1"] == 1 and 'Freeze("more") from recipe.toml:17' in done.err
    assert cli("verify", "run").status == 0
    assert cli("eval", "run", "--json").data["loss"] == pytest.approx(done.data["loss"], abs=1e-5)
    assert cli("eval", "recipe.toml", "--weights", done.data["best"], "--json").data["images"] == 6
    other = draw_classes(Path("other"), 4, ["red"], seed=1)
    scored = cli("eval", "run", "--data", other, "--json").data
    assert (scored["top1"], scored["classes"][2]) == (
        1,
        {"name": "red", "images": 4, "top1": 1, "precision": 1, "recall": 1, "f1": 1},
    )
    assert cli("eval", "run", "--data", "photos", "--json").data["images"] == 6
    shutil.rmtree("photos")
    (found,) = cli("predict", "run", "other/red/0.png", "--thresh", 0.9, "--json").data
    assert (found["label"], found["box"]) == ("red", None)
    assert len(json.loads(Path("run/samples.json").read_text())["samples"]) == 6


def test_the_kept_recipe_trains_the_same_again_from_anywhere(here, cli, monkeypatch):
    net_of_mine()
    trained(
        cli, "--data", "photos", "--set=train.epochs=2", "--set=augment.shift=1", net="mine:Net"
    )
    monkeypatch.chdir("photos/red")
    trained(cli, net=here / "run/recipe.toml", out=here / "again")
    assert final(here / "run") == final(here / "again")
    assert (here / "run/recipe.toml").read_text() == (here / "again/recipe.toml").read_text()


def test_a_run_of_format_1_still_predicts_and_verifies(here, cli):
    run = FIXTURES / "formats/recipe-1"
    assert cli("verify", run).status == 0
    assert cli("predict", run, "photos/green/0.png", "--json").data[0]["label"] == "green"
    assert trained(cli, "--data", "photos", net=run / "recipe.toml").data["top1"] == 1


def test_resuming_is_exact_and_refuses_another_recipe(here, cli):
    add("[augment]\nflip = true\narea = 0.5\n")
    trained(cli, out="whole")
    trained(cli, "--steps", 6)
    said = cli("train", "recipe.toml", "--resume", "--set", "augment.area=0.6").err
    assert "augment.area was 0.5 and is 0.6" in said
    trained(cli, "--resume")
    assert final("run") == final("whole")


def test_each_pass_has_every_sample_and_any_rank_gets_its_share(here):
    made = job(
        open_recipe(Path("recipe.toml"), [Override.parse("train.batch=10")]), TrainConfig(net=here)
    )

    def drawn(rank, world, updates):
        turns = made.batches.micro_batches({"draws": 0}, rank, world)
        return [
            [bytes(x.numpy()) for x in next(turns).batch.inputs.args[0]] for _ in range(updates)
        ]

    alone = drawn(0, 1, 6)
    assert [a + b for a, b in zip(drawn(0, 2, 6), drawn(1, 2, 6), strict=True)] == alone
    first, second = ([x for batch in part for x in batch] for part in (alone[:3], alone[3:]))
    assert len(set(first)) == 24 and set(first) == set(second) and first != second


def test_layers_may_be_joined_along_any_axis(here):
    def joined(*settings):
        changes = map(Override.parse, ("layers.sum.kind=Concat", *settings))
        model = job(open_recipe(Path("recipe.toml"), [*changes]), TrainConfig(net=here)).model
        return model.blobs(torch.zeros(2, 3, 8, 8))["sum"].shape

    assert (joined(), joined("layers.sum.dim=2")) == ((2, 8, 6, 6), (2, 4, 12, 6))


def test_early_stopping(here, cli):
    done = trained(cli, "--set=train.epochs=50", "--set=train.patience=2")
    lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    scores = [line["scores"]["top1"] for line in lines if "scores" in line]
    assert len(scores) == scores.index(max(scores)) + 3 == done.data["steps"] / 4


def test_phases_take_turns_with_losses_of_their_own(here, cli):
    add('[[phase]]\nname = "a"\ntrain = "head"\nupdates = 3\n')
    add('[[phase]]\nname = "b"\ntrain = "~head"\nloss = "torch.nn:MultiMarginLoss"\n')
    trained(cli, "--set", "train.precision=bfloat16")
    assert cli("verify", "run", "--json").data["phases"] == {"a": 12, "b": 4}


def test_the_last_stage_trains_from_the_start_unless_a_setting_is_about_its_thaw(here, cli):
    save_file((start := net_of_mine()).state_dict(), "start.safetensors")
    asked = "--data", "photos", "--weights", "start.safetensors", "--set=train.epochs=4"

    def moved():
        now, before = load_file("run/final.safetensors"), start.state_dict()
        return {key for key in now if not torch.equal(now[key], before[key])}

    stage = {f"{m}.{p}" for m in ("fc", "top.0", "top.1") for p in ("weight", "bias")}
    trained(cli, *asked, "--steps", 2, net="mine:Net")
    assert moved() == stage
    shutil.rmtree("run")
    asked += ("--set=on_thaw.warmup_steps=1",)
    said = trained(cli, *asked, "--steps", 4, net="mine:Net").err
    assert "only the head trains (fc)" in said and "second half: top too" in said
    assert moved() == {"fc.weight", "fc.bias"}
    trained(cli, *asked, "--resume", net="mine:Net")
    assert moved() == stage
    scored = cli("eval", "mine:Net", "--weights", "run/final.safetensors", "--json").data
    assert [one["name"] for one in scored["classes"]] == ["blue", "green", "red"]


def test_only_what_is_known_to_be_pretrained_is_frozen_and_own_freezes_are_the_plan(here, cli):
    net_of_mine()

    def frozen(*more):
        layers = cli("explain", "mine:Net", "--data", "photos", "--json", *more).data["layers"]
        return {one["name"].split(".")[0] for one in layers if one["state"] == "frozen"}

    known = "--set=model.pretrained=true"
    assert (frozen(), frozen(known), frozen("--set=model.head=fc")) == (
        set(),
        *[{"low"}] * 2,
    )
    assert frozen(known, "--freeze", "top") == frozen(known, "--set=freeze.select=top") == {"top"}
    assert frozen(known, "--set", 'thaw_top_down={ select = "top", every = 1 }') == {"top"}
    assert frozen(known, "--set", "freeze.1.until=0") == {"low"}
    assert frozen(known, "--set", "freeze.1.until=30%") == {"low", "top"}
    assert "counts as untrained" in cli("check", "mine:Net", "--data", "photos").out


def test_weights_may_come_from_a_wrapper_and_must_fit(here, cli):
    start = net_of_mine().state_dict()
    torch.save({"state_dict": {f"model.{key}": t for key, t in start.items()}}, "last.ckpt")
    trained(cli, "--data", "photos", "--weights", "last.ckpt", "--steps", 1, net="mine:Net")
    assert torch.equal(load_file("run/final.safetensors")["low.0.0.bias"], start["low.0.0.bias"])
    assert "nothing that fits fc.weight" in cli("eval", "run", "--weights", "last.ckpt").err
    assert "none of its tensors" in refused(cli, "--weights", "last.ckpt")


def test_init_writes_the_plan_that_train_would_choose(here, cli):
    net_of_mine()
    asked = "--data", "photos", "--set", "train.epochs=2"
    assert cli("init", "mine.py:Net", *asked, "--out", "sub/r.toml").status == 0
    text = Path("sub/r.toml").read_text()
    assert tomllib.loads(text)["data"] == {"train": "../photos"} and "blue, green, red" in text
    trained(cli, net="sub/r.toml", out="a"), trained(cli, *asked, net="mine.py:Net", out="b")
    assert final("a") == final("b")
    assert "exists already" in cli("init", "mine:Net", *asked, "--out", "sub/r.toml").err
    assert Path("sub/r.toml").read_text() == text
    lines = (line[2:] if " = " in line or "[[" in line else line for line in text.splitlines())
    hinted = [
        new if old[:1] == "#" else old for old, new in zip(text.splitlines(), lines, strict=True)
    ]
    Path("sub/r.toml").write_text("\n".join(hinted))
    assert cli("check", "sub/r.toml").status == 0


def test_explain_takes_a_recipe_or_a_name(here, cli):
    net_of_mine()
    assert (
        cli("explain", "recipe.toml", "--freeze", "conv", "--json").data["frozen_parameters"] == 116
    )
    assert "1,000 samples are assumed" in cli("explain", "mine:Net", "--set", "data.size=8").err


@pytest.mark.parametrize(
    ("net", "words"),
    [
        ("mine:Nett", "Nearest names: Net"),
        ("absent:net", "No module named 'absent'"),
        ("builtins:dict", "Return an nn.Module"),
        ("microsoft/resnet-50", "hf:microsoft/resnet-50"),
        ("absent.toml", "this recipe does not exist"),
    ],
)
def test_a_model_that_is_not_there(here, cli, net, words):
    net_of_mine()
    assert words in refused(cli, "--data", "photos", net=net)


def test_a_model_that_cannot_take_the_data_is_refused_at_the_users_line(here, cli):
    net_of_mine()
    said = refused(cli, "--data", "photos", "--set", "data.size=9", net="mine:Net")
    assert "[2, 3, 9, 9]" in said and "mine.py:15" in said


def test_a_darknet_detector_thaws_by_a_recipe(here, cli, tiny):
    assert (
        cli(
            "init", tiny.cfg, "--data", tiny.data, "--weights", tiny.weights, "--out", "d.toml"
        ).status
        == 0
    )
    trained(cli, "--steps", 2, net="d.toml", out="same")
    assert cli(*tiny.train, "--steps", 2, "--out", "plain").status == 0
    assert Path("same/final.weights").read_bytes() == Path("plain/final.weights").read_bytes()
    add('[[freeze]]\nselect = "0"\nuntil = "50%"\n', "d.toml")
    done = trained(cli, "--set=train.steps=4", "--set=model.keep_freezes=false", net="d.toml")
    verdict = cli("verify", "run", "--json").data
    assert (verdict["ok"], verdict["frozen_throughout"], verdict["frozen_for_a_time"]) == (
        True,
        0,
        6,
    )
    assert cli("eval", "run", "--json").data["map50"] == done.data["map50"]
    assert cli("eval", "plain", "--data", tiny.data).status == 0
    assert "decide batch" in refused(cli, "--set", "train.batch=2", net="d.toml")


def test_darknet_and_caffe_classifiers_take_class_folders(here, cli):
    cfg = written(
        Path("c.cfg"),
        "[net]\nwidth=8\nheight=8\nchannels=3\n[avgpool]\n",
        "[connected]\noutput=3\nactivation=linear\n[softmax]\n",
    )
    fill = "inner_product_param { num_output: 3 }"
    parts = given(data=(1, 3, 8, 8)), layer("InnerProduct", "fc", "data", fill)
    deploy = written(Path("d.prototxt"), *parts, layer("Softmax", "prob", "fc"))
    for net, more in ((cfg, "optimize.lr=0.3"), (deploy, "optimize.lr=1e-4")):
        asked = "--data", "photos", "--set=train.epochs=10", "--set", more
        assert trained(cli, *asked, net=net, out=net.stem).data["top1"] == 1
        assert cli("predict", net.stem, "photos/red/0.png", "--json").data[0]["label"] == "red"


def test_a_cfg_keeps_its_freezes_with_any_data(here, cli):
    top = "[connected]\noutput=3\nactivation=linear\n"
    text = f"[net]\nwidth=8\nheight=8\nchannels=3\n{top}stopbackward=1\n{top}[softmax]"
    asked = written(Path("c.cfg"), text), "--data", "photos", "--set=train.steps=1", "--json"
    assert cli("check", *asked[:3]).status == 0
    assert cli("train", *asked).data["frozen"] == 2
    assert cli("train", *asked, "--set=model.keep_freezes=false", "--out=b").data["frozen"] == 0


def test_a_caffe_solver_takes_further_rules(here, cli):
    write_lmdb(Path("db"), map(datum, *pictures(6)))
    fill = 'inner_product_param { num_output: 3 weight_filler { type: "xavier" } }'
    written(
        Path("net.prototxt"),
        layer("Data", "in", "", 'data_param { source: "db" backend: LMDB batch_size: 3 }', "x y"),
        *(layer("InnerProduct", name, below, fill) for name, below in ("ax", "ba")),
        layer("SoftmaxWithLoss", "loss", "b y"),
    )
    written(Path("s.prototxt"), 'net: "net.prototxt" base_lr: 1e-6 lr_policy: "fixed" max_iter: 4')
    Path("recipe.toml").write_text('model = "s.prototxt"\nfreeze = { select = "a", since = "50%" }')
    assert trained(cli).data["weights"].endswith("final.caffemodel")
    assert cli("verify", "run", "--json").data["frozen_for_a_time"] == 2
