import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl
from tests.support import TRAIN_ALL, TwoHeads, batches, block, changed, net, state, train

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
GRAPHS = []


@torch._dynamo.register_backend
def counting(graph, inputs):
    GRAPHS.append(graph)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


@pytest.fixture(autouse=True)
def _fresh():
    GRAPHS.clear()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("cache", [None, "memory"])
def test_it_trains_as_the_plain_path_does_across_a_thaw_and_skipped_blocks(cache):
    model = net()
    model.neck.append(fl.Residual(block(6, 6), survival=0.5))
    rules = [TRAIN_ALL, fl.Freeze("stem"), fl.Freeze("body", until=3)]
    plain, before = fl.Engine(copy.deepcopy(model), rules, fast=False), state(model)
    engine = fl.Engine(model, rules, compile="counting", cache=cache)
    for one in (engine, plain):
        train(one, batches(6))
    torch.testing.assert_close(model.state_dict(), plain.model.state_dict(), rtol=1e-4, atol=1e-5)
    assert not any(name.startswith("stem") for name in changed(model, before))
    assert len(GRAPHS) >= 3
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_head_that_no_loss_uses_is_not_touched():
    model = TwoHeads()
    engine, before = fl.Engine(model, [TRAIN_ALL], compile="counting"), state(model)
    for x, y in batches(2):
        engine.backward(F.cross_entropy(engine(x)[0], y))
        engine.step()
    assert {name.split(".")[0] for name in changed(model, before)} == {"trunk", "head1"}
    assert model.trunk[1].num_batches_tracked == 2
    assert GRAPHS


def test_a_model_that_wholly_trains_is_one_graph():
    train(fl.Engine(net(), [TRAIN_ALL], compile="counting"), batches(2))
    assert len(GRAPHS) == 1


def test_an_unknown_backend_is_refused():
    with pytest.raises(fl.FrostlineError, match="Nearest: inductor"):
        fl.Engine(nn.Linear(1, 1), [TRAIN_ALL], compile="inducter")


def test_a_result_that_is_kept_aside_is_an_output_and_python_runs_once():
    class Aside(TwoHeads):
        calls = 0

        def forward(self, x):
            self.calls += 1
            result, self.aside = super().forward(x)
            return result

    engine = fl.Engine(model := Aside(), [TRAIN_ALL], compile="counting")
    before = state(model)
    train(engine, batches(2))
    assert {name.split(".")[0] for name in changed(model, before)} == {"trunk", "head1"}
    assert (model.calls, bool(GRAPHS)) == (2, True)
