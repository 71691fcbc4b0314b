"""The commands, on Caffe's files."""

import json
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import frostline as fl
from frostline.run.config import TrainConfig
from frostline.sources.caffe.job import job
from tests.caffe.support import (
    CASES,
    NET,
    SOLVER,
    blobs_in,
    datum,
    layer,
    pictures,
    write_lmdb,
    written,
)
from tests.support import shared

FROZEN = NET.replace('top: "conv"\n', 'top: "conv" param { lr_mult: 0 } param { lr_mult: 0 }\n')
FINAL = Path("run/final.caffemodel")


def logits(weights, images):
    """The small net's test phase, in plain PyTorch."""
    w = blobs_in(weights)
    x = (torch.tensor(images)[..., 1:7, 1:7] - 100.0) * 0.01
    return F.linear(F.conv2d(x, w["conv/0"], w["conv/1"]).relu().flatten(1), w["fc/0"], w["fc/1"])


def scored(run):
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line["scores"] for line in lines if "scores" in line}


def test_fine_tuning_reports_freezes_and_proves(small, cli):
    written(small.net, FROZEN.replace('name: "fc"', 'name: "head"'))
    result = cli(*small.train, "--weights", small.weights, "--json")
    for line in ("Loaded (1): conv", "fillers (1): head", "weights (1): fc", "from lr_mult: 0"):
        assert line in result.err
    assert (result.data["top1"], result.data["frozen"]) == (1, 2)
    assert json.loads(Path("run/run.json").read_text())["sources"]["left_over"] == "fc"
    before, after = blobs_in(small.weights), blobs_in(FINAL)
    assert all(
        before[k].numpy().tobytes() == after[k].numpy().tobytes() for k in ("conv/0", "conv/1")
    )
    for net in ([], ["--net", small.solver]):
        difference = cli("diff", small.weights, FINAL, "--frozen", "conv", *net)
        assert difference.status == 0
        assert "Only in run/final.caffemodel: head.weight, head.bias" in difference.out
    assert (
        cli("diff", small.weights, FINAL, "--frozen", "conv,relu,fc", "--net", small.net).status
        == 1
    )
    checkpoint = max(Path("run/checkpoints").iterdir())
    assert cli("diff", checkpoint, FINAL, "--json").data["identical"]
    assert torch.equal(fl.load(small.net, checkpoint).head.weight, after["head/0"])

    for database in ("train_lmdb", "test_lmdb"):  # The run's folder stands alone.
        Path(database).rename(f"old_{database}")
    assert cli("verify", "run", "--json").data["probe"] == "reproduced bit for bit"
    assert fl.load("run/net.prototxt", FINAL).output_names == ("accuracy", "loss")
    kept = after["conv/0"].numpy().tobytes()
    FINAL.write_bytes(FINAL.read_bytes().replace(kept, bytes([kept[0] ^ 1]) + kept[1:]))
    assert "frozen tensor conv.weight differs" in cli("verify", "run").out


def test_an_old_files_four_axes_are_no_difference(cli, tmp_path):
    case = CASES / "v1_legacy_nesterov"
    fl.load(case / "net.prototxt", case / "start.caffemodel").save(tmp_path / "new.caffemodel")
    assert cli("diff", case / "start.caffemodel", tmp_path / "new.caffemodel", "--json").data[
        "identical"
    ]


def test_tests_go_on_in_their_data_and_snapshots_overwrite_nothing(small, cli):
    written(
        small.solver, SOLVER, 'snapshot: 3 snapshot_prefix: "snaps/s" weights: "start.caffemodel"'
    )
    Path("snaps").mkdir()
    written(Path("snaps/s_iter_3.caffemodel"), "precious")
    result = cli(*small.train)
    assert "Loaded (2)" in result.err
    assert "s_iter_3.caffemodel is there already" in result.err
    assert Path("snaps/s_iter_3.caffemodel").read_text() == "precious"
    assert Path("snaps/s_iter_12.caffemodel").read_bytes() == FINAL.read_bytes()
    images, labels = pictures(10, seed=1)
    for runs_before, step in ((1, 6), (2, 12)):
        chosen = [n % 10 for n in range(8 * runs_before, 8 * runs_before + 8)]
        scores = logits(Path(f"snaps/s_iter_{step}.caffemodel"), images[chosen])
        want = F.cross_entropy(scores, torch.tensor(labels)[chosen])
        assert scored("run")[step]["loss"] == pytest.approx(float(want), rel=1e-4, abs=1e-6)


