"""Against numbers from real Darknet."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import frostline as fl
from frostline.codecs.cfg import Option, Section
from frostline.codecs.labels import darknet_label_path
from frostline.data import images
from frostline.data.transforms.darknet import recolour
from frostline.engine.managed import ManagedEngine
from frostline.run.evaluation import validate
from frostline.sources.darknet.data_file import DataFile
from frostline.sources.darknet.head_sections import suppression
from frostline.sources.darknet.objective import Objective, as_tuple
from frostline.sources.darknet.rules import rules, schedule
from frostline.sources.darknet.tasks import Detector
from frostline.sources.darknet.weights import read_tensors, save_weights
from frostline.tasks import heads
from frostline.tasks.detection import MapSettings
from frostline.tasks.mean_ap import DetectionTally
from frostline.tasks.nms import Suppression, detections
from tests.support import Case


def section(name, options):
    return Section(Path("x.cfg"), 1, name, {k: Option(str(v), 1) for k, v in options.items()})


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("case", Case.having("forward"))
def test_forward(case, fast):
    with warnings.catch_warnings():
        if "syntax" in case.folder.name:
            warnings.simplefilter("ignore", fl.FrostlineWarning)
        network = case.network()
    tensors = case.tensors
    wanted = [name.removeprefix("layer.") for name in tensors if name.startswith("layer.")]
    if fast:  # One at a time, since asking for a value keeps it from being fused away.
        engine = fl.Engine(network, [fl.Freeze("*")]).eval()
        blobs = {name: engine(tensors["input"], outputs=[name]) for name in wanted}
    else:
        blobs = network.blobs(tensors["input"])
    assert network.seen == case.facts["seen"]
    for name in wanted:
        case.assert_close("forward", blobs[name], tensors[f"layer.{name}"], name)


@pytest.mark.parametrize("case", Case.having("loss"))
def test_deltas(case):
    network, tensors = case.network().train(), case.tensors
    truth = heads.DetectionTargets(tensors["labels"], network.size, case.facts["seen_during_loss"])
    raws = as_tuple(network(tensors["input"], outputs=network.head_inputs))
    (heads.loss(network.heads, raws, truth) * len(raws[0])).backward()
    for name, head, raw in zip(network.head_names, network.heads, raws, strict=True):
        delta, cost = head.delta(raw.detach(), truth)
        bias = network.get_submodule(str(int(name) - 1)).conv.bias
        case.assert_close("loss", delta, tensors[f"head.{name}.delta"], name)
        case.assert_close("loss", -bias.grad, tensors[f"head.{name}.bias_delta"], name)
        case.assert_close("loss", cost, case.facts["head_cost"][name], name)


@pytest.mark.parametrize("case", Case.having("detect"))
@torch.no_grad()
def test_detections(case):
    network, tensors = case.network(), case.tensors
    raws = as_tuple(network(tensors["input"], outputs=network.head_inputs))
    decoded = [h.decode(raw, network.size) for h, raw in zip(network.heads, raws, strict=True)]
    for name, how in case.facts["detections"].items():
        boxes, scores = (torch.cat(parts, 1)[0] for parts in zip(*decoded, strict=True))
        if how["letterbox"]:
            size = how["image_width"], how["image_height"]
            boxes = images.unletterbox(boxes, size, network.size)
        kind = suppression(section("yolo", {key: how[key] for key in ("nms_kind", "beta_nms")}))
        nms = Suppression(how["nms"], kind.measure, kind.beta)
        found = detections(boxes, scores, how["thresh"], nms)
        case.assert_close("detect", found, tensors[f"detections.{name}"], name)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("case", Case.having("train"))
def test_training(case, fast):
    network, tensors, check = case.network(), case.tensors, "train"
    plan = rules(network)
    if case.facts.get("cpu_batch_norm"):
        check = "train_standard_batch_norm"
        plan.append(fl.Freeze(fl.role("norm_shift")))
        for module in network.modules():
            module.momentum = 0.1
    start, _ = read_tensors(network, case.folder / "net.weights")
    engine = fl.Engine(network, plan, fast=fast, steps=network.seen // network.batch)
    size, seen, objective = network.mini_batch, network.seen, Objective(network)
    for iteration, batch in enumerate(tensors["batches"]):
        reported = 0
        for first in range(0, network.batch, size):
            x, seen = batch[first : first + size], seen + size
            if network.heads:
                rows = tensors["batch_labels"]
                rows = rows[(rows[:, 0] == iteration) & (rows[:, 1] // size == first // size), 1:]
                rows[:, 0] -= first
                truth = heads.DetectionTargets(rows, network.size, seen)
            else:
                truth = tensors["batch_targets"][iteration, first : first + size]
            loss = objective(engine(x, outputs=objective.outputs), truth)
            engine.backward(loss)
            reported += loss.item() / network.subdivisions
        rate = plan[0].optimizer.rate(engine.steps)
        assert rate == pytest.approx(case.facts["learning_rates"][iteration], rel=1e-5)
        case.assert_close(check, reported, case.facts["reported_losses"][iteration], "loss")
        engine.step()
        file = {0: "after_first.weights", len(tensors["batches"]) - 1: "after.weights"}
        if iteration in file:
            wanted, seen_then = read_tensors(network, case.folder / file[iteration])
            assert seen_then == engine.steps * network.batch
            for name, want in wanted.items():
                case.assert_close(check, network.state_dict()[name], want, name)
    for name, want in start.items():
        if int(name.split(".")[0]) in case.facts.get("frozen_layers", ()):
            assert network.state_dict()[name].numpy().tobytes() == want.numpy().tobytes()


@pytest.mark.parametrize("case", Case.having("resave"))
def test_resave(case, tmp_path):
    network = case.network()
    save_weights(network, tmp_path / "again.weights", network.seen // network.batch)
    wanted = (case.folder / "resaved.weights").read_bytes()
    assert (tmp_path / "again.weights").read_bytes() == wanted


@pytest.mark.parametrize("policy", Case("learning-rates").facts["policies"])
def test_rates(policy):
    case = Case("learning-rates")
    facts = case.facts["policies"][policy]
    rate = schedule(section("net", facts["net"]))
    ours = torch.tensor([rate(step) for step in range(len(facts["rates"]))], dtype=torch.float64)
    case.assert_close("rates", ours, facts["rates"])


def test_image_operations():
    case = Case("image-ops")
    image = case.tensors["image"]
    for name, want in case.tensors.items():
        kind, _, detail = name.partition(".")
        if kind in ("resize", "letterbox"):
            rows, columns = map(int, detail.split("x"))
            case.assert_close("image", getattr(images, kind)(image, columns, rows), want, name)
        elif kind == "colour":
            picture = np.ascontiguousarray(image.permute(1, 2, 0).numpy())
            got = recolour(picture, *case.facts["colour"][int(detail)])
            case.assert_close("image", got.transpose(2, 0, 1), want, name)
    paths = case.facts["label_paths"]
    assert {path: darknet_label_path(path) for path in paths} == paths


@pytest.mark.parametrize("how", Case("map").facts["map"], ids=str)
def test_map(how):
    case = Case("map")
    network = case.network()
    data = DataFile(case.folder / "set.data", 3, 3).with_boxes("valid", keep=False)
    engine = ManagedEngine(network, [fl.Freeze("*")], device="cpu").eval()
    task = Detector(network)
    task.settings = MapSettings(how["iou_thresh"], how["points"])
    (mean,) = validate(task, task.batches(data), engine).values()
    case.assert_close("map", mean, how["map"])


@pytest.mark.parametrize(
    ("iou_thresh", "thresh", "easy", "counts"),
    [
        (0.5, 0.25, 99, (28, 252, 2)),
        (0.2, 0.1, 99, (29, 2683, 1)),
        (0.1, 0.25, 99, (18, 262, 12)),
        (0.5, 0.5, 99, (0, 0, 30)),
        (0.5, 0.25, 3, (15, 265, 0)),
    ],
)
def test_precision_and_recall_as_darknet_prints_them(iou_thresh, thresh, easy, counts):
    """`counts` are Darknet's TP, FP and FN. An image's labels past `easy` are difficult."""
    true, false, missed = counts
    case = Case("map")
    network = case.network().eval()
    data = DataFile(case.folder / "set.data", 3, 3).with_boxes("valid", keep=False)
    tally = DetectionTally(3, iou_thresh)
    for index, truth in enumerate(map(torch.from_numpy, data.boxes)):
        image = images.resize(images.to_tensor(data.pixels(index)), *network.size)
        with torch.no_grad():
            (boxes,), (scores,) = network.decode(network(image[None], outputs=network.head_inputs))
        found = detections(boxes, scores, 0.005, Suppression(), positions=True)
        tally.add(found, truth[:easy], truth[easy:])
    got, by_score = tally.scores(0, thresh, as_darknet=True), tally.scores(0, thresh)
    assert (got.precision, got.recall) == (true / max(1, true + false), true / (true + missed))
    assert got.average_precisions == by_score.average_precisions
    assert got.recall <= by_score.recall
