"""How a recipe's texts are padded, and which of the model's outputs its task gets."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import frostline as fl
from frostline.cli.train import train
from frostline.data.pipeline import Batch
from frostline.engine.checkpoint import Checkpoint
from frostline.engine.executor import Executor, Inputs
from frostline.engine.managed import ManagedEngine
from frostline.run import evaluation
from frostline.run.config import TrainConfig
from frostline.tasks.base import main_output
from tests.parallel.ranks import on_ranks, results
from tests.recipes.support import refused, trained
from tests.recipes.test_recipe_padding import save_base
from tests.release import stored_runs
from tests.release.scenarios import STEPS
from tests.support import TRAIN_ALL

TEXTS = "--data=data.csv", "--set=train.steps=4", "--set=train.batch=2", "--set=data.tokens=16"
MINE = """\
import torch.nn.functional as F
import transformers as hf
import frostline as fl

def loss(outputs, targets):
    return F.cross_entropy(outputs.logits, targets)

class Whole(fl.Task):
    def loss(self, outputs, targets):
        return loss(outputs, targets)

class Source(fl.ModelSource):
    def load(self, labels, pretrained, arguments):
        module = hf.AutoModelForSequenceClassification.from_pretrained("base")
        return self.Model(module=module, tokenizer=hf.AutoTokenizer.from_pretrained("base"))
