"""`StochasticDepth` on blocks as libraries write them.

The oracle is the block's own `forward`, with a hook that multiplies each branch's last layer by the
mask that a spy on its first layer saw.
"""

import copy
import json
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import frostline as fl
from tests.support import TRAIN_ALL, batches, block, state, train


class Basic(nn.Module):
    """torchvision's form."""

    first, last = ["conv1"], ["bn2"]

    def __init__(self, inputs=4, outputs=4):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs)
        self.relu, self.downsample = nn.ReLU(inplace=True), None
        if stride > 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def branch(self, x):
        return self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))

    def forward(self, x):
        skip, y = x, self.branch(x)
        if self.downsample is not None:
            skip = self.downsample(x)
        y += skip
        return self.relu(y)


class Statements(Basic):
    def forward(self, x):
        assert x.dim() == 4
        if not torch.is_tensor(x) or isinstance(x, list):
            raise TypeError
        y = self.branch(x)
        y.mul_(0.5)
        y.add_(self.downsample(x) if self.downsample else x)
        self.relu(y)
        return y


class PreActivated(Basic):
    def __init__(self, inputs=4, outputs=4):
        super().__init__(inputs, outputs)
        self.gain = nn.Parameter(torch.rand(outputs, 1, 1))

    def forward(self, x):
        x = x.tanh()
        return torch.add(self.downsample(x) if self.downsample else x, self.gain * self.branch(x))


class Transformer(nn.Module):
    first, last = ["norm1", "norm2"], ["drop", "mlp"]

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.drop = nn.LayerNorm(8), nn.LayerNorm(8), nn.Dropout(0.0)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x, mask=None):
        y = self.norm1(x)
        y, _ = self.attention(y, y, y, key_padding_mask=mask, need_weights=False)
        x = x + self.drop(y)
        return x + self.mlp(self.norm2(x))


class Parallel(Transformer):
    def forward(self, x):
        y = self.norm1(x)
        return x + self.drop(self.attention(y, y, y)[0]) + self.mlp(self.norm2(x))


class Reshaping(Transformer):
    def forward(self, x):
        count, length, width = x.shape
        x = x + self.drop(self.norm1(x).view(count * length, width)).view(count, length, width)
        x = x + self.mlp(self.norm2(x).view(count, -1, width))
        return x.view(count, length * width)


class Join(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, branch, shortcut):
        return self.norm(self.dense(branch) + shortcut)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.output = nn.MultiheadAttention(8, 2, batch_first=True), Join()

    def forward(self, x):
        y, weights = self.heads(x, x, x)
        return self.output(y, x), weights


class Bert(nn.Module):
    first, last = ["attention.heads", "inner"], ["attention.output.dense", "output.dense"]

    def __init__(self):
        super().__init__()
        self.attention, self.inner, self.output = Attention(), nn.Linear(8, 8), Join()

    def forward(self, x):
        x, _ = self.attention(x)
        return self.output(self.inner(x), x)


def encoder(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, norm_first=norm_first)
    layer.first, layer.last = ["self_attn", "linear1"], ["dropout1", "dropout2"]
    return layer


def spy(module):
    calls = []
    module.register_forward_pre_hook(lambda _, args: calls.append(args[0].detach().clone()))
    return calls


def masked_like(twin, calls, survival):
    """Let each branch count for the samples whose input was seen, and for no others."""
    for first, last, seen in zip(twin.first, twin.last, calls, strict=True):
        given = spy(twin.get_submodule(first))

        def mask(module, args, output, given=given, seen=seen):
            x = given.pop().flatten(1)
            kept = torch.cdist(x, seen.pop().flatten(1)).amin(1) < 1e-6 if seen else x[:, 0] > 1e9
            return output * kept.view(-1, *[1] * (output.ndim - 1)) / survival

        twin.get_submodule(last).register_forward_hook(mask)


