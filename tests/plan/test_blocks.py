"""`blocks` on the shapes of model that people have."""

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn

import frostline as fl
from tests.support import TINY_CFG, TwoHeads, block, net

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 11, "num_key_value_heads": 2}


def numbered(*prefixes, count=2):
    return [f"{prefix}.{number}" for prefix in prefixes for number in range(count)]


def built(kind, **sizes):
    with torch.device("meta"):
        return getattr(hf, kind)(getattr(hf, kind).config_class(**sizes))


@pytest.mark.parametrize(
    ("kind", "sizes", "wanted"),
    [
        ("BertForMaskedLM", TEXT, numbered("bert.encoder.layer")),
        ("GPT2DoubleHeadsModel", {"n_layer": 2}, numbered("transformer.h")),
        ("LlamaForCausalLM", TEXT | {"num_hidden_layers": 1}, ["model.layers.0"]),
        ("MixtralForCausalLM", TEXT, numbered("model.layers")),
        ("T5Model", {"num_layers": 2}, numbered("encoder.block", "decoder.block")),
        ("XLMModel", {"n_layers": 2}, ["attentions.0", "ffns.0", "attentions.1", "ffns.1"]),
        (
            "ConvNextModel",
            {"depths": [1, 2], "hidden_sizes": [8, 8], "num_stages": 2},
            ["encoder.stages.0.layers.0", *numbered("encoder.stages.1.layers")],
        ),
        (
            "ResNetForImageClassification",
            {"depths": [2, 2], "hidden_sizes": [8, 8]},
            numbered("resnet.encoder.stages.0.layers", "resnet.encoder.stages.1.layers"),
        ),
        (
            "SwinModel",
            {"depths": [2, 2], "num_heads": [1, 1]},
            numbered("encoder.layers.0.blocks", "encoder.layers.1.blocks"),
        ),
    ],
)
def test_transformers(kind, sizes, wanted):
    assert fl.blocks(built(kind, **sizes)) == wanted


def test_adapters_change_only_the_prefix():
    model = get_peft_model(
        built("LlamaForCausalLM", **TEXT), LoraConfig(target_modules="all-linear")
    )
    assert fl.blocks(model) == numbered("base_model.model.model.layers")
    layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.Linear(4, 2))
    model = get_peft_model(layers, LoraConfig(target_modules=["0", "2"]))
    assert fl.blocks(model) == ["base_model.model.0", "base_model.model.2"]


class Basic(nn.Module):
    def __init__(self, downsamples=False):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.downsample = block(4, 4) if downsamples else nn.Identity()

    def forward(self, x):
        return self.downsample(x) + self.conv2(self.conv1(x))


class DeclaredBackwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)
        self.layer2, self.layer1 = (nn.Sequential(Basic(first), Basic()) for first in (True, False))
        self.conv1 = nn.Conv2d(3, 4, 1)

    def forward(self, x):
        return self.fc(self.layer2(self.layer1(self.conv1(x))).mean((2, 3)))


def test_stages_are_opened_and_put_in_the_order_of_the_data():
    assert fl.blocks(DeclaredBackwards()) == numbered("layer1", "layer2")


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Sequential(Basic(), Basic())

    def forward(self, x):
        return x + self.stack(x)


def test_what_a_model_lists_as_its_blocks_is_no_stage():
    """Each block of timm's Xception is a stack of separable convolutions."""
    for name, wanted in (
        ("blocks", numbered("blocks")),
        ("levels", numbered("levels.0.stack", "levels.1.stack")),
    ):
        assert fl.blocks(nn.ModuleDict({name: nn.Sequential(Stack(), Stack())})) == wanted


def test_blocks_of_their_own_kind_and_cells_beside_a_branching_stem():
    other = type("Other", (Basic,), {})
    listed = nn.ModuleDict({"blocks": nn.Sequential(Basic(), Basic(), other())})
    assert fl.blocks(listed) == numbered("blocks", count=3)
    model = type("Cells", (nn.Module,), {"forward": lambda self, x: x})()
    for name, part in {"stem": Stack(), **{f"cell{n}": other() for n in range(7)}}.items():
        model.add_module(name, part)
    assert fl.blocks(model) == [f"cell{n}" for n in range(7)]


def test_plain_models_leave_out_their_head():
    def mlp():
        return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))

    assert fl.blocks(net()) == ["stem", "body", "neck"]
    assert fl.blocks(TwoHeads()) == ["trunk"]
    assert fl.blocks(nn.Sequential(*mlp(), nn.ReLU(), nn.Linear(4, 2))) == ["0", "2"]
    assert fl.blocks(nn.Sequential(nn.Embedding(4, 4), mlp(), mlp(), nn.Linear(4, 2))) == ["1", "2"]
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4), 2, None, False)
    assert fl.blocks(encoder) == numbered("layers")
    assert fl.blocks(nn.Linear(4, 2)) == []
    with pytest.raises(fl.FrostlineError, match=r"needs a torch\.nn\.Module"):
        fl.blocks("model")


def test_darknet_and_caffe(tmp_path):
    (tmp_path / "net.cfg").write_text(TINY_CFG)
    assert fl.blocks(fl.load(tmp_path / "net.cfg")) == ["0", "2"]
    convolution = 'type: "Convolution" convolution_param { num_output: 2 kernel_size: 1 }'
    (tmp_path / "net.prototxt").write_text(
        'input: "data" input_shape { dim: 1 dim: 3 dim: 4 dim: 4 }\n'
        f'layer {{ name: "conv1" bottom: "data" top: "a" {convolution} }}\n'
        'layer { name: "scale1" type: "Scale" bottom: "a" top: "a" }\n'
        f'layer {{ name: "conv2" bottom: "a" top: "b" {convolution} }}\n'
        'layer { name: "classifier" type: "InnerProduct" bottom: "b" top: "c" '
        "inner_product_param { num_output: 2 } }\n"
    )
    assert fl.blocks(fl.load(tmp_path / "net.prototxt")) == ["conv1", "conv2"]
