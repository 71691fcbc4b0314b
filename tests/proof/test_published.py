"""`verify --base` and `diff` against published models. transformers and PEFT make every file."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import frostline as fl
from tests.support import FIXTURES, net

SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TABLE, QUERY = "model.embed_tokens.weight", "model.layers.0.self_attn.q_proj.weight"
IDS = torch.arange(12).view(2, 6)


@pytest.fixture(scope="module")
def hf():
    import transformers

    return transformers


@pytest.fixture(scope="module")
def peft():
    import peft

    return peft


@pytest.fixture(scope="module")
def models(hf, tmp_path_factory):
    """Two tied language models of one architecture, published in bfloat16 and in shards."""
    folder = tmp_path_factory.mktemp("published")
    config = hf.LlamaConfig(**SIZES, intermediate_size=8, vocab_size=16, tie_word_embeddings=True)
    for name in ("base", "other"):
        hf.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / name, max_shard_size=900)
    return folder


@pytest.fixture(autouse=True)
def _here(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("base", "other"):
        Path(name).symlink_to(models / name)


@pytest.fixture
def llama(hf):
    return hf.AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)


def fit(model, *rules, batch=None):
    rules = [*rules, fl.Optimize("*", fl.SGD(lr=0.5))]
    batches = [batch or {"input_ids": IDS, "labels": IDS}] * 2
    fl.fit(model, rules, batches, epochs=1, out="run", device="cpu")


def verified(cli, base="hf:base", folder="run"):
    """Return the exit status, the verdict, and the names of the tensors by their status."""
    done = cli("verify", folder, "--base", base, "--json")
    assert done.data["ok"] == (done.status == 0) and not done.data.get("breaches")
    names = {"same": set(), "different": set(), "new": set(), "not_compared": set()}
    for tensor in done.data["base"]["tensors"]:
        names[tensor["status"]].add(tensor["name"])
    return done.status, done.data["base"]["verdict"], names


def rewritten(change, source="base"):
    """Return one file with the published tensors, after `change` has had them."""
    tensors = {k: t for f in Path(source).glob("*.safetensors") for k, t in load_file(f).items()}
    change(tensors)
    save_file(tensors, "changed.safetensors")
    return "changed.safetensors"


def test_an_adapters_run_matches_its_base_and_no_other(cli, peft, llama):
    lora = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["model.norm"])
    fit(model := peft.get_peft_model(llama, lora))
    status, verdict, names = verified(cli)
    assert (status, verdict) == (0, "same")
    assert names["new"] == {name for name in model.state_dict() if "lora_" in name}
    assert names["same"] == model.state_dict().keys() - names["new"]
    assert verified(cli, rewritten(dict))[:2] == (0, "same")

    done = cli("verify", "run", "--base", "hf:other")
    assert done.status == 1 and done.out.startswith("DIFFERENT") and "BREACH" not in done.out
    one_bit = rewritten(lambda tensors: tensors[QUERY].view(torch.int16)[0, :1].bitwise_xor_(1))
    status, _, names = verified(cli, one_bit)
    wrapped = "base_model.model." + QUERY.replace(".weight", ".base_layer.weight")
    assert (status, names["different"]) == (1, {wrapped})
    status, verdict, names = verified(cli, rewritten(lambda tensors: tensors.pop(QUERY)))
    assert (status, verdict, names["not_compared"]) == (1, "not_compared", {wrapped})
    save_file(net().state_dict(), "unrelated.safetensors")
    assert verified(cli, "unrelated.safetensors")[:2] == (1, "not_compared")

    # A run that stores only its adapter is compared through its ledger.
    saved = load_file("run/final.safetensors")
    save_file({k: t for k, t in saved.items() if "lora_" in k}, "run/final.safetensors")
    for base, expected in (("hf:base", 0), ("hf:other", 1)):
        assert cli("diff", base, "run", "--frozen", "model.embed_tokens").status == expected
        assert cli("diff", base, "run", "--frozen", f"{TABLE}[0:4]").status == expected


def test_a_downcast_is_not_the_published_model(cli, llama):
    with torch.no_grad():
        llama.get_parameter(QUERY).add_(1e-5)
    llama.save_pretrained("wide")
    with pytest.warns(fl.FrostlineWarning, match="rotary"):
        fit(llama.bfloat16(), fl.Freeze("model.layers.0"))
    status, _, names = verified(cli, "hf:wide")
    assert (status, names["different"]) == (1, {QUERY})
    assert "rounded to bfloat16" in cli("verify", "run", "--base", "wide").out


def test_a_tensor_is_held_to_the_base_only_until_it_first_trains(cli, llama):
    fit(llama, fl.Freeze("model.layers.0", until=1), fl.Freeze("model.layers.1", since=1))
    assert verified(cli)[:2] == (0, "same")
    assert verified(cli, rewritten(lambda tensors: tensors[QUERY].add_(1)))[0] == 1
    later = QUERY.replace("0", "1")
    assert verified(cli, rewritten(lambda tensors: tensors[later].add_(1)))[0] == 0


@pytest.mark.parametrize("rules", [(), (fl.Freeze("model.norm"),)])
def test_without_frozen_weights_the_start_tells_models_apart(cli, llama, rules):
    fit(llama, *rules)
    assert "held no weights" in cli("verify", "run", "--base", "hf:base").out
    assert verified(cli, "hf:other")[:2] == (1, "different")


@pytest.mark.parametrize("rows", [None, range(16), range(18)])
def test_the_old_rows_of_an_embedding_that_grew(cli, llama, rows):
    llama.resize_token_embeddings(20, mean_resizing=False)
    fit(llama, fl.Freeze(TABLE, "lm_head.weight", rows=rows), fl.Freeze("model.layers.0"))
    assert verified(cli)[:2] == (0, "same")
    assert verified(cli, rewritten(lambda tensors: tensors[TABLE][15].add_(1)))[1] == "different"


@pytest.mark.parametrize(("labels", "status"), [(3, 0), (2, 1)])
def test_tensors_that_are_converted_on_load_and_a_frozen_new_head(cli, hf, labels, status):
    config = hf.Dinov2Config(**SIZES, image_size=8, patch_size=4, use_swiglu_ffn=True)
    hf.Dinov2ForImageClassification(config).save_pretrained("dino")
    model = hf.AutoModelForImageClassification.from_pretrained("dino")
    model.classifier, model.config.num_labels = torch.nn.Linear(16, labels), labels
    batch = {"pixel_values": torch.rand(2, 3, 8, 8), "labels": torch.tensor([0, 1])}
    fit(model, fl.Freeze("dinov2.encoder", "*.mask_token", "classifier"), batch=batch)
    found, _, names = verified(cli, "hf:dino")
    head = {"classifier.weight", "classifier.bias"}
    assert found == status and names["different" if status else "new"] == head
    assert names["same"] == model.state_dict().keys() - head
    assert cli("diff", "hf:dino", "run", "--frozen", "dinov2.encoder").status == 0


ADAPTERS = {
    "linear": {"target_modules": ["q_proj"], "alpha_pattern": {"0.self_attn.q_proj": 3}},
    "dora": {"target_modules": ["q_proj"], "use_dora": True, "use_rslora": True},
    "whole": {"target_modules": ["v_proj"], "modules_to_save": ["model.norm"]},
    "tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [14, 15]},
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_changes_what_peft_merges(cli, peft, llama, kind):
    before = {name: tensor.clone() for name, tensor in llama.state_dict().items()}
    model = peft.get_peft_model(llama, peft.LoraConfig(r=2, **ADAPTERS[kind]))
    model.save_pretrained("untrained")
    assert cli("diff", "hf:base", "untrained", "--frozen", "*").status == 0
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "layers.1" not in name:
            parameter.data.normal_()
    model.save_pretrained("adapter")
    (merged := model.merge_and_unload()).save_pretrained("merged")
    changes = {n: (t - before[n]).abs().max().item() for n, t in merged.state_dict().items()}
    changes = {name: change for name, change in changes.items() if change and "lm_" not in name}

    for pair in (("hf:base", "adapter"), ("adapter", "hf:base")):
        tensors = cli("diff", *pair, "--json").data["tensors"]
        found = {t["name"]: t["largest"] for t in tensors if t["status"] != "same"}
        assert found == pytest.approx(changes, rel=1e-5)
    assert cli("diff", "hf:base", "adapter", "--frozen", f"{TABLE}[0:14]").status == 0
    assert cli("diff", "hf:base", "adapter", "--frozen", "model.layers.0").status == 1
    for folder in ("adapter", "merged"):
        status, _, names = verified(cli, folder=folder)
        assert (status, names["different"]) == (0, changes.keys())
        assert verified(cli, "hf:other", folder)[0] == 1
    assert "is an adapter" in cli("verify", "merged", "--base", "adapter").err


def test_lora_on_embeddings_and_on_transposed_layers(cli, hf, peft):
    config = hf.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=16, tie_word_embeddings=False)
    (model := hf.GPT2LMHeadModel(config)).save_pretrained("gpt")
    layers = ["wpe", "c_attn", "c_proj"]
    lora = peft.LoraConfig(target_modules=layers, fan_in_fan_out=True, init_lora_weights=False)
    (model := peft.get_peft_model(model, lora)).save_pretrained("adapter")
    model.merge_and_unload().save_pretrained("merged")
    ours, theirs = (cli("diff", "gpt", b, "--json").data["tensors"] for b in ("adapter", "merged"))
    assert sum(t["status"] == "changed" for t in ours) == 4
    ours, theirs = ({t["name"]: t["largest"] or 0 for t in side} for side in (ours, theirs))
    assert ours == pytest.approx(theirs, rel=1e-5)
    done = cli("diff", "hf:base", "adapter", "--frozen", TABLE)
    assert done.status == 2 and "does not fit" in done.err


def test_an_adapter_that_is_not_worked_out_is_never_a_pass(cli, peft, llama):
    config = peft.LoHaConfig(target_modules=["q_proj"])
    peft.get_peft_model(llama, config).save_pretrained("adapter")
    done = cli("diff", "hf:base", "adapter", "--frozen", QUERY, "--json")
    assert (done.status, done.data["breaches"], done.data["not_compared"]) == (1, [], [QUERY])
    assert verified(cli, folder="adapter")[:2] == (1, "not_compared")


@pytest.mark.parametrize(
    "name", ["classifier/run/final.weights", "caffe-lmdb/run/final.caffemodel", "fit/run"]
)
def test_runs_of_the_last_release(cli, name):
    base = FIXTURES / "formats" / f"release-{name}"
    run = shutil.copytree(base.parent if base.is_file() else base, Path("run"))
    assert verified(cli, base)[:2] == (0, "same")
    (run / "ledger.jsonl").write_text("{}\n")
    assert verified(cli, base)[:2] == (1, "not_compared")


def test_the_hub_is_asked_for_a_revision_and_its_commit_is_shown(cli, monkeypatch):
    import huggingface_hub as hub

    commit, repository = "c0ffee" + "0" * 34, Path("cache/models--some--model")
    shutil.copytree("base", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text(commit)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", "cache")
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    done = cli("diff", "hf:some/model@v1", "base", "--json")
    assert done.data["identical"] and done.data["revisions"] == {"a": commit, "b": None}
    assert commit in cli("verify", "base", "--base", "hf:some/model@v1").out
    for name, words in {
        "hf:some/model@v2": "not in the cache",
        "hf:a/b/c": "no such model",
        "hf:./gone": "does not exist",
        "some/model": "give hf:some/model",
    }.items():
        done = cli("verify", "base", "--base", name)
        assert done.status == 2 and words in done.err