IMAGES, TOKENS = (3, 4, 6, 6), (3, 5, 8)
BLOCKS = {
    **{
        f"{kind.__name__}{outputs}": (lambda kind=kind, outputs=outputs: kind(4, outputs), IMAGES)
        for kind in (Basic, Statements, PreActivated)
        for outputs in (4, 8)
    },
    "transformer": (Transformer, TOKENS),
    "bert": (Bert, TOKENS),
    "parallel": (Parallel, TOKENS),
    "pre-norm": (lambda: encoder(True), TOKENS),
    "post-norm": (lambda: encoder(False), TOKENS),
}


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("name", BLOCKS)
def test_skipping_equals_masking(name, per_sample):
    make, shape = BLOCKS[name]
    model = nn.Sequential(make()).double()
    twin = copy.deepcopy(model[0])
    rules = [fl.Optimize("*", fl.SGD(lr=0)), fl.StochasticDepth("0", 0.6, per_sample)]
    if per_sample and shape is IMAGES:  # Masking would count the dropped in the batch's statistics.
        rules.append(fl.Freeze(fl.role("statistic")))
        twin.eval()
    engine, sizes = fl.Engine(model, rules), set()
    calls = [spy(model[0].get_submodule(first)) for first in twin.first]
    masked_like(twin, calls, 0.6)
    for _ in range(25):
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        got = engine(x)
        sizes.add(sum(map(len, calls[0])))
        want = twin(x)
        torch.testing.assert_close(got, want)
        twin.zero_grad()
        engine.backward(got.sin().sum())
        gradient, x.grad = x.grad, None
        want.sin().sum().backward()
        torch.testing.assert_close(gradient, x.grad)
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            if theirs.grad is not None:
                torch.testing.assert_close(
                    0 * ours if ours.grad is None else ours.grad, theirs.grad
                )
        engine.step()
    assert sizes >= ({1, 2, 3} if per_sample else {0, 3})


@pytest.mark.parametrize("per_sample", [False, True])
def test_masks_and_other_arguments_reach_the_branches(per_sample):
    model = nn.TransformerEncoder(encoder(False), 2, enable_nested_tensor=False)
    twin, x = copy.deepcopy(model), torch.randn(TOKENS)
    engine = fl.Engine(model, [TRAIN_ALL, fl.StochasticDepth("layers", 1.0, per_sample)])
    padding, causal = torch.rand(3, 5) > 0.7, torch.ones(5, 5, dtype=torch.bool).triu(1)
    padding[:, 0] = False
    for more in ({}, {"src_key_padding_mask": padding}, {"mask": causal, "is_causal": True}, {}):
        assert torch.equal(engine(x, **more), twin(x, **more))
    for mask in (padding, -9.0 * padding):
        assert torch.equal(*(m.layers[0](x, src_key_padding_mask=mask) for m in (model, twin)))


def test_by_sample_with_a_second_input_keeps_the_same_samples():
    layer, x = Transformer(), torch.randn(16, 5, 8)
    outputs = []
    for more in ({}, {"mask": torch.zeros(16, 5, dtype=torch.bool)}):
        engine = fl.Engine(layer, [TRAIN_ALL, fl.StochasticDepth("*", per_sample=True)])
        outputs.append(engine(x, **more))
    torch.testing.assert_close(*outputs)
    assert 0 < (outputs[0] == x).flatten(1).all(1).sum() < 16


def test_by_sample_a_block_may_read_its_own_shape():
    layer = Reshaping()
    calls = spy(layer.norm1), spy(layer.norm2)
    output = fl.Engine(layer, [TRAIN_ALL, fl.StochasticDepth("*", 0.5, True)])(
        torch.randn(16, 5, 8)
    )
    assert output.shape == (16, 40)
    assert all(0 < len(seen) < 16 for (seen,) in calls)


def resnet():
    layers = nn.Sequential(Basic(), Basic(4, 8), Basic(8, 8), Basic(8, 8))
    return nn.Sequential(block(3, 4), layers, nn.Flatten(), nn.Linear(128, 3))


@pytest.mark.parametrize("selector", ["1", "1.?", "*", "1.0..3"])
def test_survival_falls_linearly_and_explain_foretells_what_is_skipped(selector):
    model = resnet()
    engine = fl.Engine(model, [TRAIN_ALL, fl.StochasticDepth(selector, 0.2)])
    for batch in batches(5):
        text, before = engine.explain(batch[0]), [state(layer) for layer in model[1]]
        branches = text.data["branches"]
        assert [b["survival"] for b in branches] == pytest.approx([0.8, 0.6, 0.4, 0.2])
        train(engine, [batch])
        for branch, layer, old in zip(branches, model[1], before, strict=True):
            moved = {key.partition(".")[0] for key, now in state(layer).items() if now != old[key]}
            assert (moved <= {"downsample"}) == branch["skipped"]
            row = next(one for one in text.data["layers"] if one["name"] == branch["name"] + ".bn1")
            assert (row["state"] == "skipped") == branch["skipped"]


