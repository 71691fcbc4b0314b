"""Speed never changes meaning: the oracle is the same model, run plainly."""

import copy
import random
import weakref
from collections import Counter
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import frostline as fl
from frostline.fast.passes import slicing
from tests.support import TRAIN_ALL, assert_near, batches, net, scramble, state, train


class Kernels(TorchDispatchMode):
    """What really ran."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (args and isinstance(args[0], torch.Tensor) and args[0].shape[:1] == (0,)):
            self.calls.append((func.__name__, args))
        return func(*args, **(kwargs or {}))

    def having(self, word):
        return [args for name, args in self.calls if word in name and "reorder" not in name]


class Model(nn.Module):
    """Frozen parts `a`, `b`, `c` and `norm`, a trainable `head`, and any code around them."""

    def __init__(self, code):
        super().__init__()
        self.a, self.b, self.c, self.head = (nn.Conv2d(4, 4, 3, padding=1) for _ in range(4))
        self.norm = nn.BatchNorm2d(4)
        self.code = code
        scramble(self)

    def forward(self, x):
        return self.code(self, x)


def pair(code):
    model = Model(code)
    twin = copy.deepcopy(model).eval().requires_grad_(False)
    twin.head.requires_grad_(True)
    return fl.Engine(model, [TRAIN_ALL, fl.Freeze("a", "b", "c", "norm")]), twin


class Doubler(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        return None, (grad * ctx.saved_tensors[0]).sum()


class InPlaceScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.mark_dirty(x)
        ctx.before = x + 0
        return x.mul_(scale)

    @staticmethod
    def backward(ctx, grad):
        return None, (grad * ctx.before).sum()


def residual(m, x):
    skip = m.a(x)
    y = m.norm(m.b(skip))
    y += skip
    return m.head(F.relu(y, inplace=True)) + m.c(y)


def reads_before_and_after_norm(m, x):
    y = m.a(x)
    return m.head(m.norm(y)) + y


def overwrites_an_input_that_is_waiting_to_be_read(m, x):
    x = x.clone()
    y = m.a(x)
    x.zero_()
    return m.head(y)


def overwrites_a_result_that_is_waiting_to_be_read(m, x):
    y = m.a(x)
    later = m.b(y)
    y += m.head(x)
    return y + later


def writes_through_a_view(m, x):
    y = m.a(x)
    later = m.b(y)
    y[:, :2].mul_(5)
    return m.head(y) + later + m.c(y)


def two_names_for_one_tensor(m, x):
    y = m.a(x)
    same = F.dropout(y, training=False)
    y.relu_()
    return m.head(same)


def writes_a_weight_between_uses(m, x):
    y = m.a(x)
    m.a.weight.data.mul_(2)
    return m.head(y + m.a(x))


def weakly_held(m, x):
    y = m.a(x)
    reference = weakref.ref(y)
    return m.head(reference()) + y.sum() + m.b(y)


def gated(m, x):
    y = F.silu(m.a(x))
    y = y * torch.sigmoid(m.b(y.mean((2, 3), keepdim=True)))
    return m.head(
        F.interpolate(F.max_pool2d(y, 2), scale_factor=2) + m.c(F.adaptive_avg_pool2d(y, 1))
    )


CODES = [
    residual,
    reads_before_and_after_norm,
    overwrites_an_input_that_is_waiting_to_be_read,
    overwrites_a_result_that_is_waiting_to_be_read,
    writes_through_a_view,
    two_names_for_one_tensor,
    writes_a_weight_between_uses,
    weakly_held,
    gated,
    lambda m, x: m.head(m.a(x).view(len(x), -1).view(x.shape)),
    lambda m, x: m.head(m.b(y) if (y := m.a(x)).mean() > 0 else m.c(y)),
    lambda m, x: m.head(m.a(x) if random.random() < 0.5 else m.b(x)),
    lambda m, x: m.head(m.a(x) + torch.randn_like(x)),
    lambda m, x: m.head((y := m.a(x)) + y),
    lambda m, x: m.head((y := m.a(x)) + m.b(y)),
    lambda m, x: m.head(m.a(x) + x),
    lambda m, x: m.head(F.leaky_relu(m.a(x) + m.b(x), 0.2)),
    lambda m, x: m.head(torch.add(m.a(x), m.b(x), alpha=3)),
    lambda m, x: m.head((y := m.a(x)) - y.mean(0, keepdim=True)),
    lambda m, x: m.head(m.a(x) + m.b(x[:1])),
    lambda m, x: m.head(torch.cat([m.a(x[:2]), m.b(x[2:])])),
    lambda m, x: m.head(torch.cat([m.a(x), m.b(x)], 1)[:, 2:6]),
    lambda m, x: m.head(m.a(x[0])),
    lambda m, x: m.head(torch.from_numpy(m.a(x).numpy())),
    lambda m, x: m.head(m.a(x).double().float()),
    lambda m, x: m.b(m.norm(m.head(m.a(x)))),
    lambda m, x: Doubler.apply(m.a(x), m.head.weight.sum()),
    lambda m, x: checkpoint(lambda y: m.head(m.b(y)), m.a(x), use_reentrant=False),
    lambda m, x: checkpoint(m.b, y := m.head(x), use_reentrant=True) + y,
    lambda m, x: m.b(InPlaceScale.apply(m.a(x), m.head.weight.sum())),
    lambda m, x: m.head(F.dropout(m.a(x.to(memory_format=torch.channels_last)[:, :, 1:, ::2]))),
    lambda m, x: m.head(torch.vmap(m.a)(x[None])[0]),
]


@pytest.mark.parametrize("slice_bytes", [1, 1500, 2**23])
@pytest.mark.parametrize("code", CODES)
def test_any_python_keeps_its_meaning(code, slice_bytes, monkeypatch):
    monkeypatch.setattr(slicing, "SLICE_BYTES", slice_bytes)
    engine, start = pair(code)
    for seed in range(3):
        x, twin, outputs = torch.randn(5, 4, 6, 6), copy.deepcopy(start), []
        for forward in (engine, twin):
            random.seed(seed)
            torch.manual_seed(seed)
            outputs.append(forward(given := x.clone()))
            assert torch.equal(given, x)
        engine.model.zero_grad()
        engine.backward(outputs[0].square().sum())
        outputs[1].square().sum().backward()
        assert_near(*outputs)
        assert_near(engine.model.head.weight.grad, twin.head.weight.grad)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("compiler", ["trace", "compile"])
def test_compiled_code_gets_real_values(compiler):
    def swish(x):
        return x * x.sigmoid()

    x = torch.randn(2, 4, 6, 6)
    made = (
        torch.jit.trace(swish, x) if compiler == "trace" else torch.compile(swish, backend="eager")
    )
    engine, twin = pair(lambda m, x: m.head(made(y := m.a(x)) + y))
    assert_near(engine(x), twin(x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_what_escapes_is_an_ordinary_tensor_in_pytorchs_layout(layout):
    def code(m, x):
        m.kept = m.a(x)
        m.kept.tag = "mine"
        return {"out": [m.norm(m.b(m.kept))]}

    engine, twin = pair(code)
    x = torch.randn(3, 4, 6, 6).contiguous(memory_format=layout)
    for got, want in ((engine(x)["out"][0], twin(x)["out"][0]), (engine.model.kept, twin.kept)):
        assert type(got) is torch.Tensor
        assert got.stride() == want.stride()
        assert_near(got, want)
    assert engine.model.kept.tag == "mine"


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
def test_any_order_of_strides_gives_pytorchs_layout(weights, size, channels):
    model = nn.Sequential(nn.Conv2d(channels, 4, size), nn.ReLU()).to(memory_format=weights)
    engine = fl.Engine(model, [fl.Freeze("*")])
    for order in permutations(range(4)):
        x = torch.empty_permuted((2, channels, 6, 7), order).normal_()
        assert engine(x).stride() == model(x).stride(), order


def test_hooks_see_and_change_real_values_once_a_call():
    model, x = net(), batches(1)[0][0]
    twin, seen = copy.deepcopy(model), []
    twin.stem.eval()
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("stem")])
    engine(x)  # Hooks that come after the first call count too.
    for module in (model, twin):
        module.stem[0].register_forward_hook(lambda _, args, out: seen.append(out))
        module.stem[1].register_forward_pre_hook(lambda _, args: args[0].flip(1))
        module.stem[1].register_forward_hook(lambda _, args, out: out * 2)
    assert_near(engine(x), twin(x))
    assert len(seen) == 2
    assert_near(*seen)


def test_frozen_work_is_folded_sliced_and_has_no_weight_gradient(monkeypatch):
    monkeypatch.setattr(slicing, "SLICE_BYTES", 2 * 6 * 8 * 8 * 4)
    engine = fl.Engine(net(), [TRAIN_ALL, fl.Freeze("stem", "neck")])
    with Kernels() as ran:
        train(engine, batches(1))
    assert len(ran.having("batch_norm.")) == 2
    first = ran.having("convolution")[:2]
    assert [args[0].shape for args in first] == [(2, 3, 8, 8)] * 2
    assert all(args[0].is_contiguous(memory_format=torch.channels_last) for args in first)
    masks = [list(args[-1][:2]) for args in ran.having("convolution_backward")]
    assert masks == [[True, False], [False, True]]


def test_a_branch_that_nobody_reads_is_not_computed():
    def code(m, x):
        y = m.a(x)
        _unread = m.c(m.b(y))
        return m.head(y)

    engine, _ = pair(code)
    with Kernels() as ran:
        engine(torch.ones(2, 4, 6, 6))
    assert len(ran.having("convolution")) == 2


def test_fast_false_runs_exactly_pytorchs_kernels():
    model, x = net(), batches(1)[0][0]
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("stem")], fast=False)
    counts = []
    for forward in (engine, model):
        with Kernels() as ran:
            forward(x)
        counts.append(Counter(n for n, _ in ran.calls if not n.startswith(("detach", "clone"))))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("where", ["input", "weight", "variance"])
def test_nan_is_not_swallowed(where):
    engine, twin = pair(lambda m, x: F.relu(m.b(F.relu(m.norm(m.a(x))))))
    x = torch.randn(2, 4, 6, 6)
    for model in (engine.model, twin):
        target = {"input": x, "weight": model.a.weight, "variance": model.norm.running_var}[where]
        target.view(-1)[0] = torch.nan
    assert twin(x).isnan().any()
    assert torch.equal(engine(x).isnan(), twin(x).isnan())


def test_inference_mode_and_input_gradients():
    engine, twin = pair(residual)
    x = torch.randn(2, 4, 6, 6)
    with torch.inference_mode():
        assert_near(engine(x.clone()), twin(x))
    engine.backward(engine(x).sum())
    x.requires_grad_()
    assert_near(*(torch.autograd.grad(forward(x).sum(), x)[0] for forward in (engine, twin)))


def test_a_run_repeats_bit_for_bit():
    model = net()
    twin = copy.deepcopy(model)
    for module in (model, twin):
        train(fl.Engine(module, [TRAIN_ALL, fl.Freeze("stem", "body")]), batches(4))
    assert state(model) == state(twin)


@given(
    size=st.sampled_from([1, 2, 3, (1, 3), 5]),
    stride=st.sampled_from([1, 2, (2, 1)]),
    padding=st.sampled_from([0, 1, (2, 0), "valid"]),
    dilation=st.integers(1, 2),
    groups=st.sampled_from([1, 2, 4]),
    mode=st.sampled_from(["zeros", "reflect", "circular"]),
    bias=st.booleans(),
    affine=st.booleans(),
    shapes=st.lists(st.tuples(st.integers(1, 3), st.integers(9, 12)), min_size=1, max_size=6),
)
def test_folding_any_convolution(
    size, stride, padding, dilation, groups, mode, bias, affine, shapes
):
    torch.manual_seed(0)
    conv = nn.Conv2d(4, 8, size, stride, padding, dilation, groups, bias, mode)
    model = scramble(nn.Sequential(conv, nn.BatchNorm2d(8, affine=affine), nn.LeakyReLU(0.1)))
    model.append(nn.Conv2d(8, 1, 3, padding="same", dilation=dilation))
    twin = copy.deepcopy(model).double().eval()
    engine = fl.Engine(model, [fl.Freeze("*")])
    for count, rows in shapes:
        x = torch.randn(count, 4, rows, 10)
        assert_near(engine(x), twin(x.double()))
