"""`FrozenPrecision` in the engine. The oracle is the same model in plain float32."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import frostline as fl
from frostline.fast.kernels.int8_linear import TorchaoMatrix
from tests.precision.support import (
    ACROSS_SHAPES,
    MODELS,
    PRECISIONS,
    SGD,
    Calls,
    convolutional,
    dense,
    error,
    gradient,
    needs,
    twin_of,
)
from tests.rows.support import batch_of, lower_blocks, model_of, with_lora
from tests.support import state

INT8 = fl.FrozenPrecision("int8")
FROZEN = fl.Freeze("0", "1")
pytestmark = needs("int8")


def decisions(engine):
    return engine.explain().data["frozen_precision"]


def int8_products(run):
    with Calls() as calls:
        run()
    return calls.names["qlinear_pointwise"] + calls.names["qconv_pointwise"]


@pytest.mark.parametrize("more", [[], [fl.Autocast("bfloat16")]])
@pytest.mark.parametrize("frozen", [("0", "1"), ("1",)])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("make", MODELS)
def test_outputs_and_gradients_are_near_and_the_weights_stay(make, precision, frozen, more):
    model, inputs = make()
    twin, before = twin_of(model, *frozen), state(model[1])
    engine = fl.Engine(model, [SGD, fl.Freeze(*frozen), fl.FrozenPrecision(precision), more])
    engine(inputs(8))
    x = inputs(8)
    engine.backward((output := engine(x)).square().mean())
    (wanted := twin(x)).square().mean().backward()
    assert 1e-4 < error(output, wanted) < 0.05
    assert error(gradient(model), gradient(twin)) < 0.1
    assert len(decisions(engine)["layers"][precision]) >= 4
    if precision == "int8":
        assert int8_products(lambda: engine(x)) >= 4
    engine.step()
    engine.check()
    assert state(model[1]) == before


@pytest.mark.parametrize("cache", [None, "memory"])
@pytest.mark.parametrize("make", MODELS)
def test_a_sample_does_not_depend_on_its_batch_mates(make, cache):
    model, inputs = make()
    engine = fl.Engine(model, [SGD, FROZEN, INT8], cache=cache)
    wanted = engine(x := inputs(6))[0]
    for factor in (1000, 0, torch.nan):
        found = engine(torch.cat([x[:1], factor * x[1:]]))
        assert torch.equal(found[0], wanted)
        assert found[1:].isnan().all() == (factor is torch.nan)
    assert error(engine(x[:1])[0], wanted) < ACROSS_SHAPES


@pytest.mark.parametrize("first", [torch.zeros_like, torch.abs, lambda x: x[:1]])
@pytest.mark.parametrize("make", MODELS)
def test_inputs_unlike_the_first_batch_are_not_clipped(make, first):
    model, inputs = make()
    for parameter in model[0].parameters():
        parameter.data.abs_()
    twin, engine = twin_of(model, "0", "1"), fl.Engine(model, [SGD, FROZEN, INT8])
    engine(first(inputs(4)))
    x = torch.cat([30 * inputs(3), inputs(1).abs()])
    assert int8_products(lambda: engine(x))
    assert error(engine(x), twin(x)) < 0.06


@pytest.mark.parametrize("make", MODELS)
def test_a_layer_has_its_own_precision_while_it_is_thawed(make):
    model, inputs = make()
    engine, x = (
        fl.Engine(model, [SGD, fl.Freeze("1", until=1), fl.Freeze("1", since=2), INT8]),
        inputs(4),
    )
    for is_frozen in (True, False, True):
        twin = twin_of(model, *["1"] * is_frozen)
        gap = error(output := engine(x), twin(x))
        assert 1e-4 < gap < 0.05 if is_frozen else gap < 1e-5
        engine.backward(-output.square().sum() / 10)
        engine.step()


def test_new_weights_and_a_bias_that_trains_are_followed():
    for make in MODELS:
        (model, inputs), (other, _) = make(), make()
        engine = fl.Engine(model, [SGD, fl.Freeze(~fl.role("bias")), INT8]).eval()
        engine(x := inputs(8))
        model.load_state_dict(other.state_dict())
        assert int8_products(lambda: engine(x)) >= 4  # noqa: B023
        engine.train().backward((output := engine(x)).square().sum())
        for name, parameter in other.eval().named_parameters():
            parameter.requires_grad_(name.endswith("bias") and "norm" not in name)
        (wanted := other(x)).square().sum().backward()
        assert error(output, wanted) < 0.05
        assert error(gradient(model), gradient(other)) < 0.1


def test_the_first_the_last_and_those_that_suffer_stay_in_floating_point(capsys):
    model = nn.Sequential(*[nn.Linear(64, 64) for _ in range(3)], nn.Linear(64, 8))
    model.extend([nn.Linear(8, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.LayerNorm(64)])
    with torch.no_grad():  # Layer 2 takes the small difference of large, equal values.
        model[1].weight[32:] = model[1].weight[:32] + 1e-3 * torch.randn(32, 64)
        model[1].bias[32:], model[2].weight[:, 32:] = model[1].bias[:32], -model[2].weight[:, :32]
        model[2].bias.zero_()
    engine = fl.Engine(model, [SGD, fl.Freeze("0..6"), fl.FrozenPrecision("int8", ~fl.select("1"))])
    engine(torch.randn(64, 64))
    facts = decisions(engine)
    assert facts["layers"] == {"int8": ["5.weight"]}
    assert facts["kept"] == {
        "first or last": ["0.weight", "6.weight"],
        "outliers": ["2.weight"],
        "too narrow to gain": ["3.weight", "4.weight"],
    }
    engine(torch.randn(64, 64))
    printed = capsys.readouterr().err
    assert printed.count("int8 in 1 frozen layer.") == 1 and "2 (outliers)" in printed


def test_layers_are_given_up_until_the_loss_is_near():
    class Student(nn.Sequential):
        def forward(self, x, target):
            return F.mse_loss(super().forward(x), target)

    model, inputs = dense()
    x = inputs(8)
    target = model(x).detach() + 0.03 * model(x).std().item() * torch.randn(8, 5, 10)
    engine = fl.Engine(student := Student(*model), [SGD, FROZEN, INT8])
    assert error(engine.loss(x, target), student(x, target)) < 0.05
    assert decisions(engine)["kept"]["the model's error"]


def test_outlier_channels_cost_little():
    model, inputs = dense()
    with torch.no_grad():
        for before, after in zip(model[1][:6:2], model[1][2::2], strict=True):
            before.weight[:3] *= 100
            after.weight[:, :3] /= 100
    engine, twin = fl.Engine(model, [SGD, FROZEN, INT8]), twin_of(model)
    engine(inputs(16))
    assert len(decisions(engine)["layers"]["int8"]) == 4
    assert error(engine(x := inputs(16)), twin(x)) < 0.05


@pytest.mark.parametrize(
    ("kind", "task"), [("bert", "classify"), ("llama", "generate"), ("gpt2", "generate")]
)
@pytest.mark.parametrize("setting", ["frozen", "cached", "adapter", "checkpointed"])
def test_transformers(kind, task, setting):
    model = model_of(kind, task, width=128, tie_word_embeddings=False)
    if setting == "checkpointed":
        model.activation_checkpointing_enable()
        model.config.use_cache = False
    has_adapter = setting in ("adapter", "checkpointed")
    model, frozen = (with_lora(model), []) if has_adapter else (model, lower_blocks(model))
    for weight in (p for p in model.parameters() if p.ndim == 2):
        weight.data.mul_(0.25)  # At full size, random attention magnifies any rounding.
    twin, batch = twin_of(model, *frozen), batch_of(task)
    rules = [SGD, [fl.Freeze(name) for name in frozen], INT8]
    engine = fl.Engine(model, rules, cache="memory" if setting == "cached" else None)
    engine.loss(**batch_of(task, seed=1))
    assert int8_products(lambda: engine.backward(engine.loss(**batch))) >= 7
    assert "the model's error" not in decisions(engine)["kept"]
    (wanted := twin(**batch)).loss.backward()
    assert error(engine.loss(**batch), wanted.loss) < 0.02
    assert error(gradient(model), gradient(twin)) < 0.1
    is_token = batch["attention_mask"].bool() if task == "generate" else ...
    assert 1e-4 < error(engine(**batch).logits[is_token], wanted.logits[is_token]) < 0.05


@pytest.mark.parametrize("kind", ["bert", "mpnet", "llama"])
def test_a_text_does_not_depend_on_its_batch_mates_or_their_lengths(kind):
    model = with_lora(model_of(kind, "tag", width=128))
    for weight in (p for p in model.parameters() if p.ndim == 2):
        weight.data.mul_(0.25)
    engine, batch = fl.Engine(model, [SGD, INT8]), batch_of("tag", lengths=(40, 7, 21, 16))
    together = engine(**batch).logits
    assert len(decisions(engine)["layers"]["int8"]) > 10
    for row, length in enumerate(batch["attention_mask"].sum(1)):
        alone = engine(input_ids=batch["input_ids"][row : row + 1, :length]).logits
        assert error(alone[0], together[row, :length]) < ACROSS_SHAPES


def test_inside_a_checkpoint_layers_run_as_written_and_that_is_said(capsys):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self[2](checkpoint(self[1], self[0](x), use_reentrant=False))

    model, inputs = dense()
    engine, twin = fl.Engine(Checkpointed(*model), [SGD, fl.Freeze("1"), INT8]), twin_of(model, "1")
    engine.backward(engine(x := inputs(8)).sum())
    twin(x).sum().backward()
    assert torch.equal(gradient(model), gradient(twin))
    assert "4 of the converted layers were not needed, or ran as written" in capsys.readouterr().err


def test_the_first_batch_leaves_no_trace_in_arguments_or_attributes(capsys):
    class Stateful(nn.Sequential):
        calls = 0

        def forward(self, x, history):
            self.calls += 1
            history.seen.append(x)
            y = super().forward(x := x.clone().requires_grad_())
            return SimpleNamespace(y=y, slope=torch.autograd.grad(y.sum(), x, retain_graph=True)[0])

    (model, inputs), history = dense(), SimpleNamespace(seen=[])
    engine = fl.Engine(model := Stateful(*model), [SGD, FROZEN, INT8])
    engine(inputs(8), history)
    assert model.calls == len(history.seen) == 1
    assert decisions(engine)["error"]["share"] > 1e-3


def test_an_empty_first_batch_decides_nothing():
    model, inputs = dense()
    engine = fl.Engine(model, [SGD, FROZEN, INT8])
    engine(inputs(0)), engine(inputs(8))
    assert len(decisions(engine)["layers"]["int8"]) == 4


def test_small_inputs_after_silu_keep_their_precision():
    conv = nn.Conv2d(32, 32, 3, bias=False)
    model = nn.Sequential(nn.Conv2d(3, 32, 1, bias=False), nn.Sequential(nn.SiLU(), conv))
    engine = fl.Engine(model.append(nn.Conv2d(32, 4, 1, bias=False)), [SGD, FROZEN, INT8])
    engine(10 * torch.randn(4, 3, 8, 8))
    x = torch.randn(2, 3, 8, 8) * torch.tensor([10, 0.1])[:, None, None, None]
    assert all(1e-4 < error(*pair) < 0.03 for pair in zip(engine(x), model(x), strict=True))


def test_a_first_pass_in_inference_mode_leaves_layers_that_can_train():
    for make in MODELS:
        for rule in (INT8, fl.Autocast("bfloat16")):
            model, inputs = make()
            engine = fl.Engine(model, [SGD, fl.Freeze("1"), rule])
            with torch.inference_mode():
                engine(inputs(8))
            engine.backward(engine(inputs(8)).sum())
            assert model[0].weight.grad.any()


def test_without_the_fast_path_it_says_so_and_computes_as_before(capsys):
    model, inputs = convolutional()
    engine, x = fl.Engine(model, [SGD, FROZEN, INT8], fast=False), inputs(2)
    assert torch.equal(engine(x), model(x))
    assert "int8 is not used, since it is part of the fast path" in capsys.readouterr().err


def test_explain_suggests_it_where_it_would_pay():
    for width, more, is_suggested in ((512, [], True), (512, [INT8], False), (96, [], False)):
        engine = fl.Engine(dense(width)[0], [SGD, FROZEN, more])
        notes = engine.explain().data["notes"]
        assert any("--frozen-precision int8" in note for note in notes) == is_suggested


def test_on_avx2_products_do_not_saturate_and_bfloat16_is_not_used():
    program = """