@pytest.mark.parametrize("per_sample", [False, True])
def test_a_flop_counter_shows_the_expected_saving(per_sample):
    x, y = batches(1, size=8)[0]
    engine = fl.Engine(resnet(), [TRAIN_ALL, fl.StochasticDepth("1", 0.2, per_sample)])
    facts, updates = engine.explain(x).data, 30 if per_sample else 150
    with FlopCounterMode(display=False) as counter:
        train(engine, [(x, y)] * updates)
    assert counter.get_total_flops() / updates == pytest.approx(facts["flops_expected"], rel=0.06)
    assert facts["flops_expected"] < 0.65 * facts["flops"]


def test_the_model_stays_the_users():
    model, x = resnet(), batches(1)[0][0]
    twin = copy.deepcopy(model)
    engine = fl.Engine(model, [TRAIN_ALL, fl.StochasticDepth("1", 0.0)])
    assert state(model) == state(twin)
    assert [type(module) for module in model.modules()] == [type(m) for m in twin.modules()]
    assert torch.equal(engine.eval()(x), twin.eval()(x))
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    engine.close()
    assert "forward" not in vars(model[1][0])
    for other in (*copies, model):
        assert torch.equal(other.train()(x), twin.train()(x))
        nn.init.zeros_(other[1][3].conv1.weight)


def test_a_new_engine_replaces_the_old_ones_rule_and_frozen_blocks_all_run():
    model, x = resnet(), batches(1)[0][0]
    want = copy.deepcopy(model)(x)
    old = fl.Engine(model, [TRAIN_ALL, fl.StochasticDepth("1", 0.0)])
    assert not torch.equal(old(x), want)
    assert torch.equal(fl.Engine(model, [TRAIN_ALL])(x), want)
    calls = spy(model[1][3].conv1)
    fl.Engine(model, [TRAIN_ALL, fl.Freeze("1"), fl.StochasticDepth("1", 0.0)])(x)
    assert len(calls) == 1


def test_the_rule_may_belong_to_a_phase_and_overrides_a_residual():
    model = nn.Sequential(fl.Residual(nn.Linear(2, 2)))
    engine = fl.Engine(model, [TRAIN_ALL, fl.Phase("p", "*", fl.StochasticDepth("0", 0.0))])
    x = torch.randn(3, 2)
    with engine.phase("p"):
        assert torch.equal(engine(x), x)
    assert torch.equal(engine(x), x + model[0].branch(x))


def variant(forward):
    return type("Variant", (Basic,), {"forward": forward})()


def remembering(self, x):
    self.last_input = x
    return x + self.branch(x)


def without_gradients(self, x):
    with torch.no_grad():
        y = self.branch(x)
    return x + y


def also_returned(self, x):
    y = self.conv1(x)
    return x + self.conv2(y), y


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (Basic.branch, "no sum"),
        (lambda self, x: self.conv1(x) + self.conv2(x), "no sum"),
        (lambda self, x: x + self.conv1(torch.ones(x.shape)), "no sum"),
        (also_returned, "no sum"),
        (
            lambda self, x: x + self.branch(x) if self.bn1(x).sum() > 0 else x,
            "depends on what its layers",
        ),
        (lambda self, x: x + self.branch(x) if random.random() < 2 else x, "random numbers"),
        (
            lambda self, x: x + (x if isinstance(self.bn1(x), tuple) else self.branch(x)),
            "what its layers",
        ),
        (remembering, "stores something in self.last_input"),
        (without_gradients, "no_grad"),
    ],
)
def test_a_block_without_a_branch_that_can_be_followed_is_named(forward, message):
    model = nn.Sequential(nn.Sequential(Basic(), variant(forward)))
    for selector in ("0.?", "0.1"):
        with pytest.raises(ValueError, match=rf"in 0\.1 \(Variant\).*{message}"):
            fl.Engine(model, [TRAIN_ALL, fl.StochasticDepth(selector)])
    assert not any("forward" in vars(m) or m._forward_pre_hooks for m in model.modules())
    with pytest.warns(fl.FrostlineWarning, match=rf"leaves out 0\.1.*{message}"):
        fl.Engine(model, [TRAIN_ALL, fl.StochasticDepth("0")])


def test_a_hook_that_would_be_passed_over_is_refused():
    engine = fl.Engine(Bert(), [TRAIN_ALL, fl.StochasticDepth("*")])
    spy(engine.model.attention.output)
    with pytest.raises(fl.FrostlineError, match=r"parts of attention\.output itself"):
        engine(torch.randn(TOKENS))


