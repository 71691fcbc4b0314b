"""Frozen weights train around, are proved and resume, however they are stored."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_map_only

import frostline as fl
from tests.support import TRAIN_ALL, assert_near

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.ao.quantization is deprecated",
    "ignore:torch.quantize_per_tensor",
    "ignore:.*weight_norm` is deprecated",
    r"ignore:`torch\.jit\.\w+` is",
    "ignore:TypedStorage is deprecated",
)
X = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
DATA = [(X, X[:, :1])]


class Coded(torch.Tensor):
    """Eight-bit codes and a scale that pass for a float tensor, and answer very few operations."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)
        self.codes, self.scale = codes, scale
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Coded(args[0].codes, args[0].scale)
        assert func is torch.ops.aten.t.default, func
        return func(*tree_map_only(Coded, lambda t: t.codes * t.scale, args))


def wrapped():
    layer = nn.Linear(64, 64)
    codes = torch.randint(-99, 99, (64, 64), dtype=torch.int8)
    layer.weight = nn.Parameter(Coded(codes, torch.tensor(0.002)), requires_grad=False)
    return layer, lambda: layer.weight.scale.data.mul_(2)


def dynamic(scheme="default_dynamic_qconfig"):
    settings = {nn.Linear: getattr(torch.ao.quantization, scheme)}
    base = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(64, 64)), settings)
    return base, lambda: base[0].set_weight_bias(base[0].weight(), base[0].bias() + 1)


class Recurrent(nn.Sequential):
    def forward(self, x):
        return self[0](x[None])[0][0]


def dynamic_lstm():
    base, other = (
        torch.ao.quantization.quantize_dynamic(Recurrent(nn.LSTM(64, 64)), {nn.LSTM}) for _ in "ab"
    )
    cell = base[0]._all_weight_values[0]
    return base, lambda: setattr(cell, "param", other[0]._all_weight_values[0].param)


class Held(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("weight", weight)

    def forward(self, x):
        return x @ (
            self.weight.dequantize() if self.weight.is_quantized else self.weight.to_dense()
        )


def quantised_buffer():
    return Held(torch.quantize_per_tensor(torch.randn(64, 64), 0.05, 0, torch.qint8)), None


def sparse_buffer():
    return Held(torch.randn(64, 64).relu().to_sparse()), None


def torchao_int8():
    ao = pytest.importorskip("torchao.quantization")
    ao.quantize_(layer := nn.Linear(64, 64), ao.Int8WeightOnlyConfig())
    return layer, lambda: layer.weight.qdata.data.neg_()


def four_bit():
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear4bit(64, 64, quant_type="nf4", compute_dtype=torch.float32).to("cpu")
    layer.support_avx512bf16_for_cpu = True  # As on a processor that has it.
    return layer, lambda: layer.weight.quant_state.absmax.add_(1)


def eight_bit():
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu")
    return layer, lambda: layer.state.SCB.mul_(2)


PARAMETRISED = {
    "weight norm hook": nn.utils.weight_norm,
    "weight norm": parametrizations.weight_norm,
    "spectral norm hook": nn.utils.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}
BASES = {
    "subclass": wrapped,
    "dynamic": dynamic,
    "dynamic by channel": lambda: dynamic("per_channel_dynamic_qconfig"),
    "dynamic lstm": dynamic_lstm,
    "quantised buffer": quantised_buffer,
    "sparse buffer": sparse_buffer,
    "torchao": torchao_int8,
    "4-bit": four_bit,
    "8-bit": eight_bit,
}


def build(kind, seed=0):
    torch.manual_seed(seed)
    base, tamper = BASES[kind]()
    return nn.Sequential(base, nn.Linear(64, 1)), tamper


@pytest.fixture(params=BASES)
def kind(request, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return request.param


RULES = [fl.Freeze("0"), fl.Optimize("*", fl.SGD(lr=0.001, momentum=0.9)), fl.EMA("1")]


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
def test_it_trains_as_in_plain_pytorch_and_a_change_is_a_breach(kind):
    (model, tamper), (twin, _) = build(kind), build(kind)
    engine = fl.Engine(model, RULES, probe=X)
    optimizer = torch.optim.SGD(twin[1].parameters(), lr=0.001, momentum=0.9)
    for _ in range(3):
        engine.backward((got := engine(X)).square().mean())
        engine.step()
        optimizer.zero_grad()
        (want := twin(X)).square().mean().backward()
        optimizer.step()
        assert torch.equal(got, want)
    engine.check()
    assert engine.explain().data["layers"]
    if tamper:
        tamper()
        with pytest.raises(fl.FrozenChangedError, match="frozen tensor 0"):
            engine.check()
        engine.refresh()
        engine.check()


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
def test_a_run_stores_it_once_resumes_and_is_verified(kind, tmp_path, cli):
    def run(name, steps):
        how = {"out": tmp_path / name, "resume": True, "checkpoint_every": 1, "progress": False}
        return fl.fit(build(kind)[0], RULES, DATA, F.mse_loss, steps=steps, **how).final

    run("parts", 2)
    final = run("parts", 4)
    assert final.read_bytes() == run("whole", 4).read_bytes()
    (pack,) = (tmp_path / "parts" / "frozen").iterdir()
    tensors = load_file(final)
    base = {key for key in tensors if key.startswith("0.")}
    assert base == load_file(pack).keys()
    assert base == set(json.loads((final.parent / "run.json").read_text())["plan"][0]["frozen"])
    assert cli("verify", final.parent, "--json").data["frozen_throughout"] == len(base)
    largest = max(base, key=lambda key: tensors[key].numel())
    save_file(tensors | {largest: tensors[largest] + 1}, final)
    assert f"frozen tensor {largest} differs" in cli("verify", final.parent).out


def test_a_checkpoint_of_another_base_is_loaded_or_refused(tmp_path):
    for kind in ("subclass", "dynamic"):
        first, other = (fl.Engine(build(kind, seed)[0], RULES) for seed in (0, 1))
        first.save(tmp_path / kind)
        if kind == "dynamic":
            with pytest.raises(fl.FrostlineError, match="saved with other quantised weights"):
                other.load(tmp_path / kind)
        else:
            other.load(tmp_path / kind)
            assert torch.equal(other(X), first(X))


def test_the_flags_of_a_4_bit_layer_go_back_with_its_weight():
    model, want = build("4-bit")[0], build("4-bit")[0].eval()(X)
    engine = fl.Engine(model, [fl.Freeze("0", dropout=True), TRAIN_ALL]).eval()
    with torch.no_grad():
        for _ in range(3):
            assert torch.equal(engine(X), want)
    engine.check()


def test_only_what_can_take_a_gradient_thaws():
    model, _ = build("subclass")
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("0")])
    with pytest.raises(fl.FrostlineError, match=r"0\.weight is stored as integers or quantised"):
        engine.unfreeze("0.weight")
    engine.unfreeze("0")
    engine.backward(engine(X).sum())
    assert (model[0].weight.grad, model[0].bias.grad.shape) == (None, (64,))
    engine.step()
    engine.check()