def test_a_solver_may_hold_its_nets_and_give_each_test_a_stage(small, cli):
    staged = layer("TanH", "extra", "loss", 'include { stage: "b" }')
    text = SOLVER.replace('net: "net.prototxt"', f"net_param {{ {NET} {staged} }}")
    written(small.solver, text, 'test_iter: 1 test_state {} test_state { stage: "b" }')
    found = cli(*small.train, "--steps", 1, "--json").data
    assert {"loss", "test1/extra", "test1/top1"} <= found.keys()
    assert "extra" not in found


def test_a_resumed_run_has_the_same_bytes(small, cli):
    written(small.net, NET.replace('type: "ReLU"', 'type: "Dropout"'))
    cli(*small.train, "--out", "whole")
    cli(*small.train, "--steps", 5)
    assert "Resuming after update 5" in cli(*small.train, "--resume").err
    assert FINAL.read_bytes() == Path("whole/final.caffemodel").read_bytes()
    assert scored("run")[12] == scored("whole")[12]
    assert cli("verify", "run").status == 0


def test_two_processes_make_the_same_updates(small, cli):
    written(small.solver, SOLVER, "iter_size: 3")
    cli(*small.train, "--out", "alone")
    command = sys.executable, "-m", "frostline", *map(str, small.train), "--processes", "2"
    subprocess.run(command, check=True, capture_output=True, timeout=200)
    torch.testing.assert_close(blobs_in(FINAL), blobs_in(Path("alone/final.caffemodel")))
    assert scored("run")[12] == pytest.approx(scored("alone")[12], abs=1e-5)


def test_a_loss_that_is_no_mean_keeps_each_pass_in_one_process(small):
    def shares():
        source = job(TrainConfig(net=small.solver)).batches
        batches = (next(source.micro_batches({"draws": 0}, rank, 3)).batch for rank in range(3))
        return [batch.size if batch else 0 for batch in batches]

    written(small.solver, SOLVER, "iter_size: 2")
    assert shares() == [3, 3, 2]
    written(small.net, NET.replace('top: "loss"', 'top: "loss" loss_param { normalization: NONE }'))
    with pytest.warns(match="1 of 3 have nothing"):
        assert shares() == [4, 4, 0]


def test_eval_counts_each_image_once(small, cli):
    images, labels = pictures(10, seed=1)
    scores, labels = logits(small.weights, images), torch.tensor(labels)
    top1 = float((scores.argmax(1) == labels).float().mean())
    want = {
        "top1": top1,
        "accuracy": top1,
        "loss": float(F.cross_entropy(scores, labels)),
        "images": 10,
    }
    for net in (small.net, small.solver):
        assert cli("eval", net, "--weights", small.weights, "--json").data == pytest.approx(
            want, abs=1e-5
        )
    other = cli("eval", small.net, "--weights", small.weights, "--data", "train_lmdb", "--json")
    assert other.data["images"] == 18


