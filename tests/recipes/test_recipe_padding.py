"""A text scores alike alone and padded, whatever its tokenizer was saved with."""

from pathlib import Path

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from frostline.errors import FrostlineWarning
from frostline.sources.hf import TransformersSource
from tests.recipes.support import refused, trained

WORDS = ["?", "<pad>", "</s>", "<s>", "so", "good", "bad"]
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
OTHER_SIZES = {
    "bart": {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "eos_token_id": 2},
    "xlnet": {"d_model": 8, "n_head": 2, "n_layer": 1, "d_inner": 8},
    "convbert": SIZES | {"embedding_size": 8, "initializer_range": 0.5},
    "gpt2": {"n_embd": 8, "n_head": 2, "n_layer": 1},
}
NO_MASK = {"model_input_names": ["input_ids"]}
CASES = {
    "no pad token, and an ordinary one in the config": ("llama", 4, {}),
    "no pad token, and the unknown one in the config": ("llama", 0, {"unk_token": "?"}),
    "no pad token anywhere": ("gpt2", None, {}),
    "two pad tokens": ("llama", 2, {"pad_token": "<pad>"}),
    "a pad token without an embedding": ("llama", None, {"pad_token": "[PAD]"}),
    "a pad id of -1": ("llama", -1, {"pad_token": "<pad>"}),
    "an encoder padded on the left": ("bert", 1, {"pad_token": "<pad>", "padding_side": "left"}),
    "learnt positions padded on the left": ("gpt2", None, {"padding_side": "left"}),
    "no attention mask": ("bert", 1, {"pad_token": "<pad>", **NO_MASK}),
    "positions counted from the pad id": ("roberta", 1, {"pad_token": "</s>"}),
    "the end token read, and used to pad": ("bart", 1, {"pad_token": "</s>"}),
    "the last position read": ("xlnet", 1, {"pad_token": "<pad>", "padding_side": "right"}),
}


def save_base(kind, pad_id, settings):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    if kind == "bart":
        words.add_special_tokens(["<pad>"])
        words.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 2)])
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=words, **{"eos_token": "</s>"} | settings
    )
    sizes = OTHER_SIZES.get(kind, SIZES) | {"vocab_size": len(WORDS), "pad_token_id": pad_id}
    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **sizes))
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    rows = [f"{'so ' * n}{label},{label}\n" for n in range(4) for label in ("good", "bad")]
    Path("data.csv").write_text("text,label\n" + "".join(rows))
    return model.eval()


@pytest.mark.parametrize("case", CASES)
def test_padding_changes_no_score_in_training_or_after_export(here, cli, case):
    save_base(*CASES[case])
    trained(cli, "--data=data.csv", "--set=train.steps=2", "--set=data.tokens=16", net="hf:base")
    assert cli("export", "run", "--format", "native", "--out", "tuned").status == 0
    model = hf.AutoModelForSequenceClassification.from_pretrained("tuned")
    encode = hf.AutoTokenizer.from_pretrained("tuned")
    texts = ["so good", "bad so", "so so so bad what"]
    alone = torch.cat([model(**encode([text], return_tensors="pt")).logits for text in texts])
    torch.testing.assert_close(
        model(**encode(texts, padding=True, return_tensors="pt")).logits, alone
    )
    Path("one.txt").write_text(texts[0])
    ours = cli("predict", "run", "one.txt", "--json").data[0]["score"]
    assert ours == pytest.approx(alone[0].softmax(0).max().item(), abs=1e-4)


def test_the_positions_of_a_pretrained_model_stay_where_they_were(here):
    base, ids = save_base(*CASES["positions counted from the pad id"]), torch.tensor([[4, 5, 6]])
    ours = TransformersSource("hf:base", Path()).load(["a", "b"], True, {}).module.roberta
    assert torch.equal(ours(ids).last_hidden_state, base(ids).last_hidden_state)


@pytest.mark.parametrize(("kind", "settings"), [("fnet", NO_MASK), ("convbert", {})])
def test_a_model_that_mixes_padding_in_is_named(here, kind, settings):
    save_base(kind, 1, {"pad_token": "<pad>", **settings})
    with pytest.warns(FrostlineWarning, match=f"{kind} model's scores depend on how much padding"):
        TransformersSource("hf:base", Path()).load(["a", "b"], True, {})


def test_a_text_with_a_token_that_has_no_embedding_is_refused_at_its_line(here, cli):
    save_base("llama", None, {"pad_token": "[PAD]"})
    Path("data.csv").write_text(Path("data.csv").read_text() + "so [PAD],bad\nbad,bad\n")
    said = refused(cli, "--data=data.csv", net="hf:base")
    assert 'data.csv:10: a text has the token "[PAD]"' in said and "resize_token" in said


def test_a_tokenizer_with_nothing_to_pad_with_is_refused(here, cli):
    save_base("llama", None, {"eos_token": None})
    assert "has no pad token" in refused(cli, "--data=data.csv", net="hf:base")
