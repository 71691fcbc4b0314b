"""A recipe's adapter: its keys, and a run that records its base in place of a copy."""

import hashlib
import json
import os
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from frostline.cli.train import train
from frostline.run.config import TrainConfig
from tests.parallel.ranks import results
from tests.recipes.adapters import (
    QUICK,
    answer_briefly,
    by_peft,
    close,
    exported,
    ledger,
    logits,
    run_model,
    save_model,
    sets,
    stored,
    tuned,
)
from tests.recipes.language import write_chats
from tests.recipes.support import refused

FIXTURE = Path(__file__).parents[1] / "fixtures/formats/adapter-1"
RECIPE = 'model = "hf:base"\ndata = "chats.jsonl"\n'


@pytest.fixture(autouse=True)
def _base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answer_briefly(monkeypatch)
    save_model()
    write_chats()


def change_base(folder="base"):
    tensors = load_file(path := f"{folder}/model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] + 2**-20
    save_file(tensors, "other", {"format": "pt"})
    Path("other").replace(path)


def final(run):
    return Path(run, "final.safetensors").read_bytes()


def test_lora_is_chosen_unless_the_recipe_has_a_plan_or_declines(cli):
    def said(*more):
        return cli("check", "hf:base", "--data=chats.jsonl", *more).out

    assert 'r = 8, lora_alpha = 16, lora_dropout = 0.0, target_modules = "all-linear"' in said()
    assert "r = 16" in said("--set=adapter.r=16")
    assert "Adapter: ia3" in said("--set=adapter.peft_type=IA3")
    assert "Adapter" not in said("--set=adapter=false") + said("--freeze=model.layers.0")
    assert "Adapter: lora" in cli("init", "hf:base", "--data=chats.jsonl", "--out=new.toml").err
    assert tomllib.loads(Path("new.toml").read_text())["adapter"]["lora_alpha"] == 16
    assert "Adapter: lora" in cli("explain", "new.toml").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lora_alpah = 4", 'no key "lora_alpah". The nearest is "lora_alpha"'),
        ('kind = "lorra"', 'no kind "lorra". The nearest is "lora"'),
        ('r = "8"', "should be a whole number"),
        (
            'target_modules = ["q_proj", "v_prj"]',
            '"v_prj" matches no module. Nearest names: v_proj',
        ),
        ('target_modules = "q_proj"', 'Write ["q_proj"]'),
        ('modules_to_save = ["nrom"]', '"nrom" matches no module'),
    ],
)
def test_a_mistake_is_named_at_its_line(cli, line, message):
    Path("recipe.toml").write_text(f"{RECIPE}[adapter]\n{line}\n")
    said = refused(cli)
    assert "recipe.toml:4: " in said and message in said


def test_a_run_has_no_copy_of_its_base_and_resumes_to_the_same_bytes(cli):
    plan = "adapter=true", "freeze.select=model.layers.0.mlp", "freeze.until=1", "ema.decay=0.5"
    tuned(cli, *plan, out="whole")
    tuned(cli, *plan, more=["--steps=1"])
    tuned(cli, *plan, more=["--resume"])
    assert final("run") == final("whole")
    assert len(stored()) == 14 and all(".lora_" in key for key in stored())
    assert "model.layers.0.mlp.up_proj.lora_A.default.weight" in ledger()[0]["frozen"]
    record, published = (
        json.loads(Path("run/base.json").read_text()),
        load_file("base/model.safetensors"),
    )
    wanted = {k: hashlib.sha256(t.numpy().tobytes()).hexdigest() for k, t in published.items()}
    assert {k.replace(".base_layer", ""): v for k, v in record["sha256"].items()} == wanted
    assert cli("verify", "run", "--base=hf:base").status == 0
    assert cli("diff", "hf:base", "run", "--frozen=model.embed_tokens").status == 0
    assert cli("report", "run").status == 0

    checkpoint = "--weights=run/checkpoints/step-00000003.safetensors"
    scores = [
        cli("eval", net, checkpoint, "--data=chats.jsonl", "--json") for net in ("run", "hf:base")
    ]
    assert scores[0].data["loss"] == scores[1].data["loss"]
    tuned(cli, out="further", more=[checkpoint, "--steps=1"])
    last, first = ledger()[-1]["free"], ledger("further")[0]["free"]
    assert first == last and len(stored("further")) == 14

    said = cli("train", "hf:base", "--data=chats.jsonl", "--resume", *sets("adapter.lora_alpha=4"))
    assert said.status == 2 and "adapter.lora_alpha was 16 and is 4" in said.err
    shutil.copytree("base", "copy")
    change_base()
    resume = "train", "hf:base", "--data=chats.jsonl", "--resume", *sets(*QUICK, *plan)
    for command in (resume, ("eval", "run"), ("predict", "run", "--text=a"), ("export", "run")):
        done = cli(*command)
        assert done.status == 2 and "another base" in done.err and "model.norm.weight" in done.err
    shutil.rmtree("base")
    done = cli("verify", "run", "--json")
    assert done.status == 0 and done.data["not_stored"].startswith("12 tensors of hf:")
    assert "only their digests" in cli("verify", "run").out
    assert "does not exist" in cli("eval", "run").err
    assert cli("predict", "hf:copy", "--weights=run", "--text=a", "--new-tokens=1").status == 0


