"""`export`. ONNX files are run by onnxruntime here, apart from the command's own check."""

import json
import os
import shutil
from typing import NamedTuple

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import frostline as fl
from frostline.engine.executor import Inputs
from frostline.errors import FormatError, FrostlineWarning
from frostline.export.onnx_file import MismatchError, write_onnx
from frostline.export.paths import write_folder
from frostline.sources.darknet.weights import save_weights
from frostline.sources.experiment import OnnxModel
from tests.support import FIXTURES, TINY_CFG, assert_near, scramble

# Its scores have the name that the exporter gives to a value of its own.
NET = """
layer { name: "in" type: "Input" top: "data" top: "label"
  input_param { shape { dim: [4, 3, 7, 6] } shape { dim: 4 } } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "features"
  convolution_param { num_output: 4 kernel_size: 1 weight_filler { type: "gaussian" } } }
layer { name: "lrn" type: "LRN" bottom: "features" top: "lrn" lrn_param { local_size: 3 } }
layer { name: "pool" type: "Pooling" bottom: "lrn" top: "pool"
  pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 2 } }
layer { name: "norm" type: "BatchNorm" bottom: "pool" top: "pool"
  batch_norm_param { use_global_stats: false } }
layer { name: "drop" type: "Dropout" bottom: "pool" top: "pool" phase: TRAIN }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "conv2d"
  inner_product_param { num_output: 3 weight_filler { type: "gaussian" } } }
layer { name: "aux" type: "InnerProduct" bottom: "pool" top: "aux" include { phase: TRAIN }
  inner_product_param { num_output: 3 weight_filler { type: "gaussian" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "conv2d" bottom: "label" top: "loss" }
layer { name: "top" type: "Accuracy" bottom: "conv2d" bottom: "label" top: "accuracy" }
"""


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    values = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return {o.name: torch.tensor(v) for o, v in zip(session.get_outputs(), values, strict=True)}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def finished(tmp_path):
    return shutil.copytree(FIXTURES / "formats" / "run-2", tmp_path / "run")


@pytest.fixture
def caffe(tmp_path):
    (tmp_path / "net.prototxt").write_text(NET)
    (tmp_path / "solver.prototxt").write_text('net: "net.prototxt" base_lr: 1 lr_policy: "fixed"')
    fl.load(tmp_path / "net.prototxt", phase="TRAIN").save(tmp_path / "w.caffemodel")
    return "export", tmp_path / "solver.prototxt", "--weights", tmp_path / "w.caffemodel"


def test_a_detector_gives_its_heads_and_its_boxes(cli, tmp_path):
    cfg, weights, out = (tmp_path / name for name in ("a.cfg", "a.weights", "a.onnx"))
    cfg.write_text(TINY_CFG.replace("[dropout]", "[dropout]\n[upsample]\nstride=-2"))
    save_weights(model := scramble(fl.load(cfg)), weights, steps=0)
    result = cli("export", cfg, "--weights", weights, "--out", out, "--json")
    assert (result.status, len(result.err.splitlines())) == (0, 1)
    assert result.data["inputs"] == {"images": ["batch", 3, 32, 32]}
    assert 0 < result.data["largest_difference"] < 1e-4
    assert {path.name for path in tmp_path.iterdir()} == {"a.cfg", "a.weights", "a.onnx"}
    assert b".py" not in out.read_bytes()

    found = run(out, images=(images := torch.rand(5, 3, 32, 32)))
    assert list(found) == ["yolo_5", "boxes", "scores"]
    assert_near(found["yolo_5"], head := model(images))
    x, y, w, h, objectness, *classes = head[:, 7:, 1, 2].T  # The second anchor, row 1, column 2.
    box = torch.stack([(2 + x) / 4, (1 + y) / 4, w.exp() * 12 / 32, h.exp() * 12 / 32], 1)
    assert_near(found["boxes"][:, 16 + 4 + 2], box)
    assert_near(found["scores"][:, 16 + 4 + 2], (objectness * torch.stack(classes)).T)


def test_a_caffe_net_ends_before_its_losses(cli, caffe, tmp_path):
    result = cli(*caffe, "--out", tmp_path / "a.onnx", "--json")
    assert result.data["inputs"] == {"data": ["batch", 3, 7, 6]}
    assert result.data["outputs"] == {"conv2d": ["batch", 3]}
    assert "drop on in testing" in result.err
    assert "norm normalise by the batch" in result.err
    (tmp_path / "plain.prototxt").write_text(NET.replace('"pool" phase: TRAIN', '"pool"'))
    model = fl.load(tmp_path / "plain.prototxt", tmp_path / "w.caffemodel")
    want = model.blobs(data := torch.randn(6, 3, 7, 6), torch.zeros(6))["conv2d"]
    assert_near(run(tmp_path / "a.onnx", data=data)["conv2d"], want)


class Parts(NamedTuple):
    pooled: torch.Tensor
    nothing: None


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 4)

    def forward(self, ids, *, mask, scale):
        pooled = (self.words(ids) * mask[..., None]).sum(1).view(len(ids), 2, 2)
        return {"logits": pooled * scale, "mask": mask, "more": Parts(pooled, None)}


