"""The profiler holds weak references to the tensors whose shapes it records."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers as hf
from torch import nn
from torch.profiler import profile

import frostline as fl
from tests.recipes.language import SIZES
from tests.support import TRAIN_ALL, state


def language_model():
    ids = torch.arange(12).view(2, 6)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=12, **SIZES["llama"]))
    return model, "model.layers.0", lambda engine: engine.loss(input_ids=ids, labels=ids)


def convolutions():
    x = torch.randn(2, 3, 8, 8)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3))
    return model, "0..1", lambda engine: engine(x).square().mean()


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("make", [language_model, convolutions])
def test_an_update_is_the_same_under_the_profiler(make):
    model, frozen, loss = make()
    twin, before = copy.deepcopy(model), state(model)
    for one, context in ((model, profile(record_shapes=True)), (twin, nullcontext())):
        engine = fl.Engine(one, [fl.Freeze(frozen), TRAIN_ALL])
        with context:
            engine.backward(loss(engine))
            engine.step()
    assert state(model) == state(twin) != before
