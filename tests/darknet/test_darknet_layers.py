"""Gaussian YOLO, YOLOv1, YOLO9000, shared weights and [contrastive], against Darknet's numbers."""

import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

import frostline as fl
from frostline.data.shapes import draw_set
from frostline.data.transforms import darknet as transforms
from frostline.run.config import TrainConfig
from frostline.sources.darknet.job import job
from frostline.sources.darknet.objective import Objective, as_tuple
from frostline.sources.darknet.weights import save_weights
from frostline.tasks.heads import DetectionTargets
from frostline.tasks.nms import Suppression, detections
from tests.darknet.darknet_support import colour_set
from tests.support import CASES

LAYERS = CASES / "layers"
each_case = pytest.mark.parametrize("name", sorted(path.name for path in LAYERS.iterdir()))


def case(name):
    folder = LAYERS / name
    return fl.load(folder / "net.cfg", folder / "net.weights"), load_file(
        folder / "case.safetensors"
    )


def close(got, want):
    torch.testing.assert_close(got.flatten(), want.flatten(), atol=5e-5, rtol=1e-4)


def write_cfg(path, text):
    path.write_text("\n".join(text.split()))
    return path


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return draw_set(tmp_path_factory.mktemp("shapes"), ["disc", "cross"], train=4, valid=2, seed=0)


@each_case
def test_outputs_and_weights_files(name, tmp_path):
    network, tensors = case(name)
    engine = fl.Engine(network, [fl.Freeze("*")]).eval()
    for layer in (key.removeprefix("layer.") for key in tensors if key.startswith("layer.")):
        close(engine(tensors["input"], outputs=[layer]), tensors[f"layer.{layer}"])
    save_weights(network, tmp_path / "again", 0)
    assert (tmp_path / "again").read_bytes() == (LAYERS / name / "net.weights").read_bytes()


@each_case
@torch.no_grad()
def test_detections(name):
    network, tensors = case(name)
    raw = network(tensors["input"], outputs=network.head_inputs)
    (boxes, *_), (scores, *_) = network.decode([raw])
    if name == "tree":  # Darknet's score leaves the objectness out, and only compares that.
        objectness = network(tensors["input"])[0, ..., 4].permute(2, 0, 1).reshape(-1, 1)
        scores = scores / objectness * (objectness > 0.05)
    assert len(tensors["detections"]) > 5
    close(detections(boxes, scores, 0.05, Suppression(0)), tensors["detections"])


@each_case
def test_deltas(name):
    network, tensors = case(name)
    labels, objective = tensors["labels"], Objective(network)
    if name == "tree":
        labels[:, 1] = torch.tensor([6, 2, 4])[labels[:, 1].long()]
    truth = DetectionTargets(labels, network.size, 4)
    raws = as_tuple(network(tensors["input"], outputs=objective.outputs))
    raws[-1].retain_grad()
    if name == "contrastive":  # Both losses read one tensor here, so tell their deltas apart.
        raws = raws[0].detach(), raws[1]
    loss = objective(raws, truth) * 4
    loss.backward()
    delta, cost = -raws[-1].grad, loss
    if name == "contrastive":
        cost = 2 * loss - network.heads[0].delta(raws[0], truth)[1]
    close(delta, tensors["delta"])
    close(cost, tensors["cost"])
    for key in (key for key in tensors if "_delta." in key):
        kind, layer = key.split("_delta.")
        module = network.get_submodule(layer)
        close(-getattr(getattr(module, "conv", module), kind).grad, tensors[key])


