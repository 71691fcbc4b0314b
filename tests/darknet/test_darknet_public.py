"""Each public .cfg takes a step through the real loader. Only batch and image are made smaller."""

import json
import re
import warnings

import pytest

import frostline as fl
from frostline.data.shapes import draw_set
from frostline.run.config import TrainConfig
from frostline.sources.darknet.job import job
from tests.darknet.darknet_support import colour_set
from tests.support import shared

CLASSIFIERS = {"cifar": 10, "darknet19": 1000, "darknet53": 1000, "densenet201": 1000}
CLASSIFIERS |= {"resnet50": 1000}
DETECTORS = [
    *("enet-coco", "stopbackward-report", "yolov2-tiny-voc", "yolov2-voc", "yolov3-spp"),
    *("yolov3-tiny", "yolov3", "yolov4-csp", "yolov4-tiny-custom", "yolov4-tiny", "yolov4"),
    "yolov7-tiny",
]


def test_none_is_left_out():
    listed = json.loads(shared("reference/darknet/cfg/shapes.json").read_text())
    assert set(listed) == {f"{name}.cfg" for name in (*CLASSIFIERS, *DETECTORS)}


@pytest.mark.parametrize("name", [*CLASSIFIERS, *DETECTORS])
def test_a_step(name, tmp_path):
    text = shared(f"reference/darknet/cfg/{name}.cfg").read_text()
    side = 64 if name in CLASSIFIERS else 32
    smaller = {"width": side, "height": side, "batch": 2, "subdivisions": 1, "burn_in": 0}
    for key, value in smaller.items():
        text = re.sub(rf"(?m)^{key} *=.*", f"{key}={value}", text)
    (tmp_path / "net.cfg").write_text(text)
    if name in CLASSIFIERS:
        data = colour_set(tmp_path / "set", count=3).data
        more = (f"\nother{number}" for number in range(CLASSIFIERS[name] - 3))
        (data.parent / "labels.txt").write_text("red\ngreen\nblue" + "".join(more))
        data.write_text("train=list.txt\nlabels=labels.txt\n")
    else:
        data = draw_set(tmp_path / "set", ["disc", "cross"], train=4, valid=1, seed=0)
        data.write_text("train=train.txt\n")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Frozen layers .* no file")
        made = job(TrainConfig(net=tmp_path / "net.cfg", data=data))
    engine, batch = fl.Engine(made.model, made.rules), made.batches.first()
    training = {n: p for n, p in made.model.named_parameters() if p.requires_grad}
    before = {name: p.flatten()[:64].clone() for name, p in training.items()}
    loss = made.loss(engine(*batch.inputs.args, **batch.inputs.kwargs), batch.targets)
    engine.backward(loss)
    assert loss.isfinite()
    assert all(p.grad.sum().isfinite() for p in training.values())
    engine.step()
    moved = [not p.flatten()[:64].equal(before[name]) for name, p in training.items()]
    assert sum(moved) > 0.9 * len(moved)