def test_a_run_keeps_to_its_commit_when_the_hub_moves_on(cli, monkeypatch):
    def publish(commit):
        shutil.copytree("base", repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)

    (repository := Path("hub/models--own--tiny").absolute()).joinpath("refs").mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    publish("a" * 40)
    tuned(cli, net="hf:own/tiny", more=["--steps=2"])
    change_base()
    publish("b" * 40)
    tuned(cli, net="hf:own/tiny", more=["--resume"])
    assert exported(cli, "adapter")["revision"] == "a" * 40
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("own/tiny", "a" * 40)
    assert f"--base hf:own/tiny@{'a' * 40}" in Path("adapter/README.md").read_text()
    close(logits(by_peft()), logits(run_model()))
    assert "another base" in cli("export", f"hf:own/tiny@{'b' * 40}", "--weights=run").err


def train_in_parts(rank, folder):
    os.chdir(folder)
    given = {
        "net": Path("hf:base"),
        "data": Path("chats.jsonl"),
        "settings": QUICK,
        "device": "cpu",
    }
    for out, steps, resume in (("whole", None, False), ("run", 2, False), ("run", None, True)):
        train(TrainConfig(**given, out=Path(out), steps=steps, resume=resume))


def test_two_processes_resume_to_the_same_bytes(tmp_path):
    results(2, train_in_parts, tmp_path)
    assert final("run") == final("whole") and "resume" in [entry["event"] for entry in ledger()]


def test_float16_trains_float32_adapters_and_resumes_to_the_same_bytes(cli):
    given = ["train.precision=float16"]
    tuned(cli, *given, out="whole")
    tuned(cli, *given, more=["--steps=2"])
    tuned(cli, *given, more=["--resume"])
    assert final("run") == final("whole")
    assert all(
        t.dtype == torch.float32 and t.any() for t in load_file("run/final.safetensors").values()
    )


def test_an_adapter_that_the_loss_does_not_reach_is_named(cli):
    save_model("crossing", "gpt2", add_cross_attention=True)
    said = next(
        line for line in tuned(cli, net="hf:crossing").err.splitlines() if "not moved" in line
    )
    assert "transformer.h.0.crossattention.q_attn" in said and ".mlp." not in said


def test_the_first_format_of_an_adapters_run_still_opens(cli):
    shutil.rmtree("base")
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    assert cli("verify", "run", "--base=hf:base").status == 0
    wanted = json.loads(Path("loss.json").read_text())
    assert cli("eval", "run", "--data=chats.jsonl", "--json").data["loss"] == pytest.approx(
        wanted, rel=1e-5
    )
    done = cli("train", "run", "--resume", "--json")
    assert done.status == 0 and "Resuming after update 2" in done.err and done.data["steps"] == 3
