"""The main job, on public files that are not kept in this repository."""

import struct

import numpy as np
import pytest

from frostline.data.shapes import draw_set
from tests.support import shared

DOG = [
    ("car", 0.88, [454, 78, 230, 102]),
    ("dog", 0.65, [122, 222, 244, 295]),
    ("cat", 0.55, [112, 213, 258, 304]),
    ("bicycle", 0.55, [245, 187, 342, 233]),
]


def test_predict_finds_what_darknet_finds(cli):
    folder = shared("data/yolo-fastest")
    files = "--weights", folder / "yolo-fastest-1.1.weights", "--names", folder / "coco.names"
    arguments = folder / "yolo-fastest-1.1.cfg", folder / "dog.jpg", *files
    found = cli("predict", *arguments, "--thresh", 0.5, "--json").data
    for one, (label, score, box) in zip(found, DOG, strict=True):
        assert one["label"] == label
        assert one["score"] == pytest.approx(score, abs=0.01)
        assert one["box"] == pytest.approx(box, abs=1)


def test_the_start_of_the_bccd_run(cli, tmp_path):
    folder, out = shared("data/yolo-fastest"), tmp_path / "run"
    backbone = folder / "yolo-fastest-1.1.conv.109"
    files = "--data", shared("data/bccd/bccd.data"), "--weights", backbone, "--out", out
    result = cli("train", folder / "bccd-frozen.cfg", *files, "--steps", 60, "--json")
    assert result.status == 0
    assert result.data["loss"] < 30  # It starts above 200.
    assert [result.err.count(f"BloodImage_00{n}.txt") for n in (338, 343)] == [1, 1]
    assert (out / "final.weights").read_bytes()[20:].startswith(backbone.read_bytes()[20:])
    assert cli("verify", out).status == 0


def test_the_network_from_the_stopbackward_report(cli, tmp_path):
    """With decay on and past burn-in; only the batch and the image are made smaller."""
    text = shared("reference/darknet/cfg/stopbackward-report.cfg").read_text()
    for old, new in (("batch=32", "batch=4"), ("subdivisions=8", "subdivisions=2"), ("448", "64")):
        text = text.replace(old, new)
    cfg, start = tmp_path / "report.cfg", tmp_path / "start.weights"
    cfg.write_text(text)
    data = draw_set(tmp_path / "set", ["disc", "cross"], train=4, valid=1, seed=0)
    cli("train", cfg, "--data", data, "--out", tmp_path / "fresh", "--steps", 1)
    values = (tmp_path / "fresh" / "final.weights").read_bytes()[20:]
    start.write_bytes(struct.pack("<3iQ", 0, 2, 5, 4 * 50_000) + values)
    out = tmp_path / "run"
    result = cli("train", cfg, "--data", data, "--weights", start, "--out", out, "--steps", 2)
    assert result.status == 0
    old, new = (np.fromfile(path, np.uint32, offset=20) for path in (start, out / "final.weights"))
    backbone, layer_23 = 19_831_776, 1024 * (4 + 1024 * 9)  # Values in layers 0..22, and in 23.
    assert np.array_equal(old[:backbone], new[:backbone])
    assert (old != new)[backbone : backbone + layer_23].mean() > 0.9
    assert cli("verify", out).status == 0