import torch, frostline as fl
from tests.precision.support import *
for make in MODELS:
    model, inputs = make()
    for weight in (p for p in model[1].parameters() if p.ndim > 1):
        weight.data = weight.sign() * weight.std()  # All are at the end of their range.
    x = inputs(8)
    for precision in ("int8", "bfloat16"):
        engine = fl.Engine(model, [SGD, fl.Freeze("0", "1"), fl.FrozenPrecision(precision)])
        gap, facts = error(engine(x), model(x)), engine.explain().data["frozen_precision"]
        engine.close()
        if precision == "int8":
            assert 1e-4 < gap < 0.05 and len(facts["layers"]["int8"]) >= 4, (gap, facts)
        else:
            assert gap < 1e-5 and "bfloat16" in facts["refused"], (gap, facts)
"""
    lesser = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=lesser, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "this processor has no bfloat16 instructions" in done.stderr


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(3, 50, 21), (40, 64, 32)])
def test_the_product_for_a_gpu(shape):
    pytest.importorskip("torchao")
    rows, weight, bias = torch.randn(shape[:2]), torch.randn(shape[:0:-1]), torch.randn(shape[2])
    found = TorchaoMatrix(weight, rotates=True)(rows, bias, torch.float32, None)
    assert error(found, F.linear(rows, weight, bias)) < 0.03


def test_another_precision_is_refused():
    assert repr(fl.FrozenPrecision(torch.int8, "a")) == 'FrozenPrecision("int8", "a")'
    with pytest.raises(fl.FrostlineError, match='takes "int8" or "bfloat16"'):
        fl.FrozenPrecision("int4")
