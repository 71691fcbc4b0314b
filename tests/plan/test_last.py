"""`last`, `upto` where `torch.fx` cannot trace, and the presets on a model's own blocks."""

import copy
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint

import frostline as fl
from frostline.plan.model_index import ModelIndex
from frostline.plan.selector_syntax import parse, parse_flag
from frostline.plan.selectors import outermost
from tests.plan.real_flow import disagreements
from tests.support import TRAIN_ALL, batches, changed, net, state, train

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 11}
IDS = torch.arange(10).view(2, 5)


def built(kind, **sizes):
    return getattr(hf, kind)(getattr(hf, kind).config_class(**sizes))


def llama():
    return built("LlamaForCausalLM", **TEXT, tie_word_embeddings=True)


def modules(model, selector):
    return outermost(selector, ModelIndex(model).name_index)


@pytest.mark.parametrize(
    ("kind", "sizes", "batch"),
    [
        ("BertForSequenceClassification", TEXT, {"input_ids": IDS}),
        (
            "DebertaV2Model",
            TEXT | {"relative_attention": True, "pos_att_type": ["c2p"]},
            {"input_ids": IDS},
        ),
        (
            "T5ForConditionalGeneration",
            {"num_layers": 2, "d_model": 8, "d_ff": 8, "d_kv": 4, "vocab_size": 11},
            {"input_ids": IDS, "decoder_input_ids": IDS},
        ),
        ("ViTModel", SMALL | {"image_size": 16}, {"pixel_values": torch.ones(1, 3, 16, 16)}),
        (
            "ResNetModel",
            {"depths": [2, 2], "hidden_sizes": [8, 8]},
            {"pixel_values": torch.ones(2, 3, 8, 8)},
        ),
        (
            "ConvNextModel",
            {"depths": [1, 2], "hidden_sizes": [4, 8], "num_stages": 2},
            {"pixel_values": torch.ones(1, 3, 8, 8)},
        ),
    ],
)
def test_transformers_agree_with_a_real_forward_pass(kind, sizes, batch):
    model = built(kind, **sizes)
    assert not list(disagreements(model, lambda: model(**batch)))


class Winding(nn.Module):
    """Declares its parts in no useful order, and has a second head halfway."""

    def __init__(self):
        super().__init__()
        self.out, self.side_head, self.late_drop = nn.Linear(2, 2), nn.Linear(2, 2), nn.Dropout()
        self.scale, self.token = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
        self.norms = nn.ModuleList(nn.LayerNorm(2) for _ in range(3))
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(3)
        )
        self.table, self.early_drop, self.stem2 = nn.Embedding(4, 2), nn.Dropout(), nn.LayerNorm(2)

    def features(self, x, depth=2):
        found = []
        for number, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            if x.isnan().any():
                continue
            x = norm(
                checkpoint(layer, x + self.table(torch.arange(x.shape[0])), use_reentrant=False)
            )
            if number < depth:
                found.append(x)
        return x, found

    def forward(self, x):
        x, found = self.features(self.early_drop(getattr(self, f"stem{1 + 1}")(x) + self.token))
        return self.out(self.late_drop(x)) * self.scale, self.side_head(found[0])


def test_what_follows_is_decided_by_the_data():
    model = Winding()
    assert not list(disagreements(model, lambda: model(torch.ones(4, 2))))
    head = ["out", "side_head", "late_drop", "norms.2"]
    assert modules(model, fl.last(0)) == head
    assert set(modules(model, fl.last(2))) == {*head, "norms.1", "layers.1", "layers.2"}
    fl.Engine(model, [fl.Freeze(~fl.last(1)), fl.Optimize(fl.last(1), fl.SGD(0.1))])
    assert model.late_drop.training and not model.early_drop.training
    assert model.scale.requires_grad and not model.token.requires_grad


