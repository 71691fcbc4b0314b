"""Nets in the workspace, against plain PyTorch and NumPy."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from frostline.caffe2 import brew, core, data_parallel_model, optimizer, workspace
from frostline.caffe2.model_helper import ModelHelper
from frostline.caffe2.modeling.initializers import Initializer, PseudoFP16Initializer
from frostline.caffe2.workspace import FetchBlob
from tests.caffe2.support import Case, feed, noise

X, LABEL = noise(4, 3), np.int32([0, 1, 1, 0])


def close(got, want):
    want = want.detach().numpy() if isinstance(want, torch.Tensor) else want
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def tensors(*names):
    return [torch.from_numpy(FetchBlob(name)).requires_grad_() for name in names]


def start(model):
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)


def add_classifier(model, scale=1.0):
    pred = brew.fc(model, "data", "pred", 3, 2)
    return [model.SoftmaxWithLoss([pred, "label"], ["softmax", "loss"], scale=scale)[1]]


def classifier():
    model = ModelHelper()
    model.AddGradientOperators(add_classifier(model))
    feed(data=X, label=LABEL)
    return model


def with_given_gradient(initializer, shape=(3, 5), tag="WEIGHT"):
    model = ModelHelper()
    w = model.create_param("w", list(shape), initializer("GaussianFill"), tag)
    model.AddGradientOperators({model.HalfToFloat(w, "y"): "given"})
    feed(given=noise(*shape))
    return model


def apply(kind, *inputs, **args):
    feed(**{f"x{n}": np.asarray(x) for n, x in enumerate(inputs)})
    net = core.Net("one")
    results = getattr(net, kind)([f"x{n}" for n in range(len(inputs))], **args)
    workspace.RunNetOnce(net)
    return FetchBlob(results) if isinstance(results, str) else workspace.FetchBlobs(results)


def test_gradients_are_summed_over_readers_and_overwritten_by_each_run():
    model = ModelHelper()
    h = brew.relu(model, brew.fc(model, "data", "h", 3, 3), "h")
    total = brew.sum(model, [model.Scale(h, "twice", scale=2.0), model.Sqr(h, "square")], "total")
    losses = [model.AveragedLoss(total, "first"), model.SumElements(h, "second")]
    seeds = {loss: model.ConstantFill(loss, f"{loss}_grad", value=0.5) for loss in losses}
    assert model.AddGradientOperators(seeds)["h"] == "h_grad"
    feed(data=X)
    start(model)
    x, w, b = tensors("data", "h_w", "h_b")
    before = F.linear(x, w, b)
    after = before.relu()
    loss = 0.5 * ((2 * after + after**2).mean() + after.sum())
    wanted = torch.autograd.grad(loss, [x, w, b, before])
    workspace.RunNet(model.net, 2)
    for name, want in zip(["data", "h_w", "h_b", "h"], wanted, strict=True):
        close(FetchBlob(f"{name}_grad"), want)
    close(FetchBlob("h"), after)
    assert np.array_equal(FetchBlob("h_w"), w.detach())


def test_below_stop_gradient_parameters_rest_and_statistics_move():
    model, images = ModelHelper(), noise(4, 2, 3, 3)
    x = brew.spatial_bn(model, "data", "bn", 2, is_test=False)
    pred = brew.fc(model, model.StopGradient(x, x), "pred", 18, 2)
    model.AddGradientOperators([model.SoftmaxWithLoss([pred, "label"], ["softmax", "loss"])[1]])
    optimizer.add_weight_decay(model, 0.5)
    optimizer.build_sgd(model, 0.1)
    assert list(model.param_to_grad) == ["pred_w", "pred_b"]
    feed(data=images, label=LABEL)
    start(model)
    workspace.RunNet(model.net)
    assert FetchBlob("bn_s").tolist() == [1, 1]
    close(FetchBlob("bn_rm"), 0.1 * images.mean((0, 2, 3)))
    close(FetchBlob("bn_sm"), images.mean((0, 2, 3)))
    close(FetchBlob("bn_siv"), (images.var((0, 2, 3)) + 1e-5) ** -0.5)


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_is_a_blob_and_the_gradient_blob_ends_as_the_step(nesterov):
    model = with_given_gradient(Initializer)
    optimizer.build_sgd(model, 0.1, momentum=0.5, nesterov=nesterov)
    start(model)
    feed(w_momentum=noise(3, 5, seed=1))
    before = FetchBlob("w")
    workspace.RunNet(model.net)
    close(FetchBlob("w_momentum"), 0.5 * noise(3, 5, seed=1) + 0.1 * noise(3, 5))
    close(FetchBlob("w_grad"), before - FetchBlob("w"))


@pytest.mark.parametrize("builder", ["sgd", "adam", "rms_prop", "adagrad", "yellowfin"])
def test_feeding_all_blobs_resumes_a_run_exactly(builder):
    model = classifier()
    keywords = {"policy": "step", "stepsize": 2, "gamma": 0.5}
    getattr(optimizer, f"build_{builder}")(model, 0.1, momentum=0.5, **keywords)
    start(model)
    workspace.RunNet(model.net, 3)
    saved = {name: FetchBlob(name) for name in workspace.Blobs() if "mutex" not in name}
    workspace.RunNet(model.net, 3)
    want = FetchBlob("pred_w")
    workspace.RunNetOnce(model.param_init_net)
    assert FetchBlob("optimizer_iteration").tolist() == [0]
    feed(**saved)
    workspace.RunNet(model.net.Proto().name, 3)
    assert np.array_equal(FetchBlob("pred_w"), want)


def test_decay_is_one_blob_and_counts_only_before_the_update():
    model = with_given_gradient(Initializer)
    optimizer.add_weight_decay(model, 0.9)
    optimizer.add_weight_decay(model, 0.25)
    optimizer.build_sgd(model, 0.1)
    optimizer.add_weight_decay(model, 0.25)
    start(model)
    before = FetchBlob("w")
    workspace.RunNet(model.net)
    close(FetchBlob("w"), before - 0.1 * (noise(3, 5) + 0.5 * before))


def test_fp16_sgd_decays_biases_and_leaves_the_master():
    model = with_given_gradient(PseudoFP16Initializer, (7,), "BIAS")
    optimizer.build_fp16_sgd(model, 0.125, momentum=0.5, nesterov=False, weight_decay=0.25)
    start(model)
    master, w, velocity = FetchBlob("w_fp32"), FetchBlob("w"), np.zeros(7, np.float16)
    for _ in range(3):
        workspace.RunNet(model.net)
        velocity = 0.5 * velocity + 0.125 * (noise(7).astype(np.float16) + 0.25 * w)
        w = w - velocity
    np.testing.assert_array_equal(FetchBlob("w"), w, strict=True)
    np.testing.assert_array_equal(FetchBlob("w_momentum"), velocity, strict=True)
    assert np.array_equal(FetchBlob("w_fp32"), master)


def test_a_fed_master_outranks_its_half():
    model = with_given_gradient(PseudoFP16Initializer)
    optimizer.build_multi_precision_sgd(model, 1e-5)
    start(model)
    feed(w_fp32=np.ones((3, 5), np.float32), given=np.ones((3, 5), np.float32))
    workspace.RunNet(model.net, 10)
    close(FetchBlob("w_fp32"), np.full((3, 5), 1 - 1e-4))
    assert (FetchBlob("w") == 1).all()


def test_replicas_with_a_hand_written_update_train_as_one_large_batch():
    def update(model):
        rate = model.LearningRate(brew.iter(model, "iter"), "lr", base_lr=0.1, policy="fixed")
        for param in model.GetParams():
            velocity = model.param_init_net.ConstantFill([param], param + "_momentum", value=0.0)
            blobs = [model.param_to_grad[param], velocity]
            model.MomentumSGDUpdate([*blobs, rate, param], [*blobs, param], momentum=0.9)

    model = ModelHelper()
    data_parallel_model.Parallelize_CPU(model, id, add_classifier, update, devices=[0, 1])
    for d, rows in enumerate([slice(2), slice(2, 4)]):
        feed(**{f"cpu_{d}/data": X[rows], f"cpu_{d}/label": LABEL[rows]})
    data_parallel_model.RunInitNet(model)
    w, b = tensors("cpu_0/pred_w", "cpu_0/pred_b")
    plain = torch.optim.SGD([w, b], 0.1, momentum=0.9)
    for _ in range(3):
        plain.zero_grad()
        F.cross_entropy(F.linear(torch.tensor(X), w, b), torch.tensor(LABEL).long()).backward()
        plain.step()
    data_parallel_model.RunNet(model, 3)
    close(FetchBlob("cpu_1/pred_w"), w)


def test_replicas_that_combine_batch_norms_give_the_numbers_of_one_model():
    case, model = Case("net_residual"), ModelHelper()

    def forward(model, scale):
        case.make(model, "layers", {"model.SoftmaxWithLoss": {"scale": scale}})
        return [core.ScopedBlobReference("loss")]

    update = partial(case.make, part="train")
    data_parallel_model.Parallelize_CPU(
        model, id, forward, None, update, devices=[0, 1], combine_spatial_bn=True
    )
    workspace.RunNetOnce(model.param_init_net)
    for d in (0, 1):
        halves = {blob: np.split(values[0], 2)[d] for blob, values in case.under("input").items()}
        feed(**{f"cpu_{d}/{blob}": v for blob, v in (case.under("init") | halves).items()})
    workspace.RunNetOnce(model.net)
    for blob, want in case.under("after1").items():
        case.check(FetchBlob(f"cpu_1/{blob}"), want, blob)


@pytest.mark.parametrize(
    ("window", "want"),
    [
        ({"global_pooling": True}, [[1, 1, 0], [0, 0, 0]]),
        ({"kernel": 2}, [[1, 2, 0], [0, 0, 0]]),
        ({"kernel": 2, "stride": 2, "pad_l": 1}, [[1, 1, 0], [0, 0, 0]]),
    ],
)
def test_each_tied_maximum_gets_the_whole_gradient(window, want):
    model = ModelHelper()
    model.AddGradientOperators([brew.max_pool(model, "x", "y", **window)])
    feed(x=np.float32([[[[5, 5, 1], [0, 2, 3]]]]))
    workspace.RunNetOnce(model.net)
    assert FetchBlob("x_grad")[0, 0].tolist() == want


def test_a_hand_written_update_of_a_plain_blob():
    model = ModelHelper()
    w, one = (model.param_init_net.ConstantFill([], n, shape=[1], value=1.0) for n in ("w", "one"))
    gradients = model.AddGradientOperators([model.Sqr(w).SumElements([], "loss")])
    rate = model.LearningRate(brew.iter(model, "t"), "lr", base_lr=-0.2, policy="exp", gamma=0.5)
    model.WeightedSum([w, one, gradients[w], rate], w)
    start(model)
    workspace.RunNet(model.net, 2)
    close(FetchBlob("w"), [0.8 * 0.9])


def test_two_layers_of_one_name_share_their_weights():
    model = ModelHelper()
    y = brew.fc(model, brew.fc(model, "data", "fc", 3, 3), "fc", 3, 3)
    model.AddGradientOperators([model.SumElements(y, "loss")])
    optimizer.build_sgd(model, 0.1)
    feed(data=X)
    start(model)
    x, w, b = tensors("data", "fc_w", "fc_b")
    F.linear(F.linear(x, w, b), w, b).sum().backward()
    workspace.RunNetOnce(model.net.Proto())
    close(FetchBlob("fc_w"), w - 0.1 * w.grad)


@pytest.mark.parametrize(
    ("blobs", "message"),
    [
        ({"data": X.astype(np.float64)}, "float32"),
        ({"label": LABEL.astype(np.int64)}, "int32"),
        ({"label": LABEL - 1}, "out of bounds"),
        ({"label": LABEL + 1}, "out of bounds"),
        ({"data": noise(4, 5)}, r"'pred' cannot take 'data' \[4, 5\]"),
    ],
)
def test_bad_data_fails_the_run_and_the_next_one_works(blobs, message):
    model = classifier()
    optimizer.build_sgd(model, 0.1)
    feed(**blobs)
    start(model)
    with pytest.raises(RuntimeError, match=message):
        workspace.RunNet(model.net)
    assert workspace.RunNet(model.net, allow_fail=True) is False
    feed(data=X, label=LABEL[:, None])
    assert workspace.RunNet(model.net)
    assert FetchBlob("optimizer_iteration").tolist() == [1]
    assert FetchBlob("loss").shape == ()


def test_blobs_are_copies():
    given = np.float32([1, 2])
    with core.NameScope("ignored"):
        feed(x=given)
    given[0] = FetchBlob("x")[1] = 9
    assert FetchBlob("x").tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="Nearest names: x"):
        FetchBlob("y")


def test_channels_last_gives_the_same_training():
    case = Case("net_residual")
    model = ModelHelper(arg_scope={"order": "NHWC"})
    case.make(model, "layers")
    model.AddGradientOperators(["loss"])
    case.make(model, "train")
    workspace.RunNetOnce(model.param_init_net)

    def turned(value):
        return np.moveaxis(value, 1, -1) if value.ndim == 4 else value

    feed(**{name: turned(value) for name, value in case.under("init").items()})
    feed(**{name: turned(values[0]) for name, values in case.under("input").items()})
    workspace.RunNetOnce(model.net)
    for name, want in case.under("after1").items():
        case.check(FetchBlob(name), turned(want), name)


def test_uneven_padding_and_rounding_up():
    x, w = noise(1, 2, 6, 7), noise(3, 2, 3, 3)
    pads, t = {"pad_t": 2, "pad_l": 0, "pad_b": 1, "pad_r": 1}, torch.tensor(x)
    want = F.conv2d(F.pad(t, (0, 1, 2, 1)), torch.tensor(w), stride=(2, 1))
    close(apply("Conv", x, w, kernel=3, stride_h=2, stride_w=1, **pads), want)
    for pad in (0, 1):
        options = {"kernel": 3, "stride": 2, "pad": pad, "legacy_pad": 3}
        close(apply("MaxPool", x, **options), F.max_pool2d(t, 3, 2, pad, ceil_mode=True))
        close(apply("AveragePool", x, **options), F.avg_pool2d(t, 3, 2, pad, True, False))


def test_softmax_accuracy_and_soft_labels():
    x = noise(2, 3, 4)
    close(apply("Softmax", x), torch.tensor(x).flatten(1).softmax(1).reshape(2, 3, 4))
    scores, label = np.float32([[1, 1, 0], [1, 1, 0], [0, 1, 2], [3, 2, 1]]), np.int32([0, 1, 0, 1])
    assert apply("Accuracy", scores, label) == 0.25
    assert apply("Accuracy", scores, label, top_k=2) == 0.75
    soft = torch.tensor(X).softmax(1)
    _, loss = apply("SoftmaxWithLoss", scores, soft, label_prob=1)
    close(loss, F.cross_entropy(torch.tensor(scores), soft))


def test_fills_and_dropout():
    shape = [200, 50, 3, 3]
    assert np.abs(apply("XavierFill", shape=shape)).max() == pytest.approx((3 / 450) ** 0.5, 1e-3)
    assert apply("MSRAFill", shape=shape).std() == pytest.approx((2 / 1800) ** 0.5, 0.02)
    assert apply("GaussianFill", shape=shape, mean=2.0).mean() == pytest.approx(2, 0.01)
    assert apply("UniformFill", shape=shape, min=-3.0).mean() == pytest.approx(-1, 0.02)
    assert apply("ConstantFill", X, value=2).dtype == np.int64
    dropped = apply("Dropout", np.ones(shape, np.float32), ratio=0.75, is_test=False)
    assert np.unique(dropped).tolist() == [0, 4]
    assert dropped.mean() == pytest.approx(1, 0.02)


@pytest.mark.parametrize(
    ("kind", "inputs", "args", "want"),
    [
        ("Add", [X, X[:, 0]], {"broadcast": 1, "axis": 0}, X + X[:, :1]),
        ("Sub", [X, X[0]], {"broadcast": 1}, X - X[0]),
        ("Clip", [X], {"min": 0.1}, X.clip(0.1)),
        ("Pow", [X], {"exponent": 3.0}, X**3),
        ("Cast", [X], {"to": core.DataType.INT32}, X.astype(np.int32)),
        ("Flatten", [X], {"axis": 0}, X.reshape(1, 12)),
        ("Reshape", [X], {"outputs": "y", "shape": [0, 1, -1]}, X[:, None]),
        ("LeakyRelu", [X], {"alpha": 0.5}, np.maximum(X, X / 2)),
        ("DotProduct", [X, X], {}, (X * X).sum(1)),
        ("SquaredL2Distance", [X, -X], {}, 2 * (X * X).sum(1)),
        ("LabelCrossEntropy", [np.exp(X), LABEL], {}, -X[range(4), LABEL]),
        ("NHWC2NCHW", [X.reshape(1, 2, 2, 3)], {}, X.T.reshape(1, 3, 2, 2)),
    ],
)
def test_small_operators(kind, inputs, args, want):
    close(apply(kind, *inputs, **args), want)