"""


@pytest.fixture
def calls(monkeypatch):
    """The width, the longest text and the selection of each forward pass of an engine."""
    seen, forward = [], Executor.forward

    def watched(self, inputs, select=None):
        width, mask = inputs.kwargs["input_ids"].shape[1], inputs.kwargs["attention_mask"]
        seen.append(SimpleNamespace(width=width, longest=int(mask.sum(1).max()), select=select))
        return forward(self, inputs, select)

    monkeypatch.setattr(Executor, "forward", watched)
    return seen


@pytest.fixture
def bert(here):
    save_base("bert", 1, {"pad_token": "<pad>"})
    Path("mine.py").write_text(MINE)
    Path("one.txt").write_text("so good")


def use(cli, run="run"):
    return [cli(*line, "--json").data for line in (("eval", run), ("predict", run, "one.txt"))]


def test_every_command_pads_to_the_longest_text_and_takes_only_the_logits(bert, cli, calls):
    trained(cli, *TEXTS, "--freeze=bert.embeddings", net="hf:base")
    short = use(cli)
    assert all(call.width == call.longest and call.select is main_output for call in calls)
    assert len({call.width for call in calls}) > 1 and cli("verify", "run").status == 0

    calls.clear()
    recipe = Path("run/recipe.toml")
    recipe.write_text(recipe.read_text().replace('padding = "longest"\n', ""))
    scores, (guess, *_) = use(cli)
    assert {call.width for call in calls} == {16}
    assert scores["loss"] == pytest.approx(short[0]["loss"], abs=1e-6)
    assert guess["score"] == pytest.approx(short[1][0]["score"], abs=1e-6)


def test_explain_shows_the_padding_of_a_batch(bert, cli):
    rows = cli("explain", "hf:base", "--data=data.csv", "--json").data["rows"]
    assert rows["left_out"]["padding"] > 0 and rows["flops_computed"] < rows["flops_as_written"]


def test_an_empty_text_is_still_predicted(bert, cli):
    assert " texts/s " in trained(cli, *TEXTS, net="hf:base").err
    Path("one.txt").write_text("")
    assert cli("predict", "run", "one.txt").status == 0


@pytest.mark.parametrize("padding", ["longest", "fixed"])
def test_a_run_resumes_exactly_with_its_own_padding_and_no_other(bert, cli, padding):
    given, asked = (*TEXTS, "--freeze=bert.embeddings"), f"--set=data.padding={padding}"
    whole = trained(cli, *given, asked, net="hf:base", out="whole").data["weights"]
    trained(cli, *given, asked, "--steps=2", net="hf:base")
    other = "--set=data.padding=" + ("fixed" if padding == "longest" else "longest")
    done = cli("train", "hf:base", *given, other, "--resume")
    assert done.status == 2 and f"data.padding was {padding}" in done.err
    resumed = trained(cli, *given, "--resume", net="hf:base").data["weights"]
    assert Path(resumed).read_bytes() == Path(whole).read_bytes()
    assert Checkpoint.read(Path("run/checkpoints/step-00000004.safetensors")).skips_rows
    assert cli("verify", "run").status == 0


def test_a_run_of_the_release_keeps_its_one_length(here, calls):
    stored_runs.prepare("recipe-text")
    shutil.copytree(stored_runs.folder_of("recipe-text") / "run", "run")
    for until in (STEPS - 1, STEPS):
        stored_runs.train("recipe-text", until)
    stored_runs.results("recipe-text")
    assert {call.width for call in calls} == {8} and min(call.longest for call in calls) < 8


def resumed_from_rank_0s_disk(rank, folder):
    settings = [f"data.train={folder}/data.csv", "train.steps=4", "train.batch=4", "data.tokens=16"]
    config = {"net": Path(f"hf:{folder}/base"), "out": folder / str(rank), "device": "cpu"}
    train(TrainConfig(**config, settings=[*settings, "data.padding=fixed"], steps=2))
    train(TrainConfig(**config, settings=settings, resume=True))


def test_every_rank_learns_the_runs_padding_from_rank_0(bert):
    results(2, resumed_from_rank_0s_disk, Path.cwd())  # A rank with other batches would warn.
    assert json.loads(Path("0/metrics.jsonl").read_text().splitlines()[-1])["step"] == 4


@pytest.mark.parametrize(
    ("settings", "is_fixed", "select"),
    [
        (["train.task=mine.py:Whole"], False, None),
        (["train.loss=mine.py:loss"], False, None),
        (["train.task=mine.py:Whole", "model.arguments.output_hidden_states=true"], True, None),
        (["model.arguments.output_hidden_states=true"], False, main_output),
        (["model.loader=mine.py:Source"], True, main_output),
    ],
)
def test_code_of_the_users_gets_what_it_may_rely_on(bert, cli, calls, settings, is_fixed, select):
    trained(cli, *TEXTS, *(f"--set={one}" for one in settings), net="hf:base")
    assert all(use(cli))
    assert {(call.width == 16, call.select) for call in calls} == {(is_fixed, select)}


@pytest.mark.filterwarnings("ignore:A convbert model's scores depend")
def test_a_model_that_mixes_padding_in_keeps_one_length(here, cli, calls):
    save_base("convbert", 1, {"pad_token": "<pad>"})
    trained(cli, *TEXTS, net="hf:base")
    assert {call.width for call in calls} == {16}


def test_padding_is_refused_for_pictures(here, cli):
    assert "padding is for texts" in refused(cli, "--set=data.padding=fixed")


def measured(rank, extra):
    class Tensors(fl.Task):
        def loss(self, outputs, targets):
            return outputs.mean()

        def measure(self, outputs, targets):
            return {"loss": outputs.mean(), "more": [targets, targets[:0], targets.numpy(), extra]}

    engine = ManagedEngine(nn.Linear(2, 1), [TRAIN_ALL]).eval()
    data = [Batch(Inputs((torch.randn(2, 2),)), torch.eye(2).long() * n, 2) for n in range(3)]
    return evaluation.measure(Tensors(), [lambda one=one: one for one in data], engine)


def test_a_measurement_keeps_its_tensors_in_several_processes():
    alone = measured(0, np.int64(3))
    for shared in results(2, measured, np.int64(3)):
        torch.testing.assert_close(shared, alone, rtol=0, atol=0)
    for error in on_ranks(2, measured, {1}):
        assert isinstance(error, fl.FrostlineError) and "measure returned a set" in str(error)
