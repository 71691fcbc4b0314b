"""HDF5Data and DummyData, and the layers of fully convolutional nets."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import frostline as fl
from frostline.codecs.error_list import ErrorList
from frostline.errors import FormatError
from frostline.sources.caffe.data_layers import DataLayers
from tests.caffe.support import (
    CASES,
    SOLVER,
    blobs_in,
    given,
    layer,
    write_crop_data,
    write_hdf5,
    written,
)

FINAL = Path("run/final.caffemodel")
HEAD = layer(
    "InnerProduct",
    "fc",
    "data",
    'inner_product_param { num_output: 2 weight_filler { type: "xavier" } }',
) + layer("SoftmaxWithLoss", "loss", "fc label")
AXPY = layer("Axpy", "score", "a x y")


def hdf5_layer(more="", source="files.txt"):
    settings = f'hdf5_data_param {{ source: "{source}" batch_size: 2 {more} }}'
    return layer("HDF5Data", "in", "", settings, "data label")


def dummy_layer(settings, tops="data label"):
    return layer("DummyData", "in", "", f"dummy_data_param {{ {settings} }}", tops)


def feed(net):
    return DataLayers(net.layout, [0], None, ErrorList())


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """Seven samples in two files, each with its number as its first value; and a solver."""
    monkeypatch.chdir(tmp_path)
    data = np.stack([np.arange(7.0), np.cos(np.arange(7.0))], 1)
    label = np.arange(7) % 2
    write_hdf5("a.h5", data=data[:3], label=label[:3])
    write_hdf5("b b.h5", data=data[3:], label=label[3:, None])
    written(Path("files.txt"), "a.h5\t# first\r\nb b.h5\n")
    written(Path("net.prototxt"), hdf5_layer(), HEAD)
    written(Path("solver.prototxt"), SOLVER)
    return torch.tensor(data).float(), torch.tensor(label)


@pytest.mark.parametrize("with_axpy", [False, True])
def test_crops_of_hdf5_and_dummy_data_take_caffes_steps(with_axpy, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(CASES / "crop_from_hdf5", tmp_path / "case"))
    write_crop_data()
    if with_axpy:
        text = Path("net.prototxt").read_text()
        written(Path("net.prototxt"), re.sub(r"(?s)# These three.*# The loss.", AXPY, text))
    result = cli("train", "solver.prototxt", "--weights", "start.caffemodel")
    assert result.status == 0, result.err
    torch.testing.assert_close(blobs_in(FINAL), blobs_in(Path("step5.caffemodel")))
    if with_axpy:
        assert cli("export", "run", "--out", "net.onnx", "--json").data["ok"]
        assert fl.load("run/deploy.prototxt", FINAL)(torch.ones(2, 2, 6, 6)).shape == (2, 3, 6, 6)


def test_crop_follows_the_size_of_each_input(build):
    net = build(
        given(x=(1, 2, 5, 5), y=(1, 1, 3, 3)), layer("Crop", "c", "x y", "crop_param { offset: 2 }")
    )
    x = torch.rand(3, 2, 9, 8)
    assert torch.equal(net(x, torch.ones(3, 1, 4, 6)), x[..., 2:6, 2:8])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (layer("Crop", "c", "x y", "crop_param { offset: 3 }"), r"holds the second at the offset"),
        (layer("Crop", "c", "x y", "crop_param { offset: [0, 0, 0] }"), "each of 2 axes"),
        (layer("Axpy", "c", "y x x"), "a factor for each sample and channel"),
        (dummy_layer("num: 1", "a"), "1 tops and 0 channels"),
        (dummy_layer("num: 1 shape { dim: 1 }", "a"), "shape is mixed with num"),
        (dummy_layer("shape { dim: 0 }", "a"), "each from 1"),
        (
            layer("PriorBox", "p", "x", "prior_box_param { min_size: 3 }"),
            "PriorBox belongs to the SSD fork",
        ),
        (layer("SmoothL1Loss", "p", "x y"), "the Fast R-CNN fork"),
        (
            layer("Data", "p", "", "transform_param { resize_param { } }"),
            "resize_param belongs to the SSD fork",
        ),
        (layer("Mine", "p", "x", "mine_param { }"), '"Mine" is not BVLC Caffe.s, and forks'),
        (layer("Mine", "p", "x"), '"Mine" is not known.*forks are not supported'),
    ],
    ids=lambda value: "" if "{" in value else value,
)
def test_a_layer_that_cannot_work_is_refused_at_its_line(text, words, build):
    with pytest.raises(FormatError, match=f'built.prototxt:2: layer "\\w+": .*{words}'):
        build(given(x=(1, 2, 5, 5), y=(1, 2, 3, 3)), text)


def test_a_shuffle_reorders_the_files_and_the_rows_within_each(rows, build):
    data = feed(build(hdf5_layer("shuffle: true"), HEAD))
    values, labels = data.take(range(70)).inputs
    order = values[:, 0].long()
    assert torch.equal(labels.long(), order % 2)
    epochs = order.view(10, 7).tolist()
    assert all(sorted(one) == [*range(7)] for one in epochs)
    assert all({0, 1, 2} in (set(one[:3]), set(one[4:])) for one in epochs)
    assert {one[0] < 3 for one in epochs} == {True, False}
    assert len(set(map(tuple, epochs))) > 5
    assert torch.equal(data.batch(17).inputs[0], values[34:36])


def test_eval_and_predict_read_hdf5_from_the_net_or_from_the_flag(rows, cli):
    assert cli("train", "solver.prototxt").status == 0
    (data, label), blobs = rows, blobs_in(FINAL)
    scores = F.linear(data, blobs["fc/0"], blobs["fc/1"])
    found = cli("eval", "run", "--json").data
    assert found["images"] == 7
    assert found["loss"] == pytest.approx(float(F.cross_entropy(scores, label)), abs=1e-5)
    Path("files.txt").unlink()
    top1 = float((scores.argmax(1) == label)[:3].float().mean())
    for net in (["run"], ["run/deploy.prototxt", "--weights", FINAL]):
        found = cli("eval", *net, "--data", "a.h5", "--json").data
        assert (found["images"], found["top1"]) == (3, pytest.approx(top1))
    write_hdf5("new.h5", data=data[:5].numpy())
    found = cli("predict", "run", "new.h5", "--thresh", 0, "--json").data
    chances = {one["image"]: one["score"] for one in found if one["label"] == "1"}
    want = {f"new.h5[{n}]": float(scores[n].softmax(0)[1]) for n in range(5)}
    assert chances == pytest.approx(want, abs=1e-5)
    assert "5/5 rows" in cli("predict", "run", "new.h5").err
    assert "rows, which cannot be drawn" in cli("predict", "run", "new.h5", "--save", "out").err
    assert cli("verify", "run").status == 0
    for inputs in ({"data": (2, 2)}, {"data": (3, 1, 1, 2), "label": (3,)}):
        assert fl.load("net.prototxt", FINAL, inputs).fc.weight.shape == (2, 2)


@pytest.mark.parametrize(
    ("datasets", "words"),
    [
        ({"data": np.ones((2, 2)), "labels": [0, 1]}, 'has no dataset "label", but data, labels'),
        ({"data": np.ones((2, 2)), "label": [0]}, "Give each as many samples"),
        ({"data": np.ones((2, 3)), "label": [0, 1]}, "Store it as [samples, 2]"),
        ({"data": np.ones((2, 2)), "label": [b"a", b"b"]}, "Store numbers"),
        ({"data": np.ones((2, 2)), "label": [0, 2]}, "the class 2 is out of range"),
        ({"data": np.full((2, 2), np.nan), "label": [0, 1]}, "not finite"),
        (None, "cannot be read as HDF5"),
    ],
)
def test_a_bad_hdf5_file_is_named_before_the_run(datasets, words, rows, cli):
    write_hdf5("b b.h5", **datasets) if datasets else written(Path("b b.h5"), "no")
    result = cli("train", "solver.prototxt")
    assert (result.status, Path("run").exists()) == (2, False)
    assert re.search(f"b b.h5.*{re.escape(words)}", result.err)


def test_hdf5_without_h5py_names_the_extra(rows, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    result = cli("train", "solver.prototxt")
    assert result.status == 2
    assert "needs h5py" in result.err


NOISE = dummy_layer(
    'shape { dim: [400, 2] } shape { dim: 400 } data_filler { type: "gaussian" mean: 3 std: 2 } '
    'data_filler { type: "uniform" max: 1.99 }'
)


def test_dummy_data_is_filled_anew_for_each_pass(build):
    data = feed(build(NOISE, HEAD))
    (first, labels), (second, _) = data.batch(0).inputs, data.batch(1).inputs
    assert (float(first.mean()), float(first.std())) == pytest.approx((3, 2), abs=0.2)
    assert labels.long().unique().tolist() == [0, 1]
    assert not torch.equal(first, second)
    assert torch.equal(data.take(range(398, 403)).inputs[0], torch.cat([first[-2:], second[:3]]))


def test_dummy_labels_are_checked(rows, cli):
    written(Path("net.prototxt"), NOISE.replace("1.99", "3"), HEAD)
    assert 'filler of "label": the class 2 is out of range' in cli("train", "solver.prototxt").err


BESIDE = dummy_layer('shape { dim: [2, 2] } data_filler { type: "gaussian" }', "noise")
BESIDE += layer("Eltwise", "sum", "data noise") + HEAD.replace('bottom: "data"', 'bottom: "sum"')


@pytest.mark.parametrize(
    "text", [hdf5_layer("shuffle: true") + HEAD, NOISE + HEAD, hdf5_layer() + BESIDE], ids=range(3)
)
def test_a_run_on_random_data_resumes_with_the_same_bytes(text, rows, cli):
    written(Path("net.prototxt"), text)
    cli("train", "solver.prototxt", "--out", "whole")
    cli("train", "solver.prototxt", "--steps", 5)
    assert "Resuming after update 5" in cli("train", "solver.prototxt", "--resume").err
    assert FINAL.read_bytes() == Path("whole/final.caffemodel").read_bytes()
    assert cli("eval", "run").status == 0


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("MemoryData", "memory_data_param { batch_size: 2 channels: 3 height: 4 width: 4 }"),
        ("WindowData", "window_data_param { batch_size: 2 } transform_param { crop_size: 4 }"),
        ("Python", "input_param { shape { dim: [2, 3, 4, 4] } shape { dim: 2 } }"),
    ],
)
def test_other_data_layers_count_as_inputs(kind, settings, build):
    net = build(layer(kind, "in", "", settings, "data label"), HEAD)
    assert net.input_shapes == {"data": (3, 4, 4), "label": ()}
