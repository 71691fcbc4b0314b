"""`SampleBlocks` in an `Engine`."""

from collections import Counter

import pytest
import torch
from torch import nn

import frostline as fl
from frostline.errors import PlanError
from frostline.plan.adaptive_rules import draw
from tests.adaptive.support import (
    ADAM,
    BLOCKS,
    Stack,
    decisions,
    frozen,
    outline,
    plain_update,
    train,
)
from tests.architectures.comparing import assert_near
from tests.rows.support import batch_of, model_of, with_lora
from tests.support import state


def sampled(*rules, model=None, until=12, **options):
    return train(fl.Engine(model or Stack(dropout=0.1), [ADAM, *rules], **options), until)


def with_state(engine):
    return sorted({name[:8] for name in engine._updater.state() if name.startswith("layers")})


@pytest.mark.parametrize("drop_state", [False, True])
def test_it_trains_as_plain_pytorch_does(drop_state):
    engine = sampled(fl.SampleBlocks(2, 3, drop_state), seed=5, fast=False)
    twin, draws = Stack(dropout=0.1), dict(outline(decisions(engine)))
    optimizer = torch.optim.Adam(twin.parameters(), eps=1e-4)
    for step in range(12):
        for name in BLOCKS if step in draws else ():
            block = twin.get_submodule(name).train(name in draws[step])
            block.requires_grad_(block.training)
            for tensor in block.parameters() if drop_state and not block.training else ():
                optimizer.state.pop(tensor, None)
        plain_update(twin, optimizer, step)
    assert list(draws) == [0, 3, 6, 9, 12] and state(engine.model) == state(twin)
    kept = sorted({*draws[9]} & {*draws[12]})
    assert with_state(engine) == (kept if drop_state else BLOCKS)


def test_draws_are_fair_and_stay_the_same_in_every_release():
    counts = Counter(tuple(draw("abcd", 2, 0, number)) for number in range(1200))
    assert len(counts) == 6 and all(160 < count < 240 for count in counts.values())
    drawn = ["".join(draw("abcdefgh", 2, seed, number)) for seed in (0, 1) for number in (0, 1)]
    assert drawn == ["gh", "bd", "fh", "gh"]


def test_the_draw_follows_from_the_seed_and_the_step_alone():
    rule = fl.SampleBlocks(1, every=2)
    whole = outline(decisions(sampled(rule, seed=1)))
    assert outline(decisions(sampled(rule, seed=1, steps=7))) == whole[3:]
    assert outline(decisions(sampled(rule, seed=2))) != whole


@pytest.mark.parametrize("drop_state", [False, True])
def test_a_resume_gives_equal_bytes_and_takes_the_saved_seed(tmp_path, drop_state):
    rule = fl.SampleBlocks(1, 3, drop_state)
    wanted = state(sampled(rule, seed=4).model)
    for stop in (3, 7):
        sampled(rule, seed=4, until=stop).save(tmp_path / "saved")
        engine = sampled(rule, until=0)
        engine.load(tmp_path / "saved")
        assert state(train(engine, 12).model) == wanted


def test_dropping_keeps_master_copies_averages_and_what_the_user_thawed():
    rule = fl.SampleBlocks(1, 1, drop_state=True)
    engine = sampled(rule, fl.EMA(), model=Stack().bfloat16(), until=0)
    engine.unfreeze("layers.0")
    train(engine, 16)
    assert "layers.0" in with_state(engine) and len(with_state(engine)) <= 2
    assert engine._updater.state()["layers.0.up.bias"]["step"] == 16
    for kind in ("master", "average"):
        assert {f"{kind}/{name}.up.weight" for name in BLOCKS} <= engine._updater.copies().keys()


def test_blocks_that_other_rules_freeze_for_good_are_not_drawn():
    engine = sampled(fl.SampleBlocks(1, 1), fl.Freeze("stem", "layers.0..1"))
    assert {name for made in decisions(engine) for name in made["stages"]} == {*BLOCKS[2:]}
    assert len(frozen(engine.model)) == 4 and "head" not in frozen(engine.model)


def test_what_is_tied_across_blocks_always_trains():
    model = Stack()
    shared = model.layers[3].up.weight = model.layers[0].up.weight
    engine = sampled(fl.SampleBlocks(1, 1), model=model)
    assert shared.requires_grad and engine._updater.state()["layers.0.up.weight"]["step"] == 12


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_language_model_gets_plain_gradients_and_no_packed_copies_of_its_blocks(has_adapter):
    def made():
        model = model_of("llama", "generate", width=128, tie_word_embeddings=True)
        return with_lora(model) if has_adapter else model

    model, twin, given = made(), made(), batch_of("generate")
    engine = fl.Engine(model, [ADAM, fl.SampleBlocks(1)])
    engine.backward(engine.loss(**given))
    twin(**given).loss.backward()
    (drawn,) = decisions(engine)[0]["stages"]
    got, wanted = (
        {name: p.grad for name, p in each.named_parameters() if p.grad is not None}
        for each in (model, twin)
    )
    wanted = {n: grad for n, grad in wanted.items() if n.startswith(drawn) or ".layers." not in n}
    assert_near(got, wanted, "the gradient of")
    assert engine._executor.fast.packed_bytes == 0
    fixed = fl.Engine(made(), [ADAM, fl.Freeze("*layers.1")])
    fixed.loss(**given)
    assert fixed._executor.fast.packed_bytes


def test_explain_names_the_draw():
    engine = sampled(fl.SampleBlocks(1, every=5), seed=3)
    text, (drawn,) = " ".join(engine.explain().split()), decisions(engine)[-1]["stages"]
    assert "SampleBlocks(1, every=5), until it is drawn" in text
    assert f"only {drawn} trains: draw 3 of seed 3, for updates 11 to 15." in text


def sharing_dropout():
    model = Stack()
    model.layers[1].drop = model.layers[0].drop
    return model


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: fl.SampleBlocks(0), "count must be a whole number from 1"),
        (lambda: fl.SampleBlocks(1, drop_state="no"), "must be True or False"),
        (lambda: sampled(fl.SampleBlocks(4), fl.Freeze("layers.0")), "than the 3 that can train"),
        (lambda: sampled(fl.SampleBlocks(1), model=nn.Linear(4, 3)), "Remove the rule"),
        (lambda: sampled(fl.SampleBlocks(3), model=sharing_dropout(), until=0), "shared Dropout"),
        (
            lambda: fl.Engine(Stack(), [fl.Optimize("head", fl.SGD()), fl.SampleBlocks(1)]),
            "no optimizer is given",
        ),
    ],
)
def test_mistakes_are_refused_before_the_first_update(make, words):
    with pytest.raises(PlanError, match=words):
        make()
