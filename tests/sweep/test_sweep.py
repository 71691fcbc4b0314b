"""The command `sweep`, on tiny models."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from frostline.engine.managed import ManagedEngine
from frostline.run.evaluation import Validation
from frostline.sweep import search, trials
from frostline.sweep.record import PlanResult, read_record
from frostline.tasks.generation import GenerationTask
from tests.recipes import language
from tests.recipes.support import RECIPE, add, trained

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *"abcdefgh"]
TEXTS = "hf:bert", "--data=texts.csv", "--set=train.steps=10", "--set=train.batch=8"
STORED = Path(__file__).parent / "sweep-1.json"


@pytest.fixture(autouse=True)
def _short_runs_are_short(monkeypatch):
    monkeypatch.setattr(search, "_FEWEST_UPDATES", 2)


@pytest.fixture(autouse=True)
def _only_one_page_has_charts(monkeypatch, request):
    if "every_plan" not in request.node.name:
        monkeypatch.setattr("frostline.sweep.page._chart", lambda *_: "")


@pytest.fixture
def texts(here):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = hf.BertConfig(**sizes, num_hidden_layers=3, vocab_size=len(WORDS))
    hf.BertModel(config).save_pretrained("bert")
    hf.BertTokenizer({word: n for n, word in enumerate(WORDS)}).save_pretrained("bert")
    rows = [f"{a} {word} {b},{word}" for word in ("good", "bad") for a in "abcd" for b in "efgh"]
    Path("texts.csv").write_text("\n".join(["text,label", *rows]))


def swept(cli, *arguments):
    done = cli("sweep", *(arguments or ["recipe.toml"]), "--json")
    assert done.status == 0, done.err
    done.plans = {plan["name"]: plan for plan in done.data["plans"]}
    return done


def scores(done):
    return {name: (plan["short_score"], plan["score"]) for name, plan in done.plans.items()}


def test_a_transformer_gets_every_plan_and_a_recipe_that_gives_its_score(texts, cli, monkeypatch):
    done, model = swept(cli, *TEXTS), hf.BertForSequenceClassification.from_pretrained("bert")
    sizes = {name: p.numel() for name, p in model.named_parameters()}

    def count(pattern):
        return sum(
            n for name, n in sizes.items() if re.search(f"pooler|classifier|{pattern}", name)
        )

    assert {name: plan["trainable_parameters"] for name, plan in done.plans.items()} == {
        "head": count("pooler"),
        "last(1)": count(r"layer\.2"),
        "last(2)": count(r"layer\.[12]"),
        "norms and biases": count("LayerNorm|bias"),
        "lora": sizes["classifier.weight"] + 2 + (3 * 6 + 1) * 8 * 32,
        "everything": count(""),
    }
    assert all(0 <= p["score"] <= 1 and p["seconds_per_update"] > 0 for p in done.plans.values())
    assert {path.name for path in Path("sweep").iterdir()} == {
        *("recipe.toml", "sweep.json", "sweep.html", "head.safetensors")
    }
    page = Path("sweep/sweep.html").read_text()
    assert page.count("<svg") == 3 and all(f"<td>{name}</td>" in page for name in done.plans)

    monkeypatch.chdir("photos")  # The recipe finds its model and its data from anywhere.
    chosen = done.plans[done.data["chosen"]]
    assert chosen["updates"] == 10
    assert trained(cli, net="../sweep/recipe.toml").data["top1"] == chosen["score"]


def test_short_runs_start_from_the_trained_head_and_share_one_cache(texts, cli, monkeypatch):
    seen, run = [], trials.run

    def watched(job, options):
        head = {k.replace(".base_layer", ""): v.clone() for k, v in job.model.state_dict().items()}
        seen.append((job.last_step, job.validate, head, options.features))
        return run(job, options)

    monkeypatch.setattr(trials, "run", watched)
    swept(cli, *TEXTS, "--set=train.cache=memory")
    head = load_file("sweep/head.safetensors")
    assert len(head) == 4
    for steps, _, start, _ in (one for one in seen if one[1]):
        assert all(torch.equal(start[key], head[key]) for key in head) == (steps < 10)
    (cache,) = {id(one[3]): one[3] for one in seen if one[3]}.values()
    assert 0 < cache.misses <= 3 * 32 < cache.hits  # Three plans have a frozen start.


def test_a_language_model_is_judged_by_its_loss(here, cli):
    model = language.save_model(tie_word_embeddings=True)
    flags = "--set=train.steps=2", "--set=model.storage=published"
    done = swept(cli, model, language.write_chats(), *flags)
    assert (done.data["metric"], done.data["lower_is_better"]) == ("loss", True)
    assert list(done.plans) == ["head", "last(1)", "norms and biases", "lora", "everything"]
    recipe = tomllib.loads(Path("sweep/recipe.toml").read_text())
    is_lora = done.data["chosen"] == "lora"
    assert bool(recipe.get("adapter")) == ("storage" in recipe["model"]) == is_lora
    trained(cli, flags[0], "--data=chats.jsonl", net=model)
    refused = cli("sweep", model, "--data=chats.jsonl", "--weights=run/final.safetensors")
    assert refused.status == 2 and "these are an adapter's" in refused.err


def test_a_darknet_detector_is_swept_without_its_own_freezes(tiny, cli, monkeypatch):
    monkeypatch.chdir(tiny.cfg.parent)
    done = swept(cli, *tiny.train[1:], "--set=train.steps=2")
    counts = [plan["trainable_parameters"] for plan in done.plans.values()]
    assert done.data["metric"] == "map50" and len(set(counts)) == len(counts) > 3
    assert "lora" not in done.plans
    trained(cli, net="sweep/recipe.toml")


def test_the_recipe_has_the_users_layers_and_finds_their_files_after_a_move(here, cli, monkeypatch):
    Path("names.txt").write_text("red\ngreen\nblue\n")
    Path("mine.py").write_text("from torch.nn.functional import cross_entropy as loss")
    own = "--set=data.classes=names.txt", "--set=train.loss=mine.py:loss", "--data=photos"
    project = Path("project")
    project.mkdir()
    for name in ("photos", "recipe.toml", "names.txt", "mine.py"):
        shutil.move(name, project)
    monkeypatch.chdir(project)
    done = swept(cli, "recipe.toml", "--set=train.steps=2", *own)
    monkeypatch.chdir((here / project).rename(here / "moved"))
    assert scores(swept(cli, "recipe.toml", "--set=train.steps=2", *own)) == scores(done)
    monkeypatch.chdir(here)
    wanted = done.plans[done.data["chosen"]]["score"]
    assert trained(cli, net="moved/sweep/recipe.toml").data["top1"] == wanted


def test_a_plan_is_timed_though_one_batch_has_all_of_the_data(here, cli):
    flags = "--set=train.steps=2", "--set=train.batch=24", "--set=train.cache=memory"
    assert all(p["seconds_per_update"] for p in swept(cli, "recipe.toml", *flags).plans.values())


class Killed(BaseException):
    pass


def test_a_sweep_goes_on_after_a_kill_at_any_stage(here, cli, monkeypatch):
    add("[[clip]]\nnorm = 1.0\n")
    asked = "recipe.toml", "--set=train.checkpoint_every=4"
    # The order of the plans must not depend on the machine's load.
    monkeypatch.setattr(PlanResult, "seconds_per_update", property(lambda p: p.memory / 1e12))
    steps, step = [], ManagedEngine.try_step

    def counted(engine, *arguments):
        steps.append(engine.steps)
        if len(steps) in kills:
            raise Killed
        return step(engine, *arguments)

    monkeypatch.setattr(ManagedEngine, "try_step", counted)
    kills = ()
    whole = swept(cli, *asked, "--out=whole")
    total, kills = len(steps), (6, 30, 45)
    steps.clear()
    for _ in kills:
        with pytest.raises(Killed):
            cli("sweep", *asked)
    done = swept(cli, *asked, "--resume")
    assert scores(done) == scores(whole) and done.data["chosen"] == whole.data["chosen"]
    assert len(steps) <= total + 4 * len(kills) and not Path("sweep/running").exists()

    steps.clear()
    add("# mine\n", "sweep/recipe.toml")
    assert scores(swept(cli, *asked)) == scores(whole) and not steps
    assert Path("sweep/recipe.toml").read_text().endswith("# mine\n")
    other = cli("sweep", *asked, "--seed=1")
    assert other.status == 2 and "train.seed was absent and is 1" in other.err
    Path("photos/red/0.png").unlink()
    assert "the data has other samples" in cli("sweep", *asked).err


def test_a_budget_shortens_the_runs_and_more_time_goes_on(here, cli, monkeypatch):
    updates, step = [], ManagedEngine.try_step

    def counted(engine, *arguments):
        updates.append(1)
        return step(engine, *arguments)

    # Each update takes a second by this clock.
    monkeypatch.setattr(ManagedEngine, "try_step", counted)
    monkeypatch.setattr(search.Sweep, "_seconds_spent", lambda _: len(updates))
    monkeypatch.setattr(trials, "median", lambda _: 1.0)
    asked = "recipe.toml", "--set=train.steps=60"
    done = cli("sweep", *asked, "--minutes=0.01")
    assert done.status == 1 and "Raise --minutes" in done.err
    done = swept(cli, *asked, "--minutes=1")
    assert len(updates) <= 60 and {0 < p["updates"] < 12 for p in done.plans.values()} == {True}
    assert "no time for a full run" in cli("sweep", *asked, "--minutes=1").out
    done = swept(cli, *asked, "--minutes=20")
    assert done.plans[done.data["chosen"]]["updates"] == 60


def test_a_plan_that_does_not_fit_or_fails_is_skipped(texts, cli, monkeypatch):
    done = cli("sweep", *TEXTS, "--memory-gb=1e-6")
    assert done.status == 2 and "No plan can be trained" in done.err
    needs = {plan.name: plan.memory for plan in read_record(Path("sweep")).plans}
    assert needs["head"] < needs["last(1)"] < needs["last(2)"] < needs["everything"]
    assert needs["everything"] > 4 * Path("bert/model.safetensors").stat().st_size
    run = trials.run

    def failing(job, options):
        if any("lora_" in name for name in job.model.state_dict()):
            raise torch.OutOfMemoryError
        return run(job, options)

    monkeypatch.setattr(trials, "run", failing)
    plans = swept(cli, *TEXTS, f"--memory-gb={(needs['everything'] - 1) / 1e9}").plans
    skipped = {name: plan["reason"] for name, plan in plans.items() if plan["outcome"] == "skipped"}
    assert skipped.keys() == {"lora", "everything"} and plans["everything"]["score"] is None
    assert skipped["lora"] == "it ran out of memory" and "may have" in skipped["everything"]
    plans = swept(cli, *TEXTS, f"--memory-gb={(needs['last(1)'] - 1) / 1e9}").plans
    assert plans["head"]["outcome"] == "chosen" and "may have" in plans["last(1)"]["reason"]


@pytest.mark.parametrize(
    ("more", "flags", "words"),
    [
        ('[[freeze]]\nselect = "conv"', (), "recipe.toml:17: a sweep chooses what is frozen"),
        ("", ("--set=freeze.0.select=conv",), "a sweep chooses what is frozen"),
        ("", ("--set=data.split=0",), "Give --valid"),
        ("", ("--minutes=0",), "give a number above 0"),
        ("", ("--out=photos",), "is not empty"),
        ("", ("--set=train.epoch=1",), 'The nearest is "epochs"'),
    ],
)
def test_bad_input_is_refused_before_any_work(here, cli, more, flags, words):
    Path("recipe.toml").write_text(RECIPE + more)
    done = cli("sweep", "recipe.toml", *flags)
    assert done.status == 2 and words in done.err and not Path("sweep").exists(), done.err


def test_a_stored_sweep_opens_and_a_newer_or_damaged_one_is_refused(here, cli):
    shutil.copy(STORED, "sweep.json")
    record = read_record(Path())
    assert record.chosen == "last(1)" and record.plans[0].full.updates == record.updates
    data = json.loads(STORED.read_text())
    Path("sweep").mkdir()
    for change, words in (({"format": 2}, "is newer"), ({"plans": [{}]}, "damaged at plans.0")):
        Path("sweep/sweep.json").write_text(json.dumps(data | change))
        done = cli("sweep", "recipe.toml")
        assert done.status == 2 and words in done.err


def test_the_standard_error_of_a_mean_is_the_usual_one():
    losses = np.random.default_rng(0).normal(2, 0.5, 40)
    validation = Validation(GenerationTask(), [])
    validation._parts, validation._sizes = [{"sum": x, "n": 1} for x in losses], [1] * 40
    assert validation.standard_error("loss") == pytest.approx(losses.std(ddof=1) / 40**0.5)
