"""The fast path under autocast. Float32 is the oracle, and plain autocast sets the bound."""

import pytest
import torch
from torch import nn

import frostline as fl
from tests.precision.support import (
    MODELS,
    SGD,
    Calls,
    convolutional,
    dense,
    error,
    gradient,
    twin_of,
)
from tests.rows.support import batch_of, lower_blocks, model_of, with_lora

BFLOAT16 = fl.Autocast("bfloat16")


def plain(model, frozen, dtype, run):
    twin = twin_of(model, *frozen)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        output = run(twin)
    output.float().square().sum().backward()
    return output, gradient(twin)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("frozen", [("0", "1"), ("1",)])
@pytest.mark.parametrize("make", MODELS)
def test_it_is_as_exact_as_plain_autocast_and_converts_frozen_weights_once(make, frozen, dtype):
    model, inputs = make()
    x = inputs(4)
    exact, usual = (plain(model, frozen, each, lambda m: m(x)) for each in (None, dtype))
    engine = fl.Engine(model, [SGD, fl.Freeze(*frozen), fl.Autocast(dtype), fl.LossScale(1)])
    engine.backward((output := engine(x)).square().sum())
    for ours, theirs, wanted in zip((output, gradient(model)), usual, exact, strict=True):
        assert error(ours, wanted) < 3 * error(theirs, wanted)
    with Calls(model[1].parameters()) as calls:
        engine.backward(engine(x).sum())
    assert calls.conversions == 0
    if frozen[1:]:
        assert not any("batch_norm" in name for name in calls.names)


def test_the_model_sees_the_types_and_layouts_of_plain_autocast():
    model, inputs = convolutional()
    twin, x, seen = twin_of(model, "0", "1"), inputs(4), {}
    for net in (model, twin):
        for module in net.modules():
            note = seen.setdefault(net, []).append
            module.register_forward_hook(lambda m, a, y, note=note: note((y.dtype, y.stride())))
    with torch.autocast("cpu"):
        fl.Engine(model, [SGD, fl.Freeze("0", "1")])(x), twin(x)
    assert seen[model] == seen[twin]


def test_a_part_that_turns_autocast_off_computes_in_float32():
    class Exact(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x)

    model, inputs = convolutional()
    model, x = nn.Sequential(Exact(*model[:2]), model[2]), inputs(2)
    found = []
    model[0].register_forward_hook(lambda m, a, y: found.append(y))
    fl.Engine(model, [SGD, fl.Freeze("0"), BFLOAT16])(x)
    assert error(found[0], model[0](x)) < 1e-5


@pytest.mark.parametrize(
    ("kind", "task", "attention"),
    [
        ("bert", "classify", "sdpa"),
        ("bert", "tag", "eager"),
        ("llama", "generate", "sdpa"),
        ("llama", "generate", "eager"),
        ("gpt2", "generate", "sdpa"),
    ],
)
@pytest.mark.parametrize("has_adapter", [False, True])
def test_rows_are_left_out_as_in_float32(kind, task, attention, has_adapter):
    model = model_of(kind, task, attention=attention, tie_word_embeddings=False)
    model, frozen = (with_lora(model), []) if has_adapter else (model, lower_blocks(model))
    batch, facts = batch_of(task, left=kind == "llama"), []
    exact, usual = (
        plain(model, frozen, t, lambda m: m(**batch).loss) for t in (None, torch.bfloat16)
    )
    for more in ([], [BFLOAT16]):
        engine = fl.Engine(model, [SGD, [fl.Freeze(name) for name in frozen], more])
        engine.backward((loss := engine.loss(**batch)).square())
        found = gradient(model)
        facts.append(engine.explain().data["rows"])
        engine.close()
    assert error(loss, exact[0]) < 0.02
    assert error(found, exact[1]) < 3 * error(usual[1], exact[1])
    assert facts[1]["flops_computed"] == facts[0]["flops_computed"] < facts[0]["flops_as_written"]


@pytest.mark.parametrize("has_tokens", [False, True])
def test_the_cache_hits_with_the_same_bytes_and_keeps_types_apart(has_tokens, tmp_path):
    if has_tokens:
        model = model_of("bert", "classify")
        frozen, batch = lower_blocks(model), batch_of("classify")
    else:
        model, inputs = convolutional()
        frozen, batch = ["0", "1"], {"input": inputs(4)}
    for more in ([], [BFLOAT16]):
        engine = fl.Engine(model, [SGD, fl.Freeze(*frozen), more], cache=tmp_path)
        run = engine.loss if has_tokens else engine
        assert torch.equal(run(**batch), run(**batch))
        facts = engine.explain().data["cache"]
        assert (facts["misses"], facts["hits"]) == (4, 4)
        engine.close()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_written_attention_is_right_for_a_padded_position_that_has_a_label(dtype):
    model, batch = model_of("llama", "generate", attention="eager"), batch_of("generate", left=True)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    exact, usual = (
        plain(model, ["model.layers"], t, lambda m: m(**batch).loss) for t in (None, dtype)
    )
    engine = fl.Engine(model, [SGD, fl.Freeze("model.layers"), BFLOAT16 if dtype else []])
    engine.backward(engine.loss(**batch).square())
    assert error(gradient(model), exact[1]) < max(1e-3, 3 * error(usual[1], exact[1]))


def test_weights_in_one_half_type_compute_in_the_other():
    model, inputs = dense()
    with torch.autocast("cpu", torch.float16):
        wanted = model.bfloat16()(x := inputs(4))
    engine = fl.Engine(model, [SGD, fl.Freeze("0", "1"), fl.Autocast("float16")])
    assert error(engine(x), wanted.float()) < 0.01