def test_predict_and_eval_prepare_images_as_the_net_says(small, cli):
    images, _ = pictures(1)
    cv2.imwrite("a.png", images[0].transpose(1, 2, 0))
    chances = logits(small.weights, images).softmax(1)[0]
    written(Path("names.txt"), "blue\ngreen\nred\n")
    body = NET[NET.index('layer {\n  name: "conv"') : NET.index('layer { name: "loss"')]
    start = layer("Input", "data", "", "input_param { shape { dim: [10, 3, 6, 6] } } PREPARE")
    text = start + body + layer("Softmax", "prob", "fc")
    deploy = written(
        Path("deploy.prototxt"),
        text.replace("PREPARE", "transform_param { mean_value: 100 scale: 0.01 }"),
    )
    cv2.imwrite("centre.png", images[0, :, 1:7, 1:7].transpose(1, 2, 0))
    options = "--weights", small.weights, "--json"
    for net, image in ((small.net, "a.png"), (deploy, "centre.png")):
        result = cli(
            "predict",
            net,
            image,
            *options,
            "--names",
            "names.txt",
            "--save",
            "marked",
            "--thresh",
            0,
        )
        want = dict(zip(("blue", "green", "red"), chances.tolist(), strict=True))
        assert {one["label"]: one["score"] for one in result.data} == pytest.approx(want, abs=1e-5)
        assert "warning" not in result.err
    assert len(list(Path("marked").iterdir())) == 2
    written(
        Path("list.txt"), f"centre.png {int(chances.argmax())}\ncentre.png {int(chances.argmin())}"
    )
    assert cli("eval", deploy, "--data", "list.txt", *options).data == {"top1": 0.5, "images": 2}
    written(deploy, text.replace("PREPARE", ""))
    assert "BGR from 0 to 255" in cli("predict", deploy, "a.png", *options).err
    assert "Give --data" in cli("eval", deploy, *options).err


def test_predict_takes_a_folder_of_more_images_than_a_batch(small, cli):
    images, _ = pictures(11)
    Path("new").mkdir()
    for number, image in enumerate(images):
        cv2.imwrite(f"new/{number:02}.png", image.transpose(1, 2, 0))
    found = cli("predict", small.net, "new", "--weights", small.weights, "--thresh", 1, "--json")
    best = logits(small.weights, images).softmax(1).amax(1).tolist()
    assert [one["score"] for one in found.data] == pytest.approx(best, abs=1e-5)


def test_check_shows_class_counts(small, cli):
    for net in (small.solver, small.net):
        found = cli("check", net, "--weights", small.weights, "--json").data
        assert found["classes"][0] == {"name": "0", "train_lmdb": 6, "test_lmdb": 4}
        assert (found["loaded"], found["new"]) == (["conv", "fc"], [])


def test_explain_warns_of_what_looks_frozen_and_moves(cli):
    solver = CASES / "frozen_finetune_sgd/solver.prototxt"
    result = cli("explain", solver, "--json")
    assert "BatchNorm fa_bn adapts between frozen layers" in result.err
    assert "use_global_stats: true" in result.err
    assert result.data["unreached"] == ["cut_off.weight", "cut_off.bias"]
    assert "no loss reaches" in " ".join(result.data["notes"])
    layers = {row["name"]: (row["state"], row["rates"]) for row in result.data["layers"]}
    assert layers["head_new"] == ("trains", [0.1, 0.2])
    assert [layers[n][0] for n in ("fa_conv", "fa_bn", "fb_bn", "weight_only_frozen")] == [
        "frozen",
        "trains",
        "frozen",
        "partly",
    ]
    mended = cli("explain", solver, "--freeze", "fa_bn,cut_off")
    assert not mended.err
    assert "no loss reaches" not in mended.out
    assert "rate shown is lr_mult" in cli("explain", solver.with_name("net.prototxt")).out


def test_batch_norm_adapts_where_no_gradient_comes_unless_it_is_frozen(small, cli):
    aside = layer("BatchNorm", "aside", "conv") + layer("Silence", "hush", "aside", tops="")
    written(small.net, NET, aside)
    cli(*small.train, "--steps", 2)
    assert blobs_in(FINAL)["aside/2"].item() == pytest.approx(1.999)
    cli(*small.train, "--steps", 2, "--weights", FINAL, "--freeze", "aside", "--out", "held")
    assert cli("diff", FINAL, "held/final.caffemodel", "--frozen", "aside").status == 0
    assert cli("verify", "held").status == 0


