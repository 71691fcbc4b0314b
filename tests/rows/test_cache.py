"""The cache holds a text's real tokens, with the same bytes whatever its company."""

import pytest
import torch
import transformers as hf

import frostline as fl
from frostline.engine.managed import ManagedEngine
from frostline.fast.rows import fixed_shape
from tests.architectures.building import tiny
from tests.architectures.comparing import assert_near
from tests.rows.support import (
    LENGTHS,
    TRAIN_ALL,
    assert_same_loss,
    batch_of,
    lower_blocks,
    model_of,
    plain_twin,
)

pytestmark = pytest.mark.filterwarnings("ignore:::transformers")
CASES = [("bert", "classify"), ("distilbert", "classify"), ("llama", "generate")]


def cached(model, frozen=None):
    rules = [fl.Freeze(*frozen or lower_blocks(model)), TRAIN_ALL]
    engine = ManagedEngine(model, rules, cache="memory")
    return engine, engine.executor.features


def part_of(batch, rows):
    longest = int(batch["attention_mask"][rows].sum(1).max())
    return {key: t[rows, :longest] if t.ndim == 2 else t[rows] for key, t in batch.items()}


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(("kind", "task"), CASES)
def test_a_miss_has_plain_pytorchs_loss_and_gradients(kind, task, left):
    model = model_of(kind, task)
    assert_same_loss(model, batch_of(task, left=left), lower_blocks(model), cache="memory")


@pytest.mark.parametrize(("kind", "task"), CASES)
def test_a_text_hits_whatever_its_batch_was_padded_to(kind, task):
    engine, cache = cached(model := model_of(kind, task))
    engine.loss(**batch_of(task))
    size = cache.store.used
    for batch in (batch_of(task, extra=9), *(part_of(batch_of(task), r) for r in ([3, 1], [2]))):
        assert_near({0: engine.loss(**batch)}, {0: plain_twin(model)(**batch).loss}, "loss")
    assert (cache.misses, cache.store.used) == (len(LENGTHS), size)


def test_only_the_real_tokens_of_one_value_are_kept():
    engine, cache = cached(model_of("bert", "classify", width=256))
    engine.loss(**batch_of("classify", extra=40))
    assert 1 <= cache.store.used / (sum(LENGTHS) * 256 * 4) < 1.1


def test_under_a_head_alone_one_row_of_each_text_is_kept():
    engine, cache = cached(model := model_of("distilbert", "classify", width=256), ["distilbert"])
    engine.loss(**batch_of("classify"))
    assert 1 <= cache.store.used / (len(LENGTHS) * model.config.dim * 4) < 2


@pytest.mark.parametrize("in_groups", [True, False])
@pytest.mark.parametrize(("kind", "task"), CASES)
def test_a_cold_cache_gives_the_bytes_of_one_filled_in_other_company(
    monkeypatch, kind, task, in_groups
):
    monkeypatch.setattr(fixed_shape, "_verdicts", {})
    if not in_groups:
        monkeypatch.setattr(fixed_shape, "_is_same_anywhere", lambda *_: False)
    batch = batch_of(task, (70, 7, 33, 9, 51, 12))
    (cold, _), (warm, cache) = (cached(model_of(kind, task, width=128)) for _ in range(2))
    for rows in ([4], [5, 0, 1], [3, 2]):
        warm.loss(**part_of(batch, rows))
    for engine in (cold, warm):
        engine.backward(engine.loss(**batch))
    assert cache.misses == cache.hits == 6
    pairs = zip(cold.model.parameters(), warm.model.parameters(), strict=True)
    assert all(a.grad is b.grad is None or torch.equal(a.grad, b.grad) for a, b in pairs)


def test_whispers_encoder_is_kept_once_for_each_clip():
    model, batch = tiny("whisper", hf.AutoModelForSpeechSeq2Seq)
    batch["labels"] = batch["decoder_input_ids"].clone()
    engine, cache = cached(model, ["model.encoder"])
    for _ in range(2):
        engine.loss(**batch)
    assert cache.hits == cache.misses == 2
