"""`verify --base` and an adapter's base, for models that are laid out unlike Llama."""

from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from frostline.codecs.weight_folders import read_config
from frostline.proof.adapters import Adapter
from tests.recipes import language
from tests.recipes.adapters import answer_briefly, close, exported, save_model, tuned

BERT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BART = {"d_model": 16, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
BART |= {"encoder_layers": 1, "decoder_layers": 1}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answer_briefly(monkeypatch)


def statuses(cli, folder):
    done = cli("verify", folder, "--base=hf:base", "--json")
    assert done.status == 0, done.data
    return {one["name"]: one["status"] for one in done.data["base"]["tensors"]}


def test_new_tokens_in_an_embedding_of_the_models_own_class(cli):
    words = language.tokenizer(None, f"$A {language.END}")
    words.save_pretrained("base")
    model = hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=len(words), **BART))
    model.save_pretrained("base")
    language.write_chats()
    tuned(cli, 'model.new_tokens=["tree"]')
    assert statuses(cli, "run")["model.shared.token_adapter.base_layer.weight"] == "same"
    exported(cli, "native")
    assert statuses(cli, "native")["final_logits_bias"] == "same"


def test_a_pooler_is_new_only_if_the_base_lacks_it(cli):
    hf.BertForMaskedLM(hf.BertConfig(vocab_size=8, **BERT)).save_pretrained("base")
    model = hf.BertForSequenceClassification.from_pretrained("base")
    model.save_pretrained("tuned")
    assert statuses(cli, "tuned")["bert.pooler.dense.weight"] == "new"
    model.bert.pooler.dense.weight.data += 1
    model.save_pretrained("base")
    assert statuses(cli, "tuned")["bert.pooler.dense.weight"] == "different"


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_ia3_is_merged_as_peft_merges_it(cli, kind):
    save_model(kind=kind)
    model = hf.AutoModelForCausalLM.from_pretrained("base")
    base = {key: torch.randn_like(tensor) for key, tensor in model.state_dict().items()}
    model.load_state_dict(base)
    base = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    model = peft.get_peft_model(model, peft.IA3Config(init_ia3_weights=False))
    model.save_pretrained("ia3")
    config = read_config(Path("ia3/adapter_config.json"))
    ours = Adapter(load_file("ia3/adapter_model.safetensors"), config).merge_into(base)
    close(dict(ours.tensors), dict(model.merge_and_unload().state_dict()))
    assert {*statuses(cli, "ia3").values()} == {"same", "different"}


def test_an_edit_beside_the_bases_weights_is_named(cli):
    save_model()
    data = language.write_chats()
    tuned(cli)
    assert "changed in" not in cli("eval", "run", data).err
    Path("base/chat_template.jinja").write_text(language.CHATML.replace("\n", ": "))
    assert "chat_template.jinja changed in hf:" in cli("eval", "run", data).err


def test_one_stray_tensor_is_named_before_the_many_that_moved(cli):
    language.save_model()
    model = hf.AutoModelForCausalLM.from_pretrained("base")
    for name, tensor in model.named_parameters():
        tensor.data += "mlp" in name or name == "model.norm.weight"
    model.save_pretrained("tuned")
    assert "What moved: model.norm.weight (1), " in cli("verify", "tuned", "--base=hf:base").out
