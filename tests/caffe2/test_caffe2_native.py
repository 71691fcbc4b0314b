"""A Caffe2 model in the hands of the rest of frostline."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import frostline as fl
from frostline.caffe2 import brew, native, optimizer, workspace
from frostline.caffe2.model_helper import ModelHelper
from frostline.caffe2.optimizer_context import UseOptimizer
from frostline.caffe2.predictor import mobile_exporter
from frostline.caffe2.proto import caffe2_pb2
from tests.caffe2.support import Case, feed, noise

RESIDUAL = Case("net_residual")


def train(engine, case, steps=5):
    for step in range(steps):
        inputs = {blob: torch.tensor(values[step]) for blob, values in case.under("input").items()}
        engine.backward(engine(**inputs))
        engine.step()


@pytest.mark.parametrize("name", ["residual", "residual_l1", "four_optimizers", "other_layers"])
def test_the_native_rules_give_caffe2s_numbers(name):
    case = Case(f"net_{name}")
    model = case.model()
    train(fl.Engine(model, native.rules(model)), case)
    for blob, want in case.under("after5").items():
        case.check(workspace.FetchBlob(blob), want, blob)


@pytest.mark.parametrize("builder", ["adam", "rms_prop", "adagrad", "yellowfin", "fp16_sgd"])
def test_the_native_rules_agree_with_the_workspace(builder):
    model = ModelHelper()
    with UseOptimizer({"BIAS": optimizer.SgdOptimizer(0.0)}):
        x = brew.spatial_bn(model, "data", "bn", 3, is_test=False)
    model.AddGradientOperators([model.SumSqrElements(brew.fc(model, x, "y", 3, 2), "loss")])
    optimizer.add_weight_decay(model, 0.1)
    getattr(optimizer, f"build_{builder}")(model, 0.01, policy="exp", gamma=0.5, weight_decay=0.2)
    feed(data=noise(4, 3))
    workspace.RunNetOnce(model.param_init_net)
    engine = fl.Engine(copy.deepcopy(native.graph(model)), native.rules(model))
    for _ in range(3):
        workspace.RunNetOnce(model.net)
        engine.backward(engine(torch.tensor(noise(4, 3))))
        engine.step()
    torch.testing.assert_close(engine.model.state_dict(), native.graph(model).state_dict())


def test_frozen_layers_keep_their_blobs_and_are_explained(tmp_path):
    model = RESIDUAL.model()
    engine = fl.Engine(model, [native.rules(model), fl.Freeze(fl.upto("pool1"))])
    train(engine, RESIDUAL)
    for blob, before in RESIDUAL.under("init").items():
        assert np.array_equal(workspace.FetchBlob(blob), before) == blob.startswith("conv1"), blob
    lines = str(engine.explain()).splitlines()
    assert any("conv1_spatbn" in line and "frozen" in line for line in lines)
    assert any("pred" in line and "SGD" in line for line in lines)
    engine.save(tmp_path / "saved")
    want = workspace.FetchBlob("pred_w")
    train(engine, RESIDUAL, 1)
    engine.load(tmp_path / "saved")
    assert np.array_equal(workspace.FetchBlob("pred_w"), want)


def test_what_fit_trains_is_what_export_writes():
    model = RESIDUAL.model()
    graph = native.graph(model, outputs=["pred"])
    x, y = (torch.tensor(RESIDUAL.tensors[f"input/{blob}"][0]) for blob in ("data", "label"))
    rules = [fl.Freeze("conv1"), fl.Optimize("*", fl.AdamW(0.01))]
    fl.fit(graph, rules, [(x, y.long())], F.cross_entropy, epochs=3, device="cpu", progress=False)
    test, forward = ModelHelper(init_params=False), Case("net_residual")
    del forward.spec["layers"][-2:]
    forward.make(test, "layers", {"brew.spatial_bn": {"is_test": True}})
    files = mobile_exporter.Export(workspace, test.net, test.GetAllParams())
    (pred,) = workspace.Predictor(*files).run([x.numpy()])
    torch.testing.assert_close(torch.tensor(pred), graph.eval()(x))
    assert not np.array_equal(workspace.FetchBlob("pred_w"), RESIDUAL.tensors["init/pred_w"])


def test_weight_files_become_a_graph_with_pytorchs_keys():
    case = Case("weight_files")
    workspace.RunNetOnce((case.folder / "init_net.pb").read_bytes())
    graph = native.graph(
        caffe2_pb2.NetDef.FromString((case.folder / "predict_net.pb").read_bytes())
    )
    state = {key: value.clone() for key, value in graph.state_dict().items()}
    assert np.array_equal(state["r1_bn.running_var"], case.tensors["param/r1_bn_riv"])
    feed(pred_w=np.zeros((5, 6), np.float32))
    assert not graph.pred.weight.any()
    graph.load_state_dict(state)
    case.check(graph(torch.tensor(case.tensors["data"])).detach(), case.tensors["softmax"])


def test_stochastic_depth_finds_the_sums():
    model = RESIDUAL.model()
    engine = fl.Engine(model, [native.rules(model), fl.StochasticDepth("r1_*", survival=0.01)])
    train(engine, RESIDUAL, 1)
    assert np.array_equal(workspace.FetchBlob("r1_conv_1_w"), RESIDUAL.tensors["init/r1_conv_1_w"])


def test_what_has_no_native_rule_is_refused():
    with pytest.raises(fl.FrostlineError, match="max_gradient_norm"):
        native.rules(Case("net_nested_contexts").model())
    case, model = Case("net_four_optimizers"), ModelHelper()
    case.make(model, "layers")
    model.AddGradientOperators(["loss"])
    model.Clip("a_w_grad", "a_w_grad", max=0.1)
    case.make(model, "train")
    workspace.ResetWorkspace()
    with pytest.raises(fl.FrostlineError, match="param_init_net"):
        native.graph(model)
    workspace.RunNetOnce(model.param_init_net)
    with pytest.raises(fl.FrostlineError, match=r"Clip\(a_w_grad"):
        native.rules(model)


def test_the_fast_path_agrees_with_the_plain_one():
    model, graphs = RESIDUAL.model(), []
    x, y = torch.tensor(noise(8, 3, 64, 64)), torch.arange(8) % 5
    for fast in (True, False):
        graphs.append(copy.deepcopy(native.graph(model)))
        engine = fl.Engine(graphs[-1], [native.rules(model), fl.Freeze("r2_*")], fast=fast)
        engine.backward(engine(x, y))
        engine.step()
    torch.testing.assert_close(*(graph.state_dict() for graph in graphs))
