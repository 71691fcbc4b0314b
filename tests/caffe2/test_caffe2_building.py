"""What recording a model gives, before anything runs."""

import copy

import numpy as np
import pytest

import frostline as fl
from frostline.caffe2 import brew, core, data_parallel_model, optimizer, scope, workspace
from frostline.caffe2.model_helper import ModelHelper
from frostline.caffe2.modeling.initializers import Initializer, PseudoFP16Initializer
from frostline.caffe2.optimizer import SgdOptimizer
from frostline.caffe2.optimizer_context import UseOptimizer
from frostline.caffe2.proto import caffe2_pb2
from tests.caffe2.support import feed, noise


def arguments(op):
    return {arg.name: arg for arg in op.arg}


def classifier(**kwargs):
    model = ModelHelper()
    brew.fc(model, "data", "pred", 3, 2, **kwargs)
    _, loss = model.SoftmaxWithLoss(["pred", "label"], ["softmax", "loss"])
    model.AddGradientOperators([loss])
    return model


def test_the_listing_shows_decay_and_rates_of_a_model_that_could_not_run():
    first = optimizer._optimizer_instance_count["SgdOptimizer"]
    for_conv, for_weight, for_bias = SgdOptimizer(0.15), SgdOptimizer(0.2), SgdOptimizer(0.1)
    model = ModelHelper("test", arg_scope={"order": "NCHW"})
    with UseOptimizer(for_conv):
        cnv = brew.conv(model, "data", "cnv", 32, 32, 4)
    with UseOptimizer({"WEIGHT": for_weight, "BIAS": for_bias}):
        a = brew.fc(model, cnv, "a", 100, 200)
    _, loss = model.SoftmaxWithLoss([brew.fc(model, a, "b", 200, 5), "label"], ["softmax", "loss"])
    model.AddGradientOperators([loss])
    optimizer.add_weight_decay(model, 1e-4)
    optimizer.build_sgd(model, 0.11)
    ops = model.net.Proto().op
    assert [list(op.input) for op in ops if "wd_0_0" in op.input] == [
        [f"{p}_grad", "ONE_0_0", p, "wd_0_0"] for p in ("cnv_w", "a_w", "b_w")
    ]
    rates = {op.output[0]: arguments(op)["base_lr"].f for op in ops if op.type == "LearningRate"}
    wanted = enumerate([-0.15, -0.2, -0.1, -0.11], first)
    assert rates == pytest.approx({f"SgdOptimizer_{n}_lr_cpu": rate for n, rate in wanted})
    kinds = [op.type for op in ops]
    assert kinds[5:9] == ["SoftmaxWithLossGradient", "FCGradient", "FCGradient", "ConvGradient"]
    assert kinds.count("AtomicIter") == 1
    del ops[:]
    assert len(model.net.Proto().op) == len(kinds)


@pytest.mark.parametrize(
    ("builder", "keywords", "half", "sign"),
    [
        ("sgd", {"momentum": 0.9}, False, 1),
        ("multi_precision_sgd", {}, False, -1),
        ("multi_precision_sgd", {}, True, 1),
        ("fp16_sgd", {}, True, 1),
        ("rms_prop", {}, False, 1),
        ("adam", {}, False, -1),
        ("adagrad", {}, False, -1),
    ],
)
def test_the_sign_of_the_rate(builder, keywords, half, sign):
    kind = PseudoFP16Initializer if half else Initializer
    model = classifier(WeightInitializer=kind, BiasInitializer=kind)
    made = getattr(optimizer, f"build_{builder}")(model, 0.5, **keywords)
    (op,) = (op for op in model.Proto().op if op.type == "LearningRate")
    assert (op.output[0], arguments(op)["base_lr"].f) == (made.get_cpu_blob_name("lr"), sign * 0.5)


def test_names_and_scopes():
    model = ModelHelper("twice")
    assert ModelHelper("twice").net.Name() == f"{model.net.Name()}_1"
    outside = brew.fc(model, "x", "first", 2, 2)
    with core.NameScope("a"), core.NameScope("b"):
        inside = brew.fc(model, outside, "y", 2, 2)
        assert model.GetParams() == ["a/b/y_w", "a/b/y_b"]
        assert brew.fc(model, inside, "y", 2, 2) == inside
        with core.NameScope("c", reset=True):
            assert core.ScopedBlobReference("z") == "c/z"
            assert model.Relu(inside, inside + "_r") == "a/b/y_r"
    assert list(model.Proto().op[1].input) == ["first", "a/b/y_w", "a/b/y_b"]
    assert len(model.GetParams()) == 4
    assert {inside: 1}["a/b/y"] == 1
    assert type(str(inside)) is str
    with pytest.raises(RuntimeError, match="another name"):
        brew.fc(model, "x", "first", 2, 3)


