"""What the tests of adapters share. Their oracles are PEFT and transformers."""

import json
from pathlib import Path

import peft
import torch
import transformers as hf
from safetensors.torch import load_file

from frostline.recipes.experiment import open_trained
from tests.recipes import language
from tests.recipes.support import trained

IDS = torch.tensor([[0, 2, 40, 77, 260, 5, 1], [0, 9, 8, 7, 6, 5, 4]])
QUICK = "train.steps=3", "train.batch=4", "train.validate_every=100%", "optimize.lr=0.05"


def save_model(folder="base", kind="llama", **settings):
    return language.save_model(folder, kind, num_hidden_layers=1, **settings)


def answer_briefly(monkeypatch):
    """The report's answers would take longer than the training."""
    monkeypatch.setattr("frostline.recipes.generation._NEW_TOKENS_IN_REPORT", 1)


def sets(*settings):
    return [f"--set={setting}" for setting in settings]


def tuned(cli, *settings, net="hf:base", out="run", data="chats.jsonl", more=()):
    return trained(cli, f"--data={data}", *sets(*QUICK, *settings), *more, net=net, out=out)


def logits(model, ids=IDS):
    with torch.no_grad():
        return model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids)).logits


def run_model(run="run"):
    """Return the model as `eval` and `predict` use it."""
    experiment, weights = open_trained(Path(run), None)
    return experiment.for_export(weights).for_onnx().model.eval()


def exported(cli, kind, run="run", out=None):
    done = cli("export", run, f"--format={kind}", f"--out={out or kind}", "--json")
    assert done.status == 0, done.err
    return done.data


def by_peft(folder="adapter"):
    torch.manual_seed(99)
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def by_transformers(folder="native"):
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def stored(run="run"):
    """Return the model's tensors in any file of a run."""
    files = (load_file(path) for path in Path(run).rglob("*.safetensors"))
    return {k: t for file in files for k, t in file.items() if not k.startswith("frostline/")}


def ledger(run="run"):
    return [json.loads(line) for line in Path(run, "ledger.jsonl").read_text().splitlines()]


def close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)
