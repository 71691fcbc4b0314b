"""What the reference cases leave out, against plain loops and formulas."""

import copy
import math
import pickle
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import frostline as fl
from frostline.errors import FormatError
from tests.caffe.support import blobs_in, given, layer
from tests.support import SGD_ARGUMENTS, changed, state

RANDOM = 'weight_filler { type: "gaussian" } bias_filler { type: "uniform" }'


def pooled(image, average, kernel, stride, pad, rounding):
    windows = []
    for n, k, s, p in zip(image.shape, kernel, stride, pad, strict=True):
        count = rounding((n + 2 * p - k) / s) + 1
        count -= any(pad) and (count - 1) * s >= n + p
        windows.append([(i * s - p, min(i * s - p + k, n + p)) for i in range(count)])
    out = np.zeros([len(spans) for spans in windows], np.float32)
    for (i, (top, bottom)), (j, (left, right)) in product(*map(enumerate, windows)):
        cells = image[max(top, 0) : bottom, max(left, 0) : right]
        with np.errstate(invalid="ignore"):
            mean = cells.sum() / np.float32((bottom - top) * (right - left))
        out[i, j] = mean if average else cells.max(initial=np.finfo(np.float32).min)
    return out


def test_pooling_in_random_geometries(build):
    random, compared = np.random.default_rng(0), 0
    for _ in range(150):
        size, kernel, stride = (random.integers(1, most, 2).tolist() for most in (9, 6, 5))
        pad, (average, floor) = random.integers(kernel).tolist(), random.integers(2, size=2)
        image = random.normal(size=size).astype(np.float32)
        want = pooled(image, average, kernel, stride, pad, math.floor if floor else math.ceil)
        pairs = {"kernel": kernel, "stride": stride, "pad": pad}
        sides = " ".join(f"{name}_h: {h} {name}_w: {w}" for name, (h, w) in pairs.items())
        settings = f"pooling_param {{ pool: {average} round_mode: {floor} {sides} }}"
        parts = given(x=(1, 1, *size)), layer("Pooling", "pool", "x", settings)
        if not want.size:
            with pytest.raises(FormatError, match="larger input or a smaller kernel"):
                build(*parts)
            continue
        got = build(*parts)(torch.tensor(image)[None, None])[0, 0]
        np.testing.assert_allclose(got, want, atol=1e-6, err_msg=f"{size} {settings}")
        compared += 1
    assert compared > 100


@pytest.mark.parametrize("kind", ["Convolution", "Deconvolution"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 4, 9), 1), ((2, 4, 5, 6, 7), 1), ((2, 3, 4, 6, 7), 2), ((4, 6, 7), 0)]
)
def test_convolution_over_other_axes(kind, shape, axis, build):
    settings = f"num_output: 6 kernel_size: 3 stride: 2 pad: 1 group: 2 axis: {axis} {RANDOM}"
    net = build(given(x=shape), layer(kind, "c", "x", f"convolution_param {{ {settings} }}"))
    x, axes = torch.randn(shape), len(shape) - axis - 1
    function = getattr(F, f"conv{'_transpose' * (kind != 'Convolution')}{axes}d")
    want = function(x.view(-1, *shape[axis:]), net.c.weight, net.c.bias, 2, 1, groups=2)
    torch.testing.assert_close(net(x), want.view(*shape[:axis], *want.shape[1:]))
    assert net(x).shape == net.layout.shapes["c"]


def test_one_convolution_serves_several_bottoms(build):
    settings = f"convolution_param {{ num_output: 2 kernel_size: [1, 3] {RANDOM} }}"
    net = build(
        given(a=(1, 2, 4, 4), b=(1, 2, 4, 4)), layer("Convolution", "c", "a b", settings, "p q")
    )
    inputs = torch.randn(2, 1, 2, 4, 4)
    for got, x in zip(net(*inputs), inputs, strict=True):
        torch.testing.assert_close(got, F.conv2d(x, net.c.weight, net.c.bias))


