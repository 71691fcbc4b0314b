"""The files that `diff` and `--weights` read. PyTorch's own loader is the oracle."""

import argparse
import hashlib
import json
import os
import shutil
import sys
import weakref
import zipfile
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from frostline.codecs.tensor_files import StoredTensors, open_model_tensors, read_model_tensors
from frostline.proof.diff import compare, compare_one
from frostline.proof.prefixes import align
from frostline.tensors.digests import digest
from tests.support import FIXTURES, net


def assert_same(got, want):
    assert list(got) == list(want)
    for name, tensor in want.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert got[name].tolist() == tensor.tolist(), name


def shard(state, folder, ending):
    folder.mkdir()
    homes = {name: f"model-0000{n % 3 + 1}-of-00003.{ending}" for n, name in enumerate(state)}
    for home in set(homes.values()):
        part = {name: state[name] for name in state if homes[name] == home}
        (torch.save if ending == "bin" else save_file)(part, folder / home)
    (folder / f"model.{ending}.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


@pytest.mark.parametrize("zipped", [True, False])
def test_every_layout_and_type_is_read_as_pytorch_reads_it(tmp_path, zipped):
    base = torch.randn(4, 6, 3, 3)
    kinds = torch.half, torch.bfloat16, torch.double, torch.int8, torch.bool, torch.complex64
    kinds += (torch.float8_e4m3fn, torch.uint16) if zipped else ()
    state = {str(kind): (base.abs() * 9).to(kind) for kind in kinds}
    state |= {"last": base.contiguous(memory_format=torch.channels_last), "view": base[1:, ::2].mT}
    state |= {"one": torch.tensor(3), "none": base[4:], "wide": base[0, 0, 0].expand(2, 3)}
    state |= {"parameter": torch.nn.Parameter(base), "marked": torch.ones(2)}
    state["marked"].note = "saved with its attributes"
    torch.save(state, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert_same(read_model_tensors(tmp_path / "a.pt"), state)


def test_unusual_files_are_left_to_pytorch(tmp_path):
    state = {"conjugate": torch.randn(3, dtype=torch.complex64).conj()}
    torch.save(state, tmp_path / "a.pt")
    assert_same(read_model_tensors(tmp_path / "a.pt"), state)
    torch.save(state := net().state_dict(), tmp_path / "a.pt")
    packed = zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(tmp_path / "a.pt") as plain, packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert_same(read_model_tensors(tmp_path / "b.pt"), state)


@pytest.mark.filterwarnings("ignore:.*(quantize_per_tensor|TypedStorage)")
def test_a_change_to_a_quantised_layer_is_seen(cli, tmp_path):
    for name, values in (("a.pt", [1.0, 2.0]), ("b.pt", [1.0, 2.5])):
        weight = torch.quantize_per_tensor(torch.tensor(values), 0.5, 0, torch.qint8)
        torch.save({"scale": torch.ones(1), "packed": (weight, None)}, tmp_path / name)
    result = cli("diff", tmp_path / "a.pt", tmp_path / "b.pt")
    assert "packed.0  1 of 2 values" in result.out


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_opens_without_its_classes_and_runs_nothing(cli, tmp_path, monkeypatch):
    source = f"open({str(tmp_path / 'imported')!r}, 'w').close()\nclass Settings(list): pass"
    (tmp_path / "their_code.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    settings = __import__("their_code").Settings([1, 2])
    state = net().state_dict()
    extras = [settings, argparse.Namespace(rate=1), {1}, defaultdict(list, a=[torch.ones(1)])]
    checkpoint = {
        "state_dict": {f"model.{name}": tensor for name, tensor in state.items()},
        "hyper_parameters": {"extras": extras, "hook": Touches(tmp_path / "ran")},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
    }
    torch.save(checkpoint, tmp_path / "last.ckpt")
    del sys.modules["their_code"]
    (tmp_path / "imported").unlink()
    state["head.bias"] += 1
    save_file(state, tmp_path / "b.safetensors")

    files = tmp_path / "last.ckpt", tmp_path / "b.safetensors"
    result = cli("diff", *files, "--frozen", "stem", "--frozen", "model.body")
    assert (result.status, result.err) == (0, "")
    assert 'last.ckpt are compared without "model."' in result.out
    assert "1 of 23 tensors changed" in result.out
    for spelling in ("head", "model.head"):
        assert cli("diff", *files, "--frozen", spelling, "--json").data["breaches"] == ["head.bias"]
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize("protocol", [2, 4])
def test_files_that_weights_only_loading_refuses_still_open(tmp_path, protocol):
    state, extras = net().state_dict(), [defaultdict(list, a=[1]), os.getcwd]
    torch.save({"state_dict": state, "extras": extras}, tmp_path / "a.pt", pickle_protocol=protocol)
    assert_same(read_model_tensors(tmp_path / "a.pt"), state)


def test_what_cannot_be_read_is_never_passed_over_in_silence(cli, tmp_path):
    torch.save({"w": torch.ones(1), "packed": argparse.Namespace()}, a := tmp_path / "a.pt")
    assert "left out packed" in cli("diff", a, a).err
    for content in (net(), {"model": net(), "optimizer": {"step": torch.ones(1)}}):
        torch.save(content, a)
        assert "without running code" in cli("diff", a, a).err


@pytest.mark.parametrize("ending", ["safetensors", "bin"])
def test_shards_are_read_and_their_faults_are_named(cli, tmp_path, ending):
    state = net().state_dict()
    torch.save(state, whole := tmp_path / "whole.pt")
    folder = shard(state, tmp_path / "shards", ending)
    index, second = folder / f"model.{ending}.index.json", folder / f"model-00002-of-00003.{ending}"
    assert_same(dict(sorted(read_model_tensors(folder).items())), dict(sorted(state.items())))
    assert cli("diff", index, whole, "--json").data["identical"]

    def refusal():
        result = cli("diff", whole, folder)
        assert (result.status, result.out) == (2, "")
        return result.err

    second.write_bytes(second.read_bytes()[:-30])
    assert f"{second}: not a whole" in refusal()
    second.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal()
    shutil.copy(folder / f"model-00001-of-00003.{ending}", second)
    assert f"{second}: lacks stem.0.bias" in refusal()
    second.unlink()
    assert f"lacks {second.name}" in refusal()
    index.write_text('{"weight_map": {"w": "../whole.pt"}}')
    assert "outside its folder" in refusal()
    for text in ("{", "[]", '{"weight_map": {"w": 1}}'):
        index.write_text(text)
        assert "not an index of shards" in refusal()
    index.unlink()
    assert "not the .index.json" in refusal()


def test_a_run_means_its_final_weights(cli, tmp_path):
    run = shutil.copytree(FIXTURES / "formats" / "run-2", tmp_path / "run")
    early = run / "checkpoints" / "step-00000003.safetensors"
    found = cli("diff", early, run, "--json").data
    assert found == cli("diff", early, run / "final.weights", "--json").data
    assert f"stands for {run / 'final.weights'}" in cli("diff", early, run).out
    assert {"same", "changed"} <= {tensor["status"] for tensor in found["tensors"]}
    (run / "final.weights").unlink()
    assert "step-00000006.safetensors" in cli("diff", early, run).err


@pytest.mark.parametrize(
    ("a", "b", "dropped", "shared"),
    [
        ("module.x.w module.y.w", "x.w y.w", (["module."], []), 2),
        ("x.w y.w", "net.x.w net.y.w loss.w", ([], ["net."]), 2),
        ("module.x.w", "_orig_mod.x.w", (["module."], ["_orig_mod."]), 1),
        ("x._orig_mod.w y.w", "x.w y.w", (["_orig_mod."], []), 2),
        ("model.model.x.w model.y.w", "model.x.w y.w", (["model."], []), 2),
        ("model.x.w model.y.w", "model.x.w", ([], []), 1),
        ("model.x.w ema.x.w", "x.w", (["model."], []), 1),
        ("teacher.x.w student.x.w", "x.w", ([], []), 0),
        ("encoder.w", "decoder.w", ([], []), 0),
        ("x.w model.x.w model.y.w", "x.w y.w", ([], []), 1),
    ],
)
def test_a_prefix_is_dropped_only_where_that_leaves_no_doubt(a, b, dropped, shared):
    first, second = align(a.split(), b.split())
    assert ((first.dropped, second.dropped), first.shared_with(second)) == (dropped, shared)


def test_only_one_pair_of_tensors_is_held_at_a_time():
    made, alive = [], []

    def read():
        made.append(weakref.ref(tensor := torch.randn(9)))
        alive.append(sum(one() is not None for one in made))
        return tensor

    side = StoredTensors(dict.fromkeys("abcde", read))
    assert len(compare(side, side, ())) == 5
    assert alive == [1, 2] * 5


def test_slices_add_up_to_the_whole_tensor():
    old = torch.randn(400_001)
    new = old.clone()
    new[::1000] += torch.randn(401)
    found, change = compare_one("w", old, new, False), new.double() - old.double()
    assert (found.changed, found.largest) == (401, float(change.abs().max()))
    assert found.relative == pytest.approx(float(change.norm() / old.double().norm()), rel=1e-12)
    assert compare_one("w", old, old * 0.9, False).factor == pytest.approx(0.9)
    new[0] = new[-1] = torch.nan
    assert compare_one("w", old, new, False).note == "NaN or infinite: 0 before, 2 after"


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_large_tensors_are_hashed_and_compared_in_slices_from_the_file(tmp_path, name):
    table = torch.randn(3000, 100).bfloat16()
    state = {"first": torch.ones(3), "table": table}
    save_file(state, tmp_path / name) if "safe" in name else torch.save(state, tmp_path / name)
    stored = open_model_tensors(tmp_path / name)["table"]
    stored.fill_(0)  # Only the mapped pages change, so whatever reads those goes wrong.
    for rows in (slice(None), slice(7, 2999)):
        wanted = hashlib.sha256(table[rows].view(torch.uint8).numpy()).hexdigest()
        assert digest(stored[rows]) == wanted
    changed = table.float()
    changed[-1, -1] += 1
    assert compare_one("table", stored, changed, statistic=False).changed == 1