@pytest.mark.parametrize("frozen", [[], [fl.Freeze("0")]])
@pytest.mark.parametrize("name", PARAMETRISED)
def test_a_parametrised_weight_is_averaged_into_a_working_copy(name, frozen):
    def make():
        return nn.Sequential(PARAMETRISED[name](nn.Linear(64, 64)), nn.Linear(64, 1))

    engine = fl.Engine(make(), [TRAIN_ALL, fl.EMA(decay=0.5), *frozen], probe=X)
    for _ in range(2):
        engine.backward(engine(X).square().mean())
        engine.step()
    engine.check()
    average, fresh = engine.averaged(), make().eval()
    fresh.load_state_dict(copy.deepcopy(average.state_dict()))
    assert_near(average(X), fresh(X))
    assert not torch.equal(average[1].weight, engine.model[1].weight)


def test_a_model_that_is_sharded_over_one_rank_trains():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        fully_shard(model[0], mesh=init_device_mesh("cpu", (1,)))
        engine, before = fl.Engine(model, [TRAIN_ALL]), model[0].bias.to_local().clone()
        engine.backward(engine(torch.ones(4)).sum())
        engine.step()
        assert not torch.equal(model[0].bias.to_local(), before)
        model[1].weight.ds_id = 0
        with pytest.raises(fl.FrostlineError, match="1 is sharded by DeepSpeed"):
            fl.Engine(model, [TRAIN_ALL])
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["Embedding8bit", "EmbeddingNF4"])
def test_the_scales_of_an_embedding_that_cannot_be_saved_are_in_the_ledger(kind):
    table = getattr(pytest.importorskip("bitsandbytes").nn, kind)(8, 64).to("cpu")
    engine = fl.Engine(nn.Sequential(table, nn.Linear(64, 1)), [fl.Optimize("*", fl.SGD())])
    engine.backward(engine(torch.arange(8)).sum())
    engine.step()
    (table.weight.SCB if kind == "Embedding8bit" else table.weight.quant_state.absmax).mul_(2)
    with pytest.raises(fl.FrozenChangedError, match=r"0\.weight"):
        engine.check()
