"""The nets that a run leaves, and a run that is moved."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import frostline as fl
from frostline.sources.caffe.files import locator
from tests.caffe.support import NET, SOLVER, blob, layer, pictures, written

FINAL = Path("run/final.caffemodel")
SIDE = layer("InnerProduct", "side", "conv", "inner_product_param { num_output: 3 }")
SIDE += layer("SoftmaxWithLoss", "side_loss", "side label", "loss_weight: 0.3")


def chances(cli, *net):
    found = cli("predict", *net, "a.png", "--thresh", 0, "--json")
    assert "warning" not in found.err
    return {one["label"]: one["score"] for one in found.data}


@pytest.mark.parametrize("more", [SIDE, layer("Softmax", "prob", "fc")], ids=["side", "softmax"])
def test_the_deploy_net_has_one_softmax_and_predicts_as_the_run_does(more, small, cli):
    written(small.net, NET, more)
    cli(*small.train, "--steps", 1)
    deploy = fl.load("run/deploy.prototxt", FINAL)
    assert (deploy.input_shapes, deploy.output_names) == ({"data": (3, 6, 6)}, ("prob",))
    assert [name for name, _ in deploy.named_children()] == ["conv", "relu", "fc", "prob"]
    x = torch.rand(2, 3, 6, 6)
    assert torch.equal(deploy(x), fl.load(small.net, FINAL)(x, outputs=["fc"]).softmax(1))
    cv2.imwrite("a.png", pictures(1, side=20)[0][0].transpose(1, 2, 0))
    want = chances(cli, "run")
    assert chances(cli, "run/deploy.prototxt", "--weights", FINAL) == pytest.approx(want)


def test_a_test_iter_of_zero_needs_no_test_data_until_eval(small, cli):
    written(small.solver, SOLVER.replace("test_iter: 2", "test_iter: 0"))
    assert "top1" not in cli(*small.train, "--json").data
    assert cli("eval", "run", "--json").data["images"] == 10
    Path("test_lmdb").rename("gone")
    assert cli("check", small.solver).status == 0
    assert cli(*small.train, "--out", "again").status == 0
    assert Path("again/final.caffemodel").read_bytes() == FINAL.read_bytes()


def test_eval_takes_a_test_net_from_a_file_of_its_own(small, cli):
    written(Path("other.prototxt"), NET)
    written(small.solver, SOLVER.replace("net: ", 'test_net: "other.prototxt" train_net: '))
    cli(*small.train, "--steps", 1)
    assert cli("eval", "run", "--json").data["images"] == 10


def test_a_run_that_moved_with_its_data_resumes_and_is_scored(small, cli, monkeypatch):
    (models := Path("before/models")).mkdir(parents=True)
    for name in ("train_lmdb", "test_lmdb", "solver.prototxt"):
        Path(name).rename(models / name)
    Path("before/m.binaryproto").write_bytes(blob(np.full((1, 3, 8, 8), 100)))
    written(models / "net.prototxt", NET.replace("mean_value: 100", 'mean_file: "m.binaryproto"'))
    small.net.unlink()
    monkeypatch.chdir("before")
    want = cli("train", "models/solver.prototxt", "--out", "whole", "--json").data
    scores = cli("eval", "whole", "--json").data
    cli("train", "models/solver.prototxt", "--steps", 5)
    monkeypatch.chdir("..")
    monkeypatch.chdir(Path("before").rename("after"))
    resumed = cli("train", "models/solver.prototxt", "--resume", "--json")
    assert "Resuming after update 5" in resumed.err
    assert resumed.data["loss"] == want["loss"]
    assert FINAL.read_bytes() == Path("whole/final.caffemodel").read_bytes()
    monkeypatch.chdir("..")
    assert cli("eval", "after/run", "--json").data == scores
    assert scores["images"] == 10


def test_the_notes_of_a_run_have_a_version(tmp_path):
    notes, data = tmp_path / "run/net.json", tmp_path / "models/list.txt"
    for path in (notes, data):
        path.parent.mkdir()
        path.write_text('{"frostline": 1, "folders": ["../models"]}')
    assert locator(tmp_path / "run/net.prototxt")("list.txt").resolve() == data.resolve()
    notes.write_text('{"frostline": 2}')
    with pytest.raises(fl.FrostlineError, match="is newer than this frostline"):
        locator(tmp_path / "run/net.prototxt")