def test_a_permissive_sharer_reads_and_saves_the_blob_in_its_own_shape(build, tmp_path):
    convolution = (
        f'param {{ name: "w" }} convolution_param {{ num_output: 3 kernel_size: 2 {RANDOM} }}'
    )
    dense = "inner_product_param { num_output: 3 bias_term: false }"
    dense += ' param { name: "w" share_mode: PERMISSIVE }'
    parts = (
        given(x=(5, 2, 2, 2)),
        layer("Convolution", "c", "x", convolution),
        layer("InnerProduct", "d", "x", dense),
    )
    net, x = build(*parts), torch.randn(5, 2, 2, 2)
    assert net.c.weight is net.d.weight
    c, d = net(x)
    torch.testing.assert_close(c.flatten(1) - net.c.bias, d)
    net.save(tmp_path / "w.caffemodel")
    assert blobs_in(tmp_path / "w.caffemodel")["d/0"].shape == (3, 8)
    assert state(build(*parts, weights=tmp_path / "w.caffemodel")) == state(net)


@pytest.mark.parametrize(
    ("filler", "mean", "deviation"),
    [
        ("", 0, 0),
        ("value: 0.5", 0.5, 0),
        ('type: "uniform" min: -1 max: 3', 1, 4 / 12**0.5),
        ('type: "gaussian" mean: 2 std: 0.1', 2, 0.1),
        ('type: "gaussian" sparse: 50', 0, 0.5),
        ('type: "xavier"', 0, (1 / 450) ** 0.5),
        ('type: "xavier" variance_norm: FAN_OUT', 0, (1 / 1800) ** 0.5),
        ('type: "msra" variance_norm: AVERAGE', 0, (2 / 1125) ** 0.5),
        ('type: "positive_unitball"', 1 / 450, 2 / 450 / 12**0.5),
    ],
)
def test_fillers_have_caffes_statistics(filler, mean, deviation, build):
    settings = (
        f"convolution_param {{ num_output: 200 kernel_size: 3 weight_filler {{ {filler} }} }}"
    )
    weight = build(
        given(x=(1, 50, 3, 3)), layer("Convolution", "c", "x", settings)
    ).c.weight.detach()
    assert float(weight.mean()) == pytest.approx(mean, abs=0.02 * deviation)
    assert float(weight.std()) == pytest.approx(deviation, rel=0.02)


def test_the_bilinear_filler_upsamples(build):
    settings = (
        'num_output: 2 group: 2 kernel_size: 4 stride: 2 pad: 1 weight_filler { type: "bilinear" }'
    )
    net = build(
        given(x=(1, 2, 5, 5)),
        layer("Deconvolution", "up", "x", f"convolution_param {{ {settings} }}"),
    )
    x, inner = torch.randn(1, 2, 5, 5), np.s_[..., 1:-1, 1:-1]
    torch.testing.assert_close(
        net(x)[inner], F.interpolate(x, scale_factor=2, mode="bilinear")[inner]
    )


@pytest.mark.parametrize(
    ("phase", "in_training", "in_evaluation"),
    [("", 0.3, 0), ("phase: TEST", 0, 0), ("phase: TRAIN", 0.3, 0.3)],
)
def test_dropout_follows_the_mode_unless_the_layer_has_a_phase(
    phase, in_training, in_evaluation, build
):
    net = build(
        given(x=(100, 200)),
        layer("Dropout", "drop", "x", f"{phase} dropout_param {{ dropout_ratio: 0.3 }}"),
    )
    x = torch.ones(100, 200)
    for mode, share in ((True, in_training), (False, in_evaluation)):
        y = net.train(mode)(x)
        assert float((y == 0).float().mean()) == pytest.approx(share, abs=0.01)
        assert float(y.max()) == pytest.approx(1 / (1 - share))
    assert torch.equal(fl.Engine(net, [fl.Freeze("drop")])(x), x)