ALL = """
[net] batch=2 width=16 height=16 channels=3 max_batches=4 learning_rate=0.0001 blur=5
gaussian_noise=9 mosaic=1 contrastive=1 hue=.1
[convolutional] filters=3 size=3 stride=2 pad=1 batch_normalize=1 activation=leaky
[convolutional] filters=3 size=3 pad=1 dilation=2 batch_normalize=1 activation=leaky share_index=0
[local_avgpool] size=3 stride=2
[convolutional] filters=7 activation=linear [yolo] classes=2 anchors=4,4
[route] layers=2 [contrastive] yolo_layer=-2
[route] layers=2 [convolutional] filters=11 activation=linear [Gaussian_yolo] classes=2 anchors=4,4
[route] layers=2 [local] filters=2 size=3 pad=1 activation=leaky
[connected] output=28 activation=linear [detection] classes=2 coords=4 side=2 sqrt=1
[route] layers=2 [convolutional] filters=7 activation=linear
[region] classes=2 anchors=1,1 tree=data/two.tree map=data/two.map
"""


def test_one_network_of_all_these_trains_resumes_predicts_and_exports(cli, shapes, tmp_path):
    cfg, run, whole = write_cfg(tmp_path / "all.cfg", ALL), tmp_path / "run", tmp_path / "whole"
    (tmp_path / "data").mkdir()
    (tmp_path / "data/two.tree").write_text("a -1\nb -1\n")
    (tmp_path / "data/two.map").write_text("1\n0\n")
    train = "train", cfg, "--data", shapes, "--freeze", "8"
    for more in (("--out", whole), ("--out", run, "--steps", 2), ("--out", run, "--resume")):
        assert (result := cli(*train, *more)).status == 0, result.err
    assert (run / "final.weights").read_bytes() == (whole / "final.weights").read_bytes()
    plain = cli(
        "check", write_cfg(tmp_path / "a.cfg", ALL.split("map=")[0]), "--data", shapes, "--json"
    )
    mapped = cli("check", cfg, "--data", shapes, "--json")
    counts = [[one["train"] for one in result.data["classes"]] for result in (plain, mapped)]
    assert counts[0] == counts[1][::-1] != counts[1]

    shutil.rmtree(tmp_path / "data")
    assert cli("verify", run, "--json").data["ok"]
    image = next(shapes.parent.rglob("*.png"))
    assert cli("predict", run, image, "--thresh", 0.001, "--json").data
    checkpoint = max(run.glob("checkpoints/*"))
    network = fl.load(run / "net.cfg", checkpoint)
    assert cli("export", run, "--format", "onnx", "--out", tmp_path / "a.onnx").status == 0
    x = torch.rand(3, 3, 16, 16)
    theirs = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"images": x.numpy()})
    ours = *network(x), *network.decode(network(x, outputs=network.head_inputs))
    for got, want in zip(theirs, ours, strict=True):
        close(torch.from_numpy(got), want)


@pytest.mark.parametrize("jitter_apart", [0, 1])
def test_contrastive_samples_come_in_pairs(shapes, tmp_path, jitter_apart):
    text = "[net] batch=4 width=32 height=32 channels=3 max_batches=1 hue=.3 contrastive=1 "
    text += f"contrastive_jit_flip={jitter_apart} [conv] filters=7 [yolo] classes=2 jitter=.05"
    batch = job(TrainConfig(net=write_cfg(tmp_path / "a.cfg", text), data=shapes)).batches.first()
    (images,), labels = batch.inputs.args, batch.targets.labels
    objects = [sorted(labels[labels[:, 0] == slot, 6].tolist()) for slot in range(4)]
    assert objects[0] == objects[1] != objects[2] == objects[3]
    assert images[0].equal(images[1]) != bool(jitter_apart)


@pytest.mark.parametrize(
    ("keys", "most"), [("mixup=1", 2), ("cutmix=1", 2), ("mosaic=1 cutmix=1", 3)]
)
def test_a_mixed_image_has_each_class_by_its_share(tmp_path, keys, most):
    colours = colour_set(tmp_path)
    net = f"batch=64 min_crop=24 max_crop=24 {keys}".replace(" ", "\n")
    colours.cfg.write_text(
        colours.cfg.read_text().replace("max_crop=12", "").replace("batch=6", net, 1)
    )
    batch = job(TrainConfig(net=colours.cfg, data=colours.data)).batches.first()
    shares = (batch.inputs.args[0].mean((2, 3)) * 255 - 30) / 190  # A class is a channel's colour.
    torch.testing.assert_close(shares, batch.targets, atol=0.08, rtol=0)
    classes = (batch.targets > 0).sum(1)
    assert (classes.min(), classes.max()) == (1, most)