@pytest.mark.parametrize(
    ("net", "options", "words"),
    [
        (FROZEN, ["--freeze", "fc"], "no parameter that a loss reaches is left"),
        (NET, ["--freeze", "cnov"], "Nearest names: conv"),
        (NET.replace("SoftmaxWithLoss", "Accuracy"), [], "has no loss"),
        (NET.replace("num_output: 3", "num_output: 2"), [], "class 2 is out of range"),
        (
            NET.replace("num_output: 3", "num_output: 5"),
            ["--weights", "start.caffemodel"],
            "give it another name",
        ),
        (NET, ["--weights", "net.prototxt"], "is text"),
        (NET, ["--data", "nowhere"], "does not exist"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_run_that_cannot_work_is_refused_before_it_starts(net, options, words, small, cli):
    written(small.net, net)
    result = cli(*small.train, *options)
    assert (result.status, Path("run").exists()) == (2, False)
    assert words in result.err


def test_maps_of_labels_are_checked_by_their_pixels(small, cli):
    maps = np.zeros((2, 1, 8, 8), np.uint8)
    maps[:, 0, 3, 4] = 255, 7
    write_lmdb("maps", [datum(one, 99) for one in maps])
    sources = {"x": "train_lmdb", "y": "maps"}
    text = [
        layer("Data", top, "", f'data_param {{ source: "{db}" batch_size: 2 }}')
        for top, db in sources.items()
    ]
    written(
        small.net,
        *text,
        layer("SoftmaxWithLoss", "loss", "x y", "loss_param { ignore_label: 255 }"),
    )
    assert re.fullmatch(
        r"error: maps, key b'00000001': the class 7 is out of range.*\n",
        cli("check", small.net).err,
    )


def test_a_frozen_blob_that_a_training_layer_shares_is_verified(small, cli):
    shares = "convolution_param { num_output: 4 kernel_size: 3 bias_term: false }"
    shares += ' param { name: "w" lr_mult: 0 }'
    twin = layer("Convolution", "twin", "data", shares) + layer("Silence", "hush", "twin", tops="")
    written(small.net, NET.replace('top: "conv"\n', 'top: "conv" param { name: "w" }\n'), twin)
    assert cli(*small.train, "--steps", 2, "--weights", small.weights).status == 0
    moved = cli("diff", small.weights, FINAL, "--json").data["tensors"]
    assert [t["name"] for t in moved if t["status"] == "same"] == ["conv.weight"]
    verdict = cli("verify", "run")
    assert verdict.status == 0, verdict.err


def test_a_net_is_not_a_solver(small, cli):
    assert "Give a solver" in cli("train", small.net).err


def test_googlenet_takes_a_step_with_its_three_losses(cli, tmp_path, monkeypatch):
    published = shared("reference/caffe/prototxt/googlenet")
    monkeypatch.chdir(tmp_path)
    (folder := Path("models/bvlc_googlenet")).mkdir(parents=True)
    text = (published / "train_val.prototxt").read_text().replace("batch_size: 32", "batch_size: 1")
    written(folder / "train_val.prototxt", text)
    Path("examples/imagenet").mkdir(parents=True)
    for part in ("train", "val"):
        write_lmdb(f"examples/imagenet/ilsvrc12_{part}_lmdb", map(datum, *pictures(1, side=256)))
    made = job(TrainConfig(net=published / "solver.prototxt", steps=1))
    net, batch = made.model, made.batches.first()
    engine, before = fl.Engine(net, made.rules), [p.detach().clone() for p in net.parameters()]
    values = engine(*batch.inputs.args, **batch.inputs.kwargs)
    total = made.loss(values, None)
    assert total.item() == pytest.approx((0.3 * values[0] + 0.3 * values[1] + values[2]).item())
    engine.backward(total)
    assert all(parameter.grad.any() for parameter in net.parameters())
    engine.step()
    assert not any(map(torch.equal, before, net.parameters()))
