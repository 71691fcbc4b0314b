import gc
import weakref

import pytest
import torch

from frostline.tensors.changes import ChangeTracker, content_key
from frostline.tensors.digests import digest
from frostline.tensors.raw_bytes import checksum
from frostline.tensors.storage import version_key

SIGNATURES = [version_key, checksum, content_key, digest]


@pytest.mark.parametrize("signature", SIGNATURES)
def test_a_write_is_reported_until_it_is_recorded(signature):
    tensors = {"a": torch.zeros(3), "b": torch.zeros(3)}
    tracker = ChangeTracker(signature)
    assert list(tracker.update(tensors.items())) == ["a", "b"]
    assert not tracker.changed(tensors.items())
    tensors["b"].add_(1)
    assert tracker.changed(tensors.items()) == {"b": signature(tensors["b"])}
    assert list(tracker.update(tensors.items())) == ["b"]
    assert not tracker.changed(tensors.items())
    tracker.forget(["a", "unknown"])
    assert "a" not in tracker and list(tracker.changed(tensors.items())) == ["a"]


@pytest.mark.parametrize(
    ("change", "seen_by"),
    [
        (lambda t: t.data.neg_(), {checksum, content_key, digest}),
        (lambda t: t.mul_(1), {version_key}),
        (lambda t: setattr(t, "data", t.clone()), {version_key}),
        (lambda t: setattr(t, "data", t.view(2, 2)), {version_key, content_key}),
    ],
    ids=["untracked write", "same values", "other memory", "other shape"],
)
def test_each_signature_sees_its_own_kind_of_change(change, seen_by):
    tensor, trackers = torch.zeros(4), {s: ChangeTracker(s) for s in SIGNATURES}
    for tracker in trackers.values():
        tracker.record(enumerate([tensor]))
    change(tensor)
    assert {s for s, tracker in trackers.items() if tracker.changed([(0, tensor)])} == seen_by


@pytest.mark.parametrize("signature", SIGNATURES)
def test_a_tracker_keeps_no_tensor_alive(signature):
    tensor, tracker = torch.zeros(4), ChangeTracker(signature)
    tracker.record([("a", tensor)])
    alive = weakref.ref(tensor)
    del tensor
    gc.collect()
    assert alive() is None and "a" in tracker