def test_blur_spares_the_objects_and_noise_only_brightens():
    image = np.random.default_rng(0).random((16, 16, 3), np.float32)
    boxes, rng = np.array([[0, 0.25, 0.5, 0.5, 1]], np.float32), np.random.default_rng(0)
    blur = transforms.BoxAugmentation(size=(16, 16), blur=1)
    results = [blur.degrade(image.copy(), boxes, rng) for _ in range(12)]
    assert all((one[:, :8] == image[:, :8]).all() for one in results)
    assert {bool(one[:, 8:].std() < 0.1) for one in results} == {False, True}
    noise = transforms.BoxAugmentation(size=(16, 16), gaussian_noise=20)
    gains = [noise.degrade(image * 0, boxes, rng).mean() * 255 for _ in range(12)]
    assert (min(gains), max(gains)) == (0, pytest.approx(20 / np.sqrt(2 * np.pi), rel=0.15))
    plain = transforms.ClassAugmentation(size=(16, 16), min_crop=16, max_crop=16, blur=1)
    assert 15 <= sum(plain.degrade(image, rng).std() < 0.1 for _ in range(100)) <= 35


SMALL = "[net] width=8 height=8 channels=3 batch=2 max_batches=1 {} [conv] filters=14 {}"
YOLO = "[yolo] classes=2 num=2 anchors=2,2,4,4"


@pytest.mark.parametrize(
    ("net", "head", "warning"),
    [
        ("cutmix=1", YOLO, "a detector trains without CutMix"),
        ("max_epochs=3", YOLO, "max_epochs=3 is ignored"),
        ("", f"{YOLO.replace('num=2', 'num=1')} mask=0,1", "num=1 is read as 2"),
        ("", f"{YOLO},6,6", "only the first num=2"),
        ("", f"{YOLO} uc_normalizer=0.07 beta1=0.6", "uc_normalizer=0.07 is ignored"),
    ],
)
def test_what_darknet_passes_over_changes_nothing(shapes, tmp_path, net, head, warning):
    def loss(text):
        torch.manual_seed(0)
        made = job(TrainConfig(net=write_cfg(tmp_path / "a.cfg", text), data=shapes))
        batch = made.batches.first()
        return made.loss(made.model(*batch.inputs.args, **batch.inputs.kwargs), batch.targets)

    with pytest.warns(fl.FrostlineWarning) as caught:
        found = loss(SMALL.format(net, head))
    assert warning in str(caught[0].message)
    assert found == loss(SMALL.format("", YOLO))


@pytest.mark.parametrize(
    ("net", "rest", "message"),
    [
        ("time_steps=4", "[lstm] output=4", r"\[lstm\] is a recurrent layer"),
        ("", "xnor=1", "binary layer"),
        ("", "[Gaussian_yolo] classes=2", r"\(9 \+ 2 classes\). Set filters=11"),
        ("", "[connected] [detection] coords=4 side=2", "Set output=24"),
        ("", "[detection] random=1", "random=1 is not supported"),
        ("", "[conv] filters=14 share_index=0", "same input channels"),
        ("", "[local] size=5 pad=1", "only with size=3"),
        ("", f"{YOLO} counters_per_class=1,2,3", "has 3 numbers"),
        ("", "[contrastive] yolo_layer=-1", r"must name one \[yolo\]"),
        ("", "[region] classes=9 tree=a.cfg", "a.cfg:1: cannot read"),
        ("", "[softmax] tree=a.tree", "not supported"),
        ("", "[reorg] extra=1", "not supported"),
    ],
)
def test_refusals(tmp_path, net, rest, message):
    with pytest.raises(fl.FrostlineError, match=message):
        fl.load(write_cfg(tmp_path / "a.cfg", SMALL.format(net, rest)))
