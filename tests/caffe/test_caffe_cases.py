"""Caffe's own numbers."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import frostline as fl
from frostline.codecs.error_list import ErrorList
from frostline.sources.caffe.data_layers import DataLayers
from frostline.sources.caffe.files import read_file
from frostline.sources.caffe.solver import schedule
from tests.caffe.support import CASES, blobs_in, blobs_of, field, layer, write_lmdb, written
from tests.support import shared

NAMES = sorted(path.parent.name for path in CASES.glob("*/case.json"))
SOLVED = [name for name in NAMES if (CASES / name / "solver.prototxt").exists()]


class Case:
    def __init__(self, name):
        self.folder = CASES / name
        self.facts = json.loads((self.folder / "case.json").read_text())
        self.tensors = load_file(self.folder / "case.safetensors")
        self.start = self.folder / "start.caffemodel"
        self.file = self.folder / ("solver.prototxt" if name in SOLVED else "net.prototxt")

    def group(self, prefix):
        found = self.tensors.items()
        return {k.removeprefix(f"{prefix}/"): t for k, t in found if k.startswith(f"{prefix}/")}

    def assert_close(self, prefix, got):
        limits, wanted = self.facts["tolerance"], self.group(prefix)
        assert wanted
        assert wanted.keys() <= got.keys()
        for name, want in wanted.items():
            atol = limits.get("atol_overrides", {}).get(f"{prefix}/{name}", limits["atol"])
            torch.testing.assert_close(
                got[name], want, atol=atol, rtol=limits["rtol"], msg=f"{prefix}/{name}: {{}}".format
            )

    def train(self, cli, folder, steps, *options):
        data = []
        if self.group("test_input"):
            passes = [self.group(f"input/{k}") for k in range(5 * self.facts["iter_size"])]
            rows = {name: torch.cat([one[name] for one in passes]) for name in passes[0]}
            save_file(rows, folder / "data.safetensors")
            data = ["--data", folder / "data.safetensors"]
        out = folder / f"run{steps}"
        options = "--weights", self.start, "--out", out, "--steps", steps, *data, *options
        result = cli("train", self.file, "--device", "cpu", *options)
        assert result.status == 0, result.err
        return out


def test_no_case_is_missing():
    assert (len(NAMES), len(SOLVED)) == (10, 9)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", NAMES)
def test_a_training_pass_gives_caffes_blobs_and_gradients(name, layout):
    case = Case(name)
    net = fl.load(case.file, case.start, phase="TRAIN").train()
    for key, want in case.group("start").items():
        assert blobs_of(net)[key].detach().numpy().tobytes() == want.numpy().tobytes(), key
    inputs = case.group("input/0")
    inputs |= {n: x.clone(memory_format=layout) for n, x in inputs.items() if x.ndim == 4}
    for blob in case.group("input_grad"):
        inputs[blob].requires_grad_()
    case.assert_close("blob", net.blobs(**inputs))
    loss = net.total_loss(*(inputs[name] for name in net.input_names))
    torch.testing.assert_close(loss, case.tensors["loss"].reshape(()), atol=1e-5, rtol=1e-4)
    loss.backward()
    if case.group("input_grad"):
        case.assert_close("input_grad", {blob: x.grad for blob, x in inputs.items()})
    else:  # Caffe computes none where lr_mult is 0, and here that is the rules' matter.
        held = case.facts["bit_identical_after_5_steps"]
        gradients = {
            key: torch.zeros_like(blob) if blob.grad is None or key in held else blob.grad
            for key, blob in blobs_of(net).items()
        }
        case.assert_close("grad", gradients)


@pytest.mark.parametrize("name", SOLVED)
def test_the_command_takes_caffes_steps(name, cli, tmp_path):
    case = Case(name)
    case.assert_close("step1", blobs_in(case.train(cli, tmp_path, 1) / "final.caffemodel"))
    run = case.train(cli, tmp_path, 5)
    trained = blobs_in(run / "final.caffemodel")
    case.assert_close("step5", trained)
    for key in case.facts["bit_identical_after_5_steps"]:
        assert trained[key].numpy().tobytes() == case.group("start")[key].numpy().tobytes(), key
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    losses = torch.tensor([line["loss"] for line in lines if "loss" in line])
    wanted = case.tensors["pass_loss"].view(5, -1).mean(1).float()
    torch.testing.assert_close(losses, wanted, atol=1e-5, rtol=1e-4)
    assert cli("verify", run, "--json").data["ok"]

    net = fl.load(case.file, run / "final.caffemodel")
    if inputs := case.group("test_input"):
        case.assert_close("test_blob", net.blobs(**inputs))
    else:
        case.assert_close(
            "test_blob", net.blobs(*DataLayers(net.layout, [0], None, ErrorList()).batch(0)[0])
        )


@pytest.mark.parametrize("name", ["dense_losses_adadelta", "siamese_adagrad"])
def test_the_same_steps_come_from_databases_of_floats(name, cli, tmp_path):
    case = Case(name)
    text = (case.folder / "net.prototxt").read_text()
    text = re.sub(r'(?ms)^layer \{\n  name: "\w+"\n  type: "Input".*?^\}', "", text)
    for top, batch in case.group("input/0").items():
        passes = (case.tensors[f"input/{k}/{top}"] for k in range(5 * case.facts["iter_size"]))
        sides = (*batch.shape[1:], 1, 1, 1)[:3]
        shape = b"".join(field(number, side) for number, side in enumerate(sides, 1))
        records = (shape + field(6, row.numpy().tobytes()) for one in passes for row in one)
        write_lmdb(tmp_path / top, records)
        source = f'data_param {{ source: "{top}" backend: LMDB batch_size: {len(batch)} }}'
        text = layer("Data", top, "", source) + text
    written(tmp_path / "net.prototxt", text)
    solver = written(tmp_path / "solver.prototxt", case.file.read_text())
    result = cli(
        "train",
        solver,
        "--weights",
        case.start,
        "--out",
        tmp_path / "run",
        "--steps",
        5,
        "--device",
        "cpu",
    )
    assert result.status == 0, result.err
    case.assert_close("step5", blobs_in(tmp_path / "run/final.caffemodel"))


def test_a_data_layer_gives_caffes_batches_and_wraps_round():
    case = Case("lmdb_and_images")
    net = fl.load(case.file, phase="TRAIN")
    feed = DataLayers(net.layout, [0], None, ErrorList())
    for number in (4, 0, 2, 1, 3):
        case.assert_close(
            f"input/{number}", dict(zip(net.input_names, feed.batch(number)[0], strict=True))
        )


POLICIES = json.loads((CASES / "lr_policies.json").read_text())


@pytest.mark.parametrize("policy", POLICIES["policies"], ids=lambda p: p["solver"][38:])
def test_rate_policies(policy, tmp_path):
    (tmp_path / "solver.prototxt").write_text(policy["solver"])
    rate = schedule(read_file(tmp_path / "solver.prototxt"))
    assert list(map(rate, range(20))) == pytest.approx(policy["lr"], rel=POLICIES["rtol"])


def test_published_nets_have_caffes_shapes():
    folder = shared("reference/caffe/prototxt")
    nets = json.loads((folder / "shapes.json").read_text())["nets"]
    assert len(nets) == 7
    for file, phase, want in [(f, *each) for f, phases in nets.items() for each in phases.items()]:
        with torch.device("meta"):
            net = fl.load(folder / file, inputs=want["inputs"], phase=phase)
            inputs = [torch.zeros(shape) for shape in want["inputs"].values()]
            if phase == "TRAIN":  # Accuracy needs values, which the meta device does not have.
                assert {n: list(t.shape) for n, t in net.blobs(*inputs).items()} == want["blobs"]
        layout = net.layout
        shapes = {name: list(layout.shapes[value]) for name, value in layout.blobs.items()}
        assert shapes == want["blobs"], file
        assert list(net.input_names) == list(want["inputs"])
        assert sorted(layout.unread) == want["outputs"]
        weights = {name: layout.loss_weights.get(v) for name, v in layout.blobs.items()}
        assert {n: w for n, w in weights.items() if w} == pytest.approx(want["loss_weights"])
        params = {name: [list(p.shape) for p in m.parameters()] for name, m in net.named_children()}
        assert {name: shapes for name, shapes in params.items() if shapes} == want["params"]
