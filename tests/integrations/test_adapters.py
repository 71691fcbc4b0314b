"""Frozen bases under PEFT and loralib, against the same models in plain PyTorch."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import frostline as fl
from tests.support import assert_near, changed, saved_bytes, state

RULES = [fl.Optimize("*", fl.SGD(lr=0.1))]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
ADAPTERS = {
    "lora on every block": lambda: peft.LoraConfig(r=2, target_modules="all-linear"),
    "lora on the first": lambda: peft.LoraConfig(r=2, layers_to_transform=[0]),
    "dora": lambda: peft.LoraConfig(r=2, use_dora=True),
    "ia3": peft.IA3Config,
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def assert_same_training(engine, twin, loss_of, updates=3):
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for _ in range(updates):
        (ours, got), (theirs, wanted) = saved_bytes(loss_of, engine), saved_bytes(loss_of, twin)
        assert ours <= theirs
        assert_near(got, wanted)
        engine.backward(got)
        engine.step()
        optimizer.zero_grad()
        wanted.backward()
        optimizer.step()
    torch.testing.assert_close(engine.model.state_dict(), twin.state_dict())
    engine.check()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_under_checkpointing_trains_as_in_plain_pytorch(adapter, reentrant):
    config = hf.LlamaConfig(vocab_size=20, num_hidden_layers=3, use_cache=False, **SIZES)
    base, ids = hf.LlamaForCausalLM(config), torch.randint(20, (2, 8))
    base.activation_checkpointing_enable({"use_reentrant": reentrant})
    model = peft.get_peft_model(base, ADAPTERS[adapter]()).train()
    twin, before = copy.deepcopy(model), state(model)
    trainable = {name for name, p in model.named_parameters() if p.requires_grad}
    assert_same_training(fl.Engine(model, RULES), twin, lambda run: run(ids, labels=ids).loss)
    assert set() < changed(model, before) <= trainable


def test_switching_adapters_is_followed():
    base, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(4, 8)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"]), "first")
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["0"]))
    twin, engine = copy.deepcopy(model), fl.Engine(model, RULES)
    for name in ("first", "second", "first"):
        before = state(model)
        model.set_adapter(name)
        twin.set_adapter(name)
        assert_same_training(engine, twin, lambda run: run(x).square().mean())
        assert {key.split(".")[-2] for key in changed(model, before)} == {name}


def test_a_reference_pass_or_a_switch_leaves_an_adapters_dropout_on():
    def settings(layer):
        return peft.LoraConfig(target_modules=[layer], lora_dropout=0.5, init_lora_weights=False)

    def loss_of(run):
        torch.manual_seed(1)
        with torch.no_grad(), (twin if run is twin else model).disable_adapter():
            reference = run(x)
        return F.mse_loss(run(x), reference)

    base, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8)
    model = peft.get_peft_model(base, settings("0"), "first")
    model.add_adapter("second", settings("1"))
    twin, engine = copy.deepcopy(model).train(), fl.Engine(model, RULES)
    for name in ("first", "second"):
        model.set_adapter(name)
        twin.set_adapter(name)
        assert_same_training(engine, twin, loss_of)


def test_a_weight_that_the_user_replaces_is_refused_and_not_put_back_by_eval():
    model = hf.LlamaModel(hf.LlamaConfig(vocab_size=20, num_hidden_layers=1, **SIZES))
    engine = fl.Engine(model, [*RULES, fl.Freeze("embed_tokens")])
    model.embed_tokens.weight = new = nn.Parameter(torch.randn(20, 16))
    assert model.eval().embed_tokens.weight is new
    with pytest.raises(fl.FrostlineError, match="replaced by another object"):
        engine.check()


def test_a_routers_noise_is_named_only_if_it_is_on():
    def freeze(noise):
        sizes = {"num_hidden_layers": 1, "num_key_value_heads": 2, "vocab_size": 20} | SIZES
        model = hf.MixtralModel(hf.MixtralConfig(router_jitter_noise=noise, **sizes))
        fl.Engine(model, [*RULES, fl.Freeze("layers")])

    freeze(0.0)
    with pytest.warns(fl.FrostlineWarning, match="noise.*dropout=True"):
        freeze(0.1)


def test_lora_on_attention_that_merges_for_each_call_leaves_the_base_alone():
    base = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["self_attn"]))
    twin, before, x = copy.deepcopy(model), state(model), torch.randn(3, 5, 8)
    assert_same_training(fl.Engine(model, RULES), twin, lambda run: F.mse_loss(run(x), x.cos()))
    assert changed(model, before) == {name for name in before if "lora_" in name}


def test_loralib_does_not_merge_into_the_base_for_a_validation():
    loralib = pytest.importorskip("loralib")
    model, x = nn.Sequential(loralib.Linear(8, 8, r=2)), torch.randn(4, 8)
    base = model[0].weight.detach().clone()

    def validate(engine):
        weight = base + model[0].lora_B @ model[0].lora_A * model[0].scaling
        assert_near(engine(x), F.linear(x, weight, model[0].bias))
        return {}

    how = {"validate": validate, "validate_every": 1, "progress": False}
    fl.fit(model, RULES, [(x, x)], F.mse_loss, steps=4, **how)
    assert torch.equal(model[0].weight, base) and model[0].lora_B.any()
