import numpy as np
import pytest

import frostline as fl
from frostline.caffe2 import brew, core, optimizer, workspace
from frostline.caffe2.model_helper import ModelHelper
from frostline.caffe2.predictor import mobile_exporter
from tests.caffe2 import workflow
from tests.caffe2.support import feed, noise


def test_an_exported_net_runs_behind_a_reader(tmp_path):
    workflow.write_samples(tmp_path / "samples")
    trained = ModelHelper()
    workflow.add_layers(trained, "data")
    workspace.RunNetOnce(trained.param_init_net)
    init_net, predict_net = mobile_exporter.Export(workspace, trained.net, trained.params)
    workspace.ResetWorkspace()

    model = ModelHelper(init_params=False)
    reader = model.CreateDB("reader", tmp_path / "samples", "minidb")
    pixels, _ = model.TensorProtosDBInput([reader], ["pixels", "label"], batch_size=4)
    model.Cast(pixels, "data", to=core.DataType.FLOAT)
    model.param_init_net = model.param_init_net.AppendNet(core.Net(init_net))
    model.net = model.net.AppendNet(core.Net(predict_net))
    assert "data" not in model.net.Proto().external_input
    assert model.net.Proto().external_output == ["softmax"]
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    (wanted,) = workspace.Predictor(init_net, predict_net).run([workspace.FetchBlob("data")])
    assert wanted.shape == (4, 3) and np.array_equal(workspace.FetchBlob("softmax"), wanted)


def test_an_appended_training_net_trains_as_if_the_two_ran_in_turn():
    model, first = ModelHelper(), core.Net("first")
    first.FC(["raw", "y_w", "y_b"], "x")
    model.AddGradientOperators([model.AveragedLoss(brew.fc(model, "x", "y", 2, 2), "loss")])
    optimizer.build_sgd(model, 0.5)
    joined, results = core.Net("joined").AppendNet(first).AppendNet(model.net), []
    for nets in ([first, model.net], [joined]):
        workspace.RunNetOnce(model.param_init_net)
        feed(raw=noise(4, 2), y_w=noise(2, 2))
        for net in nets * 2:
            workspace.RunNetOnce(net)
        results.append(workspace.FetchBlob("y_w"))
    assert np.array_equal(*results) and not np.allclose(results[0], noise(2, 2))
    with pytest.raises(fl.FrostlineError, match="one backward pass"):
        joined.AppendNet(model.net)
    with pytest.raises(fl.FrostlineError, match="Run it first"):
        model.param_init_net.AppendNet(model.net)
