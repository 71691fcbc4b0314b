"""The engine and its fast paths on an accelerator, against plain PyTorch on the CPU."""

import copy
from collections import UserDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import frostline as fl
from benchmarks.models import Bottleneck
from tests.rows.support import batch_of, lower_blocks, model_of, plain_twin
from tests.support import TRAIN_ALL, assert_near, batches, net, oracle_optimizer, oracle_train

RULES = [TRAIN_ALL, fl.Freeze("stem", "body")]


def update(engine, x, y):
    loss = F.cross_entropy(output := engine(x), y.to(output.device, non_blocking=True))
    engine.backward(loss)
    engine.step()


def test_the_stand_in_refuses_and_rounds_as_devices_do(emulator):
    x = torch.full((1, 1, 1, 1), 1 + 2**-12, device=emulator.DEVICE)
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    with emulator.scope(float64=False, tf32=True) as used:
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(1)
        with pytest.raises(TypeError, match="float64"):
            x.double()
        assert F.conv2d(x, x).item() == 1 and used.to_host == 1
        torch.ones(1).to(x.device, non_blocking=True), x.new_tensor([1]), x[[0]], x[x > 0]
        assert (used.to_host, used.blocking) == (2, 2)


@pytest.mark.parametrize("options", [{}, {"fast": False}, {"cache": "memory"}], ids=str)
def test_training_matches_plain_pytorch(device, options):
    twin = copy.deepcopy(model := net())
    twin[:2].requires_grad_(False).eval()
    engine, data = fl.Engine(model, RULES, device="auto", **options), batches(1) * 3
    for x, y in data:
        update(engine, x, y)
    engine.check()
    oracle_train(twin, oracle_optimizer(twin), data)
    for name, wanted in twin.state_dict().items():
        got = model.state_dict()[name]
        assert got.device == device
        assert_near(got.cpu(), wanted, 0 if name.startswith(("stem", "body")) else 1e-3)


def test_an_update_never_waits(device, counting):
    engine = fl.Engine(
        net(),
        [*RULES, fl.Clip(norm=1), fl.EMA(), fl.Freeze("head.weight", rows=[0])],
        device=device,
    )
    for x, y in batches(2):
        with counting() as used:
            update(engine, x, y)
    assert used.waits() == 0


def test_freezing_what_has_settled_waits_only_when_it_measures(device, counting):
    rule, waits = fl.FreezeSettled("stem", every=3), []
    engine = fl.Engine(net(), [TRAIN_ALL, rule], device=device)
    for x, y in batches(6):
        with counting() as used:
            update(engine, x, y)
            waits.append(used.waits())
    assert [bool(count) for count in waits] == [False, False, True] * 2


def test_a_branch_that_some_samples_skip_does_not_wait(device, counting):
    branch = nn.Sequential(nn.Conv2d(3, 3, 1), fl.DropBlock(3, 0.1))
    engine = fl.Engine(
        fl.Residual(branch, survival=0.5, per_sample=True), [TRAIN_ALL], device=device
    )
    with counting() as used:
        engine(torch.ones(16, 3, 8, 8))
    assert used.waits() == 0


def test_tied_tensors_stay_tied(device):
    first, second = model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    second.weight, second.running_mean = first.weight, first.running_mean
    fl.Engine(model, [TRAIN_ALL], device=device)
    assert second.weight is first.weight and second.running_mean is first.running_mean


def test_packed_sequences_and_mappings_reach_the_device(device):
    class Reader(nn.Linear):
        def forward(self, packed, given):
            return packed.data.device, packed.batch_sizes.device.type, given["x"][0].device

    given, packed = UserDict(x=[torch.ones(1)]), pack_sequence([torch.ones(3, 2)])
    engine = fl.Engine(Reader(2, 2), [TRAIN_ALL], device=device)
    assert engine(packed, given) == (device, "cpu", device) and given["x"][0].is_cpu


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_gradients_pass_through_a_frozen_rnn(device, kind):
    model = nn.Sequential(nn.Linear(4, 4), kind(4, 4, 2, dropout=0.5))
    (twin := plain_twin(model, ["1"]))(torch.ones(3, 2, 4))[0].sum().backward()
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("1")], device=device)
    engine.backward(engine(torch.ones(3, 2, 4))[0].sum())
    assert_near(model[0].weight.grad.cpu(), twin[0].weight.grad, 1e-4)


def _clamp(block):
    block.conv1.weight.data.clamp_(0, 0)


class WritesByName(Bottleneck):
    def forward(self, x):
        self.conv1.weight.add_(1)
        return self.relu(self.conv1(x))


class WritesByFunction(Bottleneck):
    def forward(self, x):
        _clamp(self)
        return self.relu(self.conv1(x))


@pytest.mark.parametrize("kind", [Bottleneck, WritesByName, WritesByFunction])
def test_only_code_that_cannot_write_goes_unwatched(device, kind):
    before = copy.deepcopy(model := nn.Sequential(kind(4, 1, 1), nn.Flatten()))
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("0.conv1")], device=device)
    engine(torch.ones(2, 4, 3, 3))
    assert engine._executor.was_watched == (kind is not Bottleneck)
    assert torch.equal(model[0].conv1.weight.cpu(), before[0].conv1.weight)