def test_keywords_come_from_the_call_then_inner_scopes_then_the_model():
    model = ModelHelper(arg_scope={"stride": 1, "pad": 1, "dilation": 1, "ws_nbytes_limit": 9})
    with brew.arg_scope([brew.conv], stride=2, pad=2), brew.arg_scope(brew.conv, pad=3):
        brew.conv(model, "x", "a", 1, 1, 3)
        brew.conv(model, "x", "b", 1, 1, 3, pad=4, stride=None)
    brew.conv(model, "x", "c", 1, 1, 3)
    found = [arguments(op) for op in model.Proto().op]
    assert [args["pad"].i for args in found] == [3, 4, 1]
    assert [args["stride"].i if "stride" in args else None for args in found] == [2, None, 1]


def test_what_is_not_supported_is_named():
    model = ModelHelper()
    for attempt in (lambda: model.RoIAlign, lambda: model.net.RoIAlign, lambda: brew.RoIAlign):
        with pytest.raises(AttributeError, match="RoIAlign is not supported"):
            attempt()
    net = caffe2_pb2.NetDef(op=[core.CreateOperator("RoIAlign", [], ["y"])])
    with pytest.raises(fl.FrostlineError, match="RoIAlign is not supported"):
        workspace.CreateNet(net)
    with pytest.raises(RuntimeError, match="several shards is not supported"):
        data_parallel_model.Parallelize_CPU(model, print, print, rendezvous={"num_shards": 2})


def test_calls_out_of_order():
    with pytest.raises(RuntimeError, match="AddGradientOperators first"):
        optimizer.build_sgd(ModelHelper(), 0.1)
    model = classifier()
    with pytest.raises(RuntimeError, match="already called"):
        model.AddGradientOperators(["loss"])
    with pytest.raises(RuntimeError, match="is_test"):
        brew.spatial_bn(model, "x", "y", 2)
    with pytest.raises(RuntimeError, match="not in the workspace"):
        workspace.CreateNet(model.net)
    with pytest.raises(RuntimeError, match="CreateNet first"):
        workspace.RunNet(model.net)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, input_blobs=["data", "label"])
    with pytest.raises(RuntimeError, match="overwrite=True"):
        workspace.CreateNet(model.net)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"policy": "step", "stepsize": 0, "gamma": 0.1}, "stepsize=0"),
        ({"policy": "step", "gamma": 0.1}, "stepsize=0"),
        ({"policy": "step", "stepsize": 2.0, "gamma": 0.1}, "an int"),
        ({"policy": "step", "stepsize": [2, 4], "gamma": 0.1}, "an int"),
        ({"policy": "poly", "max_iter": 9, "power": 1}, "a float"),
        ({"policy": "multistep"}, "no policy 'multistep'"),
    ],
)
def test_a_bad_policy_stops_create_net(keywords, message):
    model = classifier()
    optimizer.build_sgd(model, 0.1, **keywords)
    workspace.RunNetOnce(model.param_init_net)
    with pytest.raises(RuntimeError, match=message) as raised:
        workspace.CreateNet(model.net, input_blobs=["data", "label"])
    assert isinstance(raised.value, fl.FrostlineError)


def test_a_cuda_scope_without_cuda_warns_once_and_keeps_its_names(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with (
        pytest.warns(fl.FrostlineWarning, match="on the CPU") as caught,
        core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA, 1)),
    ):
        assert scope.CurrentDeviceScope().cuda_gpu_id == 1
        model = classifier()
    assert len(caught) == 1
    assert scope.CurrentDeviceScope() is None
    optimizer.add_weight_decay(model, 0.5)
    made = optimizer.build_sgd(model, 0.25)
    feed(data=noise(2, 3), label=np.int32([0, 1]))
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    assert workspace.FetchBlob("wd_1_1") == 0.5
    assert workspace.FetchBlob(made.get_gpu_blob_name("lr", 1)) == -0.25


def test_parallelize_sets_and_reads_the_attributes_that_scripts_know():
    model = ModelHelper()

    def forward(model, scale):
        return [model.AveragedLoss(brew.fc(model, "x", "fc", 2, 2), "loss")]

    def sgd(model):
        return optimizer.build_sgd(model, 0.1)

    data_parallel_model.Parallelize_CPU(model, id, forward, None, sgd, devices=[0, 2])
    assert (model._devices, model._device_prefix, model._shared_model) == ([0, 2], "cpu", False)
    assert model._device_type == caffe2_pb2.CPU
    model._device_type, model._devices = caffe2_pb2.CUDA, [3]
    names = data_parallel_model.GetLearningRateBlobNames(model)
    assert names == [model._optimizer.get_gpu_blob_name("lr", 3)]


def test_a_copy_of_a_net_records_apart_from_the_original():
    net = core.Net("original")
    net.Relu("x", "y")
    twin = copy.deepcopy(net)
    twin.Tanh("y", "z")
    workspace.FeedBlob("x", np.ones(1, np.float32))
    workspace.RunNetOnce(net)
    assert not workspace.HasBlob("z")
    workspace.RunNetOnce(twin)
    assert workspace.FetchBlob("z") == pytest.approx(np.tanh(1))
