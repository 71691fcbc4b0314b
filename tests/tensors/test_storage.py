"""Every kind of tensor is read, written and watched in the same way."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from frostline.tensors.changes import ChangeTracker
from frostline.tensors.parts import flatten
from frostline.tensors.raw_bytes import checksum, raw_bytes
from frostline.tensors.storage import storage_of, version_key
from tests.engine.test_packed_weights import Coded

VALUES = torch.tensor([[1.0, 0.0], [0.0, 4.0]])


def test_plain_and_sparse_tensors_have_the_same_bytes_and_load_dense_values():
    for tensor in (VALUES.clone(), VALUES.T.contiguous().T, VALUES.to_sparse()):
        storage, before = storage_of(tensor), tensor.clone()
        assert not storage.has_parts and storage.leaves(tensor)[0] is tensor
        assert raw_bytes(tensor).numpy().tobytes() == VALUES.numpy().tobytes()
        storage.load(tensor, 2 * VALUES)
        assert tensor.layout == before.layout and storage.elements(tensor).sum() == 10
        storage.restore(tensor, before)
        assert torch.equal(storage.dense(tensor), VALUES)


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_a_quantised_tensor_is_its_codes_and_scales():
    one, other = (torch.quantize_per_tensor(VALUES * s, s, 0, torch.qint8) for s in (1, 2))
    assert list(flatten({"w": one})) == ["w.codes", "w.scale", "w.zero_point"]
    assert torch.equal(one.int_repr(), other.int_repr()) and checksum(one) != checksum(other)
    assert not storage_of(one).is_wrapper


@pytest.mark.parametrize("signature", [version_key, checksum])
def test_a_write_to_a_part_of_a_wrapper_is_a_change(signature):
    tensor = Coded(VALUES.to(torch.int8), torch.tensor(0.5))
    tracker = ChangeTracker(signature, [("w", tensor)])
    assert list(flatten({"w": tensor})) == ["w.codes", "w.scale"]
    assert not tracker.changed([("w", tensor)])
    tensor.scale.mul_(2)
    assert tracker.changed([("w", tensor)])


def test_a_shard_is_read_without_the_other_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        tensor = DTensor.from_local(VALUES.clone(), init_device_mesh("cpu", (2,)), [Shard(0)])
        tracker = ChangeTracker(version_key, [("w", tensor)])
        assert tensor.shape == (4, 2) and checksum(tensor) == checksum(VALUES)
        assert torch.equal(storage_of(tensor).elements(tensor), VALUES)
        assert not tracker.changed([("w", tensor)])
        tensor.mul_(2)
        assert tracker.changed([("w", tensor)]) and checksum(tensor) == checksum(2 * VALUES)
    finally:
        dist.destroy_process_group()
