"""Python layers, with the user's modules in their place."""

from pathlib import Path

import cv2
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl
from frostline.errors import FormatError
from tests.caffe.support import NET, blobs_in, given, layer, pictures, written

FINAL = Path("run/final.caffemodel")
CODE = """
import torch.nn.functional as F
from torch import nn

def gate(param_str):
    width = int(param_str)
    return nn.Sequential(nn.Conv2d(width, width, 1), nn.BatchNorm2d(width), nn.ReLU())

class Loss(nn.Module):
    def forward(self, scores, labels):
        return F.cross_entropy(scores, labels.long())
"""
LOSS = '"Python" loss_weight: 1 python_param { module: "old" layer: "LossLayer" }'
GATE = '"Python" python_param { module: "old" layer: "GateLayer" param_str: "4" }'
MAPPED = [
    *("--set", "model.python_layers.LossLayer=mine.py:Loss"),
    *("--set", "model.python_layers.relu=mine.py:gate"),
]


def python(name, bottoms, more="", tops=None):
    return layer("Python", name, bottoms, f'python_param {{ module: "m" layer: "L" {more} }}', tops)


class Halves(nn.Module):
    def forward(self, x):
        return x.mul_(2).chunk(2, 1)


@pytest.mark.parametrize("key", ["py", "L", "m.L"])
def test_a_module_gives_the_tops_and_cannot_spoil_its_bottom(key, build):
    net = build(given(x=(1, 4)), python("py", "x", tops="a b"), python_layers={key: Halves})
    blobs = net.blobs(torch.tensor([[1.0, 2, 3, 4]]))
    assert [blobs[name].tolist() for name in "xab"] == [[[1, 2, 3, 4]], [[2, 4]], [[6, 8]]]


def test_a_modules_tensors_are_the_layers_blobs(build, tmp_path):
    own = nn.Linear(4, 3)
    net = build(given(x=(1, 4)), python("py", "x"), python_layers={"L": own})
    assert net.py is own
    net.save(path := tmp_path / "saved.caffemodel")
    assert torch.equal(blobs_in(path)["py/0"], own.weight)
    again = fl.load(
        tmp_path / "built.prototxt", path, python_layers={"L": lambda: nn.LazyLinear(3)}
    )
    x = torch.rand(5, 4)
    assert torch.equal(again(x), own(x))


@pytest.mark.parametrize(
    ("mapped", "more", "words"),
    [
        ({}, "", "needs an nn.Module in its place. Give --set model.python_layers.L="),
        ({"K": nn.ReLU}, "", "modules only for K"),
        ({"L": nn.Linear}, "", "making its module failed: TypeError"),
        ({"L": nn.Linear(3, 3)}, "", r"running its module on \[1, 4\] failed"),
        ({"L": dict}, "", "mapped to a dict"),
        ({"L": Halves}, "", "1 tops, but its module returns a tuple"),
        ({"L": nn.ReLU}, 'param_str: "a"', "it has a param_str"),
    ],
)
def test_a_mapping_that_cannot_work_is_refused(mapped, more, words, build):
    with pytest.raises(FormatError, match=f'built.prototxt:2: layer "py": .*{words}'):
        build(given(x=(1, 4)), python("py", "x", more), python_layers=mapped)


def test_a_python_loss_trains_as_the_layer_that_it_copies(small, cli):
    written(Path("mine.py"), CODE)
    cli(*small.train, "--weights", small.weights, "--out", "plain")
    written(small.net, NET.replace('"SoftmaxWithLoss"', LOSS))
    assert cli(*small.train, "--weights", small.weights, *MAPPED[:2]).status == 0
    torch.testing.assert_close(blobs_in(FINAL), blobs_in(Path("plain/final.caffemodel")))
    assert fl.load("run/deploy.prototxt", FINAL).output_names == ("fc",)


def test_the_commands_take_a_run_with_python_layers(small, cli):
    written(Path("mine.py"), CODE)
    written(small.net, NET.replace('"SoftmaxWithLoss"', LOSS).replace('"ReLU"', GATE))
    train = *small.train, *MAPPED, "--weights", small.weights, "--freeze", "conv,relu.0"
    cli(*train, "--out", "whole")
    cli(*train, "--steps", 5)
    assert "Resuming after update 5" in cli(*train, "--resume").err
    assert FINAL.read_bytes() == Path("whole/final.caffemodel").read_bytes()

    w, (images, labels) = blobs_in(FINAL), pictures(10, seed=1)
    x = F.conv2d((torch.tensor(images)[..., 1:7, 1:7] - 100.0) * 0.01, w["conv/0"], w["conv/1"])
    x = F.conv2d(x, w["relu/0"], w["relu/1"])
    x = F.batch_norm(x, w["relu/4"], w["relu/5"], w["relu/2"], w["relu/3"]).relu()
    scores = F.linear(x.flatten(1), w["fc/0"], w["fc/1"])
    loss = float(F.cross_entropy(scores, torch.tensor(labels)))
    assert cli("eval", "run", "--json").data["loss"] == pytest.approx(loss, abs=1e-5)
    cv2.imwrite("a.png", images[0].transpose(1, 2, 0))
    best = cli("predict", "run", "a.png", "--json").data[0]["score"]
    assert best == pytest.approx(float(scores[0].softmax(0).max()), abs=1e-5)
    assert list(cli("export", "run", "--out", "net.onnx", "--json").data["outputs"]) == ["fc"]

    Path("mine.py").unlink()  # The proof runs none of the user's code.
    assert cli("verify", "run").status == 0
    kept = w["relu/0"].numpy().tobytes()
    FINAL.write_bytes(FINAL.read_bytes().replace(kept, bytes([kept[0] ^ 1]) + kept[1:]))
    assert "frozen tensor relu.0.weight differs" in cli("verify", "run").out