def test_batch_norm_told_to_use_the_batch_does_so_until_it_is_frozen(build):
    net = build(
        given(x=(8, 3)),
        layer("BatchNorm", "bn", "x", "batch_norm_param { use_global_stats: false }"),
    )
    x, before = torch.randn(8, 3) + 5, state(net)
    torch.testing.assert_close(net(x), (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt())
    assert not changed(net, before)
    net.train()(x)
    before, engine = state(net), fl.Engine(net, [fl.Freeze("bn")])
    torch.testing.assert_close(engine(2 * x), (2 * x - x.mean(0)) / (x.var(0) + 1e-5).sqrt())
    assert not changed(net, before)


def test_shared_statistics_stay_shared_in_copies_and_after_a_move(build):
    specs = " ".join(f'param {{ name: "{name}" }}' for name in "abc")
    dense = layer("InnerProduct", "fc", "x", f"inner_product_param {{ num_output: 2 {RANDOM} }}")
    net = build(given(x=(4, 2)), dense, *(layer("BatchNorm", n, "fc", specs) for n in "pq"))
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        twin.double().train()(torch.randn(4, 2).double())
        assert twin.p.weight_sum.item() == twin.q.weight_sum.item() == 1.999
    assert net.p.weight_sum.item() == 0


def test_batch_norm_of_a_single_value(build):
    net = build(given(x=(1, 2)), layer("BatchNorm", "bn", "x")).train()
    assert net(torch.tensor([[3.0, 4.0]])).tolist() == [[0, 0]]
    assert [blob.tolist() for blob in net.buffers()] == [[3, 4], [0, 0], [1]]


def test_the_softmax_loss_has_a_floor_and_its_gradient_has_none(build):
    net = build(given(x=(1, 2), y=(1,)), layer("SoftmaxWithLoss", "loss", "x y", tops="loss p"))
    x = torch.tensor([[0.0, 500.0]], requires_grad=True)
    loss, p = net(x, torch.tensor([0.9]))
    loss.backward()
    assert loss.item() == pytest.approx(-math.log(1.17549e-38))
    assert (p.tolist(), x.grad.tolist()) == ([[0, 1]], [[-1, 1]])


def test_accuracy_gives_a_tie_to_the_higher_class(build):
    net = build(
        given(x=(3, 3), y=(3,)),
        layer("Accuracy", "a", "x y", "accuracy_param { top_k: 2 }", "a each"),
    )
    share, each = net(torch.zeros(3, 3), torch.arange(3.0))
    assert (float(share), each.tolist()) == (pytest.approx(2 / 3), [0, 1, 1])


def test_a_pair_that_coincides_has_no_contrastive_gradient(build):
    net = build(given(a=(1, 2), b=(1, 2), same=(1,)), layer("ContrastiveLoss", "loss", "a b same"))
    a = torch.ones(1, 2, requires_grad=True)
    (loss := net(a, torch.ones(1, 2), torch.zeros(1))).backward()
    assert (loss.item(), a.grad.tolist()) == (0.5, [[0, 0]])


def test_a_split_adds_the_gradients_and_weights_of_its_tops(build):
    net = build(
        given(x=(2,)),
        layer("Split", "split", "x", "loss_weight: [2, 0, 3]", "a b c"),
        layer("ReLU", "relu", "b", "loss_weight: 10", "b"),
        layer("Silence", "hush", "c", tops=""),
    )
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    net.total_loss(x).backward()
    assert x.grad.tolist() == [5, 15]
    assert [value.tolist() for value in net(x)] == [[-1, 1], [0, 1]]


def test_phases_stages_and_levels_choose_the_layers(build):
    rules = {
        "learn": "include { phase: TRAIN }",
        "either": 'include { stage: "a" stage: "b" } include { min_level: 2 max_level: 3 }',
        "not_a": 'include { not_stage: "a" }',
        "not_test_b": 'exclude { phase: TEST stage: "b" }',
    }
    parts = given(x=(1,)), *(layer("ReLU", name, "x", rule) for name, rule in rules.items())

    def kept(*more, **options):
        return " ".join(name for name, _ in build(*parts, *more, **options).named_children())

    assert kept() == "not_a not_test_b"
    assert kept(phase="train", stages=["b"], level=3) == "learn either not_a not_test_b"
    assert kept('state { stage: "a" level: 4 }', stages=["b"]) == "either"


def test_any_layer_name_will_do(build, tmp_path):
    names = ["a.b", "a_b", "train", "layout", "x", "", "twice", "twice", "m[0]*", "é/1"]
    dense = f"inner_product_param {{ num_output: 2 {RANDOM} }}"
    parts = (
        given(x=(1, 2)),
        *(layer("InnerProduct", name, "x", dense, f"t{n}") for n, name in enumerate(names)),
    )
    net = build(*parts)
    assert (
        " ".join(dict(net.named_children()))
        == "a_b_2 a_b train_2 layout_2 x_2 t5 twice twice_2 m[0]* é/1"
    )
    net.save(tmp_path / "w.caffemodel")
    assert state(build(*parts, weights=tmp_path / "w.caffemodel")) == state(net)
    own = set(dir(net)) - set(dict(net.named_children())) - set(dir(torch.nn.Module()))
    assert len(
        build(given(x=(1,)), *(layer("ReLU", name, "x") for name in own))(torch.ones(1))
    ) == len(own)


def test_inputs_may_be_given_for_a_batch_or_for_a_sample(build):
    data = layer("Data", "d", "", 'data_param { source: "absent" batch_size: 7 }', "data label")
    parts = data, layer("InnerProduct", "fc", "data", "inner_product_param { num_output: 2 }")
    for shape in ((1, 4, 5), (3, 1, 4, 5)):
        net = build(*parts, inputs={"data": shape})
        assert (net.fc.weight.shape, net.input_shapes) == (
            (2, 20),
            {"data": (1, 4, 5), "label": ()},
        )
    with pytest.raises(FormatError, match=r'no LMDB at "absent".*inputs= in Python'):
        build(*parts)
    with pytest.raises(
        FormatError, match="inputs names image, but the inputs of this net are data"
    ):
        build(*parts, inputs={"data": (1, 4, 5), "image": (1,)})


def test_native_rules_apply_to_a_residual_net(build):
    settings = f"convolution_param {{ num_output: 2 kernel_size: 1 {RANDOM} }}"
    net = build(
        given(x=(4, 2, 3, 3)),
        layer("Convolution", "stem", "x", settings),
        layer("Scale", "scale", "stem", "scale_param { bias_term: true }", "stem"),
        layer("Convolution", "branch", "stem", settings),
        layer("Eltwise", "sum", "stem branch"),
    )
    rules = fl.Freeze(fl.upto("stem"), fl.role("norm_shift")), fl.StochasticDepth("*", survival=0)
    engine = fl.Engine(net, [*rules, fl.Optimize("*", fl.SGD(**SGD_ARGUMENTS))])
    before = state(net)
    engine.backward(engine(torch.randn(4, 2, 3, 3)).square().mean())
    engine.step()
    assert changed(net, before) == {"scale.weight"}


def test_the_fast_path_agrees_with_the_plain_one(build):
    def convolution(size, more=""):
        return f"convolution_param {{ num_output: 4 kernel_size: {size} {more} {RANDOM} }}"

    net = build(
        given(x=(2, 3, 20, 20)),
        layer("Convolution", "a", "x", convolution(3)),
        layer("BatchNorm", "bn", "a", tops="a"),
        layer(
            "Scale", "scale", "a", 'scale_param { bias_term: true filler { type: "uniform" } }', "a"
        ),
        layer("ReLU", "relu", "a", tops="a"),
        layer("Convolution", "b", "a", convolution(1, "stride: 2")),
        layer("Pooling", "p", "a", "pooling_param { kernel_size: 3 stride: 2 }"),
        layer("Eltwise", "sum", "b p"),
        layer("LRN", "lrn", "sum"),
        layer("Slice", "halves", "lrn", tops="u v"),
        layer("Concat", "cat", "v u sum"),
    )
    x = torch.randn(2, 3, 20, 20)
    net.train()(x)
    want = net.eval()(x).detach()
    got = fl.Engine(net, [fl.Freeze("*")])(x)
    torch.testing.assert_close(got, want, atol=1e-4 * float(want.abs().max()), rtol=0)
