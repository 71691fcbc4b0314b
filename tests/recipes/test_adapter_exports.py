"""An adapter's exports, as PEFT and transformers load them."""

import json
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.recipes.adapters import (
    IDS,
    answer_briefly,
    by_peft,
    by_transformers,
    close,
    exported,
    logits,
    run_model,
    save_model,
    stored,
    tuned,
)
from tests.recipes.language import (
    CHATML,
    END,
    exchanges,
    turns,
    write_chats,
    write_lines,
)

NEW = 'model.new_tokens=["<a>", "<b>"]'
WITH_NEW = torch.cat([IDS, torch.tensor([[263], [264]])], 1)
NETS = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, classes=5):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.head = nn.Linear(4, classes)

    def forward(self, x):
        return self.head(self.block(self.norm(self.stem(x)).flatten(2).mT).mean(1))

def drawn():
    return Net()

def fixed():
    with torch.random.fork_rng():
        torch.manual_seed(5)
        return Net()
"""


@pytest.fixture(autouse=True)
def _chats(here, monkeypatch):
    answer_briefly(monkeypatch)
    write_chats()


def bits(tensor):
    return tensor.detach().contiguous().view(torch.uint8).numpy().tobytes()


def config(folder="native"):
    return json.loads(Path(folder, "config.json").read_text())


def plain_loss(model):
    words, total, count = hf.AutoTokenizer.from_pretrained("adapter"), 0, 0
    for prompt, answer in exchanges():
        start = words.apply_chat_template(
            turns(prompt), add_generation_prompt=True, return_dict=False
        )
        labels = words(answer + END, add_special_tokens=False)["input_ids"]
        scores = logits(model, torch.tensor([start + labels]))[0, -len(labels) - 1 : -1]
        total += torch.nn.functional.cross_entropy(scores, torch.tensor(labels), reduction="sum")
        count += len(labels)
    return float(total / count)


@pytest.mark.parametrize(
    "settings",
    [
        ['adapter.modules_to_save=["norm", "input_layernorm"]', "adapter.use_dora=true"],
        ["adapter=ia3"],
        ["adapter=prefix_tuning"],
    ],
    ids=lambda settings: settings[0][:24],
)
def test_peft_gives_the_loss_that_the_run_ended_with(cli, settings):
    save_model(initializer_range=0.3)
    done = trained_with_scores(cli, *settings)
    assert cli("export", "run").status == 0
    Path("run/adapter").rename("adapter")
    assert plain_loss(by_peft()) == pytest.approx(done["loss"], rel=1e-5)
    assert plain_loss(by_transformers("base")) != pytest.approx(done["loss"], rel=1e-4)
    assert hf.AutoTokenizer.from_pretrained("adapter").chat_template == CHATML
    assert cli("verify", "run", "--base=hf:base").status == 0
    assert "model.embed_tokens.weight" in Path("adapter/README.md").read_text()
    assert cli("predict", "run", "--text=a", "--new-tokens=2").status == 0
    if "tuning" in settings[0]:
        assert "cannot be merged" in cli("export", "run", "--format=native").err
    else:
        assert exported(cli, "native")["largest_difference"] < 1e-5
        close(logits(by_transformers()), logits(by_peft()))


def trained_with_scores(cli, *settings):
    return tuned(cli, *settings, more=["--valid=chats.jsonl"]).data


@pytest.mark.parametrize(("target", "stays_tied"), [("q_proj", True), ("lm_head", False)])
def test_a_merged_model_says_tied_only_if_its_tables_are_equal(cli, target, stays_tied):
    save_model(tie_word_embeddings=True)
    before = Path("base/model.safetensors").read_bytes()
    tuned(cli, f'adapter.target_modules=["{target}"]')
    exported(cli, "native"), exported(cli, "safetensors", out="merged.safetensors")
    merged, base = by_transformers(), by_transformers("base")
    close(logits(merged), logits(run_model()))
    assert config()["tie_word_embeddings"] is stays_tied
    assert bits(merged.model.embed_tokens.weight) == bits(base.model.embed_tokens.weight)
    assert Path("base/model.safetensors").read_bytes() == before
    assert "frostline verify native --base hf:" in Path("native/README.md").read_text()
    tensors = load_file("merged.safetensors")
    assert {k: bits(t) for k, t in tensors.items()} == {
        k: bits(t) for k, t in merged.state_dict().items()
    }
    assert "Use --format native" in cli("export", "run", "--format=onnx").err


@pytest.mark.parametrize(
    ("is_tied", "adapter"),
    [
        (True, "true"),
        (False, "true"),
        (True, "false"),
        (False, "false"),
    ],
)
def test_new_tokens_train_only_their_own_rows(cli, is_tied, adapter):
    save_model(tie_word_embeddings=is_tied)
    write_lines(
        "chats.jsonl", ({"messages": turns(f"<a>{a}", f"<b>{b}<a>")} for a, b in exchanges())
    )
    given = [NEW]
    if not is_tied:  # The same tokens are in the tokenizer already.
        words, given = hf.AutoTokenizer.from_pretrained("base"), []
        words.add_tokens(["<a>", "<b>"])
        words.save_pretrained("base")
    tuned(cli, *given, f"adapter={adapter}", "optimize.weight_decay=0.1")
    exported(cli, "native")
    merged, base, wanted = by_transformers(), by_transformers("base"), logits(run_model(), WITH_NEW)
    for table in ("model.embed_tokens.weight", "lm_head.weight"):
        old, new = base.get_parameter(table), merged.get_parameter(table)
        assert bits(new[:263]) == bits(old) and (new[263:] - old.mean(0)).abs().amax(1).min() > 1e-3
    assert config()["tie_word_embeddings"] is is_tied
    assert cli("verify", "run", "--base=hf:base").status == 0
    close(logits(merged, WITH_NEW), wanted)
    assert hf.AutoTokenizer.from_pretrained("native").convert_tokens_to_ids("<b>") == 264
    if adapter == "true":
        exported(cli, "adapter")
        close(logits(by_peft(), WITH_NEW), wanted)
        for tensors in (stored(), load_file("adapter/adapter_model.safetensors")):
            assert max(map(len, tensors.values())) < 263
    else:
        assert "has no adapter" in cli("export", "run", "--format=adapter").err


def test_a_base_in_bfloat16_stays_so_and_is_computed_in_float32(cli):
    save_model("wide")
    by_transformers("wide").bfloat16().save_pretrained("base")
    hf.AutoTokenizer.from_pretrained("wide").save_pretrained("base")
    given = "model.storage=published", 'adapter.modules_to_save=["norm"]'
    done, ours = trained_with_scores(cli, *given), run_model()
    # What trains is in float32, where a small update to a scale of 1 does not vanish.
    assert not torch.equal(ours.model.norm.weight, ours.model.norm.weight.bfloat16().float())
    assert ours.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.bfloat16
    exported(cli, "adapter")
    theirs = by_peft()
    assert plain_loss(theirs) == pytest.approx(done["loss"], rel=1e-5)
    assert bits(ours.model.rotary_emb.inv_freq) == bits(
        theirs.base_model.model.model.rotary_emb.inv_freq
    )
    assert cli("verify", "run", "--base=hf:base").status == 0

    inputs = {"input_ids": IDS, "labels": IDS}
    for model in (ours, theirs.requires_grad_(True)):
        model(**inputs).loss.backward()
    name = "model.layers.0.self_attn.v_proj.lora_B.default.weight"
    close(ours.get_parameter(name).grad, theirs.base_model.model.get_parameter(name).grad)

    gap, before = exported(cli, "native")["largest_difference"], logits(theirs)
    wanted = {k: bits(t.bfloat16()) for k, t in theirs.merge_and_unload().state_dict().items()}
    assert {k: bits(t) for k, t in load_file("native/model.safetensors").items()} == wanted
    assert 0.1 < gap / (logits(by_transformers()) - before).abs().max() < 10


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_a_quantised_base_trains_and_is_merged_into_float32(cli, library):
    pytest.importorskip(library)
    if library == "torchao":
        scheme = hf.TorchAoConfig(
            pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig()
        )
    else:
        scheme = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    save_model("wide", hidden_size=64, intermediate_size=64)
    hf.AutoModelForCausalLM.from_pretrained("wide", quantization_config=scheme).save_pretrained(
        "base"
    )
    hf.AutoTokenizer.from_pretrained("wide").save_pretrained("base")
    tuned(cli, out="whole")
    tuned(cli, more=["--steps=2"])
    tuned(cli, more=["--resume"])
    assert len({Path(run, "final.safetensors").read_bytes() for run in ("run", "whole")}) == 1
    assert all(".lora_" in key for key in stored()) and cli("verify", "run").status == 0
    assert exported(cli, "native")["largest_difference"] < 1e-4
    assert "quantization_config" not in config()
    close(logits(by_transformers()), logits(run_model()))
    exported(cli, "adapter")


def test_a_classifiers_new_head_is_in_the_adapters_file(cli):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    save_model()
    body = hf.RobertaConfig(vocab_size=263, num_hidden_layers=1, pad_token_id=2, **sizes)
    hf.RobertaModel(body).save_pretrained("base")
    rows = (f"{answer},{'xyz'[n % 3]}\n" for n, (_, answer) in enumerate(exchanges()))
    Path("data.csv").write_text("text,label\n" + "".join(rows))
    tuned(cli, "adapter=true", data="data.csv")
    assert {key.split(".")[0] for key in stored() if ".lora_" not in key} == {"classifier"}
    exported(cli, "adapter"), exported(cli, "native")
    torch.manual_seed(99)
    found = {}
    exec(Path("adapter/README.md").read_text().split("```")[1].removeprefix("python"), found)
    close(logits(found["model"]), logits(run_model()))
    merged = hf.AutoModelForSequenceClassification.from_pretrained("native")
    close(logits(merged), logits(run_model()))


def test_a_functions_model_is_left_out_of_the_run_only_if_it_can_be_built_again(cli):
    Path("mine.py").write_text(NETS)
    # PEFT's attention layer merges and unmerges its adapter in every pass.
    targets = {"fixed": 'adapter.target_modules=["self_attn", "linear1"]', "drawn": "adapter=true"}
    for name in targets:
        tuned(cli, targets[name], "train.seed=3", net=f"mine:{name}", out=name, data="photos")
        assert ("stem.weight" in stored(name)) is (name == "drawn")
        assert cli("verify", name).status == 0
    x, base = torch.rand(2, 3, 8, 8), sys.modules["mine"].fixed()
    wanted, base.head = run_model("fixed")(x), torch.nn.Linear(4, 3)
    exported(cli, "adapter", "fixed")
    base.block.register_forward_pre_hook(lambda *_: None)  # Its fused kernel skips adapters.
    close(peft.PeftModel.from_pretrained(base, "adapter").eval()(x), wanted)
    exported(cli, "native", "drawn", "merged.safetensors")
    (merged := sys.modules["mine"].Net(3).eval()).load_state_dict(load_file("merged.safetensors"))
    close(merged(x), run_model("drawn")(x))
    assert "fits only the base in the run's own" in cli("export", "drawn", "--format=adapter").err


def test_an_adapter_that_rewrites_its_base_is_exported_only_merged(cli):
    save_model()
    tuned(cli, "adapter.init_lora_weights=pissa")
    done = cli("export", "run", "--format=adapter", "--out=adapter")
    assert done.status == 2 and "of the base changed too" in done.err
    assert not Path("adapter").exists() and exported(cli, "native")["largest_difference"] < 1e-5