def test_keywords_and_nested_outputs_keep_their_names(tmp_path):
    model, ids = Text(), torch.randint(9, (5, 7))
    example = Inputs((ids[:2, :4],), {"mask": ids[:2, :4] % 2, "scale": 3})
    checked = write_onnx(
        OnnxModel(model, example, metadata={"classes": ["é"]}), tmp_path / "a.onnx"
    )
    assert checked.inputs == {"ids": ["batch", "sequence"], "mask": ["batch", "sequence"]}
    found = run(tmp_path / "a.onnx", ids=ids, mask=ids % 2)
    assert list(found) == ["logits", "mask_out", "more_pooled"]
    assert_near(found["logits"], model(ids, mask=ids % 2, scale=3)["logits"])
    about = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(about["classes"]) == ["é"]
    assert "len" not in globals()


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: x + torch.rand_like(x), MismatchError, "differs from the model's"),
        (lambda x: x if x.sum() > 0 else -x, FormatError, "depends on the value"),
    ],
)
def test_a_failure_leaves_the_old_file_and_no_other(tmp_path, function, error, words):
    (tmp_path / "a.onnx").write_text("earlier")
    with pytest.raises(error, match=words):
        write_onnx(OnnxModel(Calls(function), Inputs((torch.ones(2, 3),))), tmp_path / "a.onnx")
    assert files(tmp_path) == {tmp_path / "a.onnx": b"earlier"}


def test_a_model_that_fixes_its_batch_is_exported_so_with_a_warning(tmp_path):
    deployed = OnnxModel(Calls(lambda x: x.view(2, 3) * 2), Inputs((torch.ones(2, 3),)))
    with pytest.warns(FrostlineWarning, match="takes only 2"):
        assert write_onnx(deployed, tmp_path / "a.onnx").inputs == {"input": [2, 3]}


def test_a_networks_own_format_comes_back_byte_for_byte(cli, finished, caffe, tmp_path):
    assert cli("export", finished, "--format", "native").status == 0
    assert (finished / "model.weights").read_bytes() == (finished / "final.weights").read_bytes()
    last = finished / "checkpoints" / "step-00000006.safetensors"
    cli("export", finished / "net.cfg", "--weights", last, "--out", tmp_path / "a.weights")
    assert (tmp_path / "a.weights").read_bytes() == (finished / "final.weights").read_bytes()
    assert cli("verify", finished).status == 0
    assert cli(*caffe, "--out", tmp_path / "a.caffemodel").status == 0
    assert (tmp_path / "a.caffemodel").read_bytes() == (tmp_path / "w.caffemodel").read_bytes()


def test_safetensors_load_strictly(cli, finished, caffe, tmp_path):
    out = tmp_path / "a.safetensors"
    assert cli("export", finished, "--out", out).status == 0
    fl.load(finished / "net.cfg").load_state_dict(load_file(out), strict=True)
    assert cli("diff", out, finished, "--frozen", "*.conv").status == 0
    assert cli(*caffe, "--out", out).status == 0
    fl.load(tmp_path / "net.prototxt").load_state_dict(load_file(out), strict=True)


def test_bad_requests_change_nothing(cli, finished, caffe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cfg, weights = (shutil.copy(finished / n, tmp_path) for n in ("net.cfg", "final.weights"))
    (tmp_path / "link.onnx").symlink_to(finished / "ledger.jsonl")
    os.link(weights, "twin.weights")
    (tmp_path / "net.weights").write_text("precious")
    cli("partial", cfg, weights, "first.weights", 1)
    before, alone = files(tmp_path), ("export", cfg, "--weights", weights)
    for words, arguments in {
        "with random ones": ("export", cfg),
        "with random values": ("export", cfg, "--weights", "first.weights"),
        "holds no run": ("export", tmp_path),
        "package.module:function": ("export", FIXTURES / "formats" / "run-1-phases"),
        "twin.weights: is an input": (*alone, "--out", "twin.weights"),
        "net.prototxt: is an input": (*caffe, "--out", "net.prototxt", "--format", "onnx"),
        "final.weights: belongs to the run": (*alone, "--out", "run/final.weights"),
        "new.safetensors: belongs to": (*alone, "--out", "run/checkpoints/new.safetensors"),
        "link.onnx: belongs to the run": (*alone, "--out", "link.onnx"),
        "net.weights: exists already": (*alone, "--format", "native"),
        "is a folder": (*alone, "--out", "run"),
        "names no format": (*alone, "--out", "a.pt"),
        "no such format": (*alone, "--format", "onxx"),
        "is a .weights file": (*alone, "--out", "a.caffemodel"),
        "is a .onnx file": (*alone, "--out", "a.safetensors", "--format", "onnx"),
        "cannot write": (*alone, "--out", "net.cfg/a.onnx"),
    }.items():
        result = cli(*arguments)
        assert (result.status, result.out) == (2, ""), words
        assert words in result.err
    assert files(tmp_path) == before


def test_a_folder_appears_whole_or_not_at_all(tmp_path):
    def fail(folder):
        (folder / "config.json").touch()
        raise OSError("No space left")

    with pytest.raises(FormatError, match="No space left"):
        write_folder(tmp_path / "model", fail)
    assert not list(tmp_path.iterdir())
