import hashlib

import pytest
import torch
from safetensors.torch import save_file

from frostline.proof.diff import compare_one
from frostline.tensors.digests import digest
from tests.support import net


def flipped(tensor, bit=0):
    other = tensor.clone()
    other.view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    return other


def difference(a, b):
    return compare_one("w", a, b, statistic=False)


def test_a_digest_is_the_sha256_of_the_values_in_row_major_order():
    x = torch.randn(2, 3, 4, 5)
    for tensor in (x.contiguous(memory_format=torch.channels_last), x[0, 0, :, 1], x.sum(), x[:0]):
        assert digest(tensor) == hashlib.sha256(tensor.numpy().tobytes()).hexdigest()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64])
def test_every_single_bit_is_seen(dtype):
    a = (torch.randn(40, 3) * 9).to(dtype)
    for bit in range(8 * a.element_size()):
        found = difference(a, flipped(a, bit))
        assert (found.status, found.changed) == ("changed", 1)
        assert "a single flipped bit" in found.describe()


def test_nan_and_zero_are_compared_by_their_bytes():
    nan, zero = torch.full((2,), torch.nan), torch.zeros(2)
    assert difference(nan, nan.clone()).status == "same"
    assert difference(nan, flipped(nan)).status == "changed"
    assert difference(zero, -zero).changed == 2
    assert difference(zero, zero.int()).status == difference(zero, zero[None]).status == "reshaped"


@pytest.mark.parametrize("updates", [3, 100, 2000])
def test_decay_is_told_from_learning(updates):
    start = torch.randn(500)
    weight = start.clone().requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.001, momentum=0.9, weight_decay=0.0005)
    for _ in range(updates):
        weight.grad = torch.zeros(500)
        optimizer.step()
    found = difference(start, weight.detach())
    assert found.status == "shrunk"
    assert found.factor == pytest.approx(float(weight.detach().norm() / start.norm()), abs=1e-6)
    learnt = weight.detach() + (start - weight.detach()).norm() / 100 * torch.randn(500)
    assert difference(start, learnt).status == "changed"
    assert difference(start, start * 1.01).status == "changed"


def test_the_command_reads_state_dicts_and_safetensors(cli, tmp_path):
    a, b, model = tmp_path / "a.pt", tmp_path / "b.safetensors", net()
    torch.save({"epoch": 3, "state_dict": model.state_dict()}, a)
    save_file(model.state_dict(), b)
    assert cli("diff", a, b, "--frozen", "*", "--json").data["identical"]

    model.body(torch.randn(2, 6, 4, 4))
    save_file(model.state_dict(), b)
    result = cli("diff", a, b)
    assert result.status == 0
    assert "touches only statistics" in result.out
    assert cli("diff", a, b, "--frozen", "stem,neck").status == 0
    result = cli("diff", a, b, "--frozen", "stem", "--frozen", "body", "--json")
    assert (result.status, len(result.data["breaches"])) == (1, 3)
    assert cli("diff", a, b, "--frozen", "bdy").status == 2

    save_file(model[:-1].state_dict(), b)
    assert cli("diff", a, b, "--frozen", "head").status == 1


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_no_code_in_a_file_is_run(cli, tmp_path):
    torch.save({"w": Payload(tmp_path / "ran")}, tmp_path / "a.pt")
    result = cli("diff", tmp_path / "a.pt", tmp_path / "a.pt")
    assert result.status == 2
    assert "without running code" in result.err
    assert not (tmp_path / "ran").exists()


def test_the_command_reads_darknet_weights(cli, tiny, tmp_path):
    data = tiny.weights.read_bytes()
    values = torch.frombuffer(bytearray(data[20:]), dtype=torch.float32)
    values[16 : 16 + 108] *= 0.994
    (tmp_path / "later.weights").write_bytes(data[:20] + values.numpy().tobytes())
    files = tiny.weights, tmp_path / "later.weights"
    assert "Add --net" in cli("diff", *files).err
    result = cli("diff", *files, "--net", tiny.cfg, "--frozen", "0..2")
    assert result.status == 1
    assert "0.conv.weight  uniform shrink by 0.006" in result.out
    assert cli("diff", *files, "--net", tiny.cfg, "--frozen", "1..4").status == 0
