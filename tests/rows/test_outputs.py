"""`engine(...)` takes the gains that leave all of its outputs, and dropout's draws, as they are."""

import pytest
import torch

from frostline.fast import frozen_weights
from frostline.fast.rows import trace
from tests.architectures.comparing import assert_near, gradients_of
from tests.rows.support import batch_of, engine_of, lower_blocks, model_of, plain_twin, with_lora
from tests.support import saved_bytes

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::peft")
WIDE = 256


@pytest.fixture(autouse=True)
def small_batches_are_traced(monkeypatch):
    monkeypatch.setattr(trace, "LEAST_PRODUCTS", 0)


def outputs_of(run, batch):
    torch.manual_seed(3)
    output = run(**batch, output_hidden_states=batch["labels"].ndim == 2)
    found = {"loss": output.loss, "logits": output.logits, "next draw": torch.rand(4)}
    return found | dict(enumerate(output.hidden_states or ()))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("kind", "task"), [("bert", "classify"), ("gpt2", "generate")])
def test_every_output_is_whole_and_dropout_draws_as_in_pytorch(kind, task, attention):
    model = model_of(kind, task, 0.2, WIDE, attention, tie_word_embeddings=False)
    batch, frozen = batch_of(task), lower_blocks(model, 1)
    twin, engine = plain_twin(model, frozen), engine_of(model, frozen)
    ours, wanted = outputs_of(engine, batch), outputs_of(twin, batch)
    assert all(type(tensor) is torch.Tensor for tensor in ours.values())
    assert_near(ours, wanted, "output")
    engine.backward(ours["loss"] + ours["logits"].tanh().mean())
    (wanted["loss"] + wanted["logits"].tanh().mean()).backward()
    assert_near(gradients_of(model), gradients_of(twin), "gradient of")
    rows = engine.explain().data["rows"]
    assert rows["packed_bytes"] > 0
    assert task == "generate" or rows["left_out"]["padding"] > 0


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_generating_with_a_key_value_cache():
    model, batch = model_of("llama", "generate", width=WIDE), batch_of("generate", left=True)
    del batch["labels"]
    twin, engine = plain_twin(model), engine_of(model, lower_blocks(model))

    def two_passes(run):
        past = run(**batch, use_cache=True).past_key_values
        mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
        more = {"input_ids": batch["input_ids"][:, -1:], "attention_mask": mask}
        return {"logits": run(**more, past_key_values=past).logits}

    with torch.no_grad():
        assert_near(two_passes(engine), two_passes(twin), "the second")


@pytest.mark.parametrize("least", [0, 2**24])
def test_a_block_that_is_not_recorded_is_still_checkpointed(monkeypatch, least):
    monkeypatch.setattr(trace, "LEAST_PRODUCTS", least)
    model, batch = model_of("llama", "generate", width=WIDE), batch_of("generate")
    batch["inputs_embeds"] = torch.randn(*batch.pop("input_ids").shape, WIDE, requires_grad=True)
    model.activation_checkpointing_enable()
    plain = saved_bytes(plain_twin(model), **batch)[0]
    assert saved_bytes(engine_of(model), **batch)[0] < 1.1 * plain


def test_packed_weights_follow_a_thaw_and_a_write():
    model, batch = model_of("bert", "classify", width=WIDE), batch_of("classify")
    engine, layer = engine_of(model, lower_blocks(model)), model.bert.encoder.layer[1]

    def update():
        loss, wanted = engine.loss(**batch), plain_twin(model)(**batch).loss
        assert_near({"loss": loss}, {"loss": wanted}, "the")
        engine.backward(loss)
        engine.step()

    update()
    engine.unfreeze("bert.encoder.layer.1")
    update()
    engine.release("bert.encoder.layer.1")
    update()
    with torch.no_grad():
        layer.attention.self.value.weight.neg_()
    update()


def test_packed_weights_stay_within_their_budget(monkeypatch):
    def packed_bytes():
        engine = engine_of(with_lora(model_of("llama", "generate", width=WIDE)))
        engine.backward(engine.loss(**batch_of("generate")))
        return engine.explain().data["rows"]["packed_bytes"]

    budget = packed_bytes() // 2
    monkeypatch.setattr(frozen_weights, "packing_budget", lambda: budget)
    assert 0 < packed_bytes() <= budget


def test_without_the_fast_path_the_loss_has_pytorchs_bytes():
    model, batch = model_of("bert", "classify", width=WIDE), batch_of("classify")
    wanted = plain_twin(model, frozen := lower_blocks(model))(**batch).loss
    assert torch.equal(engine_of(model, frozen, fast=False).loss(**batch), wanted)