def test_other_mistakes_are_refused():
    for selector in ("0", "3", "2", fl.role("bias")):
        with pytest.raises(ValueError, match=r"no residual branch|only tensors"):
            fl.Engine(resnet(), [TRAIN_ALL, fl.StochasticDepth(selector)])
    with pytest.raises(ValueError, match="DataParallel"):
        fl.Engine(nn.DataParallel(resnet()), [TRAIN_ALL, fl.StochasticDepth("module.1")])
    with pytest.raises(ValueError, match="survival must be"):
        fl.StochasticDepth("1", survival=-0.5)
    with pytest.raises(ValueError, match="batch_first=False"):
        fl.Engine(nn.TransformerEncoderLayer(8, 2), [TRAIN_ALL, fl.StochasticDepth("*", 0.5, True)])


def test_the_run_folder_shows_what_was_skipped(tmp_path, cli):
    model, out = resnet(), tmp_path / "run"
    rules = [TRAIN_ALL, fl.StochasticDepth("1", 0.2)]
    fl.fit(model, rules, batches(8), F.cross_entropy, epochs=1, out=out, progress=False)
    want = {f"1.{n}": 8 - int(layer.bn1.num_batches_tracked) for n, layer in enumerate(model[1])}
    assert cli("verify", out, "--json").data["skipped"] == {k: n for k, n in want.items() if n}
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert sum("1.3" in line.get("skipped", ()) for line in lines) == want["1.3"]
    assert f"1.3 ({want['1.3']} updates)" in cli("verify", out).out


def conv(filters, stride=1):
    return f"[conv] filters={filters} size=3 pad=1 stride={stride} activation=leaky"


SHORTCUTS = [
    *("[net] width=8 height=8 channels=3", conv(4)),
    *(conv(2), conv(4), "[shortcut] from=-3 activation=leaky"),
    *(conv(4, stride=2), conv(8), "[shortcut] from=-3 activation=leaky"),
    *(conv(8), conv(6), "[route] layers=6", conv(6), "[shortcut] from=8"),
]


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("side", [8, 12])
def test_darknet_shortcuts_that_add_sample_or_project(per_sample, side, tmp_path):
    (tmp_path / "net.cfg").write_text("\n".join(SHORTCUTS).replace(" ", "\n"))
    model = fl.load(tmp_path / "net.cfg").double()
    twin = copy.deepcopy(model)
    twin.first, twin.last = ["1", "4", "7"], ["2", "5", "8"]
    engine = fl.Engine(
        model, [fl.Optimize("*", fl.SGD(lr=0)), fl.StochasticDepth("*", 0.4, per_sample)]
    )
    calls, skipped = [spy(model.get_submodule(name)) for name in twin.first], set()
    masked_like(twin, calls, 1)
    for name, survival in zip(twin.last, (0.8, 0.6, 0.4), strict=True):
        twin.get_submodule(name).register_forward_hook(lambda m, a, y, p=survival: y / p)
    for _ in range(20):
        x = torch.randn(2, 3, side, side, dtype=torch.float64)
        got = engine(x)
        skipped |= {index for index, seen in enumerate(calls) if not seen}
        torch.testing.assert_close(got, twin(x))
        engine.backward(got.sum())
        engine.step()
    assert skipped >= {1, 2}
    assert engine.eval()(x).equal(model.blobs(x)["11"])


def test_a_darknet_trunk_that_a_phase_freezes_drops_nothing(tmp_path):
    (tmp_path / "net.cfg").write_text("\n".join([*SHORTCUTS, conv(2)]).replace(" ", "\n"))
    model, x = fl.load(tmp_path / "net.cfg"), torch.randn(2, 3, 8, 8)
    want = model(x)
    engine = fl.Engine(model, [TRAIN_ALL, fl.StochasticDepth("*", 0.0), fl.Phase("head", "12")])
    with engine.phase("head"):
        torch.testing.assert_close(engine(x), want)
        assert not engine.explain().data["branches"]


def test_nested_sums_in_a_graph():
    nodes = {
        "a": (nn.Linear(2, 2), "x"),
        "b": (nn.Linear(2, 2), "a"),
        "inner": (torch.add, "a", "b"),
    }
    graph = fl.Graph(["x"], nodes | {"outer": (torch.add, "inner", "x")}, ["outer"])
    engine = fl.Engine(graph, [fl.Optimize("*", fl.SGD(lr=0)), fl.StochasticDepth("*", 0.5)])
    x, seen = torch.randn(3, 2), set()
    a = graph.a(x)
    ways = [x, x + a / 0.5, x + (a + graph.b(a) / 0.75) / 0.5]
    for _ in range(30):
        y = engine(x)
        seen.add([torch.allclose(y, way) for way in ways].index(True))
        engine.backward(y.sum())
        engine.step()
    assert seen == {0, 1, 2}