def test_a_forward_without_source_is_traced():
    scope = {}
    exec(
        "def forward(m, x): return m.out(m.layers[2](m.layers[1](m.layers[0](m.stem2(x)))))", scope
    )
    model = type("Typed", (Winding,), {"forward": scope["forward"]})()
    assert not list(disagreements(model, lambda: model(torch.ones(4, 2))))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part_is_taken_whole():
    model = net()
    model.stem = torch.jit.script(model.stem)
    assert modules(model, fl.last(1)) == ["neck", "pool", "flat", "head"]


def test_each_head_of_a_graph_is_in_the_head():
    edges = "ax", "ba", "pb", "cb", "dc", "qd"
    model = fl.Graph(["x"], {name: (nn.Linear(2, 2), source) for name, source in edges}, ["p", "q"])
    assert modules(model, fl.last(0)) == ["p", "q"]
    assert modules(model, fl.last(1)) == ["p", "d", "q"]


@pytest.mark.parametrize("frozen", [~fl.last(1), fl.upto("model.layers.1")])
def test_a_tied_head_stays_with_its_embedding(frozen):
    model = llama()
    before = state(model)
    engine = fl.Engine(model, [fl.Freeze(frozen), TRAIN_ALL, fl.Multiply(fl.last(0), lr=2)])
    engine.backward(engine(IDS, labels=IDS).loss)
    engine.step()
    assert changed(model, before) == {n for n in before if "layers.2" in n or "model.norm" in n}


def test_under_an_adapter_only_its_last_layers_train():
    model = get_peft_model(llama(), LoraConfig(task_type="CAUSAL_LM"))
    engine = fl.Engine(model, [TRAIN_ALL])
    engine.freeze(~fl.last(1))
    engine.backward(engine(input_ids=IDS, labels=IDS).loss)
    named = dict(model.named_parameters())
    reached = {name for name, tensor in named.items() if tensor.grad is not None}
    assert reached == {name for name in named if "layers.2" in name and "lora_" in name}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *((lambda n=n: fl.last(n), "a count of blocks") for n in (-1, 1.5, "2", None)),
        *((lambda n=n: parse(f"~last({n})"), "a count of blocks") for n in ("-1", "1.5", "two")),
        (lambda: parse("last()"), "not a selector"),
        (lambda: modules(net(), ~fl.last(4)), "than the 3 that this model has"),
        (lambda: modules(nn.Linear(2, 2), fl.last(0)), "this Linear has none"),
        (lambda: fl.Engine(nn.Linear(2, 2), fl.thaw_top_down(every=1)), r"\(every=1\) counts"),
    ],
)
def test_mistakes_are_refused(make, message):
    with pytest.raises(fl.FrostlineError, match=message):
        make()


def test_the_notation():
    assert parse("~last( 2 ) & ~ last(0)") == ~fl.last(2) & ~fl.last(0)
    assert parse_flag("last(1)") == fl.last(1) and parse_flag("conv(1)") == fl.select("conv(1)")


@pytest.mark.parametrize(
    "preset",
    [
        lambda *stages: fl.thaw_top_down(*stages, every=1),
        lambda *stages: fl.freeze_bottom_up(*stages, every=1),
        lambda *stages: fl.layerwise_decay(*stages, factor=0.5),
    ],
)
def test_a_preset_without_stages_takes_the_blocks(preset, tmp_path):
    model, data = net(), batches(4)
    twin, resumed = copy.deepcopy(model), copy.deepcopy(model)
    train(fl.Engine(twin, [TRAIN_ALL, preset("stem", "body", "neck")]), data)
    train(engine := fl.Engine(model, [TRAIN_ALL, preset()]), data[:2])
    engine.save(tmp_path / "saved")
    engine = fl.Engine(resumed, [TRAIN_ALL, preset()])
    engine.load(tmp_path / "saved")
    train(engine, data[2:])
    assert not changed(resumed, state(twin))


