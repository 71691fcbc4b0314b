"""`FreezeSettled` in an `Engine`."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl
from frostline.engine import settling
from frostline.errors import FormatError, PlanError
from tests.adaptive.support import (
    ADAM,
    BLOCKS,
    SETTLE,
    STEPS,
    Stack,
    batch,
    decisions,
    frozen,
    outline,
    plain_update,
    train,
)
from tests.rows.support import batch_of, model_of, with_lora
from tests.support import batches, changed, net, state


def settled(*rules, model=None, until=STEPS, **options):
    return train(fl.Engine(model or Stack(), [ADAM, *rules], **options), until)


def plain_run(model):
    """Follow the reference's description, with whole copies of the blocks."""
    optimizer, waiting, made = torch.optim.Adam(model.parameters(), eps=1e-4), BLOCKS[:-1], []
    distances = {}
    for step in range(1, STEPS + 1):
        plain_update(model, optimizer, step - 1)
        if step % 2:
            continue
        now = {
            name: nn.utils.parameters_to_vector(model.get_submodule(name).parameters()).detach()
            for name in waiting
        }
        if step == 2:
            start = now
            continue
        before, distances = distances, {n: (now[n] - start[n]).norm().item() for n in now}
        if not before:
            continue
        time = math.log((step - 2) / (step - 4))
        growths, found = {n: math.log(distances[n] / before[n]) / time for n in now}, []
        for name in waiting[: len(waiting) // 2 + 1]:
            if growths[name] >= 0.5:
                break
            found.append(waiting.pop(0))
            for part in (model.stem, model.get_submodule(name)):
                part.requires_grad_(False).eval()
        made += [(step, found, [growths[name] for name in found])] if found else []
    return made


def test_it_decides_and_trains_as_plain_pytorch_does():
    engine = settled(SETTLE, model=Stack(dropout=0.1), fast=False)
    wanted = plain_run(twin := Stack(dropout=0.1))
    assert len(wanted) > 1 and outline(decisions(engine)) == [found[:2] for found in wanted]
    for decision, (_, _, growths) in zip(decisions(engine), wanted, strict=True):
        assert decision["growth"] == pytest.approx(growths, abs=1e-4)
    assert state(engine.model) == state(twin)
    assert frozen(engine.model) == ["stem", *BLOCKS[:-1]]


def test_a_sample_gives_the_growth_of_a_large_block():
    sampled = decisions(settled(SETTLE, model=Stack(160)))
    with mock.patch.object(settling, "_SAMPLE_SIZE", 10**6):
        exact = decisions(settled(SETTLE, model=Stack(160)))
    assert outline(sampled) == outline(exact) and sampled[0]["growth"] != exact[0]["growth"]
    assert sampled[0]["growth"] == pytest.approx(exact[0]["growth"], abs=0.01)


@pytest.mark.parametrize(
    ("rate", "size", "first"),
    [
        (1e-3, lambda step: 1, None),
        (1e-3, lambda step: 0.1 if 50 <= step < 85 else 1, None),
        (1e-3, lambda step: 0.1 if step >= 70 else 1, range(130, 150)),
        (lambda step: 1e-3 * (1 + math.cos(math.pi * step / 60)), lambda step: 1, range(30, 41)),
    ],
    ids=["random walk", "plateau", "rest", "short schedule"],
)
def test_the_defaults_tell_rest_from_noise_and_from_a_plateau(rate, size, first):
    engine = fl.Engine(model := Stack(24), [fl.Optimize("*", fl.SGD(rate)), fl.FreezeSettled()])
    while engine.steps < 150 and not decisions(engine):
        weights = nn.utils.parameters_to_vector(model.parameters())
        engine.backward(weights @ torch.randn_like(weights) * size(engine.steps))
        engine.step()
    assert engine.steps in first if first else not decisions(engine)


def test_weights_are_read_only_when_a_measurement_is_due():
    with mock.patch.object(settling, "on_host", wraps=settling.on_host) as reads:
        settled(fl.FreezeSettled(every=8, since=100))
    assert reads.call_count == 3


def test_scaling_clipping_and_skipped_updates_do_not_move_a_decision():
    wanted = settled(SETTLE, fl.Clip(norm=0.5))
    engine = fl.Engine(Stack(), [ADAM, SETTLE, fl.Clip(norm=0.5), fl.LossScale(1024)])
    for step in (3, 4, decisions(wanted)[0]["step"] - 1):
        engine.backward(train(engine, step)(batch(0)[0]).sum() * math.inf)
        assert not engine.step()
    assert decisions(train(engine)) == decisions(wanted)
    assert state(engine.model) == state(wanted.model)


def test_a_resume_at_any_update_gives_equal_bytes(tmp_path):
    engine, stops = fl.Engine(Stack(dropout=0.1), [ADAM, SETTLE]), range(0, STEPS, 3)
    for stop in stops:
        train(engine, stop).save(tmp_path / str(stop))
    wanted, made = state(train(engine).model), engine.explain().data["adaptive"]
    for stop in stops:  # Going back takes later decisions off the record.
        resumed = engine if stop % 2 else fl.Engine(Stack(dropout=0.1), [ADAM, SETTLE])
        resumed.load(tmp_path / str(stop))
        assert state(train(resumed).model) == wanted
        assert resumed.explain().data["adaptive"] == made
    with pytest.raises(FormatError, match=r"disagree on whether .* FreezeSettled\(.* is gone"):
        fl.Engine(Stack(), ADAM).load(tmp_path / str(stop))


def test_the_rule_can_be_added_to_a_checkpoint_without_it(tmp_path):
    settled(until=2).save(tmp_path / "plain")
    engine = settled(SETTLE)
    with pytest.warns(fl.FrostlineWarning, match="is new"):
        engine.load(tmp_path / "plain")
    assert frozen(engine.model) == []
    assert "stem" in frozen(train(engine).model)


def test_manual_calls_outrank_it():
    engine = settled(SETTLE)
    engine.unfreeze("layers.1")
    before = state(engine.model)
    moved = changed(train(engine, STEPS + 1).model, before)
    assert {name[:8] for name in moved if "layers" in name} == {"layers.1", "layers.3"}
    engine.release("layers.1")
    assert frozen(engine.model) == ["stem", *BLOCKS[:-1]]


def test_it_passes_over_what_stays_frozen_and_waits_for_what_will_thaw():
    first, *_ = decisions(settled(SETTLE, fl.Freeze("stem", "layers.0")))
    assert first["stages"][:2] == BLOCKS[:2] and first["growth"][0] is None
    assert decisions(settled(SETTLE, fl.Freeze("layers.0", until=STEPS - 2))) == []


def test_named_stages_are_taken_as_they_are_but_something_always_trains():
    rule = fl.FreezeSettled("stem", "layers", "head", threshold=0.5, every=2)
    assert frozen(settled(rule).model) == ["stem", *BLOCKS]
    assert frozen(settled(rule, fl.Freeze("head", since=40)).model) == ["stem"]


def test_statistics_stop_with_their_stage_whatever_another_rule_allows():
    rule = fl.FreezeSettled("stem", threshold=9, every=1)
    engine = fl.Engine(net(), [ADAM, rule, fl.Freeze("stem.1", stats="adapt")])
    for x, y in batches(12):
        before, had_settled = state(engine.model.stem), bool(decisions(engine))
        engine.backward(F.cross_entropy(engine(x), y))
        engine.step()
        assert bool(changed(engine.model.stem, before)) != had_settled
    assert had_settled


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_language_model_keeps_its_last_block_training(has_adapter):
    model = model_of("llama", "generate", tie_word_embeddings=True)
    model = with_lora(model) if has_adapter else model
    engine = fl.Engine(model, [ADAM, fl.FreezeSettled(threshold=9, every=1)])
    for _ in range(8):
        engine.backward(engine.loss(**batch_of("generate")))
        engine.step()
    live = [name for name, tensor in model.named_parameters() if tensor.requires_grad]
    others = [name for name in live if ".layers.2." not in name]
    assert live != others and others == ["model.norm.weight"] * (not has_adapter)


def test_explain_names_the_rule_and_the_reason():
    assert "None has settled so far" in " ".join(settled(SETTLE, until=1).explain().split())
    engine = settled(SETTLE)
    text, step = " ".join(engine.explain().split()), decisions(engine)[0]["step"]
    assert f"[1] {SETTLE!r}, after update {step}" in text
    assert f"After update {step}, froze layers.0" in text and "from the start fell to 0." in text


def tied():
    model = Stack()
    model.layers[3].up.weight = model.layers[0].up.weight
    return model


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: fl.FreezeSettled(threshold=0), "threshold must be a number above 0"),
        (lambda: fl.FreezeSettled(every=0), "every must be a whole number from 1"),
        (lambda: settled(fl.FreezeSettled("stem", "lyers")), "Nearest names: layers"),
        (lambda: settled(SETTLE, fl.SampleBlocks(1)), "Keep one of them"),
        (lambda: settled(SETTLE, fl.Freeze("stem", "layers.0..2")), "has nothing to freeze"),
        (lambda: settled(SETTLE, model=nn.Linear(4, 3)), "has none"),
        (lambda: settled(fl.FreezeSettled("layers.0"), model=tied(), until=0), "one tied tensor"),
        (lambda: fl.Phase("head", "head", SETTLE), "cannot hold"),
    ],
)
def test_mistakes_are_refused_before_the_first_update(make, words):
    with pytest.raises(PlanError, match=words):
        make()
