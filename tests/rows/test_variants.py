"""Other adapters, heads and forms of batch keep plain PyTorch's loss and gradients."""

import peft
import pytest
import torch
import transformers as hf

import frostline as fl
from tests.architectures.comparing import assert_near
from tests.rows.support import (
    TRAIN_ALL,
    assert_same_loss,
    batch_of,
    engine_of,
    lower_blocks,
    model_of,
    plain_twin,
)

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::peft")
LORA = {"r": 4, "init_lora_weights": False, "target_modules": "all-linear"}
ADAPTERS = {
    "dora": peft.LoraConfig(**LORA, use_dora=True),
    "lora with a head": peft.LoraConfig(**LORA, modules_to_save=["lm_head"], lora_bias=True),
    "lora on embeddings": peft.LoraConfig(**LORA | {"target_modules": ["embed_tokens", "v_proj"]}),
    "new tokens": peft.LoraConfig(**LORA, trainable_token_indices=[4, 5]),
    "ia3": peft.IA3Config(init_ia3_weights=False),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def with_holes(batch):
    batch["attention_mask"][:, 2:4] = 0


def with_an_empty_text(batch):
    batch["attention_mask"][1] = 0


def with_labels_on_padding(batch):
    if batch["labels"].ndim == 2:
        batch["labels"] = batch["input_ids"].clone()


def without_a_mask(batch):
    del batch["attention_mask"]


def with_other_positions(batch):
    batch["position_ids"] = torch.arange(19) + torch.tensor([[0], [3], [0], [1]])


def as_packed_texts(batch):
    del batch["attention_mask"]
    batch |= {"position_ids": torch.arange(19).expand(4, -1) % 8, "use_cache": False}


def as_embeddings(batch):
    batch["inputs_embeds"] = torch.randn(*batch.pop("input_ids").shape, 32)


def with_equal_texts(batch):
    for key in ("input_ids", "attention_mask"):
        batch[key][2] = batch[key][0]


CHANGES = [with_holes, with_an_empty_text, with_labels_on_padding, without_a_mask]
CHANGES += [with_other_positions, as_packed_texts, as_embeddings, with_equal_texts]


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters(name):
    model = peft.get_peft_model(model_of("llama", "generate"), ADAPTERS[name])
    assert assert_same_loss(model, batch_of("generate"))["left_out"]


@pytest.mark.parametrize("cache", [None, "memory"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("kind", "task"), [("bert", "classify"), ("llama", "generate")])
def test_batches(kind, task, change, cache):
    model, batch = model_of(kind, task), batch_of(task, left=kind == "llama")
    change(batch)
    assert_same_loss(model, batch, lower_blocks(model), cache=cache)


def test_a_sliding_window():
    assert_same_loss(model_of("mistral", "generate", sliding_window=4), batch_of("generate"))


def test_answers_to_questions_read_every_token():
    model = hf.BertForQuestionAnswering(model_of("bert", "tag", num_labels=2).config)
    batch = batch_of("classify")
    batch |= {"start_positions": batch["labels"], "end_positions": batch.pop("labels") + 1}
    assert_same_loss(model, batch)


def test_a_model_in_float64():
    assert_same_loss(model_of("gpt2", "generate").double(), batch_of("generate"))


def test_inference_mode_between_two_updates():
    model, batch = model_of("bert", "classify", width=128), batch_of("classify")
    engine = engine_of(model, ["bert.encoder.layer.1"])
    with torch.inference_mode():
        first = engine.loss(**batch)
    assert_near({0: first}, {0: plain_twin(model)(**batch).loss}, "loss")
    engine.backward(engine.loss(**batch))
    engine.step()
    assert_near({0: engine.loss(**batch)}, {0: plain_twin(model)(**batch).loss}, "loss")


def test_frozen_rows_of_a_tied_embedding_keep_their_bits():
    model = model_of("gpt2", "generate")
    before, rule = (
        model.lm_head.weight.detach().clone(),
        fl.Freeze("*.wte", "lm_head", rows=range(50)),
    )
    engine = fl.Engine(model, [rule, TRAIN_ALL])
    engine.backward(engine.loss(**batch_of("generate")))
    engine.step()
    assert (model.lm_head.weight == before).all(1).tolist() == [True] * 50 + [False] * 46
