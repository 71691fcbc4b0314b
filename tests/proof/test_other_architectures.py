"""`verify --base` and an adapter's base, for models that are laid out unlike Llama."""

from pathlib import Path

import pytest
import transformers as hf

from tests.recipes import language
from tests.recipes.adapters import answer_briefly, exported, save_model, tuned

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


def test_an_edit_beside_the_bases_weights_is_named(cli):
    save_model()
    data = language.write_chats()
    tuned(cli)
    assert "changed in" not in cli("eval", "run", data).err
    Path("base/chat_template.jinja").write_text(language.CHATML.replace("\n", ": "))
    assert "chat_template.jinja changed in hf:" in cli("eval", "run", data).err