def test_what_precedes_the_blocks_is_the_lowest_stage():
    def one_step(*rules):
        torch.manual_seed(0)
        before = copy.deepcopy((model := llama().double()).state_dict())
        phase = fl.Phase("all", "*", rules)
        engine = fl.Engine(model, [fl.Optimize("*", fl.SGD(1.0)), phase])
        with engine.phase("all"):
            engine.backward(engine(IDS, labels=IDS).loss)
            engine.step()
        return {name: float((t - before[name]).norm()) for name, t in model.state_dict().items()}

    plain, decayed = one_step(), one_step(fl.layerwise_decay(factor=0.5))
    factors = {"embed": 1 / 16, "lm_head": 1 / 16, ".0.": 1 / 8, ".1.": 1 / 4, ".2.": 1 / 2, "": 1}
    for name, distance in plain.items():
        factor = next(factor for part, factor in factors.items() if part in name)
        assert decayed[name] == pytest.approx(factor * distance), name


def test_diff_takes_the_model_from_a_config_or_says_that_it_needs_one(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (model := llama()).save_pretrained("base")
    rules, batch = [fl.Freeze(~fl.last(1)), TRAIN_ALL], {"input_ids": IDS, "labels": IDS}
    fl.fit(model, rules, [batch], epochs=1, out="run", device="cpu")
    assert cli("diff", "base", "run", "--frozen", "~last(1)").status == 0
    assert cli("diff", "base", "run", "--frozen", "~(*.2 | *.norm)").status == 0
    found = cli("diff", "base", "run", "--frozen", "~last(0) & role(norm_scale)", "--json")
    assert {name.split(".")[2] for name in found.data["breaches"]} == {"2"}
    shutil.copy("base/model.safetensors", "bare.safetensors")
    for selector in ("~last(1)", "~role(bias)", "upto(model.layers.0)"):
        found = cli("diff", "bare.safetensors", "run", "--frozen", selector)
        assert found.status == 2 and "needs the model" in found.err


def test_the_flag_of_a_network_file_takes_the_notation(cli, tiny):
    shown = cli("explain", tiny.cfg, "--freeze", "~last(0)")
    assert shown.status == 0 and "Freeze(~last(0)) from --freeze" in shown.out


class Untraceable(nn.Module):
    """Declares its head first, and has its blocks run in one of several ways."""

    def __init__(self, run):
        super().__init__()
        self.head, self.run, self.scales = nn.Linear(2, 2), run, np.ones(3)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(3)
        )
        self.stem = nn.Linear(2, 2)

    def forward(self, x):
        return self.head(self.run(self, x if x.any() else -x))


def with_a_counter(model, x):
    x, number = model.stem(x), 0
    while number < len(model.layers):
        x = model.layers[number](x)
        number += 1
    return x


def with_an_array(model, x):
    x = model.stem(x)
    for layer, scale in zip(model.layers, model.scales, strict=True):
        x = layer(x) * scale
    return x


def with_closures(model, x):
    def start(given):
        return model.stem(given)

    def caller_of(module):
        def call(*inputs):
            return module(*inputs)

        return call

    x = start(x)
    for layer in model.layers:
        x = checkpoint(caller_of(layer), x, use_reentrant=False)
    return x


@pytest.mark.parametrize("run", [with_a_counter, with_an_array, with_closures])
def test_the_source_is_followed_through_functions_and_loops(run):
    model = Untraceable(run)
    assert not list(disagreements(model, lambda: model(torch.ones(4, 2))))
    assert fl.upto("head").resolve(ModelIndex(model).name_index) >= model.state_dict().keys()


def test_compiling_leaves_the_blocks_as_they_are():
    model, compiled = llama(), partial(torch.compile, backend="eager")
    wanted = modules(model, fl.last(1))
    model.model.layers = nn.ModuleList(map(compiled, model.model.layers))
    assert modules(model, fl.last(1)) == wanted
    model.model = compiled(model.model)
    assert fl.blocks(model) == [f"model._orig_mod.layers.{number}" for number in range(3)]

    edges = "ax", "ba", "pb", "cb", "qc"
    graph = fl.Graph(["x"], {name: (nn.Linear(2, 2), source) for name, source in edges}, ["p", "q"])
    assert modules(compiled(graph), fl.last(0)) == ["_orig_mod.p", "_orig_mod.q"]
    assert modules(compiled(graph), fl.upto("*.b")) == ["_orig_mod.a", "_orig_mod.b"]