def test_an_unwatched_pass_follows_every_change_to_the_modules(device):
    def changes(model, seen):
        block = model[0]
        yield
        block.bn2.running_mean = torch.ones_like(block.bn2.running_mean)
        yield
        block.bn3.eps, block.bn3.momentum = 1.0, None
        yield
        block.bn3.eval()
        yield
        block.conv2.weight.data = block.conv2.weight * 2
        yield
        with block.conv2.register_full_backward_pre_hook(lambda m, _: seen.append(m)):
            yield
        with block.conv3.register_forward_hook(lambda *call: call[-1] * 2):
            yield

    model = nn.Sequential(Bottleneck(4, 2, 1), nn.Flatten())
    twin, x, seen = copy.deepcopy(model).to(device), torch.randn(2, 4, 3, 3).to(device), []
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("0.conv3")], device=device)
    for _ in zip(changes(model, seen), changes(twin, []), strict=True):
        for _ in range(3):
            engine.backward((output := engine(x)).sum())
            assert torch.equal(output, twin(x))
    assert all(map(torch.equal, model.buffers(), twin.buffers())) and seen == [model[0].conv2] * 3


def test_a_write_within_an_update_is_followed_and_a_hidden_one_is_a_breach(device):
    rules = [TRAIN_ALL, fl.Freeze("stem"), fl.Freeze("body", until=2)]
    engine, (x, y) = fl.Engine(model := net(), rules, device=device), batches(1)[0]
    engine.backward(engine(x).sum())
    model.stem[0].weight.mul_(2)
    engine.step()
    engine.backward(engine(x).sum())
    model.body[0].weight.data = model.body[0].weight + 1
    engine.step()
    update(engine, x, y)
    engine.check()
    model.stem[0].weight.data.mul_(2)
    with pytest.raises(fl.FrozenChangedError):
        engine.check()


def test_a_write_to_frozen_rows_just_before_the_step_is_followed(device):
    model = nn.Sequential(nn.Linear(4, 4))
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("0.weight", rows=[0])], device=device)
    engine.backward(engine(torch.ones(2, 4)).sum())
    model[0].weight.detach().zero_()
    engine.step()
    engine.check()
    assert model[0].weight.any(1).tolist() == [False, True, True, True]


def deep_net():
    trunk = nn.Sequential()
    for channels in [3] + [8] * 23:
        trunk.extend(
            [nn.Conv2d(channels, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
        )
        nn.init.kaiming_normal_(trunk[-3].weight)
        nn.init.uniform_(trunk[-2].running_var, 0.5, 1.5)
    return nn.Sequential(trunk, nn.MaxPool2d(8), nn.Flatten(), nn.Linear(8, 3))


def test_tf32_does_not_turn_the_cache_off(device, tf32):
    engine = fl.Engine(deep_net(), [TRAIN_ALL, fl.Freeze("0")], cache="memory", device=device)
    x = batches(1, size=2)[0][0]
    assert torch.equal(engine(x), engine(x))
    assert engine.explain().data["cache"]["hits"] == 2
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_the_cache_reads_a_batch_once_and_its_misses_once(device, counting):
    engine, waits = fl.Engine(net(), RULES, cache="memory", device=device), []
    for x, y in [*batches(2), *batches(1)]:
        with counting() as used:
            update(engine, x, y)
        waits.append(used.waits())
    assert waits[1:] == [2, 1]


def test_a_probe_in_tf32_agrees_with_the_cpus(device, tf32):
    model, rules, x = deep_net(), [TRAIN_ALL, fl.Freeze("0")], batches(1)[0][0]
    engines = (fl.Engine(copy.deepcopy(model), rules, probe=x, device=d) for d in (device, "cpu"))
    ours, wanted = (torch.tensor(e._integrity.check(0)["probe"]["0"]["sketch"]) for e in engines)
    assert_near(ours, wanted, 1e-4)


def test_dropblock_draws_on_the_device_by_step_and_sample(device, counting):
    def masks(*sizes, steps=0):
        fl.Clock(steps=steps).bind(layer := fl.DropBlock(3, 0.3))
        with counting() as used:
            found = [layer(torch.ones(size, 32, 12, 12, device=device)) == 0 for size in sizes]
            assert used.waits() == 0
        return torch.cat(found).cpu()

    whole = masks(8)
    assert torch.equal(whole, masks(4, 4)) and whole.float().mean() == pytest.approx(0.3, abs=0.02)
    for one, other in ((whole, masks(8, steps=1)), (whole[:4], whole[4:]), whole.chunk(2, 1)):
        assert (one & other).float().mean() == pytest.approx(0.3**2, abs=0.025)


@pytest.mark.parametrize(
    "rule", [fl.Autocast("bfloat16"), fl.FrozenPrecision("bfloat16")], ids=repr
)
@pytest.mark.parametrize("kind", ["text", "images"])
def test_a_lower_precision_is_near_to_float32_and_keeps_the_weights(device, rule, kind):
    if kind == "text":
        model, batch = model_of("bert", "classify"), batch_of("classify")
        frozen = lower_blocks(model)
    else:
        model, frozen, (x, y) = net(), ["stem", "body"], batches(1)[0]

    def loss_of(run, place):
        if kind == "text":
            return run.loss(**batch) if isinstance(run, fl.Engine) else run(**batch).loss
        return F.cross_entropy(run(x), y.to(place))

    wanted = loss_of(plain_twin(model, frozen), "cpu").item()
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze(*frozen), rule], device=device)
    engine.backward(loss := loss_of(engine, device))
    assert engine.step() and 0 < abs(loss.item() - wanted) < 0.03 * wanted
    engine.check()


def test_int8_without_kernels_says_so_and_computes_as_before(device, emulator, capsys):
    twin, (x, _) = plain_twin(model := net(), ["stem", "body"]), batches(1)[0]
    output = fl.Engine(model, [*RULES, fl.FrozenPrecision("int8")], device=device)(x)
    assert "no int8 kernels for standin" in capsys.readouterr().err
    assert_near(output.detach().cpu(), twin(x).detach(), 1e-4)
